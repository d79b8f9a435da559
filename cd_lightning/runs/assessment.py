"""From the test rows' scores to a run's result."""

import hashlib
import json
import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor

from cd_lightning.analysis import projection
from cd_lightning.analysis.bands import bands
from cd_lightning.analysis.depths import PointFinder, with_intervals
from cd_lightning.analysis.points import constant_layers, depth_points
from cd_lightning.analysis.significance import Units
from cd_lightning.analysis.verdict import verdict
from cd_lightning.analysis.warnings import (
    TestRows,
    label_warnings,
    significance_warnings,
    training_warnings,
)
from cd_lightning.config import VERSION
from cd_lightning.config.fields import picked
from cd_lightning.config.settings import Settings
from cd_lightning.data.examples import Example
from cd_lightning.data.overlap import Overlap
from cd_lightning.data.split import sample, shuffled_labels
from cd_lightning.probes.logits import log_odds, predictions
from cd_lightning.probes.tasks import class_weights, task_for
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.loader import StateLoader
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.projection import Projection
from cd_lightning.runs.record import Baselines, Provenance, RunRecord, Statistics, Transfer
from cd_lightning.runs.scores import ScoredProbes, Scores

_EXPORTED = ("llm", "revision", "probe", "site", "pooling", "template", "chat_template", "classes")
_LIBRARIES = (
    *("torch", "transformers", "tokenizers", "lightning", "torchmetrics"),
    *("bitsandbytes", "scikit-learn"),
)


def assess(loader: StateLoader, probes: ScoredProbes) -> RunRecord:
    """The run's record: its points, baselines and warnings, and if wanted its statistics."""
    plan, trained, scores = loader.plan, probes.info, probes.scores
    classes, constant = trained.settings.classes or [], constant_layers(trained.state_scale)
    tested = scores.labels.bincount(minlength=len(classes)).tolist()
    majority = _majority_hits(plan, trained) / len(scores.ids)
    exported = _exported(probes.weights, trained.settings)
    result = RunRecord(
        settings=picked(Settings, trained.settings, plan.settings, statistics=probes.statistics),
        data=plan.rows,
        n_train=sum(trained.class_counts),
        n_test=len(scores.ids),
        n_truncated=plan.n_truncated,
        curves=probes.curves,
        points=depth_points(probes.curves.accuracy, constant, len(classes)),
        baselines=Baselines(majority),
        state_scale=trained.state_scale,
        extraction=loader.coverage.extraction,
        training=trained.outcome,
        warnings=[
            *loader.notices,
            *probes.notices,
            *label_warnings(classes, plan.rows.class_counts, tested, majority),
            *training_warnings(trained.outcome.converged, constant),
        ],
        provenance=Provenance(_versions(), loader.ranks(), plan.fingerprints),
        transfer=_transfer(plan.overlap, trained, scores) if plan.overlap else None,
        exported=exported,
        probes_sha256=hashlib.sha256(exported).hexdigest(),
        scored=scores.to_csv(),
        projected=_projection(loader).to_csv(),
        n_parameters=plan.extractor.llm.n_parameters(),
    )
    return _with_statistics(result, plan, scores) if probes.statistics else result


def _versions() -> dict[str, str]:
    versions = {"cd_lightning": VERSION, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def _exported(tensors: dict[str, Tensor], settings: Settings) -> bytes:
    """probes.safetensors. Its metadata is one entry, since several come in a random order."""
    about = {"format": 1, **{name: getattr(settings, name) for name in _EXPORTED}}
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"cd_lightning": json.dumps(about)})


def _projection(loader: StateLoader) -> Projection:
    rows = sample(loader.plan.split.test, projection.ROWS, loader.plan.settings.seed)
    with threadpool_limits(1, "blas"):  # Its threads would fight with torch's.
        points = [projection.principal_components(each) for each in loader.by_layer(rows)]
    return Projection([row.id for row in rows], [row.label for row in rows], np.array(points))


def _with_statistics(result: RunRecord, plan: Plan, scores: Scores) -> RunRecord:
    seed, classes = result.settings.seed, len(result.classes)
    labels, guesses = scores.labels.numpy(), predictions(scores.logits).numpy()
    units = Units(scores.units.numpy())
    depths = PointFinder(
        guesses == labels,
        plan.task.chance(scores.labels),
        units,
        classes,
        constant_layers(result.state_scale),
    )
    points, shares = with_intervals(depths.observed, depths.resampled(seed))
    band = bands(result.curves, guesses, log_odds(scores.logits).numpy(), labels, units, seed)
    assert points.peak is not None
    ceiling = max(band["accuracy"][points.peak.layer] or ())
    widest = max(high - low for low, high in filter(None, band["accuracy"]))
    control = selectivity = None
    if scores.control is not None:
        shuffled = shuffled_labels(plan.split.test_parts(), seed)
        right = predictions(scores.control).numpy() == [shuffled[each] for each in scores.ids]
        control, selectivity = right.mean(1).tolist(), (result.accuracy - right.mean(1)).tolist()
    text = _text_guesses(plan, result, scores.ids) == labels if plan.train_rows else None
    return replace(
        result,
        points=points,
        baselines=replace(result.baselines, text=None if text is None else float(text.mean())),
        statistics=Statistics(
            verdict=verdict(result.accuracy, points, depths.chance, ceiling),
            chance=depths.chance,
            n_units=len(units),
            point_shares=shares,
            control_accuracy=control,
            selectivity=selectivity,
            **{f"{name}_interval": each for name, each in band.items()},
        ),
        warnings=result.warnings
        + significance_warnings(depths, text, classes, widest, _kind_of_test(result)),
    )


def _kind_of_test(result: RunRecord) -> TestRows:
    return (
        "transfer" if result.transfer else "by group" if result.settings.group_column else "by row"
    )


def _rounds(plan: Plan) -> list[tuple[list[Example], list[Example]]]:
    """The training and the test rows of each fold, or of the one split."""
    tested = [(part, {row.id for row in part}) for part in plan.split.test_parts()]
    return [([row for row in plan.train_rows if row.id not in ids], part) for part, ids in tested]


def _majority_hits(plan: Plan, trained: CheckpointInfo) -> int:
    hits = 0
    for train, test in _rounds(plan):
        counts = np.bincount([row.label for row in train]) if train else trained.class_counts
        commonest = int(np.argmax(counts))
        hits += sum(row.label == commonest for row in test)
    return hits


def _text_guesses(plan: Plan, result: RunRecord, ids: list[int]) -> NDArray[np.int64]:
    """The text baseline's answers, from the texts as the LLM got them, which may be cut."""
    from cd_lightning.analysis.text_baseline import text_guesses  # Slow to import.

    guesses: dict[int, int] = {}
    for train, test in _rounds(plan):
        labels = [row.label for row in train]
        counts = torch.tensor(labels).bincount()
        weights = class_weights(result.settings.class_weight, result.classes, counts).tolist()
        old, new = (
            [plan.changed_texts.get(row.id, row.text) for row in rows] for rows in (train, test)
        )
        found = text_guesses(old, labels, weights, new).tolist()
        guesses.update(zip((row.id for row in test), found, strict=True))
    return np.array([guesses[each] for each in ids])


def _transfer(met: Overlap, trained: CheckpointInfo, scores: Scores) -> Transfer:
    new = torch.tensor([row in met.unseen for row in scores.ids])
    unseen = (
        task_for(trained.settings).curves(scores.logits[..., new], scores.labels[new])
        if met.unseen
        else None
    )
    return Transfer(trained.settings.dataset, met.prompts, met.groups, len(met.unseen), unseen)
