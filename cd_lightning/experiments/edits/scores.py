"""Scores the answers of rows whose states were moved, at each layer in turn, and caches that."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter

import torch
import xxhash
from torch import Tensor

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.llm.answers import AnswerScorer, answer_prefixes
from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.base import Llm
from cd_lightning.llm.generation.reasoning import check_answers_at_once
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.checks import MAX_UNCHECKED_PROMPTS
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.llm.requests import Edit, Read, Request
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.computing import Computed, Cost, compute_missing, in_chunks
from cd_lightning.store.extraction import Extractor, check_finite

# Rows are scored and stored in chunks of up to this many edited tokens: see `in_chunks`.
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


def edited_scores(
    extractor: Extractor,
    rows: Sequence[EditedRow],
    n_edits: int,
    n_answers: int,
    group: ProcessGroup,
    progress: bool,
) -> Computed:
    """Scores this rank's `rows`, each [1 + edits, answers]: unedited, and then under each edit.

    All ranks must call it together.
    """
    facts = {"edits": n_edits, "answers": n_answers}
    if extractor.llm.settings.chat_template:  # Up to 0.3.0, nothing looked for reasoning.
        facts["version"] = 2
    store = extractor.store_of("answers under edits", 1 + n_edits, attrgetter("digest"), **facts)
    compute = partial(_scored_chunks, extractor.llm)
    title = "Edits" if progress else None
    return compute_missing(extractor.llm, store, rows, compute, group, title, are_own=True)


def _scored_chunks(
    source: Llm, llm: LoadedLlm, rows: list[EditedRow]
) -> Iterator[tuple[list[EditedRow], list[Tensor]]]:
    def cost(row: EditedRow) -> Cost:
        return Cost(len(row.ids), len(row.ids) - row.positions[0])

    batcher = Batcher(Passes(llm), causal=True)
    scorer = AnswerScorer(llm)
    prompts = [row.ids for row in rows[:MAX_UNCHECKED_PROMPTS]]
    at_ends = batcher.stacked([[Request(ids, Read(HEAD))] for ids in prompts])
    check_answers_at_once(source.tokenizer, prompts, scorer.likeliest_tokens(at_ends))
    for chunk in in_chunks(llm, rows, cost, CPU_TOKENS_AT_ONCE, GPU_TOKENS_AT_ONCE):
        scores = _scores(batcher, scorer, chunk)
        check_finite(scores, source.settings.dtype)
        yield chunk, scores


def _scores(batcher: Batcher, scorer: AnswerScorer, rows: Sequence[EditedRow]) -> list[Tensor]:
    states = batcher.stacked(list(map(_requests, rows)))
    return scorer.scores(states, [row.answers for row in rows])


def _requests(row: EditedRow) -> list[Request]:
    """A row's requests: without an edit, and then under each.

    Each reads the head's input after one prefix of the answers.
    """
    edits = [(Edit(0, row.positions, kind.squeeze(0), turns=len(kind)),) for kind in row.shifts()]
    prompts = [row.ids + stem for stem in answer_prefixes(row.answers)]
    return [Request(ids, Read(HEAD), each) for ids in prompts for each in [(), *edits]]
