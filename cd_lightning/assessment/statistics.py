"""Adds to a run's record its tested points, its controls, the text baseline and its verdict."""

from collections.abc import Mapping
from dataclasses import replace

from cd_lightning.analysis import depth
from cd_lightning.analysis.arrays import as_list
from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.metrics import measure, measure_and_resample
from cd_lightning.analysis.points import constant_layers
from cd_lightning.analysis.scores import Scores
from cd_lightning.analysis.tested_points import with_intervals
from cd_lightning.analysis.verdict import verdict
from cd_lightning.analysis.warnings import TestRows, curve_warnings
from cd_lightning.assessment.baselines import rounds_of, text_scores
from cd_lightning.data.split import shuffled_labels
from cd_lightning.planning.plan import Plan
from cd_lightning.runs.record import RunRecord, Significance


def with_statistics(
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
    significance = Significance(
        verdict=verdict(curve, curves[task.ranking_metric], run.transfer is not None, text),
        beats_text=None if text is None else depth.first_to_beat(curve, text),
        significant_rise=depth.significant_rise(curve),
        chance=plain.chance,
        n_units=len(curve.bootstrap.units),
        point_shares=shares,
    )
    baselines = run.baselines
    if text is not None and plain_text is not None:
        baselines = replace(baselines, text=plain_text.values[0], text_score=text.values[0])
    all_tested = bool(run.transfer or run.settings.folds)
    warnings = [
        *run.warnings,
        *task.chance_warnings(plain, plain_text, _kind_of_test(run)),
        *curve_warnings(curve, text, all_tested),
    ]
    run = run.with_curves(_control_curves(run, plan, scores))
    return replace(
        run, significance=significance, points=points, baselines=baselines, warnings=warnings
    )


def _text_curves(run: RunRecord, plan: Plan) -> dict[str, Curve]:
    """The words alone as curves of one layer, or none if the training texts are not at hand."""
    if not (plan.train_rows and plan.has_texts):
        return {}
    rounds = rounds_of(plan.train_rows, plan.split)
    scores = text_scores(plan, run.settings.class_weight, rounds)
    return measure_and_resample(scores, {run.metric, run.task.plain_metric}, run.settings.seed)


def _control_curves(run: RunRecord, plan: Plan, scores: Scores) -> list[Curve]:
    """The scores of the probes for shuffled labels, and the real probes' lead over them."""
    # Another dataset's words have other random labels than those that the control has learned.
    if scores.control is None or (run.transfer and plan.split.test[0].word):
        return []
    plain = run.task.plain_metric
    shuffled = shuffled_labels(plan.split.test_parts(), run.settings.seed)
    labels = run.task.array([shuffled[row] for row in scores.ids])
    control = measure(Scores.of(scores.control, labels), {run.metric, plain})
    curves = [replace(control[run.metric], name="control_score")]
    if "accuracy" in control:
        curves.append(replace(control["accuracy"], name="control_accuracy"))
    if None not in control[plain].values:
        curves.append(Curve("selectivity", as_list(run.curves[plain].array - control[plain].array)))
    return curves


def _kind_of_test(run: RunRecord) -> TestRows:
    if run.transfer:
        return "transfer"
    return "by group" if run.settings.group_column else "by row"
