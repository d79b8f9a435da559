"""What the test rows give away without the LLM: by the commonest answer, and by their words."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cd_lightning.analysis.significance import Array
from cd_lightning.config.settings import Settings
from cd_lightning.data.examples import Example
from cd_lightning.probes.tasks import class_weights
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import Plan
from cd_lightning.runs.scores import Scores


def majority_score(plan: Plan, trained: CheckpointInfo, scores: Scores) -> float | None:
    """The accuracy of training's commonest label, or in regression the R² of its mean."""
    task, answers = plan.task, dict[int, object]()
    for train, test in _rounds(plan):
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


def text_scores(plan: Plan, settings: Settings, scores: Scores) -> Scores:
    """The text baseline as one more layer. It has the texts as the LLM got them, maybe cut."""
    from cd_lightning.analysis.text_baseline import text_logits, text_predictions  # Slow to import.

    logits, places = (
        torch.zeros_like(scores.logits[:1]),
        {row: at for at, row in enumerate(scores.ids)},
    )
    for train, test in _rounds(plan):
        labels = plan.task.tensor([row.label for row in train])
        old, new = (
            [plan.changed_texts.get(row.id, row.text) for row in rows] for rows in (train, test)
        )
        if test[0].word is not None:
            found = _by_word(train, labels, test, plan.task.outputs)
        elif scores.is_regression:
            found = text_predictions(old, labels.numpy(), new)
        else:
            weights = class_weights(settings.class_weight, plan.task.classes, labels.bincount())
            found = text_logits(old, labels.tolist(), weights.tolist(), new)
        logits[0, :, [places[row.id] for row in test]] = torch.from_numpy(found)
    return replace(scores, logits=logits, control=None)


def _by_word(train: list[Example], labels: Tensor, test: list[Example], outputs: int) -> Array:
    """Each word's commonest training label, or its mean. A new word gets that of all words."""
    is_regression, numbers = labels.ndim == 2, dict[str | None, int]()
    types = torch.tensor([numbers.setdefault(row.word, len(numbers)) for row in train])
    values = labels if is_regression else one_hot(labels, max(2, outputs)).double()
    sums = values.new_zeros(len(numbers) + 1, values.shape[1]).index_add(0, types, values)
    sums += 1e-6 * values.mean(0)  # Which also breaks ties.
    means = sums / (types.bincount(minlength=len(sums))[:, None] + 1e-6)
    own = means[[numbers.get(row.word, -1) for row in test]].T
    return (own.log() if not is_regression else own).diff(n=len(own) - outputs, dim=0).numpy()


def _rounds(plan: Plan) -> list[tuple[list[Example], list[Example]]]:
    """The training and the test rows of each fold, or of the one split."""
    tested = [(part, {row.id for row in part}) for part in plan.split.test_parts()]
    return [([row for row in plan.train_rows if row.id not in ids], part) for part, ids in tested]
