"""Adds to a result its intervals, its tested points, its controls and its verdict."""

from collections.abc import Mapping
from dataclasses import replace

from cd_lightning.analysis.bands import band
from cd_lightning.analysis.curve import MetricCurve
from cd_lightning.analysis.depths import PointFinder, with_intervals
from cd_lightning.analysis.points import constant_layers
from cd_lightning.analysis.significance import Units
from cd_lightning.analysis.verdict import verdict
from cd_lightning.analysis.warnings import TestRows, chance_warnings, curve_warnings
from cd_lightning.data.split import shuffled_labels
from cd_lightning.probes.logits import predictions
from cd_lightning.runs.baselines import rounds_of, text_scores
from cd_lightning.runs.headline import metric_curve
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.record import RunRecord, Statistics
from cd_lightning.runs.scores import Scores


def with_statistics(
    result: RunRecord, plan: Plan, scores: Scores, curves: Mapping[str, MetricCurve]
) -> RunRecord:
    task, metric, seed = plan.task, result.metric, result.settings.seed
    curve = curves[metric]
    plain = "r2" if scores.is_regression else "accuracy"
    labels = None if scores.is_regression else scores.labels.numpy()
    bands = {name: band(each, labels) for name, each in curves.items()}
    ranking = curves["spearman" if scores.is_regression else "auc"]
    ceiling = max(bands[metric][curve.peak] or [0])
    baselines, text, text_curve = result.baselines, None, None
    if plan.train_rows and plan.has_texts:
        rounds = rounds_of(plan.train_rows, plan.split)
        text = replace(text_scores(plan, result.settings.class_weight, rounds), units=scores.units)
        own = task.curves(text.logits, text.labels)
        baselines = replace(baselines, text=own[plain][0], text_score=own[metric][0])
        text_curve = metric_curve(text, own, metric, seed)
    statistics = Statistics(
        verdict=verdict(curve, ceiling, ranking, result.transfer is not None, text_curve),
        beats_text=None if text_curve is None else curve.first_to_beat(text_curve),
        significant_rise=curve.significant_rise(),
        chance=task.chance(scores.labels),
        n_units=len(curve.units),
        point_shares={"concept_depth": curve.share()},
        **{f"{name}_interval": each for name, each in bands.items()},  # type: ignore[arg-type]
    )
    # Another dataset's words have other random labels than those that the control has learned.
    if scores.control is not None and not (result.transfer and plan.split.test[0].word):
        shuffled = shuffled_labels(plan.split.test_parts(), seed)
        control = task.curves(scores.control, task.tensor([shuffled[at] for at in scores.ids]))
        pairs = zip(result.curves[plain], control[plain], strict=True)
        statistics = replace(
            statistics,
            control_score=control[metric],
            control_accuracy=control.get("accuracy"),
            selectivity=None if None in control[plain] else [a - b for a, b in pairs],
        )
    result = replace(result, statistics=statistics, baselines=baselines)
    result = result if scores.is_regression else _with_tested_points(result, scores, text)
    # R² has no floor, so the intervals of poor layers are wide however many rows there are.
    judged = [bands[metric][curve.peak]] if scores.is_regression else bands[metric]
    widest = max((high - low for low, high in filter(None, judged)), default=0)
    all_tested = bool(result.transfer or result.settings.folds)
    notices = curve_warnings(curve, text_curve, widest, all_tested)
    return replace(result, warnings=result.warnings + notices)


def _with_tested_points(result: RunRecord, scores: Scores, text: Scores | None) -> RunRecord:
    """The points of accuracy with their intervals, and the two that need tests."""
    labels = scores.labels.numpy()
    units = Units(scores.units.numpy())
    classes = len(result.classes)
    correct = predictions(scores.logits).numpy() == labels
    constant = constant_layers(result.state_scale)
    finder = PointFinder(correct, result.statistics.chance or 0, units, classes, constant)
    points, shares = with_intervals(finder.observed, finder.resampled(result.settings.seed))
    by_words = None if text is None else predictions(text.logits[0]).numpy() == labels
    notices = chance_warnings(finder.hits, by_words, units, classes, _kind_of_test(result))
    shares = {**(result.statistics.point_shares or {}), **shares}
    statistics = replace(result.statistics, point_shares=shares)
    return replace(result, points=points, statistics=statistics, warnings=result.warnings + notices)


def _kind_of_test(result: RunRecord) -> TestRows:
    return (
        "transfer" if result.transfer else "by group" if result.settings.group_column else "by row"
    )
