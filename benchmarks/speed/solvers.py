"""The contenders in training. Each gives (folder, layers, setting) -> weights and intercepts.

The folder has states.npy and test.npy, [layers, rows, width], and labels.npy. Peers centre the
states, which leaves the optimum as it is and brings them there sooner.
"""

import multiprocessing
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

Solve = Callable[[Path, list[int], Any], Any]


@cache
def _problem(folder: Path, layers: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """A setting of None only reads it, so that no timed call does."""
    states, test = (
        np.load(folder / name, "r")[list(layers)] for name in ("states.npy", "test.npy")
    )
    return states, np.load(folder / "labels.npy"), test


def ours(device: str) -> Solve:
    import torch

    from benchmarks.ours import train

    def solve(states: Any, labels: Any, test: Any, setting: Any) -> Any:
        """Without test rows to watch, it goes as far as rounding lets it."""
        watched = None if setting == "tight" else torch.from_numpy(test)
        return train(*map(torch.from_numpy, (states, labels)), watched, torch.device(device))

    return partial(_served, solve)


def scikit_learn(_: str) -> Solve:
    """One thread to a process, since its thread pools fight, and a process to a core."""
    from sklearn.linear_model import LogisticRegression  # noqa: F401
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)

    def solve(folder: Path, layers: list[int], setting: Any) -> Any:
        states, labels, _ = _problem(folder, tuple(layers))
        if setting is None:
            return None
        if setting == "defaults":  # The paper's way.
            found = [_fit(each, labels, {}) for each in states]
        else:
            one = partial(_fit_centred, folder, tuple(layers), setting)
            with multiprocessing.get_context("fork").Pool(
                int(os.environ["OMP_NUM_THREADS"])
            ) as pool:
                found = pool.map(one, range(len(layers)), chunksize=1)
        return tuple(map(np.array, zip(*found, strict=True)))

    return solve


def probekit(device: str) -> Solve:
    import torch
    from probekit.fitters.batch.logistic import fit_logistic_batch

    def solve(states: Any, labels: Any, _: Any, setting: Any) -> Any:
        x, y = (torch.from_numpy(each).to(device) for each in (states, labels))
        centre, (solver, tol) = x.mean(1), setting
        # Without these bounds it takes minutes on wide states, where float32 ends its progress.
        bounds = {"max_iter": 15, "cg_max_iter": 60, "max_damping_steps": 1}
        probes = fit_logistic_batch(
            x - centre[:, None], y, normalize=False, solver=solver, tol=tol, **bounds
        )
        weight, bias = (each.double() for each in probes.to_tensor(device))
        return weight.cpu().numpy(), (bias - (weight * centre).sum(1)).cpu().numpy()

    return partial(_served, solve)


def _served(solve: Callable[..., Any], folder: Path, layers: list[int], setting: Any) -> Any:
    problem = _problem(folder, tuple(layers))
    return None if setting is None else solve(*problem, setting)


def _fit_centred(
    folder: Path, layers: tuple[int, ...], setting: Any, place: int
) -> tuple[Any, Any]:
    (states, labels, _), (solver, dtype, tol) = _problem(folder, layers), setting
    centre = states[place].mean(0).astype(dtype)
    options = {"solver": solver, "tol": tol, "max_iter": 10_000 if solver == "lbfgs" else 30}
    weight, bias = _fit(states[place] - centre, labels, options)
    return weight, bias - weight @ centre


def _fit(states: Any, labels: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    from sklearn.linear_model import LogisticRegression

    probe = LogisticRegression(**options).fit(states, labels)
    return probe.coef_[0].astype(float), float(probe.intercept_[0])


CONTENDERS = {"ours": ours, "scikit-learn": scikit_learn, "probekit": probekit}
