"""Scores the answers of rows whose states were moved, at each layer in turn, and caches that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby

import torch
import xxhash
from torch import Tensor

from cd_lightning.base.devices import release_memory
from cd_lightning.config.errors import Notice
from cd_lightning.forward.batching import Batcher
from cd_lightning.forward.passes import Passes
from cd_lightning.forward.requests import Edit, Read, Request
from cd_lightning.llm.answers import AnswerScorer, stems_of
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.base import Llm
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.cache import StateCache
from cd_lightning.store.extraction import check_finite, without_casting_notes
from cd_lightning.store.keys import Key

# The edited tokens of the rows that are finished together. A killed run loses only those.
TOKENS_AT_ONCE = {"cpu": 160}
GPU_TOKENS_AT_ONCE = 4096


@dataclass(frozen=True)
class EditedRow:
    """A prompt, its tokens that are moved, and its answers. `shifts`: [kinds, layers, width]."""

    ids: TokenIds
    positions: tuple[int, ...]
    answers: AnswerIds
    shifts: Callable[[], Tensor]

    @cached_property
    def key(self) -> Key:
        """What the cache knows its scores by: a hash of all that they are computed from."""
        digest = xxhash.xxh3_128(repr((self.ids, self.positions, self.answers)).encode())
        digest.update(self.shifts().cpu().contiguous().view(torch.uint8).numpy().data)
        return tuple(digest.digest())


def score_edits(
    llm: Llm,
    rows: Sequence[EditedRow],
    n_answers: int,
    cache: StateCache,
    advance: Callable[[int], None],
) -> tuple[Tensor, list[Notice]]:
    """[rows, 1 + kinds × layers, answers]: the scores without an edit, and then under each.

    The `cache` must be that of this LLM, and of rows with as many answers.
    """
    keys = [row.key for row in rows]
    notices = []
    missing = [row for row, has in zip(rows, cache.holds(keys), strict=True) if not has]
    advance(len(rows) - len(missing))
    longest = max(missing, key=lambda row: len(row.ids), default=None)
    missing.sort(key=lambda row: row is not longest)  # So that one self-check holds for all.
    if missing:
        with without_casting_notes(), llm.loaded() as loaded, cache.writing() as add:
            batcher = Batcher(Passes(loaded), causal=True)
            scorer = AnswerScorer(loaded.tower)
            for some in _together(missing, llm.device):
                scores = _scores(batcher, scorer, some)
                check_finite(scores, llm.settings.dtype)
                add([row.key for row in some], scores)
                advance(len(some))
            notices = batcher.notices
        del loaded, batcher, scorer
        release_memory(llm.owns_weights)
    return cache.states(keys, n_answers)[:, :].transpose(0, 1), notices


def _together(rows: Sequence[EditedRow], device: torch.device) -> Iterator[Sequence[EditedRow]]:
    most = TOKENS_AT_ONCE.get(device.type, GPU_TOKENS_AT_ONCE)
    start = 0
    tokens = 0
    for stop, row in enumerate(rows, 1):
        tokens += len(row.ids) - row.positions[0]
        if tokens >= most or stop == len(rows):
            yield rows[start:stop]
            start, tokens = stop, 0


def _scores(batcher: Batcher, scorer: AnswerScorer, rows: Sequence[EditedRow]) -> Tensor:
    requests = list(map(_requests, rows))
    found: dict[Request, Tensor] = {}
    for batch in batcher.batches(list(dict.fromkeys(chain(*requests)))):
        found |= batch.states
    scores = []
    for answers, alike in groupby(zip(rows, requests, strict=True), lambda row: row[0].answers):
        states = torch.cat([found[each] for _, own in alike for each in own])
        scores.append(scorer.scores(states.unflatten(0, (-1, len(stems_of(answers)))), answers))
    return torch.unflatten(torch.cat(scores), 0, (len(rows), -1))


def _requests(row: EditedRow) -> list[Request]:
    """Without an edit and then under each, the head's input after each stem of the answers."""
    edits = [
        (Edit(layer, row.positions, vector),)
        for kind in row.shifts()
        for layer, vector in enumerate(kind)
    ]
    prompts = [row.ids + stem for stem in stems_of(row.answers)]
    return [Request(ids, Read(HEAD), each) for each in [(), *edits] for ids in prompts]
