"""What the test rows give away without the LLM: by the commonest label, their words or a score."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import NONE, ClassWeight, ProbeSettings
from cd_lightning.data.examples import Example
from cd_lightning.data.split import USUAL_FOLDS, Split, fold_numbers, unit_numbers
from cd_lightning.llm.token_ids import TokenIds, shared_length
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.parts import Baseline
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.record import ByName, RunRecord
from cd_lightning.stats.arrays import Array
from cd_lightning.stats.bootstrap import FOLDS_VARIANCE, Units
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.depth import first_to_beat
from cd_lightning.stats.metrics import METRICS, measure, measure_and_resample
from cd_lightning.stats.scores import Scores
from cd_lightning.tasks.task import LabelSummary

if TYPE_CHECKING:
    from cd_lightning.stats.baselines import Document

Round = tuple[list[Example], list[Example]]
"""The rows that one model trains on, and those that it is tested on."""

CERTAIN = NormalDist().inv_cdf(0.999) * FOLDS_VARIANCE**0.5  # One false alarm in 1,000 runs.
TIE_BREAKER = 1e-6  # The weight of a vaguer clue beside one row that has the exact word.


def constant_score(plan: Plan, trained: CheckpointInfo) -> float | None:
    """The plain metric of an answer that ignores the prompt, such as the commonest label."""
    task = plan.task

    def outputs(train: list[Example], test: list[Example]) -> Array:
        summary = LabelSummary(trained.class_counts, trained.target_means)
        if train:
            summary = task.summarize(plan.labels_of(train))
        return task.constant_outputs(summary)[:, None].repeat(len(test), axis=1)

    scores = held_out_scores(plan, outputs)
    return measure(scores, [task.plain_metric])[task.plain_metric].values[0]


def text_scores(plan: Plan, class_weight: ClassWeight | None) -> Scores:
    """The text baseline as one layer's scores. It is fitted once for a plan and its weights."""
    known = plan.text_scores
    if repr(class_weight) not in known:
        outputs = partial(_text_outputs, plan, class_weight=class_weight)
        known[repr(class_weight)] = held_out_scores(plan, outputs)
    return known[repr(class_weight)]


def check_twins(plan: Plan) -> None:
    """Refuses a split by row that puts twins, like texts with opposite labels, on both sides.

    Whatever learns from one twin then gets the other wrong, and the curve sinks below its true
    height. A bag of words shows that before the LLM runs. The user's own split or groups stand.
    """
    settings = plan.settings
    is_settled = settings.group_column or settings.split_column
    if is_settled or plan.given.group_column in NONE:
        return
    metric = plan.task.twins_metric
    if metric is None or not plan.context.in_memory.has_texts:
        return
    score, chance, error = _words_alone(plan, metric)
    if score < chance and not plan.split.folds:
        # All rows tell a fault from bad luck far better than the test rows alone.
        rows = [*plan.split.train, *plan.split.test]
        with suppress(InputError):  # A label may have too few rows for folds.
            folds = fold_numbers(rows, USUAL_FOLDS, settings.seed, plan.prompts, "")
            in_folds = replace(plan, split=Split(rows, rows, folds), train_rows=rows)
            score, chance, error = _words_alone(in_folds, metric)
    if chance - score >= CERTAIN * error:
        raise InputError(
            f"Split by row, a bag of words scores {score:.2f} on {settings.dataset}, far below "
            f"chance ({chance:.2f}). So similar texts with opposite labels lie on both sides "
            "of the split, and would drag the curve down. Name the column that twins share as "
            "--data.group_column, or pass --data.group_column none to split by row all the same."
        )


def with_baseline(
    run: RunRecord, baseline: Baseline, scores: Scores, curves: Mapping[str, Curve]
) -> RunRecord:
    """The record with a baseline's score, and with its statistics a paired test against that.

    `scores` are the baseline's, as one layer. `curves` are the probes', with their resamples.
    """
    ranking = run.task.ranking_metric
    measured = measure(scores, {ranking, run.metric})
    found = {baseline.name: measured[ranking].values[0]}
    if baseline.is_in_metric:
        found[f"{baseline.name}_score"] = measured[run.metric].values[0]
    run = replace(run, baselines=ByName(run.baselines | found))
    metric = run.metric if baseline.is_in_metric else ranking
    if not run.settings.statistics or measured[metric].top is None:
        return run
    own = measure_and_resample(scores, [metric], run.settings.seed)[metric]
    return replace(run, beats=run.beats | {baseline.name: first_to_beat(curves[metric], own)})


