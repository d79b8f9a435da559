"""Evaluates one LLM on one dataset: asks it about every row, and scores its answers."""

from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from tqdm.auto import tqdm

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.examples import fingerprint
from cd_lightning.data.loading import load_rows
from cd_lightning.data.template import PLAIN
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.experiments.paper.anchor.hosted import HostedClient
from cd_lightning.experiments.paper.anchor.local import LocalClient
from cd_lightning.experiments.paper.anchor.question import Question, question_for
from cd_lightning.experiments.paper.anchor.record import Anchor
from cd_lightning.experiments.paper.anchor.replies import Reply
from cd_lightning.experiments.paper.anchor.settings import AnchorSettings
from cd_lightning.report.study import Concept
from cd_lightning.stats.metrics import measure
from cd_lightning.stats.scores import Scores
from cd_lightning.tasks import task_for

# If all answers together have less probability than this, the LLM would say something else.
MIN_ANSWER_PROBABILITY = 0.5
ONE_SIDED_SHARE = 0.95  # The same answer to this share of the rows gets a warning.


class AnchorEvaluation:
    """One LLM's answers to one dataset's question.

    The constructor checks the rows and the question, but asks nothing until `run`.
    """

    def __init__(
        self,
        data: DataSettings,
        settings: AnchorSettings,
        device: torch.device,
        dry_run: bool = False,
    ) -> None:
        if data.random_weights:
            raise InputError("An untrained LLM has no answers. Leave out --data.random_weights.")
        if data.generates:
            raise InputError("An anchor answers with a class. Leave out --data.reference_column.")
        refusal = "An anchor answers with a class. Leave out --data.task regression."
        task_for(data).require_classes(refusal)
        self._loaded = load_rows(data)
        if self._loaded.template.is_conversation or self._loaded.rows[0].word is not None:
            raise InputError("An anchor asks about texts, and not conversations or single words.")
        self._question = question_for(self._loaded, settings.answers)
        texts = self._loaded.texts()
        self._client: LocalClient | HostedClient
        if settings.endpoint is None:
            self._client = LocalClient(data, self._question, texts, device, dry_run)
        else:
            self._client = HostedClient(settings, data, self._question, texts)

    @property
    def unanswered(self) -> list[Any]:
        """The distinct questions that have no cached reply yet."""
        return self._client.replies.lacking(self._client.questions)

    def run(self, progress: bool = True) -> tuple[Anchor, bytes]:
        """Asks the unanswered questions. Returns the scores, and the content of answers.csv."""
        client = self._client
        left = self.unanswered
        if left:
            client.replies.check_writable()
            with tqdm(
                total=len(left), desc="Answers", unit=" prompts", disable=not progress
            ) as bar:
                client.ask(lambda done: bar.update(done - bar.n))
        replies = [client.replies.get(each) or Reply() for each in client.questions]
        predictions = [_predicted_class(each, self._question) for each in replies]
        return self._score(replies, predictions, len(left)), self._answers_csv(replies, predictions)

    def _score(self, replies: list[Reply], predictions: list[int | None], n_asked: int) -> Anchor:
        loaded = self._loaded
        settings = loaded.settings
        labels = [row.label for row in loaded.rows]
        right = sum(answer == label for answer, label in zip(predictions, labels, strict=True))
        interval = binomtest(right, len(labels)).proportion_ci(method="wilson")
        fields = [f"{{{name}}}" for name in self._question.template.fields]
        return Anchor(
            llm=settings.llm,
            source=Concept.of(settings, loaded.classes),
            template=self._question.template.render(fields),
            answers=self._question.answers,
            n_rows=len(labels),
            n_asked=n_asked,
            n_unreadable=predictions.count(None),
            answer_counts=[predictions.count(label) for label in range(len(loaded.classes))],
            accuracy=right / len(labels),
            interval=list(map(float, interval)),
            majority=max(map(labels.count, set(labels))) / len(labels),
            auc=_auc(replies, labels),
            settings={
                **self._client.settings,
                **{name: getattr(settings, name) for name in ("noise", "limit", "seed")},
                "data": fingerprint(loaded.rows),
            },
            warnings=[
                *loaded.row_log.all_notices(),
                *self._client.notices,
                *self._warnings(replies, predictions),
            ],
        )

    def _warnings(self, replies: list[Reply], predictions: list[int | None]) -> list[Notice]:
        found = {}
        if self._loaded.settings.template == PLAIN:
            found["no_question"] = (
                "The prompt is the text alone. Unless it asks something, add a --data.template."
            )
        unread = predictions.count(None)
        if unread:
            found["unreadable"] = (
                f"{unread:,} of {len(predictions):,} replies are no clear answer, and count as "
                "not right."
            )
        masses = [sum(each.probabilities) for each in replies if each.probabilities]
        if masses and median(masses) < MIN_ANSWER_PROBABILITY:
            found["other_words"] = (
                f"The answers have a median probability of {median(masses):.2f} together, so the "
                "LLM would often begin with another word. Try other --answers or another "
                "--data.template."
            )
        for label, answer in enumerate(self._question.answers):
            share = predictions.count(label) / len(predictions)
            if share >= ONE_SIDED_SHARE:
                found["one_answer"] = (
                    f'The LLM answers "{answer}" to {share:.0%} of the rows, so its accuracy says '
                    "little about their difficulty."
                )
        return [Notice(*each) for each in found.items()]

    def _answers_csv(self, replies: list[Reply], predictions: list[int | None]) -> bytes:
        rows = self._loaded.rows
        columns: dict[str, Sequence[Cell]] = {
            "id": [row.id for row in rows],
            "label": [row.label for row in rows],
            "answer": predictions,
        }
        if replies[0].probabilities is None:
            return as_csv(columns | {"reply": [each.text for each in replies]})
        by_class = zip(*(each.probabilities or () for each in replies), strict=True)
        return as_csv(columns | {f"probability_{n}": each for n, each in enumerate(by_class)})


def _auc(replies: list[Reply], labels: list[int]) -> float | None:
    """The area under the ROC curve. None unless the replies have probabilities of two classes."""
    probabilities = torch.tensor(
        [each.probabilities or [] for each in replies], dtype=torch.float64
    )
    if probabilities.shape[1] != 2:
        return None
    logits = (probabilities[:, 1].log() - probabilities[:, 0].log()).nan_to_num()
    scores = Scores.of(logits[None, None].numpy(), np.array(labels))
    return measure(scores, ["auc"])["auc"].values[0]


def _predicted_class(reply: Reply, question: Question) -> int | None:
    """The class that a reply answers with. None if it is unclear, or a tie."""
    probabilities = reply.probabilities
    if probabilities is None:
        return question.read(reply.text or "")
    highest = max(probabilities)
    return probabilities.index(highest) if probabilities.count(highest) == 1 else None
