"""The contenders in training. Each gives (folder, layers, setting) -> weights and intercepts.

The folder has states.npy, [layers, rows, width], and labels.npy. Every contender standardizes the
states within its time, fits them with λ = 1, and gives its weights for the raw states.
"""

import multiprocessing
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

Solve = Callable[[Path, list[int], Any], Any]


@cache
def _problem(folder: Path, layers: tuple[int, ...]) -> tuple[Any, Any]:
    """The cached problem. A call with a setting of None only loads it, so no timed call must."""
    return np.load(folder / "states.npy", "r")[list(layers)], np.load(folder / "labels.npy")


def ours(device: str) -> Solve:
    import torch

    from benchmarks.ours import train
    from cd_lightning.probes import lbfgs

    def solve(states: Any, labels: Any, setting: Any) -> Any:
        """With the setting "tight" it goes as far as rounding lets it, to find the optimum."""
        problem = map(torch.from_numpy, (states, labels))
        with ExitStack() as patches:
            if setting == "tight":
                patches.enter_context(patch.object(lbfgs, "TARGET_GAP", 1e-13))
            return train(*problem, torch.device(device), standardize=True)

    return partial(_served, solve)


def scikit_learn(_: str) -> Solve:
    """scikit-learn, with a process per core and one thread each, since its thread pools fight."""
    from sklearn.linear_model import LogisticRegression  # noqa: F401
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)

    def solve(folder: Path, layers: list[int], setting: Any) -> Any:
        _problem(folder, tuple(layers))
        if setting is None:
            return None
        one = partial(_fit, folder, tuple(layers), setting)
        if setting == "defaults":  # The paper's way: a plain loop.
            found = list(map(one, range(len(layers))))
        else:
            cores = int(os.environ["OMP_NUM_THREADS"])
            with multiprocessing.get_context("fork").Pool(cores) as pool:
                found = pool.map(one, range(len(layers)), chunksize=1)
        return tuple(map(np.array, zip(*found, strict=True)))

    return solve


def probekit(device: str) -> Solve:
    import torch
    from probekit.fitters.batch.logistic import fit_logistic_batch

    def solve(states: Any, labels: Any, setting: Any) -> Any:
        x, y = (torch.from_numpy(each).to(device) for each in (states, labels))
        centre = x.mean(1)
        x = x - centre[:, None]
        spread = x.square().mean(1).sqrt()
        solver, tol = setting
        # Without these bounds it takes minutes on wide states, where float32 ends its progress.
        bounds = {"max_iter": 15, "cg_max_iter": 60, "max_damping_steps": 1}
        probes = fit_logistic_batch(
            x.div_(spread[:, None]), y, normalize=False, solver=solver, tol=tol, **bounds
        )
        weight, bias = (each.double() for each in probes.to_tensor(device))
        weight = weight / spread
        return weight.cpu().numpy(), (bias - (weight * centre).sum(1)).cpu().numpy()

    return partial(_served, solve)


def _served(solve: Callable[..., Any], folder: Path, layers: list[int], setting: Any) -> Any:
    problem = _problem(folder, tuple(layers))
    return None if setting is None else solve(*problem, setting)


def _fit(folder: Path, layers: tuple[int, ...], setting: Any, place: int) -> tuple[Any, Any]:
    """One layer by scikit-learn. NumPy standardizes it, which is quicker than StandardScaler."""
    from sklearn.linear_model import LogisticRegression

    states, labels = _problem(folder, layers)
    dtype = "float32"
    options = {}
    if setting != "defaults":
        solver, dtype, tol = setting
        options = {"solver": solver, "tol": tol, "max_iter": 10_000 if solver == "lbfgs" else 30}
    centre = states[place].mean(0).astype(dtype)
    scaled = states[place] - centre
    spread = np.sqrt(np.einsum("rw,rw->w", scaled, scaled) / len(scaled))
    scaled /= spread
    probe = LogisticRegression(**options).fit(scaled, labels)
    weight = probe.coef_[0].astype(float) / spread
    return weight, float(probe.intercept_[0]) - weight @ centre


CONTENDERS = {"ours": ours, "scikit-learn": scikit_learn, "probekit": probekit}
