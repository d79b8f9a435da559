"""From the test rows' scores to a run's result."""

import hashlib
import json
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import safetensors.torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from cd_lightning.analysis import projection
from cd_lightning.analysis.points import Point, Points, constant_layers, depth_points, highest
from cd_lightning.analysis.use import use_in_words
from cd_lightning.analysis.warnings import (
    label_warnings,
    training_warnings,
)
from cd_lightning.base.records import Causal, Curves
from cd_lightning.config import VERSION
from cd_lightning.config.errors import Notice
from cd_lightning.config.fields import Tag, picked, values
from cd_lightning.config.settings import Settings
from cd_lightning.data.overlap import Overlap
from cd_lightning.data.split import sample
from cd_lightning.runs.baselines import majority_score
from cd_lightning.runs.causal import causal_depth
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.directions import label_states
from cd_lightning.runs.headline import metric_curve, with_headline
from cd_lightning.runs.loader import StateLoader
from cd_lightning.runs.plan import Plan, split_seeds
from cd_lightning.runs.projection import Projection
from cd_lightning.runs.record import Baselines, Provenance, Repeats, RunRecord, Transfer
from cd_lightning.runs.scored_probes import ScoredProbes
from cd_lightning.runs.scores import Scores
from cd_lightning.runs.statistics import with_statistics

_LIBRARIES = (
    *("torch", "transformers", "tokenizers", "lightning", "torchmetrics"),
    *("bitsandbytes", "scikit-learn"),
)


def assess(loader: StateLoader, probes: ScoredProbes) -> RunRecord:
    """The run's record: its points, baselines and warnings, and if wanted its statistics."""
    plan, trained, scores = loader.plan, probes.info, probes.scores
    classes = trained.settings.classes or []
    constant = constant_layers(trained.state_scale)
    asked = values(probes.settings, Tag.PORTABLE) | {"optimizer": trained.settings.optimizer}
    settings = picked(Settings, trained.settings, plan.settings, **asked)
    exported = _exported(probes.weights, trained.settings)
    result = RunRecord(
        settings=settings,
        data=plan.rows,
        n_train=trained.n_train or sum(trained.class_counts),
        n_test=len(scores.ids),
        n_truncated=plan.n_truncated,
        curves=probes.curves,
        points=_points(probes.curves, constant, len(classes)),
        baselines=Baselines(majority_score(plan, trained, scores)),
        state_scale=trained.state_scale,
        extraction=loader.coverage.extraction,
        training=trained.outcome,
        warnings=[
            *loader.notices,
            *probes.notices,
            *training_warnings(trained.outcome.converged, constant),
        ],
        provenance=Provenance(_versions(), loader.ranks(), plan.fingerprints),
        exported=exported,
        probes_sha256=hashlib.sha256(exported).hexdigest(),
        scored=scores.to_csv(),
        projected=_projection(loader).to_csv(),
        n_parameters=plan.extractor.llm.n_parameters(),
        predict_layer=trained.default_layer,
    )
    metric = plan.metric(settings)
    if settings.metric == trained.settings.metric and plan.overlap is None:
        metric = trained.metric or metric  # On its own rows, a run keeps what auto meant to it.
    result, curves = with_headline(result, scores, metric, settings.statistics)
    if plan.overlap:
        result = replace(result, transfer=_transfer(plan.overlap, trained, result))
    if classes:
        tested = scores.labels.bincount(minlength=len(classes))
        counts = plan.rows.class_counts
        majority = result.baselines.majority or 0
        is_weighted = settings.class_weight is not None
        notices = label_warnings(classes, counts, tested.tolist(), majority, metric, is_weighted)
        result = replace(result, warnings=result.warnings + notices)
    if probes.repeats:
        result = replace(result, repeats=_repeats(result, plan, probes.repeats))
    result = with_statistics(result, plan, scores, curves) if settings.statistics else result
    if classes and settings.site == "residual" and plan.split.train:
        states = label_states(loader)
        result = replace(result, means=states.to_safetensors())
        if plan.answers is not None:
            result = _with_causal(result, *causal_depth(loader, states))
    return result


def _with_causal(result: RunRecord, causal: Causal, notices: list[Notice]) -> RunRecord:
    warnings = result.warnings + [each for each in notices if each not in result.warnings]
    result = replace(result, causal=causal, warnings=warnings)
    if (verdict := result.statistics.verdict) is None:
        return result
    use = use_in_words(result.shown_effects, result.settings)
    verdict = replace(verdict, sentence=f"{verdict.sentence} {use}")
    return replace(result, statistics=replace(result.statistics, verdict=verdict))


def _points(curves: Curves, constant: list[int], classes: int) -> Points:
    """The paper's points are of accuracy, so regression has only the layer of its peak."""
    if classes:
        return depth_points(curves.accuracy, constant, classes)
    layer = highest(curves.r2)
    peak = None if layer is None else Point(layer, layer / len(curves.r2), None)
    return Points(None, None, peak, None, None)


def _repeats(result: RunRecord, plan: Plan, others: Sequence[Scores]) -> Repeats:
    seeds = split_seeds(plan.settings)
    points = [result.concept_depth]
    curves = [result.metric_curve]
    for seed, scores in zip(seeds[1:], others, strict=True):
        own = plan.task.curves(scores.logits, scores.labels)
        points.append(metric_curve(scores, own, result.metric, seed).concept_depth())
        curves.append(own[result.metric])
    return Repeats(seeds, [point.layer if point else None for point in points], curves)


def _versions() -> dict[str, str]:
    versions = {"cd_lightning": VERSION, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def _exported(tensors: dict[str, Tensor], settings: Settings) -> bytes:
    """probes.safetensors. Its metadata is one entry, since several come in a random order."""
    about = {"format": 1, "probe": settings.probe, "classes": settings.classes}
    about |= values(settings, Tag.STATES)
    about |= {"targets": settings.label_columns} if settings.is_regression else {}
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"cd_lightning": json.dumps(about)})


def _projection(loader: StateLoader) -> Projection:
    rows = sample(loader.plan.split.test, projection.ROWS, loader.plan.settings.seed)
    with threadpool_limits(1, "blas"):  # Its threads would fight with torch's.
        points = [projection.principal_components(each) for each in loader.by_layer(rows)]
    labels = [row.label[0] if isinstance(row.label, tuple) else row.label for row in rows]
    return Projection([row.id for row in rows], labels, np.array(points))


def _transfer(met: Overlap, trained: CheckpointInfo, result: RunRecord) -> Transfer:
    return Transfer(
        trained_on=trained.settings.dataset,
        seen_prompts=met.prompts,
        seen_groups=met.groups,
        n_unseen=len(met.unseen),
        unseen=result.curves,
        unseen_depth=result.concept_depth,
        unseen_chance=result.metric_chance,
    )
