"""The store of an LLM's own responses, which all ranks fill together."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import Notice
from cd_lightning.llm.architecture import is_hybrid, misread_window, text_config
from cd_lightning.llm.generation.endings import LINE_END, Response
from cd_lightning.llm.generation.generator import Generator
from cd_lightning.llm.generation.greedy import Generated
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.store.computing import compute_missing
from cd_lightning.store.extraction import Extractor, check_finite
from cd_lightning.store.keyed_store import KeyedStore
from cd_lightning.store.keys import key_digest

NO_TOKEN = -1  # Fills the places after a response's end.


@dataclass(frozen=True)
class Responses:
    """The LLM's responses to some prompts.

    Attributes:
        each: In the order of the prompts.
        generated: The number of distinct prompts that the store lacked.
        seconds: The whole time, including the loading of the LLM.
    """

    each: list[Response]
    generated: int
    seconds: float
    notices: list[Notice]


class ResponseStore:
    """Each prompt's generated tokens and their log-probabilities, as [2, `length`].

    A subclass that responds in another way has its own `content` and `batches`.

    Args:
        weights: The fingerprint of the LLM's weights, for a dry run, which does not hash them.
        stops: The texts at which a response ends. None stands for the usual ones.
    """

    content = "responses"

    def __init__(
        self, extractor: Extractor, weights: str | None, stops: Sequence[str] | None, length: int
    ) -> None:
        llm = extractor.llm
        self._extractor = extractor
        self._ending = llm.ending(stops)
        self._length = length
        facts: dict[str, object] = {
            "content": self.content,
            "weights": weights or llm.fingerprint,
            "head": llm.head_fingerprint(),
            "dtype": llm.settings.dtype,
            "quantization": llm.settings.quantization,
            "max_new_tokens": length,
            "end_tokens": sorted(self._ending.end_tokens),
            "at_line_end": self._ending.stops == LINE_END,
            "tokenizer": llm.tokenizer_fingerprint(),
        }
        if self._ending.stops not in ((), LINE_END):
            facts["stops"] = sorted(self._ending.stops)
        if extractor.cache.spec.restores_soft_cap:
            facts["soft_cap"] = True
        text = text_config(llm.config)
        if is_hybrid(text) or misread_window(text) < math.inf:
            facts["batching"] = 2  # Up to 0.3.0, these models' responses could be wrong.
        self._store = KeyedStore(extractor.cache.root, facts, 2, torch.float32, self.digest)

    def digest(self, prompt: TokenIds) -> bytes:
        return key_digest(prompt)

    def batches(
        self, llm: LoadedLlm, prompts: list[TokenIds]
    ) -> Iterator[dict[TokenIds, Generated]]:
        memory = self._extractor.memory(llm.device)
        return Generator(llm, self._ending, self._length, memory).batches(prompts)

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
            ids = tokens.long().tolist()
            responses[prompt] = self._ending.response(prompt, ids, log_probs.tolist())
        each = [responses[prompt] for prompt in asked]
        return Responses(each, found.n_missing, time.perf_counter() - started, found.notices)

    def _generate(
        self, llm: LoadedLlm, prompts: list[TokenIds]
    ) -> Iterator[tuple[list[TokenIds], Tensor]]:
        for batch in self.batches(llm, prompts):
            entries = torch.full((len(batch), 2, self._length), NO_TOKEN, dtype=torch.float32)
            for entry, each in zip(entries, batch.values(), strict=True):
                entry[:, : len(each.tokens)] = torch.tensor([each.tokens, each.log_probs])
            check_finite(entries, self._extractor.llm.settings.dtype)
            yield list(batch), entries
