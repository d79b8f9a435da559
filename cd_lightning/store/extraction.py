"""Computes prompts' states on one rank, and stores them as it goes."""

import logging
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from cd_lightning.base.devices import budget_bytes, release_memory
from cd_lightning.config.errors import InputError, Notice
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.forward.batching import Batcher
from cd_lightning.forward.passes import Batch, Passes
from cd_lightning.forward.requests import Request
from cd_lightning.llm.architecture import was_misread
from cd_lightning.llm.base import Llm
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.in_memory import InMemoryLlm
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.prompts import Prompts
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.llm.trial import trial_ids
from cd_lightning.store import inventory
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.drift import check_no_drift
from cd_lightning.store.keys import Key, request_for

# Of the memory budget, for one batch's states and for one shard. Each exists four times at worst.
BUFFER_SHARE = 1 / 16
REREAD = (
    ":2"  # Ends the fingerprint of states that format 1 has wrong, so that they are not served.
)
BUSY_HOSTS = ("cpu",)  # Here a second thread would only take the forward pass's cores.


@dataclass(frozen=True)
class Work:
    """What one rank sent through the LLM, and in what time. `unshared_tokens` are its prompts'."""

    computed: int = 0
    tokens: int = 0
    check_tokens: int = 0
    notices: list[Notice] = field(default_factory=list)
    unshared_tokens: int = 0
    seconds: float = 0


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


@dataclass(frozen=True)
class Order:
    """The states that a cache lacks. Some of those that it has `cached` are computed again too."""

    extractor: Extractor
    keys: Sequence[Key]
    cached: Sequence[Key] = ()


def compute(orders: Sequence[Order], advance: Callable[[int], None]) -> Work:
    """Stores the states of orders for one LLM, in one pass. That is loaded only if there are any.

    The work is counted as the first order's. `advance` is told how many states each batch made.
    """
    if not any(order.keys for order in orders):
        return Work()
    with without_casting_notes(), orders[0].extractor.llm.loaded() as llm:
        work = _store(llm, [order for order in orders if order.keys], advance)
    del llm
    release_memory(orders[0].extractor.llm.owns_weights)
    return replace(work, computed=len(orders[0].keys))


def _store(llm: LoadedLlm, orders: Sequence[Order], advance: Callable[[int], None]) -> Work:
    first = orders[0].extractor
    buffer, tokens = BUFFER_SHARE * first.memory, 0
    size = sum(o.extractor.cache.spec.bytes_per_prompt(o.extractor.width) for o in orders)
    passes = Passes(llm, first.cache.spec.layers, max(2, int(buffer / size)))
    batcher = Batcher(passes, first.llm.is_causal)
    wanted: defaultdict[Request, list[tuple[Any, Key]]] = defaultdict(list)

    def keep(batch: Batch) -> None:
        states = {
            request: each.to(first.cache.spec.dtype) for request, each in batch.states.items()
        }
        check_finite(states.values(), first.cache.spec.settings.dtype)
        by_cache: defaultdict[Any, dict[Key, Tensor]] = defaultdict(dict)
        for request, each in states.items():
            for add, key in wanted[request]:
                by_cache[add][key] = each
        for add, own in by_cache.items():
            add(list(own), own.values())

    with ExitStack() as open_files:
        for order in orders:
            try:
                _check_drift(llm, batcher, order)
            except InputError:
                if order is orders[0]:
                    raise
                continue  # Its own run will say what is wrong.
            cache = order.extractor.cache
            add = open_files.enter_context(cache.writing(buffer / len(orders)))
            order.extractor.note_use()
            for key in order.keys:
                wanted[request_for(key, cache.spec.settings)].append((add, key))
        started = time.perf_counter()
        checking = batcher.check_seconds
        with _behind(keep, first.llm.device.type not in BUSY_HOSTS) as hand_over:
            for batch in batcher.batches(list(wanted)):
                hand_over(batch)
                tokens += batch.tokens
                advance(sum(len(wanted[each]) for each in batch.requests))
    seconds = time.perf_counter() - started - (batcher.check_seconds - checking)
    unshared = {each.ids: each.last_read + 1 for each in sorted(wanted, key=lambda r: r.last_read)}
    return Work(0, tokens, batcher.check_tokens, batcher.notices, sum(unshared.values()), seconds)


def _check_drift(llm: LoadedLlm, batcher: Batcher, order: Order) -> None:
    spec = order.extractor.cache.spec

    def states_of(key: Key) -> Tensor:
        (batch,) = batcher.batches([request := request_for(key, spec.settings)])
        batcher.check_tokens += batch.tokens
        return batch.states[request].to(spec.dtype)

    made_up = trial_ids(llm.tower.config)
    known = llm.findings.references
    if (name := spec.key()) not in known:
        known[name] = states_of(made_up)
    check_no_drift(order.extractor.cache, order.cached, (made_up, known[name]), states_of)


def plan_states(
    settings: DataSettings,
    template: Template,
    texts: Sequence[Texts],
    device: torch.device,
    in_memory: InMemory | None = None,
    dry_run: bool = False,
    marks: Sequence[Mark | None] | None = None,
    answers: Sequence[Texts] | None = None,
) -> tuple[Extractor, Prompts]:
    """Finds the LLM, tokenizes the texts and picks the cache, all without loading the weights.

    The quick checks come first, so that a mistake does not wait for the weights' download. A
    `dry_run` does not touch the weights at all, and has an empty fingerprint for them.
    """
    if in_memory and in_memory.model is not None:
        llm: Llm = InMemoryLlm(settings, device, in_memory)
    else:
        llm = SavedLlm(settings, device, in_memory and in_memory.tokenizer)
    prompts = llm.tokenize(template, texts, marks, answers)
    width = llm.site_width()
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
