"""Computes prompts' states on one rank, and stores them as it goes."""

import logging
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from cd_lightning.base.devices import CPU, budget_bytes
from cd_lightning.base.files import write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.llm.base import Llm
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Batch, Passes
from cd_lightning.llm.passes.tolerance import OF_CACHE, OF_COARSE_CACHE
from cd_lightning.llm.requests import Request
from cd_lightning.store import inventory
from cd_lightning.store.cache import StateCache
from cd_lightning.store.keyed_store import Item, KeyedStore
from cd_lightning.store.keys import Key, ids_of, request_for

# The share of the memory budget for one batch's states, and for one shard. At worst, each of the
# two exists in four copies.
BUFFER_SHARE = 1 / 16
# Ends the weights' fingerprint where format 1 read the wrong states, so that those are not served.
REREAD = ":2"
# The devices on which a thread for writing would only take cores from the forward pass.
BUSY_HOSTS = ("cpu",)
# The file with a made-up prompt's states, which checks runs that share no row with the cache.
REFERENCE = "reference"


@dataclass(frozen=True)
class RankWork:
    """What one rank sent through the LLM, and how long that took.

    Attributes:
        computed: The number of prompts.
        check_tokens: The further tokens that checks took.
        unshared_tokens: What `tokens` would be if prompts shared no prefixes.
    """

    computed: int = 0
    tokens: int = 0
    check_tokens: int = 0
    unshared_tokens: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Extractor:
    """An LLM with the cache that it fills.

    Attributes:
        width: The expected width of the states.
        memory_gb: The user's memory budget, if any.
    """

    llm: Llm
    cache: StateCache
    width: int
    memory_gb: float | None = None

    def memory(self, device: torch.device = CPU) -> float:
        """The bytes that may be used on a device. On a GPU, ask once the LLM has been loaded."""
        return budget_bytes(self.memory_gb, device)

    def down_to(self, layer: int) -> Self:
        """An extractor that leaves out the layers above `layer`."""
        spec = replace(self.cache.spec, layers=layer + 1)
        return replace(self, cache=StateCache(self.cache.root, spec))

    def store_of(
        self, content: str, rows: int, digest: Callable[[Item], bytes], **facts: object
    ) -> KeyedStore[Item]:
        """A store of what the LLM's head gives: a float64 tensor of [rows, any width] per item.

        `content` names it, and `facts` are all else that the tensors depend on.
        """
        own = {"content": content, "head": self.llm.head_fingerprint(), **facts}
        return KeyedStore(
            self.cache.root, self.cache.spec.facts() | own, rows, torch.float64, digest
        )

    def note_use(self) -> None:
        mark = " (random weights)" if self.llm.settings.random_weights else ""
        inventory.note_use(self.cache.folder, self.llm.settings.llm + mark)


@dataclass(frozen=True)
class MissingStates:
    """The `keys` whose states an extractor's cache lacks.

    `cached` are keys that it has. A few of those are computed again, to check for drift.
    """

    extractor: Extractor
    keys: Collection[Key]
    cached: Sequence[Key]

    @property
    def bytes_per_prompt(self) -> int:
        return self.extractor.cache.spec.bytes_per_prompt(self.extractor.width)