def column_scores(plan: Plan, class_weight: ClassWeight | None) -> Scores:
    """A model of the user's score alone, so that neither its sign nor its scale matters.

    Without training rows it is fitted to the test rows, which can only favour the baseline.
    """
    test = plan.split.test
    train = plan.train_rows or test
    known = np.array([row.baseline for row in train], dtype=float)
    new = np.array([row.baseline for row in test], dtype=float)
    labels = plan.labels_of(train)
    return pooled(
        plan, [(train, test)], [plan.task.score_outputs(known, labels, new, class_weight)]
    )


def held_out_scores(plan: Plan, outputs: Callable[[list[Example], list[Example]], Array]) -> Scores:
    """A baseline's scores in each fold, or in the one split.

    `outputs` fits it to some training rows, and answers their test rows: [outputs, test rows].
    """
    rounds = []
    for test in plan.split.test_parts():
        tested = {row.id for row in test}
        rounds.append(([row for row in plan.train_rows if row.id not in tested], test))
    return pooled(plan, rounds, [outputs(train, test) for train, test in rounds])


def pooled(plan: Plan, rounds: Sequence[Round], outputs: list[Array]) -> Scores:
    """All rounds' outputs, each [outputs, its test rows], as one layer's scores in the ids' order.

    The units are numbered as the probes' are, so that one seed gives both the same resamples.
    """
    tested = [row for _, test in rounds for row in test]
    order = np.argsort([row.id for row in tested])
    rows = [tested[at] for at in order]
    units = unit_numbers(plan.split.test, plan.prompts)
    return Scores(
        ids=[row.id for row in rows],
        labels=plan.labels_of(rows),
        units=np.array([units[row.id] for row in rows]),
        outputs=np.concatenate(outputs, axis=1)[None, :, order],
        in_folds=bool(plan.split.folds),
    )


def _words_alone(plan: Plan, metric: str) -> tuple[float, float, float]:
    """The text baseline's score, its chance level, and its standard error at chance."""
    scores = text_scores(plan, plan.resolved(ProbeSettings()).class_weight)
    curve = measure(scores, [metric])[metric]
    least_error = METRICS[metric].least_error
    assert least_error is not None
    return curve.array[0], curve.level, float(np.max(least_error(scores, Units(scores.units))))


def _text_outputs(
    plan: Plan, train: list[Example], test: list[Example], class_weight: ClassWeight | None
) -> Array:
    labels = plan.labels_of(train)
    if test[0].word is not None:
        return plan.task.lookup_outputs(
            labels, class_weight, partial(_mean_by_word, plan, train, test)
        )
    known, new = _documents(plan, train, test)
    return plan.task.text_outputs(known, labels, new, class_weight)


def _own_tokens(plan: Plan, row: Example) -> TokenIds:
    """The tokens of a row's prompt, or of its word. There are none without an LLM."""
    if (prompt := plan.tokenized.get(row.id)) is None:
        return ()
    if row.word is not None and prompt.span is not None:
        return prompt.ids[prompt.span.start : prompt.span.stop]
    return prompt.ids


def _documents(plan: Plan, *parts: Sequence[Example]) -> list[list["Document"]]:
    """Each part's rows as documents: the text that the LLM got, and its tokens.

    The tokens that all prompts begin or end with are the template's, and are left out.
    """
    from cd_lightning.stats.baselines import Document  # Slow to import.

    prompts = [_own_tokens(plan, row) for rows in parts for row in rows]
    start = shared_length(min(prompts), max(prompts))
    backwards = [each[start:][::-1] for each in prompts]
    end = shared_length(min(backwards), max(backwards))

    def document(row: Example) -> Document:
        tokens = _own_tokens(plan, row)
        texts = plan.tokenized[row.id].texts if plan.tokenized else row.texts
        return Document("\n".join(texts), tokens[start : len(tokens) - end])

    return [list(map(document, rows)) for rows in parts]


def _mean_by_word(plan: Plan, train: list[Example], test: list[Example], values: Array) -> Array:
    """For each test row, the mean of its word's training `values`: [rows, any] -> [test rows, any].

    A new word gets that of the words which end in the same token, or else of all words.
    """

    def clues(row: Example) -> tuple[Hashable, ...]:
        """A row's clues, from the vaguest to the most exact: none, its last token, its word."""
        return None, _own_tokens(plan, row)[-1:], row.word

    means = np.zeros((len(test), values.shape[1]))
    for level in range(3):
        numbers: dict[Hashable, int] = {}
        kinds = [numbers.setdefault(clues(row)[level], len(numbers)) for row in train]
        sums = np.zeros((len(numbers) + 1, values.shape[1]))  # The last is for an unknown clue.
        np.add.at(sums, kinds, values)
        counts = np.bincount(kinds, minlength=len(sums))[:, None]
        own = [numbers.get(clues(row)[level], -1) for row in test]
        vaguer = TIE_BREAKER if level else 0
        means = (sums[own] + vaguer * means) / (counts[own] + vaguer)
    return means
