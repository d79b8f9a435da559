"""Fills the cache with the states that it lacks."""

import gc
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from tqdm.auto import tqdm

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.llm import loading
from cd_lightning.llm.architecture import Sites, batching_horizon
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.passes import Passes
from cd_lightning.llm.prompts import TokenIds
from cd_lightning.llm.self_check import choose_pass
from cd_lightning.llm.source import Source

CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class Extraction:
    """What a run had to compute.

    Attributes:
        computed: The distinct prompts that the cache lacked.
        tokens: Those that went through the LLM for them, padding included.
        check_tokens: Those that went through it besides, in the self-check.
    """

    prompts: int
    computed: int
    tokens: int
    check_tokens: int
    seconds: float


def extract(
    source: Source,
    spec: StateSpec,
    cache: StateCache,
    prompts: Sequence[TokenIds],
    device: torch.device,
    progress: bool = True,
) -> tuple[Extraction, list[Notice]]:
    """Loads the LLM only if a state is missing, and frees it afterwards."""
    started = time.perf_counter()
    missing = cache.missing(prompts)
    tokens = check_tokens = 0
    notices: list[Notice] = []
    if missing:
        with _without_casting_notes():
            llm = loading.load_llm(source, spec.dtype, spec.quantization, device)
            tokens, check_tokens, notices = _compute(llm, spec, cache, missing, progress)
        del llm
        gc.collect()
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()
    seconds = time.perf_counter() - started
    return Extraction(len(prompts), len(missing), tokens, check_tokens, seconds), notices


def _compute(
    llm: Any, spec: StateSpec, cache: StateCache, prompts: Sequence[TokenIds], progress: bool
) -> tuple[int, int, list[Notice]]:
    passes = Passes(llm, Sites(llm, spec.site, spec.layers), spec.pooling)
    # int8 picks its outliers per batch, so a prompt's state would depend on its neighbours.
    int8 = getattr(llm, "is_loaded_in_8bit", False)
    horizon = 0 if int8 else batching_horizon(llm.config.get_text_config())
    batched = [prompt for prompt in prompts if len(prompt) <= horizon]
    alone = [prompt for prompt in prompts if len(prompt) > horizon]
    batch_tokens = CPU_BATCH_TOKENS if llm.device.type == "cpu" else GPU_BATCH_TOKENS
    tokens = 0
    bar = tqdm(total=len(prompts), desc="Hidden states", unit=" prompts", disable=not progress)
    with bar, cache.writing() as add:
        choice = choose_pass(passes, batched, batch_tokens)
        for batch in chain(choice.run(batched, batch_tokens), passes.plain(alone)):
            if not batch.states.isfinite().all():
                cure = "Pass --data.dtype bfloat16 or float32"
                raise InputError(
                    f"Some hidden states are not finite in {spec.dtype}. "
                    f"{cure if spec.dtype == 'float16' else 'Check the weights of --data.llm'}."
                )
            add(batch.prompts, batch.states)
            tokens += batch.tokens
            bar.update(len(batch.prompts))
    return tokens, choice.tokens, list(choice.notices)


@contextmanager
def _without_casting_notes() -> Iterator[None]:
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
