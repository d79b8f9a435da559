"""Computes prompts' states on one rank, and stores them as it goes."""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from cd_lightning.base.devices import budget_bytes, release_memory
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.data.template import Template
from cd_lightning.forward.batching import Batcher
from cd_lightning.forward.passes import Batch, Passes
from cd_lightning.forward.requests import Read, Request
from cd_lightning.llm.architecture import was_misread
from cd_lightning.llm.base import Llm
from cd_lightning.llm.in_memory import InMemoryLlm
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.prompts import Prompts, Texts, TokenIds
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.llm.trial import trial_ids
from cd_lightning.store import inventory
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.drift import check_no_drift

# Of the memory budget, for one batch's states and for one shard. Each exists four times at worst.
BUFFER_SHARE = 1 / 16
REREAD = (
    ":2"  # Ends the fingerprint of states that format 1 has wrong, so that they are not served.
)
BUSY_HOSTS = ("cpu",)  # Here a second thread would only take the forward pass's cores.


@dataclass(frozen=True)
class Work:
    """What one rank sent through the LLM."""

    computed: int = 0
    tokens: int = 0
    check_tokens: int = 0
    notices: list[Notice] = field(default_factory=list)


@dataclass(frozen=True)
class Extractor:
    """Fills one cache from one LLM. `width` is the states' expected one, and `memory` in bytes."""

    llm: Llm
    cache: StateCache
    width: int
    memory: float = 1e12

    def down_to(self, layer: int) -> Self:
        """An extractor that leaves out the layers above that one."""
        spec = replace(self.cache.spec, layers=layer + 1)
        return replace(self, cache=StateCache(self.cache.root, spec))

    def note_use(self) -> None:
        mark = " (random weights)" if self.llm.settings.random_weights else ""
        inventory.note_use(self.cache.folder, self.llm.settings.llm + mark)

    def compute(
        self,
        prompts: Sequence[TokenIds],
        advance: Callable[[int], None],
        cached: Sequence[TokenIds] = (),
    ) -> Work:
        """Stores the prompts' states. The LLM is loaded only if there are any, and then freed.

        `advance` is told how many prompts each batch has finished. Some of the `cached` prompts
        are computed again, to see that the LLM still agrees with the cache.
        """
        if not prompts:
            return Work()
        with without_casting_notes(), self.llm.loaded() as llm:
            work = self._store(llm, prompts, advance, cached)
        del llm
        release_memory()
        return work

    def _store(
        self,
        llm: LoadedLlm,
        prompts: Sequence[TokenIds],
        advance: Callable[[int], None],
        cached: Sequence[TokenIds],
    ) -> Work:
        spec, buffer, tokens = self.cache.spec, BUFFER_SHARE * self.memory, 0
        most_prompts = max(2, int(buffer / spec.bytes_per_prompt(self.width)))
        batcher = Batcher(Passes(llm, spec.layers, most_prompts), self.llm.is_causal)
        read = Read(spec.settings.site, str(spec.settings.pooling))

        def states_of(ids: TokenIds) -> Tensor:
            (batch,) = batcher.batches([Request(ids, read)])
            batcher.check_tokens += batch.tokens
            return batch.states[Request(ids, read)].to(spec.dtype)

        check_no_drift(self.cache, cached, trial_ids(llm.tower.config), states_of)

        def keep(batch: Batch) -> None:
            states = [each.to(spec.dtype) for each in batch.states.values()]
            check_finite(states, spec.settings.dtype)
            add([each.ids for each in batch.states], states)

        with (
            self.cache.writing(buffer) as add,
            _behind(keep, self.llm.device.type not in BUSY_HOSTS) as hand_over,
        ):
            self.note_use()
            for batch in batcher.batches([Request(ids, read) for ids in prompts]):
                hand_over(batch)
                tokens += batch.tokens
                advance(len(batch.states))
        return Work(len(prompts), tokens, batcher.check_tokens, batcher.notices)


def plan_states(
    settings: DataSettings,
    template: Template,
    texts: Sequence[Texts],
    device: torch.device,
    in_memory: InMemory | None = None,
    dry_run: bool = False,
) -> tuple[Extractor, Prompts]:
    """Finds the LLM, tokenizes the texts and picks the cache, all without loading the weights.

    The quick checks come first, so that a mistake does not wait for the weights' download. A
    `dry_run` does not touch the weights at all, and has an empty fingerprint for them.
    """
    if in_memory and in_memory.model is not None:
        llm: Llm = InMemoryLlm(settings, device, in_memory)
    else:
        llm = SavedLlm(settings, device, in_memory and in_memory.tokenizer)
    prompts, width = llm.tokenize(template, texts), llm.site_width()
    weights = "" if dry_run else llm.fingerprint
    weights += REREAD * (bool(weights) and was_misread(llm.config, settings.site))
    spec = StateSpec(weights, llm.n_layers, llm.settings)
    cache = StateCache(settings.cache_dir, spec)
    return Extractor(llm, cache, width, budget_bytes(settings.memory_gb)), prompts


@contextmanager
def _behind(keep: Callable[[Batch], None], wanted: bool) -> Iterator[Callable[[Batch], None]]:
    """Keeps one batch while the device computes the next. A failure shows a batch later."""
    if not wanted:
        yield keep
        return
    pending: list[Future[None]] = []

    def hand_over(batch: Batch) -> None:
        if pending:
            pending.pop().result()
        pending.append(thread.submit(keep, batch))

    with ThreadPoolExecutor(1) as thread:
        yield hand_over
        for last in pending:
            last.result()


def check_finite(states: Iterable[Tensor], dtype: str) -> None:
    if not all(math.isfinite(end) for each in states for end in each.aminmax()):
        cure = "Pass --data.dtype bfloat16 or float32"
        raise InputError(
            f"Some hidden states are not finite in {dtype}. "
            f"{cure if dtype == 'float16' else 'Check the weights of --data.llm'}."
        )


@contextmanager
def without_casting_notes() -> Iterator[None]:
    """Hides int8's note of its cast to float16: a log or a warning at every product, by version."""
    note = "MatMul8bitLt: inputs will be cast"
    logger = logging.getLogger("bitsandbytes.autograd._functions")

    def is_other(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith(note)

    logger.addFilter(is_other)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=note)
            yield
    finally:
        logger.removeFilter(is_other)
