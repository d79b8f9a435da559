"""A run's one answer: its metric, and the concept depth on that metric's curve."""

from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch

from cd_lightning.analysis.bands import class_curves, number_curves
from cd_lightning.analysis.by_class import class_scores
from cd_lightning.analysis.curve import MetricCurve
from cd_lightning.analysis.significance import Units
from cd_lightning.base.records import Curves
from cd_lightning.config.errors import InputError
from cd_lightning.probes.logits import log_odds, predictions
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.scores import Scores

Run = TypeVar("Run", bound=RunRecord)


def resampled_curves(
    scores: Scores, curves: Curves, seed: int, units: Units | None = None
) -> dict[str, MetricCurve]:
    """These curves of the scores, with their resamples. One seed gives the same resamples."""
    units, labels = units or Units(scores.units.numpy()), scores.labels.numpy()
    if scores.is_regression:
        return number_curves(curves, scores.logits.numpy(), labels.T, units, seed)
    guesses = predictions(scores.logits).numpy()
    odds = log_odds(scores.logits).numpy()
    return class_curves(curves, guesses, odds, labels, units, seed)


def metric_curve(
    scores: Scores, curves: Curves, metric: str, seed: int, units: Units | None = None
) -> MetricCurve:
    return resampled_curves(scores, Curves({metric: curves[metric]}), seed, units)[metric]


def with_headline(
    run: Run, scores: Scores, metric: str, all_curves: bool = False
) -> tuple[Run, dict[str, MetricCurve]]:
    """The run with its concept depth, rise and classes' scores, and the resampled curves."""
    wanted = run.curves if all_curves else Curves({metric: run.curves[metric]})
    curves = resampled_curves(scores, wanted, run.settings.seed)
    curve = curves[metric]
    point = curve.concept_depth()
    if point and not run.settings.statistics:
        point = replace(point, interval=None, share=None)
    run = replace(
        run, metric=metric, metric_chance=curve.chance, concept_depth=point, rise=curve.rise()
    )
    if not scores.is_regression:
        guesses = predictions(scores.logits).numpy()
        odds = log_odds(scores.logits).numpy()
        by_class = class_scores(guesses, odds, scores.labels.numpy(), run.headline_layer)
        run = replace(run, by_class=by_class)
    return run, curves


def stored_scores(run: RunRecord) -> Scores:
    """The run's test_scores.csv, if that still gives its curve."""
    is_regression, scores = run.settings.is_regression, None
    with suppress(ValueError, RuntimeError):
        if run.scored.count(b"\n") > 1:
            scores = Scores.from_csv(run.scored, run.n_layers, is_regression)
    if scores is not None and len(scores.ids) == run.n_test:
        if is_regression:
            name = "mae"
            found = (scores.logits - scores.labels.T).abs().mean((1, 2))
        else:
            name = "accuracy"
            found = (predictions(scores.logits) == scores.labels).double().mean(1)
        if torch.allclose(found, found.new_tensor(run.curves[name]), 1e-9, 0):
            return scores
    raise InputError(f"The test_scores.csv of {run.folder} is missing or changed. Run it again.")
