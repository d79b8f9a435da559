"""The baselines beside the words: the LLM's confidence, the reference alone, and a user's score."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cd_lightning.analysis.curve import Curve
from cd_lightning.analysis.depth import first_to_beat
from cd_lightning.analysis.metrics import measure, measure_and_resample
from cd_lightning.analysis.scores import Scores
from cd_lightning.analysis.significance import above_chance
from cd_lightning.analysis.verdict import against_baseline
from cd_lightning.assessment.baselines import pooled, rounds_of
from cd_lightning.config.settings import ClassWeight
from cd_lightning.config.wording import shown
from cd_lightning.data.regraded import GRADES
from cd_lightning.planning.own_answers import OwnAnswers
from cd_lightning.planning.plan import Plan
from cd_lightning.runs.record import RunRecord


@dataclass(frozen=True)
class _Baseline:
    """A baseline's scores of the test rows.

    Attributes:
        key: Its field of `Baselines`.
        words: What the sentence calls it.
        metric: The one in which the probes are tested against it.
        is_always_told: Whether the sentence names it even where it is at chance.
    """

    key: str
    words: str
    scores: Scores
    metric: str
    is_always_told: bool = True


def with_score_baselines(run: RunRecord, plan: Plan, curves: Mapping[str, Curve]) -> RunRecord:
    """The record with these baselines, and with its statistics a paired test against each.

    `curves` are the probes', with their resamples.
    """
    ranking = run.task.ranking_metric
    for baseline in _baselines(run, plan):
        measured = measure(baseline.scores, {ranking, run.metric})
        found: dict[str, Any] = {baseline.key: measured[ranking].values[0]}
        if baseline.key == "column":
            found["column_score"] = measured[run.metric].values[0]
        run = replace(run, baselines=replace(run.baselines, **found))
        if run.settings.statistics and measured[baseline.metric].top is not None:
            run = _with_test(run, baseline, curves[baseline.metric])
    return run


def _with_test(run: RunRecord, baseline: _Baseline, curve: Curve) -> RunRecord:
    own = measure_and_resample(baseline.scores, [curve.name], run.settings.seed)[curve.name]
    found: dict[str, Any] = {f"beats_{baseline.key}": first_to_beat(curve, own)}
    verdict = run.significance.verdict
    if verdict and curve.top is not None and (baseline.is_always_told or above_chance(own)[0]):
        sentence = f"{verdict.sentence} {against_baseline(curve, own, baseline.words)}"
        found["verdict"] = replace(verdict, sentence=sentence)
    return replace(run, significance=replace(run.significance, **found))


def _baselines(run: RunRecord, plan: Plan) -> list[_Baseline]:
    """Those that the run has, in the order in which its sentence names them."""
    ranking = run.task.ranking_metric
    class_weight = run.settings.class_weight
    found = []
    if plan.own_answers and plan.train_rows:
        scores = _reference_scores(plan, class_weight)
        found.append(
            _Baseline("reference", "a guess from the reference alone", scores, ranking, False)
        )
    if column := plan.settings.baseline_column:
        scores = _column_scores(plan, class_weight)
        found.append(_Baseline("column", f'"{shown(column)}"', scores, run.metric))
    if plan.own_answers:
        scores = _confidence_scores(plan, plan.own_answers)
        found.append(_Baseline("confidence", "the model's own confidence", scores, ranking))
    return found


def _confidence_scores(plan: Plan, answers: OwnAnswers) -> Scores:
    """The confidence itself, which is fitted to nothing: more of it speaks for a right answer."""
    test = plan.split.test
    confidences = np.array([[answers.responses[row.id].confidence for row in test]])
    is_of_right = answers.rows.classes[1] == GRADES[1]
    return pooled(plan, [([], test)], [confidences if is_of_right else -confidences])


def _reference_scores(plan: Plan, class_weight: ClassWeight | None) -> Scores:
    """The text baseline's model on the references, which learns which answers are easy."""
    from cd_lightning.analysis.text_baseline import Document  # Slow to import.

    task = plan.task
    rounds = rounds_of(plan.train_rows, plan.split)
    outputs = []
    for train, test in rounds:
        known = [Document("\n".join(row.references)) for row in train]
        new = [Document("\n".join(row.references)) for row in test]
        labels = task.array([row.label for row in train])
        own = task.text_outputs(known, labels, [Document(""), *new], class_weight)
        # A new reference gets 0 in every fold, or the folds' intercepts would rank such rows.
        outputs.append(own[:, 1:] - own[:, :1])
    return pooled(plan, rounds, outputs)


def _column_scores(plan: Plan, class_weight: ClassWeight | None) -> Scores:
    """A model of the user's score alone, so that neither its sign nor its scale matters.

    Without training rows it is fitted to the test rows, which can only favour the baseline.
    """
    test = plan.split.test
    train = plan.train_rows or test
    known = np.array([row.baseline for row in train], dtype=float)
    new = np.array([row.baseline for row in test], dtype=float)
    labels = plan.task.array([row.label for row in train])
    return pooled(
        plan, [(train, test)], [plan.task.score_outputs(known, labels, new, class_weight)]
    )
