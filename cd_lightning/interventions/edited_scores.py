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
from cd_lightning.interventions.chunk_size import ChunkSize
from cd_lightning.llm.answers import AnswerScorer, answer_prefixes
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.base import Llm
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.extraction import Extractor, check_finite, without_casting_notes
from cd_lightning.store.keyed_store import KeyedStore

# Rows are scored and stored in chunks of up to this many edited tokens: see `ChunkSize`.
CPU_TOKENS_AT_ONCE = 160
GPU_TOKENS_AT_ONCE = 1024


@dataclass(frozen=True)
class EditedRow:
    """A prompt, its tokens that are moved, and its answers. `shifts`: [kinds, layers, width]."""

    ids: TokenIds
    positions: tuple[int, ...]
    answers: AnswerIds
    shifts: Callable[[], Tensor]

    @cached_property
    def digest(self) -> bytes:
        """A hash of everything in the row that its scores are computed from."""
        digest = xxhash.xxh3_128(repr((self.ids, self.positions, self.answers)).encode())
        digest.update(self.shifts().cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.digest()


def store_of_scores(extractor: Extractor, n_edits: int, n_answers: int) -> KeyedStore[EditedRow]:
    """The store of an LLM's scores for rows with so many edits and answers."""
    facts = {
        **extractor.cache.spec.facts(),
        "content": "answers under edits",
        "head": extractor.llm.head_fingerprint(),
        "edits": n_edits,
        "answers": n_answers,
    }
    root = extractor.cache.root
    return KeyedStore(root, facts, 1 + n_edits, torch.float64, lambda row: row.digest)


def score_edits(
    llm: Llm,
    rows: Sequence[EditedRow],
    n_answers: int,
    store: KeyedStore[EditedRow],
    advance: Callable[[int], None],
) -> tuple[Tensor, list[Notice]]:
    """[rows, 1 + kinds × layers, answers]: the scores without an edit, and then under each.

    The `store` must be from `store_of_scores`.
    """
    notices = []
    missing = [row for row, has in zip(rows, store.holds(rows), strict=True) if not has]
    advance(len(rows) - len(missing))
    longest = max(missing, key=lambda row: len(row.ids), default=None)
    missing.sort(key=lambda row: row is not longest)  # So that one self-check holds for all.
    if missing:
        with without_casting_notes(), llm.loaded() as loaded, store.writing() as add:
            batcher = Batcher(Passes(loaded), causal=True)
            scorer = AnswerScorer(loaded.tower)
            size = ChunkSize(loaded.tower, CPU_TOKENS_AT_ONCE, GPU_TOKENS_AT_ONCE)
            for chunk in _chunks(missing, size):
                scores = _scores(batcher, scorer, chunk)
                check_finite(scores, llm.settings.dtype)
                add(chunk, scores)
                advance(len(chunk))
            notices = batcher.notices
        del loaded, batcher, scorer
        release_memory(llm.owns_weights)
    return store.read(rows, n_answers)[:, :].transpose(0, 1), notices


def _chunks(rows: Sequence[EditedRow], size: ChunkSize) -> Iterator[Sequence[EditedRow]]:
    start = 0
    tokens = 0
    for stop, row in enumerate(rows, 1):
        tokens += len(row.ids) - row.positions[0]
        if tokens >= int(size) or stop == len(rows):
            yield rows[start:stop]
            size.pace()
            start = stop
            tokens = 0


def _scores(batcher: Batcher, scorer: AnswerScorer, rows: Sequence[EditedRow]) -> Tensor:
    requests = list(map(_requests, rows))
    found: dict[Request, Tensor] = {}
    for batch in batcher.batches(list(dict.fromkeys(chain(*requests)))):
        found |= batch.states
    scores = []
    for answers, alike in groupby(zip(rows, requests, strict=True), lambda row: row[0].answers):
        states = torch.cat([found[each] for _, own in alike for each in own])
        scores.append(
            scorer.scores(states.unflatten(0, (-1, len(answer_prefixes(answers)))), answers)
        )
    return torch.unflatten(torch.cat(scores), 0, (len(rows), -1))


def _requests(row: EditedRow) -> list[Request]:
    """A row's requests: without an edit, and then under each.

    Each reads the head's input after one prefix of the answers.
    """
    edits = [
        (Edit(layer, row.positions, vector),)
        for kind in row.shifts()
        for layer, vector in enumerate(kind)
    ]
    prompts = [row.ids + stem for stem in answer_prefixes(row.answers)]
    return [Request(ids, Read(HEAD), each) for each in [(), *edits] for ids in prompts]
