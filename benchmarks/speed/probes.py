"""Training against each peer's fastest setting that reaches the optimum on every layer."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.speed.lines import Line, note
from benchmarks.speed.workers import Bench, Worker, prompts_and_labels
from benchmarks.synthetic import states_and_labels
from cd_lightning import hidden_states
from tests.oracles import objective

SAME = 1e-6  # Relative, as for a layer to count as converged.
TOLERANCES = (1e-3, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 1e-7, 1e-8)
SOLVERS = {
    "scikit-learn": [
        ("newton-cg", "float32"),
        ("lbfgs", "float32"),
        ("lbfgs", "float64"),
        ("newton-cholesky", "float32"),
    ],
    "probekit": [("newton-cg",), ("newton-cholesky",)],
}


def measure(bench: Bench) -> list[Line]:
    """probekit runs on Cities alone, since on wide states it takes many minutes."""
    lines = []
    cases = (
        (_cities, range(30), 5, 2, ["scikit-learn", "probekit"]),
        (_like_gemma, [4, 13], 1, 4, ["scikit-learn"]),
    )
    for make, heat, repeats, target, peers in cases:
        every, labels = make(bench)
        rows = len(labels) * 4 // 5
        problem = {"states": every[:, :rows], "labels": labels[:rows], "test": every[:, rows:]}
        for name, values in problem.items():
            np.save(bench.folder / f"{name}.npy", values)
        with ExitStack() as stack:
            team = {n: stack.enter_context(bench.worker("solvers", n)) for n in ["ours", *peers]}
            lines += _Contest(bench.folder, team, **problem).lines(list(heat), repeats, target)
    return lines


class _Contest:
    def __init__(
        self, folder: Path, team: dict[str, Worker], states: Any, labels: Any, test: Any
    ) -> None:
        self._folder, self._team, self._states, self._labels = folder, team, states, labels
        self._record = np.inf  # A setting that is slower than this, and still short, is given up.
        self._all, self._test = list(range(len(states))), test
        self._predictions: dict[str, Any] = {}  # Of each contender's last run.
        self._best = self._run("ours", self._all, "tight")[1]
        self._right = self._predictions["ours"]

    def lines(self, heat: list[int], repeats: int, target: float) -> Iterator[Line]:
        """Settings are tried on the layers of the `heat`. Only the fastest peer then runs all."""
        found = {name: self._fastest(name, heat) for name in SOLVERS if name in self._team}
        name = min(found, key=found.__getitem__)
        *solver, loosest = found[name][1]
        first, setting = self._reach(name, self._all, solver, loosest)
        own, values = self._run("ours", self._all, ())
        if (
            self._excess(values, self._all) > SAME
            or (self._predictions["ours"] != self._right).any()
        ):
            raise SystemExit("Our probes stopped short of the optimum's objective or predictions.")
        times = [(own, first)]
        times += [
            (self._run("ours", self._all, ())[0], self._run(name, self._all, setting)[0])
            for _ in range(repeats - 1)
        ]
        ours, theirs = map(median, zip(*times, strict=True))
        work, share = (
            "probes, {} × {:,} × {:,}".format(*self._states.shape),
            len(self._all) / len(heat),
        )
        changed = (self._predictions[name] != self._right).sum()
        against = f"{' '.join(map(str, [name, *setting]))}; {changed} predictions differ"
        yield Line(work, against, theirs, ours, target)
        mark = ", scaled" if share > 1 else ""
        for other, (seconds, its) in found.items():
            if other != name:
                yield Line(work, " ".join(map(str, [other, *its])) + mark, seconds * share, ours)
        seconds, values = self._run("scikit-learn", heat, "defaults")
        excess = self._excess(values, heat)
        yield Line(work, f"the baseline, {excess:.0e} short{mark}", seconds * share, ours)

    def _fastest(self, name: str, layers: list[int]) -> tuple[float, tuple[Any, ...]]:
        found: list[tuple[float, tuple[Any, ...]]] = []
        for solver in SOLVERS[name]:
            found.append(self._reach(name, layers, solver, TOLERANCES[0], self._record))
            self._record = min(self._record, found[-1][0])
        note("Heats:", name, found)
        return min(found)

    def _reach(
        self, name: str, layers: list[int], solver: Any, loosest: float, patience: float = np.inf
    ) -> tuple[float, tuple[Any, ...]]:
        """With the loosest tolerance that reaches the objective. Infinite if none does in time."""
        for tolerance in (each for each in TOLERANCES if each <= loosest):
            seconds, values = self._run(name, layers, (*solver, tolerance))
            if self._excess(values, layers) <= SAME:
                return seconds, (*solver, tolerance)
            if seconds > patience:
                break
        return np.inf, (*solver, tolerance)

    def _excess(self, values: Any, layers: list[int]) -> float:
        excess = values / self._best[layers] - 1
        if excess.min() < -SAME / 100:
            raise SystemExit(f"An objective is below the optimum, by {-excess.min():.1e}.")
        return float(excess.max())

    def _run(self, name: str, layers: list[int], setting: Any) -> tuple[float, Any]:
        """The seconds, and each layer's objective in float64."""
        self._team[name](self._folder, layers, None)
        seconds, (weights, biases) = self._team[name](self._folder, layers, setting)
        logits = np.einsum("lrw,lw->lr", self._test[layers], weights) + biases[:, None]
        self._predictions[name], values = logits > 0, []
        for layer, weight, bias in zip(layers, weights, biases, strict=True):
            own = self._states[layer]
            # Not by BLAS, whose threads would still spin during the next run.
            values.append(
                objective(own, self._labels, weight, np.einsum("rw,w->r", own, weight) + bias)
            )
        return seconds, np.array(values)


def _cities(bench: Bench) -> tuple[Any, Any]:
    prompts, labels = prompts_and_labels("cities", 1496)
    states = hidden_states(prompts, device=bench.device, cache_dir=bench.folder, progress=False)
    return states.transpose(0, 1).contiguous().numpy(), np.array(labels)


def _like_gemma(bench: Bench) -> tuple[Any, Any]:
    states, labels = states_and_labels((18, 6920, 2048), bench.device)
    return states.numpy(), labels.numpy()
