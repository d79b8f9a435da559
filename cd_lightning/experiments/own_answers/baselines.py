"""What a probe of right and wrong must beat: the LLM's confidence, and the reference alone."""

from dataclasses import replace

import numpy as np

from cd_lightning.config.settings import ClassWeight
from cd_lightning.data.examples import Example
from cd_lightning.experiments.own_answers.graded import OwnAnswers
from cd_lightning.experiments.own_answers.grading.statements import final_answer
from cd_lightning.experiments.own_answers.record import (
    CONFIDENCE,
    REFERENCE,
    RESPONSES,
    ResponseSummary,
)
from cd_lightning.experiments.own_answers.regraded import GRADES
from cd_lightning.runs.assessment import Evidence
from cd_lightning.runs.baselines import held_out_scores, pooled, with_baseline
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.baselines import Document
from cd_lightning.stats.metrics import measure
from cd_lightning.stats.scores import Scores


def with_answers(run: RunRecord, evidence: Evidence) -> RunRecord:
    """The record with the responses, and with the probes' tests against both baselines."""
    plan = evidence.plan
    answers: OwnAnswers = plan.extras[ResponseSummary.key]
    table = answers.as_csv(replace(plan.split, train=plan.train_rows))
    confidence = _confidence_scores(plan, answers)
    # The test rows choose the sign, which can only favour the baseline.
    is_reversed = bool(measure(confidence, ["auc"])["auc"].array[0] < 0.5)
    if is_reversed:
        confidence = replace(confidence, outputs=-confidence.outputs)
    summary = replace(answers.summary, is_confidence_reversed=is_reversed)
    run = replace(run, files=run.files | {RESPONSES: table}).with_part(summary)
    if plan.train_rows:
        of_reference = _reference_scores(plan, run.settings.class_weight)
        run = with_baseline(run, REFERENCE, of_reference, evidence.curves)
    return with_baseline(run, CONFIDENCE, confidence, evidence.curves)


def _confidence_scores(plan: Plan, answers: OwnAnswers) -> Scores:
    """The confidence itself, which is fitted to nothing: more of it speaks for a right answer."""
    test = plan.split.test
    confidences = np.array([[answers.responses[row.id].confidence for row in test]])
    is_of_right = answers.rows.classes[1] == GRADES[1]
    return pooled(plan, [([], test)], [confidences if is_of_right else -confidences])


def _reference_scores(plan: Plan, class_weight: ClassWeight | None) -> Scores:
    """The text baseline's model on the references, which learns which answers are easy."""

    def outputs(train: list[Example], test: list[Example]) -> Array:
        known = list(map(_document, train))
        new = list(map(_document, test))
        labels = plan.labels_of(train)
        own = plan.task.text_outputs(known, labels, [Document(""), *new], class_weight)
        # A new reference gets 0 in every fold, or the folds' intercepts would rank such rows.
        return own[:, 1:] - own[:, :1]

    return held_out_scores(plan, outputs)


def _document(row: Example) -> Document:
    return Document("\n".join(map(final_answer, row.references)))
