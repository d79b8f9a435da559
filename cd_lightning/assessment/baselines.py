"""What the test rows give away without the LLM: by the commonest answer, and by their words."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cd_lightning.analysis.arrays import Array
from cd_lightning.analysis.metrics import measure
from cd_lightning.analysis.scores import Scores
from cd_lightning.config.settings import ClassWeight
from cd_lightning.data.examples import Example
from cd_lightning.data.split import Split, unit_numbers
from cd_lightning.llm.token_ids import shared_length
from cd_lightning.planning.plan import Plan
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.tasks.task import LabelSummary

if TYPE_CHECKING:
    from cd_lightning.analysis.text_baseline import Document

Round = tuple[list[Example], list[Example]]
"""The rows that one model trains on, and those that it is tested on."""

TIE_BREAKER = 1e-6  # The weight of a vaguer clue beside one row that has the exact word.


def constant_score(plan: Plan, trained: CheckpointInfo) -> float | None:
    """The plain metric of an answer that ignores the prompt, such as the commonest label."""
    task = plan.task
    rounds = rounds_of(plan.train_rows, plan.split)
    outputs = []
    for train, test in rounds:
        summary = LabelSummary(trained.class_counts, trained.target_means)
        if train:
            summary = task.summarize(task.array([row.label for row in train]))
        outputs.append(task.constant_outputs(summary)[:, None].repeat(len(test), axis=1))
    scores = pooled(plan, rounds, outputs)
    return measure(scores, [task.plain_metric])[task.plain_metric].values[0]


def text_scores(plan: Plan, class_weight: ClassWeight | None, rounds: Sequence[Round]) -> Scores:
    """The text baseline as one layer's scores, for the test rows of all rounds."""
    task = plan.task
    outputs = []
    for train, test in rounds:
        labels = task.array([row.label for row in train])
        if test[0].word is None:
            known, new = _documents(plan, train, test)
            outputs.append(task.text_outputs(known, labels, new, class_weight))
        else:
            look_up = partial(_mean_by_word, plan, train, test)
            outputs.append(task.lookup_outputs(labels, class_weight, look_up))
    return pooled(plan, rounds, outputs)


def rounds_of(train_rows: Sequence[Example], split: Split) -> list[Round]:
    """The training and the test rows of each fold, or of the one split."""
    rounds = []
    for test in split.test_parts():
        tested = {row.id for row in test}
        rounds.append(([row for row in train_rows if row.id not in tested], test))
    return rounds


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
        labels=plan.task.array([row.label for row in rows]),
        units=np.array([units[row.id] for row in rows]),
        outputs=np.concatenate(outputs, axis=1)[None, :, order],
    )


def _documents(plan: Plan, *parts: Sequence[Example]) -> list[list["Document"]]:
    """Each part's rows as documents: the text that the LLM got, and its tokens.

    The tokens that all prompts begin or end with are the template's, and are left out.
    """
    from cd_lightning.analysis.text_baseline import Document  # Slow to import.

    prompts = [plan.tokens.get(row.id, ()) for rows in parts for row in rows]
    start = shared_length(min(prompts), max(prompts))
    backwards = [each[start:][::-1] for each in prompts]
    end = shared_length(min(backwards), max(backwards))

    def document(row: Example) -> Document:
        tokens = plan.tokens.get(row.id, ())
        return Document(plan.changed_texts.get(row.id, row.text), tokens[start : len(tokens) - end])

    return [list(map(document, rows)) for rows in parts]


def _mean_by_word(plan: Plan, train: list[Example], test: list[Example], values: Array) -> Array:
    """For each test row, the mean of its word's training `values`: [rows, any] -> [test rows, any].

    A new word gets that of the words which end in the same token, or else of all words.
    """

    def clues(row: Example) -> tuple[Hashable, ...]:
        """A row's clues, from the vaguest to the most exact: none, its last token, its word."""
        return None, plan.tokens.get(row.id, ())[-1:], row.word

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
