"""From a run's settings to its LLM, which may be given by name or as a model in memory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers

from cd_lightning.base.files import scratch_folder
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, non_default, settings_from
from cd_lightning.config.settings import WHOLE_PROMPT, DataSettings, InMemory
from cd_lightning.data.examples import Mark
from cd_lightning.data.template import Template
from cd_lightning.llm.architecture import was_misread
from cd_lightning.llm.base import Llm
from cd_lightning.llm.drafts import Texts
from cd_lightning.llm.in_memory import InMemoryLlm, can_be_cached
from cd_lightning.llm.prompts import Prompts
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.llm.settings import LlmSettings
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.extraction import REREAD, Extractor

LlmOrName = str | os.PathLike[str] | torch.nn.Module


def plan_states(
    settings: DataSettings,
    template: Template,
    texts: Sequence[Texts],
    device: torch.device,
    in_memory: InMemory,
    dry_run: bool = False,
    marks: Sequence[Mark | None] | None = None,
    answers: Sequence[Texts] | None = None,
) -> tuple[Extractor, Prompts]:
    """Finds the LLM, tokenizes the texts and picks the cache, all without loading the weights.

    The quick checks come first, so that a mistake does not wait for the weights' download. A
    `dry_run` does not touch the weights at all, and has an empty fingerprint for them.
    """
    llm = open_llm(settings, device, in_memory)
    if settings.needs_head and not llm.is_causal:
        raise InputError(
            f"{llm.settings.llm} is an encoder, which gives no next token to score answers by. "
            "Pass a decoder as --data.llm, or use `fit` on labels alone, without answers."
        )
    span = WHOLE_PROMPT if settings.reads_response else settings.span
    response_tokens = llm.settings.max_new_tokens if settings.generates else 0
    prompts = llm.tokenize(template, texts, marks, answers, span, response_tokens)
    width = llm.site_width()
    weights = "" if dry_run else llm.fingerprint
    if weights and was_misread(llm.config, settings.site):
        weights += REREAD
    spec = StateSpec(weights, llm.n_layers, llm.settings, llm.restores_soft_cap())
    cache = StateCache(settings.cache_dir, spec)
    return Extractor(llm, cache, width, settings.memory_gb), prompts


def llm_settings(given: DataSettings) -> LlmSettings:
    return settings_from(LlmSettings, given, needs_head=given.needs_head)


def open_llm(given: DataSettings, device: torch.device, in_memory: InMemory) -> Llm:
    """Finds the LLM and its tokenizer, and loads no weights."""
    if in_memory.model is None:
        return SavedLlm(llm_settings(given), device, in_memory.tokenizer)
    llm = InMemoryLlm(llm_settings(given), device, in_memory)
    for name, value in non_default(given, Tag.LOADING).items():
        if value != llm.actual.get(name):
            raise InputError(
                f"A model in memory runs as it is, so {name} cannot be chosen. "
                "Leave it out, or pass the model's name as llm."
            )
    return llm


@contextmanager
def with_llm(settings: DataSettings, llm: LlmOrName | None) -> Iterator[tuple[DataSettings, Any]]:
    """Yields the settings that name the LLM, and the model if it is in memory.

    A model whose states cannot be cached gets a temporary cache.
    """
    if isinstance(llm, str | os.PathLike):
        yield replace(settings, llm=os.fspath(llm)), None
    elif llm is None or can_be_cached(llm):
        yield settings, llm
    else:
        with scratch_folder(settings.cache_dir) as folder:
            yield replace(settings, cache_dir=folder), llm


@contextmanager
def loading_bars(wanted: bool) -> Iterator[None]:
    hides = not wanted and transformers.logging.is_progress_bar_enabled()
    if hides:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            transformers.logging.enable_progress_bar()
