"""The contenders in training. Each gives (folder, layers, setting) -> weights and intercepts.

The folder has states.npy, [layers, rows, width], labels.npy, and members.npy, [fits, rows], which
says what rows each fit trains on. Every contender standardizes the states within its time, fits
them with λ = 1, and gives its weights for the raw states: [fits, layers, width].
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
def _problem(folder: Path, layers: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The cached problem. A call with a setting of None only loads it, so no timed call must."""
    states = np.load(folder / "states.npy", "r")[list(layers)]
    return states, np.load(folder / "labels.npy"), np.load(folder / "members.npy")


def ours(device: str) -> Solve:
    import torch

    from benchmarks.ours import train
    from cd_lightning.probes import lbfgs

    def solve(states: Any, labels: Any, members: Any, setting: Any) -> Any:
        """With the setting "tight" it goes as far as rounding lets it, to find the optimum."""
        problem = map(torch.from_numpy, (states, labels))
        with ExitStack() as patches:
            if setting == "tight":
                patches.enter_context(patch.object(lbfgs, "TARGET_GAP", 1e-13))
            return train(*problem, torch.device(device), standardize=True, folds=len(members) - 1)

    return partial(_served, solve)


def scikit_learn(_: str) -> Solve:
    """scikit-learn, with a process per core and one thread each, since its thread pools fight."""
    from sklearn.linear_model import LogisticRegression  # noqa: F401
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)

    def solve(folder: Path, layers: list[int], setting: Any) -> Any:
        members = _problem(folder, tuple(layers))[2]
        if setting is None:
            return None
        one = partial(_fit, folder, tuple(layers), setting)
        places = list(np.ndindex(len(members), len(layers)))
        if setting == "defaults":  # The paper's way: a plain loop.
            found = list(map(one, places))
        else:
            cores = int(os.environ["OMP_NUM_THREADS"])
            with multiprocessing.get_context("fork").Pool(cores) as pool:
                found = pool.map(one, places, chunksize=1)
        weights, biases = map(np.array, zip(*found, strict=True))
        return weights.reshape(len(members), len(layers), -1), biases.reshape(len(members), -1)

    return solve


def probekit(device: str) -> Solve:
    import torch
    from probekit.fitters.batch.logistic import fit_logistic_batch

    def solve(states: Any, labels: Any, members: Any, setting: Any) -> Any:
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
        return weight.cpu().numpy()[None], (bias - (weight * centre).sum(1)).cpu().numpy()[None]

    return partial(_served, solve)


def _served(solve: Callable[..., Any], folder: Path, layers: list[int], setting: Any) -> Any:
    problem = _problem(folder, tuple(layers))
    return None if setting is None else solve(*problem, setting)


def _fit(folder: Path, layers: tuple[int, ...], setting: Any, place: Any) -> tuple[Any, Any]:
    """One probe by scikit-learn. NumPy standardizes, which is quicker than StandardScaler."""
    from sklearn.linear_model import LogisticRegression

    states, labels, members = _problem(folder, layers)
    fit, layer = place
    rows = members[fit] if fit else slice(None)
    own = states[layer][rows]
    dtype = "float32"
    options = {}
    if setting != "defaults":
        solver, dtype, tol = setting
        options = {"solver": solver, "tol": tol, "max_iter": 10_000 if solver == "lbfgs" else 30}
    centre = own.mean(0).astype(dtype)
    scaled = own - centre
    spread = np.sqrt(np.einsum("rw,rw->w", scaled, scaled) / len(scaled))
    scaled /= spread
    probe = LogisticRegression(**options).fit(scaled, labels[rows])
    weight = probe.coef_[0].astype(float) / spread
    return weight, float(probe.intercept_[0]) - weight @ centre


CONTENDERS = {"ours": ours, "scikit-learn": scikit_learn, "probekit": probekit}
