"""The store of an LLM's own responses, which all ranks fill together."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.config.fields import Tag, values
from cd_lightning.forward.generation import Generator
from cd_lightning.forward.greedy import Generated
from cd_lightning.llm.endings import Response
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store import inventory
from cd_lightning.store.extraction import Extractor, check_finite, without_casting_notes
from cd_lightning.store.keyed_store import KeyedStore
from cd_lightning.store.keys import key_digest

NO_TOKEN = -1  # Fills the places after a response's end.


@dataclass(frozen=True)
class Responses:
    """Each prompt's response.

    Attributes:
        generated: The number of distinct prompts that the store lacked.
        seconds: The whole time, including the loading of the LLM.
    """

    by_prompt: dict[TokenIds, Response]
    generated: int
    seconds: float
    notices: list[Notice]


class ResponseStore:
    """Each prompt's generated tokens and their log-probabilities, as [2, max_new_tokens].

    `weights` is the fingerprint of the LLM's weights, for a dry run, which does not hash them.
    """

    def __init__(self, extractor: Extractor, weights: str | None = None) -> None:
        llm = extractor.llm
        self._extractor = extractor
        self._ending = llm.ending()
        self._length = llm.settings.max_new_tokens
        facts = {
            "content": "responses",
            "weights": weights or llm.fingerprint,
            "head": llm.head_fingerprint(),
            **values(llm.settings, Tag.ALWAYS_KEYED, but=Tag.READ),
            "max_new_tokens": self._length,
            "end_tokens": sorted(self._ending.end_tokens),
            "at_line_end": self._ending.at_line_end,
            "tokenizer": llm.tokenizer_fingerprint(),
        }
        self._store = KeyedStore[TokenIds](
            extractor.cache.root, facts, 2, torch.float32, key_digest
        )

    def holds_all(self, prompts: Sequence[TokenIds]) -> bool:
        return all(self._store.holds(prompts))

    def respond(self, asked: Sequence[TokenIds], group: ProcessGroup, progress: bool) -> Responses:
        """Generates what no rank's store has. All ranks must call it together."""
        started = time.perf_counter()
        prompts = list(dict.fromkeys(asked))
        stored = _joined(group.gather(lambda: self._stored(prompts)))
        missing = sorted((each for each in prompts if each not in stored), key=len)
        own = missing[group.rank :: group.size]
        is_shown = progress and group.rank == 0 and bool(missing)
        with tqdm(
            total=len(missing), desc="Responses", unit=" prompts", disable=not is_shown
        ) as bar:
            by_rank = group.gather(
                lambda: self._generate(own, group.advance), lambda done: bar.update(done - bar.n)
            )
        stored |= _joined([found for found, _ in by_rank])
        if group.size > 1:  # Machines need not share a cache, and a sweep's rank may plan alone.
            group.gather(lambda: self._add_lacking(stored))
        inventory.note_use(self._store.folder, self._extractor.llm.settings.llm)
        responses = {
            prompt: self._ending.response(each.tokens, each.log_probs)
            for prompt, each in stored.items()
        }
        notices = {each.code: each for _, own_notices in by_rank for each in own_notices}
        seconds = time.perf_counter() - started
        return Responses(responses, len(missing), seconds, list(notices.values()))

    def _stored(self, prompts: Sequence[TokenIds]) -> dict[TokenIds, Generated]:
        held = list(compress(prompts, self._store.holds(prompts)))
        if not held:
            return {}
        entries = self._store.read(held, self._length)[:, :].transpose(0, 1)
        return dict(zip(held, map(_unpacked, entries), strict=True))

    def _generate(
        self, prompts: Sequence[TokenIds], advance: Callable[[int], None]
    ) -> tuple[dict[TokenIds, Generated], list[Notice]]:
        if not prompts:
            return {}, []
        llm = self._extractor.llm
        found: dict[TokenIds, Generated] = {}
        with without_casting_notes(), llm.loaded_until_released() as loaded:
            generator = Generator(loaded, self._ending, self._length, self._extractor.memory)
            with self._store.writing() as add:
                for batch in generator.batches(prompts):
                    entries = list(map(self._packed, batch.values()))
                    check_finite(entries, llm.settings.dtype)
                    add(list(batch), entries)
                    found |= batch
                    advance(len(batch))
        return found, generator.notices

    def _add_lacking(self, found: dict[TokenIds, Generated]) -> None:
        held = self._store.holds(found)
        if lacking := [prompt for prompt, has in zip(found, held, strict=True) if not has]:
            with self._store.writing() as add:
                add(lacking, (self._packed(found[prompt]) for prompt in lacking))

    def _packed(self, generated: Generated) -> Tensor:
        entry = torch.full((2, self._length), NO_TOKEN, dtype=torch.float32)
        entry[:, : len(generated.tokens)] = torch.tensor([generated.tokens, generated.log_probs])
        return entry


def _unpacked(entry: Tensor) -> Generated:
    tokens, log_probs = entry[:, entry[0] != NO_TOKEN]
    return Generated(tokens.long().tolist(), log_probs.tolist())


def _joined(by_rank: list[dict[TokenIds, Generated]]) -> dict[TokenIds, Generated]:
    """All ranks' entries. Where several have one, all take that of the first."""
    return {prompt: each for own in reversed(by_rank) for prompt, each in own.items()}
