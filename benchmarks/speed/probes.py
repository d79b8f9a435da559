"""Training against each peer's fastest setting that reaches the optimum on every layer.

All fit probes to standardized states, with λ = 1: one for each layer, and one more for each fold.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.ours import fold_members
from benchmarks.speed.lines import Line, note
from benchmarks.speed.workers import Bench, Worker, prompts_and_labels
from benchmarks.synthetic import states_and_labels
from cd_lightning import hidden_states
from tests.oracles import objective

SAME = 1e-6  # Relative, as for a layer to count as converged.
TOLERANCES = (1e-3, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6, 3e-7, 1e-7, 1e-8)
REPEATS = 3
WIDEST_CHOLESKY = 2048  # On wider states, one step of that solver takes longer than others' fits.
SOLVERS = {
    "scikit-learn": [
        ("newton-cg", "float32"),
        ("lbfgs", "float32"),
        ("lbfgs", "float64"),
        ("newton-cholesky", "float32"),
    ],
    "probekit": [("newton-cg",), ("newton-cholesky",)],
}


@dataclass(frozen=True)
class _Case:
    """One row of the table.

    Attributes:
        make: Gives the states, [layers, rows, width], and their labels.
        shape: The layers, the training rows and the width. If `make` gives fewer layers, all times
            are scaled up to these.
        heat: The layers on which the peers' settings are tried.
    """

    make: Callable[[Bench, tuple[int, int, int]], tuple[Any, Any]]
    shape: tuple[int, int, int]
    heat: list[int]
    target: float | None
    peers: tuple[str, ...] = ("scikit-learn",)
    folds: int = 0


def measure(bench: Bench) -> list[Line]:
    """probekit runs on Cities alone, since on wide states it takes many minutes."""
    cases = (
        _Case(_cities, (30, 1196, 576), [3, 11, 18, 26], 2, ("scikit-learn", "probekit")),
        _Case(partial(_synthetic, layers=4), (18, 5536, 2048), [0, 3], 4),  # Gemma 2B's shape.
        _Case(_synthetic, (18, 400, 4096), [4, 13], 4),
        _Case(_synthetic, (132, 96, 768), list(range(0, 132, 4)), None),  # A trace of gpt2.
    )
    return _contests(bench, cases)


def with_folds(bench: Bench) -> list[Line]:
    """Five folds, and the final probes on all rows."""
    cases = (
        _Case(_cities, (30, 500, 576), [3, 11, 18, 26], 3, folds=5),
        _Case(_cities, (30, 1496, 576), [3, 11, 18, 26], 3, folds=5),
        _Case(_synthetic, (18, 400, 4096), [4, 13], 3, folds=5),
    )
    return _contests(bench, cases)


def _contests(bench: Bench, cases: Sequence[_Case]) -> list[Line]:
    lines = []
    for case in cases:
        states, labels = case.make(bench, case.shape)
        rows = case.shape[1]
        np.save(bench.folder / "states.npy", states[:, :rows])
        np.save(bench.folder / "labels.npy", labels[:rows])
        np.save(bench.folder / "members.npy", fold_members(rows, case.folds))
        with ExitStack() as stack:
            names = ["ours", *case.peers]
            team = {name: stack.enter_context(bench.worker("solvers", name)) for name in names}
            lines += _Contest(bench.folder, team, case, states, labels).lines()
    return lines


class _Contest:
    def __init__(
        self, folder: Path, team: dict[str, Worker], case: _Case, states: Any, labels: Any
    ) -> None:
        self._folder = folder
        self._team = team
        self._case = case
        self._states = states
        self._labels = labels
        self._rows = list(map(np.flatnonzero, fold_members(case.shape[1], case.folds).numpy()))
        self._spreads = [[each[own].std(0, dtype=float) for each in states] for own in self._rows]
        self._record = np.inf  # A setting that is slower than this, and still short, is given up.
        self._all = list(range(len(states)))
        self._predictions: dict[str, Any] = {}  # From each contender's last run.
        self._best = self._run("ours", self._all, "tight")[1]
        self._right = self._predictions["ours"]

    def lines(self) -> Iterator[Line]:
        """Settings are tried on the layers of the heat. Only the fastest peer then runs all."""
        case = self._case
        found = {name: self._fastest(name, case.heat) for name in case.peers}
        name = min(found, key=found.__getitem__)
        *solver, loosest = found[name][1]
        first, setting = self._reach(name, self._all, solver, loosest)
        own, values = self._run("ours", self._all, ())
        if (
            self._excess(values, self._all) > SAME
            or (self._predictions["ours"] != self._right).sum(-1).max() > 1
        ):
            raise SystemExit("Our probes stopped short of the optimum's objective or predictions.")
        times = [(own, first)]
        times += [
            (self._run("ours", self._all, ())[0], self._run(name, self._all, setting)[0])
            for _ in range(REPEATS - 1)
        ]
        scale = case.shape[0] / len(self._all)
        ours, theirs = (scale * median(each) for each in zip(*times, strict=True))
        work = "probes, {} × {:,} × {:,}".format(*case.shape)
        if case.folds:
            work += f", {case.folds} folds"
        if scale > 1:
            work += f", scaled from {len(self._all)} layers"
        changed = (self._predictions[name] != self._right).sum()
        against = f"{' '.join(map(str, [name, *setting]))}; {changed} predictions differ"
        yield Line(work, against, theirs, ours, case.target)
        scale = case.shape[0] / len(case.heat)
        for other, (seconds, its) in found.items():
            if other != name:
                yield Line(
                    work, f"{' '.join(map(str, [other, *its]))}, scaled", seconds * scale, ours
                )
        seconds, values = self._run("scikit-learn", case.heat, "defaults")
        excess = self._excess(values, case.heat)
        yield Line(work, f"the baseline, {excess:.0e} short, scaled", seconds * scale, ours)

    def _fastest(self, name: str, layers: list[int]) -> tuple[float, tuple[Any, ...]]:
        found: list[tuple[float, tuple[Any, ...]]] = []
        for solver in SOLVERS[name]:
            if solver[0] == "newton-cholesky" and self._case.shape[2] > WIDEST_CHOLESKY:
                continue
            found.append(self._reach(name, layers, solver, TOLERANCES[0], self._record))
            self._record = min(self._record, found[-1][0])
        note("Heats:", name, found)
        return min(found)

    def _reach(
        self, name: str, layers: list[int], solver: Any, loosest: float, patience: float = np.inf
    ) -> tuple[float, tuple[Any, ...]]:
        """The time with the loosest tolerance that reaches the optimum. Infinite if none does."""
        for tolerance in (each for each in TOLERANCES if each <= loosest):
            seconds, values = self._run(name, layers, (*solver, tolerance))
            if self._excess(values, layers) <= SAME:
                return seconds, (*solver, tolerance)
            if seconds > patience:
                break
        return np.inf, (*solver, tolerance)

    def _excess(self, values: Any, layers: list[int]) -> float:
        excess = values / self._best[:, layers] - 1
        if excess.min() < -SAME / 100:
            raise SystemExit(f"An objective is below the optimum, by {-excess.min():.1e}.")
        return float(excess.max())

    def _run(self, name: str, layers: list[int], setting: Any) -> tuple[float, Any]:
        """The seconds, and the objectives in float64: [fits, layers]."""
        self._team[name](self._folder, layers, None)
        seconds, (weights, biases) = self._team[name](self._folder, layers, setting)
        logits = np.empty((*biases.shape, self._states.shape[1]))
        values = np.empty(biases.shape)
        for fit, at in np.ndindex(biases.shape):
            rows = self._rows[fit]
            # Not by BLAS, whose threads would still spin during the next run.
            products = np.einsum("rw,w->r", self._states[layers[at]], weights[fit, at])
            logits[fit, at] = products + biases[fit, at]
            standard = weights[fit, at] * self._spreads[fit][layers[at]]
            values[fit, at] = objective(rows, self._labels[rows], standard, logits[fit, at, rows])
        self._predictions[name] = logits > 0
        return seconds, values


def _cities(bench: Bench, _: tuple[int, int, int]) -> tuple[Any, Any]:
    prompts, labels = prompts_and_labels("cities", 1496)
    states = hidden_states(prompts, device=bench.device, cache_dir=bench.folder, progress=False)
    return states.transpose(0, 1).contiguous().numpy(), np.array(labels)


def _synthetic(
    bench: Bench, shape: tuple[int, int, int], layers: int | None = None
) -> tuple[Any, Any]:
    """Made-up states, with a quarter more rows for the test. Few `layers` span the same signal."""
    all_layers, rows, width = shape
    states, labels = states_and_labels((layers or all_layers, rows * 5 // 4, width), bench.device)
    return states.numpy(), labels.numpy()