def compute(
    to_fill: Sequence[MissingStates], advance: Callable[[int], None], llm: LoadedLlm
) -> RankWork:
    """Computes and stores the states that several caches of one LLM lack, in one pass.

    The first cache is the run's own, and only its prompts count as `computed`. `advance` is told
    how many states each batch made.
    """
    own_run = to_fill[0]
    to_fill = [missing for missing in to_fill if missing.keys]
    first = to_fill[0].extractor
    buffer_bytes = BUFFER_SHARE * first.memory()
    prompt_bytes = sum(missing.bytes_per_prompt for missing in to_fill)
    passes = Passes(llm, first.cache.spec.layers, max(2, int(buffer_bytes / prompt_bytes)))
    batcher = Batcher(passes, first.llm.is_causal)
    # For each request, where its states go: a cache's function that adds them, and their key there.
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
        for missing in to_fill:
            try:
                _check_drift(passes, batcher, missing)
            except InputError:
                if missing is own_run:
                    raise
                continue  # A companion run will report the drift itself.
            cache = missing.extractor.cache
            add = open_files.enter_context(cache.writing(buffer_bytes / len(to_fill)))
            missing.extractor.note_use()
            for key in missing.keys:
                wanted[request_for(key, cache.spec.settings)].append((add, key))
        started = time.perf_counter()
        earlier_check_seconds = passes.check_seconds
        tokens = 0
        with _in_background(keep, first.llm.device.type not in BUSY_HOSTS) as hand_over:
            for batch in batcher.batches(list(wanted)):
                hand_over(batch)
                tokens += batch.tokens
                advance(sum(len(wanted[each]) for each in batch.requests))
    check_seconds = passes.check_seconds - earlier_check_seconds
    seconds = time.perf_counter() - started - check_seconds
    # A prompt with several requests counts once, up to the last token that any of them reads.
    by_last_read = sorted(wanted, key=lambda request: request.last_read)
    lengths = {request.ids: request.last_read + 1 for request in by_last_read}
    return RankWork(len(own_run.keys), tokens, passes.check_tokens, sum(lengths.values()), seconds)


def _check_drift(passes: Passes, batcher: Batcher, missing: MissingStates) -> None:
    """Refuses a cache whose states differ from those that the LLM gives, before any are added.

    The cache's key covers the weights, but not the libraries, whose versions can compute otherwise.
    It compares the shortest and the median of the cached prompts, and a made-up one. A cache
    without the made-up one's states is given them.
    """
    llm = passes.llm
    cache = missing.extractor.cache
    spec = cache.spec

    def states_of(key: Key) -> Tensor:
        request = request_for(key, spec.settings)
        (batch,) = batcher.batches([request])
        passes.check_tokens += batch.tokens
        return batch.states[request].to(spec.dtype)

    references = llm.check_results.references
    if cache.folder.name not in references:
        references[cache.folder.name] = states_of(llm.trial_ids)
    reference = references[cache.folder.name]
    by_length = sorted(missing.cached, key=lambda key: len(ids_of(key)))
    middle = len(by_length) // 2
    keys = by_length[:1] + by_length[middle : middle + 1]
    compared = {key: (cache.read([key])[:, :][:, 0], states_of(key)) for key in set(keys)}
    file = cache.folder / REFERENCE
    name = str(list(llm.trial_ids))
    stored = None
    if not cache.is_empty():
        with suppress(OSError, safetensors.SafetensorError):
            stored = safetensors.torch.load(file.read_bytes()).get(name)
    if stored is not None:
        compared[llm.trial_ids] = stored, reference
    is_precise = spec.dtype.itemsize >= 4 and spec.settings.quantization is None
    tolerance = OF_CACHE if is_precise else OF_COARSE_CACHE
    for key, (old, fresh) in compared.items():
        again = partial(states_of, key)
        excess = tolerance.excess(llm, old, fresh, again) if old.shape == fresh.shape else 1
        if excess:
            raise InputError(
                f"The LLM now gives other states than those in its cache, by {excess:.1%}, most "
                "likely since transformers or torch has changed. They must not be mixed. Remove "
                f"the old ones with `cd-lightning cache remove {cache.folder.name[:8]}`, or pass "
                "another --data.cache_dir."
            )
    if stored is None:
        write_whole(file, safetensors.torch.save({name: reference.contiguous()}))


@contextmanager
def _in_background(
    keep: Callable[[Batch], None], enabled: bool
) -> Iterator[Callable[[Batch], None]]:
    """Gives a function that runs `keep` in a thread, while the device computes the next batch.

    An error in `keep` is then raised one batch late. Unless `enabled`, it gives `keep` itself.
    """
    if not enabled:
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
        if dtype == "float16":
            cure = "Pass --data.dtype bfloat16 or float32"
        else:
            cure = "Check the weights of --data.llm"
        raise InputError(f"Some hidden states are not finite in {dtype}. {cure}.")


@contextmanager
def without_casting_notes() -> Iterator[None]:
    """Hides the note of bitsandbytes, at every int8 product, that it casts to float16.

    The note is a log record or a warning, depending on the version.
    """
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
