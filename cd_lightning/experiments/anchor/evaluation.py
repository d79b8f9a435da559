"""One LLM on one dataset: from the rows to the scored answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol

import torch
from scipy.stats import binomtest
from tqdm.auto import tqdm

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.fields import Tag, non_default
from cd_lightning.config.settings import DataSettings
from cd_lightning.data.examples import fingerprint
from cd_lightning.data.loading import load_rows
from cd_lightning.data.template import PLAIN
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.experiments.anchor.hosted import Endpoint, HostedClient
from cd_lightning.experiments.anchor.local import LocalClient
from cd_lightning.experiments.anchor.question import Question, question_for
from cd_lightning.experiments.anchor.replies import Reply, ReplyCache
from cd_lightning.probes.metrics import layer_curves
from cd_lightning.runs.anchors import Anchor, Concept

LIKELY = 0.5  # Below this probability for all answers together, the LLM would say something else.
ONE_SIDED = 0.95


class ChatClient(Protocol):
    """An LLM that can be asked. `questions` are by row, and `ask` adds to `replies`."""

    replies: ReplyCache
    settings: dict[str, Any]
    notices: list[Notice]

    @property
    def questions(self) -> Sequence[Any]: ...

    def ask(self, questions: Sequence[Any], advance: Callable[[int], object]) -> None: ...


@dataclass(frozen=True)
class AnchorSettings:
    """What `anchor` takes beside the `--data.*` flags. Without an `endpoint`, the LLM is local."""

    answers: Sequence[str] | None = None
    endpoint: Endpoint | None = None


class AnchorEvaluation:
    """One LLM's answers to one dataset's question.

    Making one checks the rows and the question, and asks nothing. `left` is yet to be asked.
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
        if data.is_regression:
            raise InputError("An anchor answers with a class. Leave out --data.task regression.")
        self._llm, self._loaded = data.llm, load_rows(data)
        if self._loaded.template.is_conversation or self._loaded.rows[0].word is not None:
            raise InputError("An anchor asks about texts, and not conversations or single words.")
        self._question, texts = question_for(self._loaded, settings.answers), self._loaded.texts()
        self._client: ChatClient
        if settings.endpoint is None:
            self._client = LocalClient(data, self._question, texts, device, dry_run)
            return
        for name in (*non_default(data, Tag.LOADING), *["max_tokens"] * bool(data.max_tokens)):
            if name != "llm":
                raise InputError(f"--data.{name} has no hold on a hosted LLM. Leave it out.")
        self._client = HostedClient(settings.endpoint, data, self._question, texts)

    @property
    def left(self) -> list[Any]:
        distinct = dict.fromkeys(self._client.questions)
        return [each for each in distinct if self._client.replies.get(each) is None]

    def run(self, progress: bool = True) -> tuple[Anchor, bytes]:
        """Asks what is left, and gives the result and answers.csv."""
        client = self._client
        if left := self.left:
            client.replies.check_writable()
            with tqdm(
                total=len(left), desc="Answers", unit=" prompts", disable=not progress
            ) as bar:
                client.ask(left, bar.update)
        replies = [client.replies.get(each) or Reply() for each in client.questions]
        said = [_answer(each, self._question) for each in replies]
        return self._scored(replies, said, len(left)), self._table(replies, said)

    def _scored(self, replies: list[Reply], said: list[int | None], n_asked: int) -> Anchor:
        loaded, settings = self._loaded, self._loaded.settings
        labels = [row.label for row in loaded.rows]
        right = sum(answer == label for answer, label in zip(said, labels, strict=True))
        fields = [f"{{{name}}}" for name in self._question.template.fields]
        return Anchor(
            llm=self._llm,
            source=Concept.of(settings, loaded.classes),
            template=self._question.template.render(fields),
            answers=self._question.answers,
            n_rows=len(labels),
            n_asked=n_asked,
            n_unreadable=said.count(None),
            answer_counts=[said.count(label) for label in range(len(loaded.classes))],
            accuracy=right / len(labels),
            interval=list(map(float, binomtest(right, len(labels)).proportion_ci(method="wilson"))),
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
                *self._warnings(replies, said),
            ],
        )

    def _warnings(self, replies: list[Reply], said: list[int | None]) -> list[Notice]:
        found = {}
        if self._loaded.settings.template == PLAIN:
            found["no_question"] = (
                "The prompt is the text alone. Unless it asks something, add a --data.template."
            )
        if unread := said.count(None):
            found["unreadable"] = (
                f"{unread:,} of {len(said):,} replies are no clear answer, and count as not right."
            )
        masses = [sum(each.probabilities) for each in replies if each.probabilities]
        if masses and (usual := median(masses)) < LIKELY:
            found["other_words"] = (
                f"The answers have a median probability of {usual:.2f} together, so the LLM would "
                "often begin with another word. Try other --answers or another --data.template."
            )
        for label, answer in enumerate(self._question.answers):
            if (share := said.count(label) / len(said)) >= ONE_SIDED:
                found["one_answer"] = (
                    f'The LLM answers "{answer}" to {share:.0%} of the rows, so its accuracy says '
                    "little about their difficulty."
                )
        return [Notice(*each) for each in found.items()]

    def _table(self, replies: list[Reply], said: list[int | None]) -> bytes:
        rows = self._loaded.rows
        columns: dict[str, Sequence[Cell]] = {
            "id": [row.id for row in rows],
            "label": [row.label for row in rows],
            "answer": said,
        }
        if replies[0].probabilities is None:
            return as_csv(columns | {"reply": [each.text for each in replies]})
        by_class = zip(*(each.probabilities or () for each in replies), strict=True)
        return as_csv(columns | {f"probability_{n}": each for n, each in enumerate(by_class)})


def _auc(replies: list[Reply], labels: list[int]) -> float | None:
    odds = torch.tensor([each.probabilities or [] for each in replies], dtype=torch.float64)
    if odds.shape[1] != 2:
        return None
    logits = (odds[:, 1].log() - odds[:, 0].log()).nan_to_num()
    auc: float | None = layer_curves(logits[None, None], torch.tensor(labels)).auc[0]
    return auc


def _answer(reply: Reply, question: Question) -> int | None:
    if (odds := reply.probabilities) is None:
        return question.read(reply.text or "")
    return odds.index(max(odds)) if odds.count(max(odds)) == 1 else None
