"""The store of an LLM's own responses, which all ranks fill together."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.llm.generation.endings import Response
from cd_lightning.llm.generation.generator import Generator
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.computing import compute_missing
from cd_lightning.store.extraction import Extractor, check_finite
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
            "dtype": llm.settings.dtype,
            "quantization": llm.settings.quantization,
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
        """Generates what no rank's store has. All ranks must call it together.

        The LLM stays loaded until its `release`.
        """
        started = time.perf_counter()
        llm = self._extractor.llm
        llm.is_kept = True  # The prompts' states are read next.
        prompts = sorted(dict.fromkeys(asked), key=len)  # So that ranks get like lengths.
        title = "Responses" if progress else None
        found = compute_missing(llm, self._store, prompts, self._generate, group, title)
        responses = {}
        for prompt, entry in zip(prompts, found.tensors, strict=True):
            tokens, log_probs = entry[:, entry[0] != NO_TOKEN]
            responses[prompt] = self._ending.response(tokens.long().tolist(), log_probs.tolist())
        return Responses(responses, found.n_missing, time.perf_counter() - started, found.notices)

    def _generate(
        self, llm: LoadedLlm, prompts: list[TokenIds]
    ) -> Iterator[tuple[list[TokenIds], Tensor]]:
        generator = Generator(llm, self._ending, self._length, self._extractor.memory)
        for batch in generator.batches(prompts):
            entries = torch.full((len(batch), 2, self._length), NO_TOKEN, dtype=torch.float32)
            for entry, each in zip(entries, batch.values(), strict=True):
                entry[:, : len(each.tokens)] = torch.tensor([each.tokens, each.log_probs])
            check_finite(entries, self._extractor.llm.settings.dtype)
            yield list(batch), entries
