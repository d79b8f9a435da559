"""An LLM in files, whose weights are loaded only when they are needed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch

from cd_lightning.base.devices import release_memory
from cd_lightning.base.files import scratch_folder
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, values
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm import loading, quantization, remote_code
from cd_lightning.llm.architecture import USUAL_SITES, hidden_width, site_width, text_tower
from cd_lightning.llm.base import Llm
from cd_lightning.llm.fingerprint import cached_on_disk, weights_fingerprint
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.prompts import private_copy
from cd_lightning.llm.source import find_source


class _LastLoaded:
    """Holds the LLM that was loaded last, and frees it before the next one is loaded."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._held: tuple[object, LoadedLlm] | None = None

    def take(self, key: object, load: AbstractContextManager[LoadedLlm]) -> LoadedLlm:
        if self._held is None or self._held[0] != key:
            self.clear()
            self._held = key, self._stack.enter_context(load)
        return self._held[1]

    def clear(self) -> None:
        if self._held is not None:
            self._held = None
            self._stack.close()
            release_memory()


_LAST_LOADED: ContextVar[_LastLoaded | None] = ContextVar("last", default=None)


@contextmanager
def reusing_llms() -> Iterator[None]:
    """A context in which runs that follow each other with one LLM load it once."""
    token = _LAST_LOADED.set(last := _LastLoaded())
    try:
        yield
    finally:
        _LAST_LOADED.reset(token)
        last.clear()


class SavedLlm(Llm):
    """An LLM in a folder, or on the Hugging Face Hub. It is loaded `with_head` only on request."""

    def __init__(
        self,
        settings: DataSettings,
        device: torch.device,
        tokenizer: Any = None,
        with_head: bool = False,
    ) -> None:
        self._given = settings
        self._with_head = with_head or bool(settings.answers)
        self._source = find_source(
            settings.llm, settings.revision, bool(settings.trust_remote_code)
        )
        notices = remote_code.check_consent(self._source, settings.trust_remote_code is False)
        config = loading.load_config(self._source)
        loading.check_device_map(self._source, config, settings.device_map, self._with_head)
        tokenizer = private_copy(tokenizer) or loading.load_tokenizer(self._source)
        own = {
            "revision": self._source.commit,
            "dtype": loading.resolve_dtype(settings.dtype, device),
            "quantization": quantization.in_effect(settings.quantization, config),
        }
        super().__init__(settings, config, tokenizer, device, **own)
        self.notices += notices + quantization.notices(
            settings.quantization, config, self._skeleton
        )

    @cached_property
    def fingerprint(self) -> str:
        return self._hash_files()

    def site_width(self) -> int:
        if self.settings.site in USUAL_SITES:
            return hidden_width(self.config)
        return site_width(self._skeleton(), self.settings.site)

    def n_parameters(self) -> int | None:
        """Kept on disk, since a warm run would import the model's code for this alone."""
        identity = ["parameters", self._source.config()]
        root = self._given.cache_dir
        with suppress(InputError):  # Some models cannot be built without weights.
            return int(cached_on_disk(root, identity, "[0-9]+", self._count_parameters))
        return None

    def loaded(self) -> AbstractContextManager[LoadedLlm]:
        if (last := _LAST_LOADED.get()) is None:
            return self._load()
        flags = values(self.settings, Tag.LOADING, but=Tag.NAME), self._given.device_map
        key = (self.fingerprint, flags, self.device, self._with_head)
        return nullcontext(last.take(key, self._load()))

    @contextmanager
    def _load(self) -> Iterator[LoadedLlm]:
        settings, device_map = self.settings, self._given.device_map
        if settings.random_weights:
            yield LoadedLlm(loading.random_llm(self._source, settings, self.device))
            return
        expected = self.fingerprint
        with scratch_folder(self._given.cache_dir) if device_map else nullcontext() as folder:
            placement = loading.Placement(self.device, device_map, folder)
            llm = loading.load_llm(self._source, settings, placement, self._with_head)
            if self._hash_files() != expected:
                raise InputError(
                    f"The files of {settings.llm} changed while the run started. "
                    "Wait until they are written, and run the same command again."
                )
            yield llm

    def _hash_files(self) -> str:
        seed = self.settings.seed if self.settings.random_weights else None
        return weights_fingerprint(self._source, self.config, self._given.cache_dir, seed)

    def _skeleton(self) -> Any:
        return text_tower(loading.load_skeleton(self._source, self.config), self.config)

    def _count_parameters(self) -> str:
        return str(self._skeleton().num_parameters())
