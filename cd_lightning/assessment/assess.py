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
from cd_lightning.analysis.depth import concept_depth
from cd_lightning.analysis.metrics import measure_and_resample
from cd_lightning.analysis.points import constant_layers
from cd_lightning.analysis.scores import Scores
from cd_lightning.analysis.warnings import training_warnings
from cd_lightning.assessment.baselines import constant_score
from cd_lightning.assessment.score_baselines import with_score_baselines
from cd_lightning.assessment.scoring import ScoredProbes
from cd_lightning.assessment.statistics import with_statistics
from cd_lightning.config import VERSION
from cd_lightning.config.fields import Tag, settings_from, values
from cd_lightning.config.settings import Settings
from cd_lightning.data.overlap import Overlap
from cd_lightning.data.split import sample
from cd_lightning.planning.loader import StateLoader
from cd_lightning.planning.plan import Plan
from cd_lightning.planning.planner import split_seeds
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.projection import Projection
from cd_lightning.runs.record import (
    Baselines,
    Provenance,
    Repeats,
    RunRecord,
    Transfer,
    ValuesByName,
)
from cd_lightning.runs.scores import scores_as_csv
from cd_lightning.tasks import task_for

_LIBRARIES = ("torch", "transformers", "tokenizers", "lightning", "bitsandbytes", "scikit-learn")


def assess(loader: StateLoader, probes: ScoredProbes) -> RunRecord:
    """The run's record, with its statistics if they are wanted. All ranks must call it together."""
    plan = loader.plan
    scores = probes.scores
    run = _plain_record(loader, probes)
    wanted = run.task.metrics if run.settings.statistics else [run.metric]
    curves = measure_and_resample(scores, wanted, run.settings.seed)
    run = run.with_headline(curves[run.metric], scores)
    if plan.overlap:
        run = replace(run, transfer=_transfer(plan.overlap, probes.info, run))
    if probes.repeats:
        run = replace(run, repeats=_repeats(run, probes.repeats))
    if run.settings.statistics:
        run = with_statistics(run.with_curves(curves.values()), plan, scores, curves)
    if (answers := plan.own_answers) is not None:
        split = replace(plan.split, train=plan.train_rows)
        run = replace(run, responses=answers.summary, responses_csv=answers.as_csv(split))
    return with_score_baselines(run, plan, curves)


def _plain_record(loader: StateLoader, probes: ScoredProbes) -> RunRecord:
    """The parts of a run's record that need no resamples."""
    plan = loader.plan
    task = plan.task
    trained = probes.info
    scores = probes.scores
    asked = values(probes.settings, Tag.PORTABLE) | {"optimizer": trained.settings.optimizer}
    settings = settings_from(Settings, trained.settings, plan.settings, **asked)
    metric = _metric(plan, settings, trained)
    curves = task.curves(scores)
    constant = constant_layers(trained.state_scale)
    majority = constant_score(plan, trained)
    is_weighted = settings.class_weight is not None
    counts = plan.rows.class_counts
    probes_file = _probes_file(probes.weights, trained.settings)
    return RunRecord(
        settings=settings,
        data=plan.rows,
        n_train=trained.n_train or sum(trained.class_counts),
        n_test=len(scores.ids),
        n_truncated=plan.n_truncated,
        metric=metric,
        curves=curves,
        points=task.points(curves[task.plain_metric], constant),
        baselines=Baselines(majority),
        state_scale=trained.state_scale,
        extraction=loader.coverage.extraction,
        training=trained.outcome,
        warnings=[
            *loader.notices,
            *probes.notices,
            *training_warnings(trained.outcome.converged, constant),
            *task.label_warnings(counts, scores.labels, majority or 0, metric, is_weighted),
        ],
        provenance=Provenance(library_versions(), loader.ranks(), plan.fingerprints),
        probes_file=probes_file,
        probes_sha256=hashlib.sha256(probes_file).hexdigest(),
        scores_csv=scores_as_csv(scores, task),
        projection_csv=_projection(loader).to_csv(),
        n_parameters=plan.source.n_parameters(),
        predict_layer=trained.default_layer,
    )


def _metric(plan: Plan, settings: Settings, trained: CheckpointInfo) -> str:
    """The name of the headline's curve. On the run's own rows, auto means what it did in `fit`."""
    if trained.metric and settings.metric == trained.settings.metric and plan.overlap is None:
        return trained.metric
    return plan.metric(settings)


def _repeats(run: RunRecord, others: Sequence[Scores]) -> Repeats:
    seeds = split_seeds(run.settings)
    points = [run.concept_depth]
    scores = [run.headline.values]
    for seed, own in zip(seeds[1:], others, strict=True):
        curve = measure_and_resample(own, [run.metric], seed)[run.metric]
        points.append(concept_depth(curve))
        scores.append(curve.values)
    return Repeats(seeds, [point.layer if point else None for point in points], scores)


def library_versions() -> dict[str, str]:
    versions = {"cd_lightning": VERSION, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions


def _probes_file(tensors: dict[str, Tensor], settings: Settings) -> bytes:
    """probes.safetensors. Its metadata is one entry, since several come in a random order."""
    about: dict[str, object] = {"format": 1, "probe": settings.probe, "classes": settings.classes}
    about |= values(settings, Tag.STATES)
    about |= task_for(settings).about_outputs
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"cd_lightning": json.dumps(about)})


def _projection(loader: StateLoader) -> Projection:
    rows = sample(loader.plan.split.test, projection.ROWS, loader.plan.settings.seed)
    with threadpool_limits(1, "blas"):  # Its threads would fight with torch's.
        points = [projection.principal_components(each) for each in loader.by_layer(rows)]
    task = loader.plan.task
    labels = task.label_columns(task.array([row.label for row in rows]))[0]
    return Projection([row.id for row in rows], labels, np.array(points))


def _transfer(met: Overlap, trained: CheckpointInfo, result: RunRecord) -> Transfer:
    return Transfer(
        trained_on=trained.settings.dataset,
        seen_prompts=met.prompts,
        seen_groups=met.groups,
        n_unseen=len(met.unseen),
        unseen=ValuesByName({name: each.values for name, each in result.metrics.items()}),
        unseen_depth=result.concept_depth,
        unseen_chance=result.metric_chance,
    )
