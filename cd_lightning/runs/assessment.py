"""From the test rows' scores to a run's result."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from cd_lightning.config.fields import Tag, settings_from, values
from cd_lightning.config.settings import Settings
from cd_lightning.data.split import sample, shuffled_labels
from cd_lightning.runs.baselines import column_scores, constant_score, text_scores, with_baseline
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.conclusion import with_whole_answer
from cd_lightning.runs.fitting import ScoredProbes
from cd_lightning.runs.parts import column_baseline
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.record import (
    PROBES,
    PROJECTION,
    SCORES,
    ByName,
    RunRecord,
    Significance,
    Transfer,
    part_kinds,
)
from cd_lightning.runs.scores import Projection, principal_components, scores_as_csv
from cd_lightning.runs.settings import extended
from cd_lightning.runs.states import StateLoader
from cd_lightning.stats import depth
from cd_lightning.stats.arrays import as_list
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import measure, measure_and_resample, with_resamples
from cd_lightning.stats.points import constant_layers
from cd_lightning.stats.scores import Scores
from cd_lightning.stats.tested_points import with_intervals
from cd_lightning.stats.verdict import verdict
from cd_lightning.stats.warnings import TestRows, curve_warnings, training_warnings
from cd_lightning.tasks import task_for

PROJECTED_ROWS = 300  # As many as a scatter plot can show.


@dataclass(frozen=True)
class Evidence:
    """All that a part of a run's record can be made from.

    Attributes:
        states: This rank's share of the rows, with their states.
        further_states: In `fit`, the same for the experiments' further reads, by name.
        curves: The probes' curves with their resamples: the headline, and with statistics all.
        callbacks: The Trainer's, among which an experiment finds its own.
    """

    states: StateLoader
    further_states: Mapping[str, StateLoader]
    probes: ScoredProbes
    curves: Mapping[str, Curve]
    callbacks: Sequence[object]

    @property
    def plan(self) -> Plan:
        return self.states.plan


def assess(
    states: StateLoader,
    further_states: Mapping[str, StateLoader],
    probes: ScoredProbes,
    callbacks: Sequence[object],
) -> RunRecord:
    """The run's record, with its statistics if they are wanted. All ranks must call it together."""
    plan = states.plan
    scores = probes.scores
    run = _plain_record(states, probes)
    wanted = run.task.metrics if run.settings.statistics else [run.metric]
    curves = with_resamples([probes.curves[name] for name in wanted], scores, run.settings.seed)
    run = run.with_headline(curves[run.metric], scores)
    if run.settings.statistics:
        run = _with_statistics(run.with_curves(curves.values()), plan, scores, curves)
    if plan.settings.baseline_column:
        of_column = column_scores(plan, run.settings.class_weight)
        run = with_baseline(run, column_baseline(run.settings), of_column, curves)
    evidence = Evidence(states, further_states, probes, curves, callbacks)
    for kind in part_kinds():
        run = kind.added_to(run, evidence)
    return with_whole_answer(run)


def _plain_record(loader: StateLoader, probes: ScoredProbes) -> RunRecord:
    """The parts of a run's record that need no resamples."""
    plan = loader.plan
    task = plan.task
    trained = probes.info
    scores = probes.scores
    asked = values(probes.settings, Tag.PORTABLE) | {"optimizer": trained.settings.optimizer}
    settings = settings_from(extended(Settings), trained.settings, plan.settings, **asked)
    metric = _metric(plan, settings, trained)
    curves = probes.curves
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
        baselines=ByName(majority=majority),
        state_scale=trained.state_scale,
        extraction=loader.coverage.extraction,
        training=trained.outcome,
        warnings=[
            *loader.notices,
            *probes.notices,
            *training_warnings(trained.outcome.converged, constant),
            *task.label_warnings(counts, scores.labels, majority or 0, metric, is_weighted),
        ],
        provenance=loader.provenance(),
        probes_sha256=hashlib.sha256(probes_file).hexdigest(),
        files={
            SCORES: scores_as_csv(scores, task),
            PROJECTION: _projection(loader).to_csv(),
            PROBES: probes_file,
        },
        n_parameters=plan.source.n_parameters(),
        predict_layer=trained.default_layer,
    )


def _metric(plan: Plan, settings: Settings, trained: CheckpointInfo) -> str:
    """The name of the headline's curve. On the run's own rows, auto means what it did in `fit`."""
    if trained.metric and settings.metric == trained.settings.metric and not _is_transfer(plan):
        return trained.metric
    return plan.metric(settings)


