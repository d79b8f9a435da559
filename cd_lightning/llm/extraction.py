"""Computes prompts' states on one rank, and stores them as it goes."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.memory import release_memory
from cd_lightning.llm import inventory
from cd_lightning.llm.architecture import is_encoder
from cd_lightning.llm.batching import Batcher
from cd_lightning.llm.cache import StateCache
from cd_lightning.llm.options import TokenIds
from cd_lightning.llm.origin import Origin, Running
from cd_lightning.llm.passes import Batch, Passes
from cd_lightning.llm.sites import Sites

# Of the memory budget, for one batch's states and for one shard. Each exists four times at worst.
BUFFER_SHARE = 1 / 16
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
    """`width` is the one that the states are expected to have, and `memory` their budget."""

    origin: Origin
    cache: StateCache
    width: int
    device: torch.device
    memory: float = 1e12

    @property
    def listed_name(self) -> str:
        return f"{self.origin.name} (random weights)" if self.origin.is_random else self.origin.name

    def compute(self, prompts: Sequence[TokenIds], advance: Callable[[int], None]) -> Work:
        """Loads the LLM only if there are prompts, and frees it afterwards.

        `advance` is told how many prompts each batch has finished.
        """
        if not prompts:
            return Work()
        with without_casting_notes(), self.origin.running(self.cache.spec, self.device) as llm:
            work = self._store(self._batcher(llm), prompts, advance)
        del llm
        release_memory()
        return work

    def _batcher(self, llm: Running) -> Batcher:
        spec = self.cache.spec
        most_prompts = max(2, int(BUFFER_SHARE * self.memory / spec.bytes_per_prompt(self.width)))
        sites = Sites(llm.tower, spec.site, spec.layers)
        passes = Passes(llm.tower, sites, spec.pooling, most_prompts, llm.wrapper)
        return Batcher(llm.tower, passes, causal=not is_encoder(self.origin.config))

    def _store(
        self, batcher: Batcher, prompts: Sequence[TokenIds], advance: Callable[[int], None]
    ) -> Work:
        tokens = 0

        def keep(batch: Batch) -> None:
            states = batch.states.to(getattr(torch, self.cache.spec.dtype))
            check_finite(states, self.cache.spec.dtype)
            add(batch.prompts, states)

        with (
            self.cache.writing(BUFFER_SHARE * self.memory) as add,
            _behind(keep, self.device.type not in BUSY_HOSTS) as hand_over,
        ):
            inventory.note_use(self.cache.folder, self.listed_name)
            for batch in batcher.batches(prompts):
                hand_over(batch)
                tokens += batch.tokens
                advance(len(batch.prompts))
        return Work(len(prompts), tokens, batcher.check_tokens, batcher.notices)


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


def check_finite(states: Tensor, dtype: str) -> None:
    if len(states) and not torch.stack(states.aminmax()).isfinite().all():
        cure = "Pass --data.dtype bfloat16 or float32"
        raise InputError(
            f"Some hidden states are not finite in {dtype}. "
            f"{cure if dtype == 'float16' else 'Check the weights of --data.llm'}."
        )


@contextmanager
def without_casting_notes() -> Iterator[None]:
    """int8 announces its cast to float16 at every product: in a log or a warning, by version."""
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
