"""What the test rows give away without the LLM: by the commonest answer, and by their words."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cd_lightning.analysis.significance import Array
from cd_lightning.config.settings import ClassWeight
from cd_lightning.data.examples import Example
from cd_lightning.data.split import Split, unit_numbers
from cd_lightning.llm.token_ids import shared_length
from cd_lightning.probes.tasks import class_weights
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.scores import Scores

if TYPE_CHECKING:
    from cd_lightning.analysis.text_baseline import Document

Round = tuple[list[Example], list[Example]]
"""The rows that one model trains on, and those that it is tested on."""


def majority_score(plan: Plan, trained: CheckpointInfo, scores: Scores) -> float | None:
    """The accuracy of training's commonest label, or in regression the R² of its mean."""
    task = plan.task
    answers = dict[int, object]()
    for train, test in rounds_of(plan.train_rows, plan.split):
        labels = task.tensor([row.label for row in train])
        if scores.is_regression:
            answer: object = tuple(labels.mean(0).tolist() if train else trained.target_means)
        else:
            answer = int(np.argmax(labels.bincount().tolist() if train else trained.class_counts))
        answers |= {row.id: answer for row in test}
    guessed = task.tensor([answers[each] for each in scores.ids])
    if scores.is_regression:
        score: float | None = task.curves(guessed.T[None], scores.labels).r2[0]
        return score
    return int((guessed == scores.labels).sum()) / len(guessed)


def text_scores(plan: Plan, class_weight: ClassWeight | None, rounds: Sequence[Round]) -> Scores:
    """The text baseline as one layer's scores, for the test rows of all rounds."""
    from cd_lightning.analysis.text_baseline import text_logits, text_predictions  # Slow to import.

    task, logits = plan.task, []
    for train, test in rounds:
        labels = task.tensor([row.label for row in train])
        if plan.settings.is_regression:
            weights = None
        else:
            weights = class_weights(class_weight, task.classes, labels.bincount())
        if test[0].word is not None:
            logits.append(_by_word(plan, train, labels, weights, test))
            continue
        known, new = _documents(plan, train, test)
        if weights is None:
            logits.append(text_predictions(known, labels.numpy(), new))
        else:
            logits.append(text_logits(known, labels.tolist(), weights.tolist(), new))
    tested = [row for _, test in rounds for row in test]
    order = np.argsort([row.id for row in tested])
    rows = [tested[at] for at in order]
    units = unit_numbers(rows, plan.prompts)
    return Scores(
        ids=[row.id for row in rows],
        labels=task.tensor([row.label for row in rows]),
        units=torch.tensor([units[row.id] for row in rows]),
        logits=torch.from_numpy(np.concatenate(logits, axis=1)[None, :, order]),
    )


def rounds_of(train_rows: Sequence[Example], split: Split) -> list[Round]:
    """The training and the test rows of each fold, or of the one split."""
    rounds = []
    for test in split.test_parts():
        tested = {row.id for row in test}
        rounds.append(([row for row in train_rows if row.id not in tested], test))
    return rounds


def _documents(plan: Plan, *parts: Sequence[Example]) -> list[list["Document"]]:
    """Each part's texts as the LLM got them, maybe cut, and their tokens less the template's."""
    from cd_lightning.analysis.text_baseline import Document

    prompts = [plan.tokens.get(row.id, ()) for rows in parts for row in rows]
    start = shared_length(min(prompts), max(prompts))
    backwards = [each[start:][::-1] for each in prompts]
    end = shared_length(min(backwards), max(backwards))

    def document(row: Example) -> Document:
        tokens = plan.tokens.get(row.id, ())
        return Document(plan.changed_texts.get(row.id, row.text), tokens[start : len(tokens) - end])

    return [list(map(document, rows)) for rows in parts]


def _by_word(
    plan: Plan, train: list[Example], labels: Tensor, weights: Tensor | None, test: list[Example]
) -> Array:
    """Each word's commonest training label, or its mean: [outputs, test rows].

    A new word gets that of the words which end in the same token, or else of all words.
    """
    values = labels if weights is None else one_hot(labels, len(weights)) * weights

    def clues(row: Example) -> tuple[Hashable, ...]:
        return None, plan.tokens.get(row.id, ())[-1:], row.word

    guesses = torch.zeros(len(test), values.shape[1], dtype=torch.float64)
    for level in range(3):
        numbers: dict[Hashable, int] = {}
        kinds = torch.tensor([numbers.setdefault(clues(row)[level], len(numbers)) for row in train])
        sums = values.new_zeros(len(numbers) + 1, values.shape[1]).index_add(0, kinds, values)
        counts = kinds.bincount(minlength=len(sums))[:, None].double()
        own = [numbers.get(clues(row)[level], -1) for row in test]
        # The vaguer clue counts for a trifle, which breaks ties and answers where this one cannot.
        trifle = 1e-6 if level else 0
        guesses = (sums[own] + trifle * guesses) / (counts[own] + trifle)
    if weights is None:
        return guesses.T.numpy()
    return guesses.T.log().diff(n=len(weights) - plan.task.outputs, dim=0).numpy()