def _probes_file(tensors: dict[str, Tensor], settings: Settings) -> bytes:
    """probes.safetensors. Its metadata is one entry, since several come in a random order."""
    about: dict[str, object] = {"format": 1, "probe": settings.probe, "classes": settings.classes}
    about |= values(settings, Tag.STATES)
    about |= task_for(settings).about_outputs
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"cd_lightning": json.dumps(about)})


def _projection(loader: StateLoader) -> Projection:
    plan = loader.plan
    rows = sample(plan.split.test, PROJECTED_ROWS, plan.settings.seed)
    with threadpool_limits(1, "blas"):  # Its threads would fight with torch's.
        points = [principal_components(each) for each in loader.by_layer(rows)]
    labels = plan.task.label_columns(plan.labels_of(rows))[0]
    return Projection([row.id for row in rows], labels, np.array(points))


def _with_statistics(
    run: RunRecord, plan: Plan, scores: Scores, curves: Mapping[str, Curve]
) -> RunRecord:
    """The record with its statistics. `curves` are all of its metrics, with their resamples."""
    task = run.task
    curve = curves[run.metric]
    plain = curves[task.plain_metric]
    text_curves = _text_curves(run, plan)
    text = text_curves.get(run.metric)
    plain_text = text_curves.get(task.plain_metric)
    points, resampled_points = task.tested_points(plain, constant_layers(run.state_scale))
    shares = {"concept_depth": depth.share_with_depth(curve)}
    if resampled_points:
        points, of_points = with_intervals(points, resampled_points)
        shares |= of_points
    targets = len(run.settings.label_columns)
    significance = Significance(
        verdict=verdict(curve, curves[task.ranking_metric], _is_transfer(plan), text, targets),
        significant_rise=depth.significant_rise(curve),
        chance=plain.chance,
        n_units=len(curve.bootstrap.units),
        point_shares=shares,
        variance_factor=curve.bootstrap.variance_factor,
    )
    if text is not None and plain_text is not None:
        of_text = {"text": plain_text.values[0], "text_score": text.values[0]}
        beats = {"text": depth.first_to_beat(curve, text)}
        run = replace(run, baselines=ByName(run.baselines | of_text), beats=beats)
    all_tested = bool(_is_transfer(plan) or run.settings.folds)
    warnings = [
        *run.warnings,
        *task.chance_warnings(plain, plain_text, _kind_of_test(plan)),
        *curve_warnings(curve, text, all_tested),
    ]
    run = run.with_curves(_control_curves(run, plan, scores))
    return replace(run, significance=significance, points=points, warnings=warnings)


def _text_curves(run: RunRecord, plan: Plan) -> dict[str, Curve]:
    """The bag of words as curves of one layer, or none if the training texts are not at hand."""
    if not (plan.train_rows and plan.context.in_memory.has_texts):
        return {}
    scores = text_scores(plan, run.settings.class_weight)
    return measure_and_resample(scores, {run.metric, run.task.plain_metric}, run.settings.seed)


def _control_curves(run: RunRecord, plan: Plan, scores: Scores) -> list[Curve]:
    """The scores of the probes for shuffled labels, and the real probes' lead over them."""
    # Another dataset's words have other random labels than those that the control has learned.
    # And after folds, the control would have only the few rows that its fold held out.
    is_unfit = _is_transfer(plan) and (plan.split.test[0].word or plan.split.folds)
    if scores.control is None or is_unfit:
        return []
    plain = run.task.plain_metric
    shuffled = shuffled_labels(plan.split.test_parts(), run.settings.seed)
    labels = run.task.array([shuffled[row] for row in scores.control.ids])
    control = measure(Scores.of(scores.control.outputs, labels), {run.metric, plain})
    curves = [replace(control[run.metric], name="control_score")]
    if "accuracy" in control:
        curves.append(replace(control["accuracy"], name="control_accuracy"))
    if None not in control[plain].values:
        curves.append(Curve("selectivity", as_list(run.curves[plain].array - control[plain].array)))
    return curves


def _kind_of_test(plan: Plan) -> TestRows:
    if _is_transfer(plan):
        return "transfer"
    return "by group" if plan.settings.group_column else "by row"


def _is_transfer(plan: Plan) -> bool:
    """Whether the probes were trained on another dataset."""
    return Transfer.key in plan.extras
