"""One LLM on one dataset: from the rows to the scored answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol

import torch
from scipy.stats import binomtest
from tqdm.auto import tqdm

from cd_lightning.anchoring.hosted import Endpoint, HostedSpeaker
from cd_lightning.anchoring.kept import KeptReplies, Reply
from cd_lightning.anchoring.local import LocalSpeaker
from cd_lightning.anchoring.question import Question, question_for
from cd_lightning.base.errors import InputError, Notice
from cd_lightning.data.catalogue import is_confidential
from cd_lightning.data.examples import fingerprint
from cd_lightning.data.loading import load_rows
from cd_lightning.data.options import DataOptions
from cd_lightning.data.template import PLAIN
from cd_lightning.llm.options import LlmOptions
from cd_lightning.probes.metrics import layer_curves
from cd_lightning.reporting.anchors import Anchor, Source
from cd_lightning.reporting.tables import Cell, as_csv

LIKELY = 0.5  # Below this probability for all answers together, the LLM would say something else.
ONE_SIDED = 0.95
_ONLY_LOCAL = ("revision", "dtype", "quantization", "max_tokens", "device_map")


class Speaker(Protocol):
    """`questions` are by row. `ask` adds their replies to `kept`."""

    kept: KeptReplies
    settings: dict[str, Any]
    notices: list[Notice]

    @property
    def questions(self) -> Sequence[Any]: ...

    def ask(self, questions: Sequence[Any], advance: Callable[[int], object]) -> None: ...


@dataclass(frozen=True)
class Asking:
    """What `anchor` takes beside the `--data.*` flags. Without an `endpoint`, the LLM is local."""

    answers: Sequence[str] | None = None
    endpoint: Endpoint | None = None


class Interview:
    """Making one checks the rows and the question, and asks nothing. `left` is yet to be asked."""

    def __init__(
        self, llm: LlmOptions, data: DataOptions, asking: Asking, device: torch.device
    ) -> None:
        if llm.random_weights:
            raise InputError("An untrained LLM has no answers. Leave out --data.random_weights.")
        self._llm, self._loaded = llm.llm, load_rows(data)
        self._question = question_for(self._loaded, asking.answers)
        texts = self._loaded.texts()
        self._speaker: Speaker
        if asking.endpoint is None:
            self._speaker = LocalSpeaker(llm, self._question, texts, device)
        else:
            for name in _ONLY_LOCAL:
                if getattr(llm, name) != getattr(LlmOptions, name):
                    raise InputError(f"--data.{name} has no hold on a hosted LLM. Leave it out.")
            self._speaker = HostedSpeaker(
                asking.endpoint,
                llm.llm,
                self._question,
                texts,
                llm.cache_dir,
                is_confidential(data.dataset),
            )

    @property
    def left(self) -> list[Any]:
        distinct = dict.fromkeys(self._speaker.questions)
        return [each for each in distinct if self._speaker.kept.get(each) is None]

    def hold(self, progress: bool = True) -> tuple[Anchor, bytes]:
        """The result, and answers.csv."""
        speaker = self._speaker
        if left := self.left:
            speaker.kept.check_writable()
            with tqdm(
                total=len(left), desc="Answers", unit=" prompts", disable=not progress
            ) as bar:
                speaker.ask(left, bar.update)
        replies = [speaker.kept.get(each) or Reply() for each in speaker.questions]
        said = [_answer(each, self._question) for each in replies]
        return self._scored(replies, said, len(left)), self._table(replies, said)

    def _scored(self, replies: list[Reply], said: list[int | None], n_asked: int) -> Anchor:
        loaded, options = self._loaded, self._loaded.options
        labels = [row.label for row in loaded.rows]
        right = sum(answer == label for answer, label in zip(said, labels, strict=True))
        fields = [f"{{{name}}}" for name in self._question.template.fields]
        return Anchor(
            llm=self._llm,
            source=Source.of(options, loaded.classes),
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
                **self._speaker.settings,
                **{name: getattr(options, name) for name in ("noise", "limit", "seed")},
                "data": fingerprint(loaded.rows),
            },
            warnings=[
                *loaded.ledger.all_notices(),
                *self._speaker.notices,
                *self._doubts(replies, said),
            ],
        )

    def _doubts(self, replies: list[Reply], said: list[int | None]) -> list[Notice]:
        doubts = {}
        if self._loaded.options.template == PLAIN:
            doubts["no_question"] = (
                "The prompt is the text alone. Unless it asks something, add a --data.template."
            )
        if unread := said.count(None):
            doubts["unreadable"] = (
                f"{unread:,} of {len(said):,} replies are no clear answer, and count as not right."
            )
        masses = [sum(each.probabilities) for each in replies if each.probabilities]
        if masses and (usual := median(masses)) < LIKELY:
            doubts["other_words"] = (
                f"The answers have a median probability of {usual:.2f} together, so the LLM would "
                "often begin with another word. Try other --answers or another --data.template."
            )
        for label, answer in enumerate(self._question.answers):
            if (share := said.count(label) / len(said)) >= ONE_SIDED:
                doubts["one_answer"] = (
                    f'The LLM answers "{answer}" to {share:.0%} of the rows, so its accuracy says '
                    "little about their difficulty."
                )
        return [Notice(*each) for each in doubts.items()]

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
    return layer_curves(logits[None, None], torch.tensor(labels)).auc[0]


def _answer(reply: Reply, question: Question) -> int | None:
    if (odds := reply.probabilities) is None:
        return question.read(reply.text or "")
    return odds.index(max(odds)) if odds.count(max(odds)) == 1 else None
