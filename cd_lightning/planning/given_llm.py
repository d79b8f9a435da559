"""An LLM as a notebook gives it: by its name, or as a model in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers

from cd_lightning.base.files import scratch_folder
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.in_memory import can_be_cached

LlmOrName = str | os.PathLike[str] | torch.nn.Module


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
