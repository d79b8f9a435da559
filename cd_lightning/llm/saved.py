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
from cd_lightning.llm.layout import LoadedLlm, SelfCheckResults
from cd_lightning.llm.placement import Placement
from cd_lightning.llm.prompts import private_copy
from cd_lightning.llm.source import find_source


class _LastLoaded:
    """Holds the LLM that was loaded last, and frees it before the next one is loaded."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._key: object = None
        self._llm: LoadedLlm | None = None
        self._check_results = SelfCheckResults()  # They outlast the weights, for the next load.

    def get_or_load(self, key: object, load: AbstractContextManager[LoadedLlm]) -> LoadedLlm:
        if key != self._key:
            self.clear()
            self._key = key
            self._check_results = SelfCheckResults()
        if self._llm is None:
            self._llm = self._stack.enter_context(load)
            self._llm.check_results = self._check_results
        return self._llm

    def is_on_gpu(self) -> bool:
        weights = self._llm.tower.parameters() if self._llm else ()
        return any(each.device.type not in ("cpu", "meta") for each in weights)

    def clear(self) -> None:
        if self._llm is not None:
            self._llm = None
            self._stack.close()
            release_memory()


_LAST_LOADED: ContextVar[_LastLoaded | None] = ContextVar("last", default=None)


@contextmanager
def reusing_llms() -> Iterator[None]:
    """A context in which consecutive runs with the same LLM load it only once."""
    last = _LastLoaded()
    token = _LAST_LOADED.set(last)
    try:
        yield
    finally:
        _LAST_LOADED.reset(token)
        last.clear()


def unload_from_gpu() -> None:
    """Frees the LLM that `reusing_llms` holds, if it takes up a GPU's memory."""
    last = _LAST_LOADED.get()
    if last is not None and last.is_on_gpu():
        last.clear()


class SavedLlm(Llm):
    """An LLM in a folder, or on the Hugging Face Hub.

    Its LM head is loaded only `with_head`, or if the settings need it.
    """

    def __init__(
        self,
        settings: DataSettings,
        device: torch.device,
        tokenizer: Any = None,
        with_head: bool = False,
    ) -> None:
        self._given = settings
        self._with_head = with_head or settings.needs_head
        self._source = find_source(
            settings.llm, settings.revision, bool(settings.trust_remote_code)
        )
        notices = remote_code.check_consent(self._source, settings.trust_remote_code is False)
        config = loading.load_config(self._source)
        loading.check_device_map(self._source, config, settings.device_map, self._with_head)
        tokenizer = private_copy(tokenizer) or loading.load_tokenizer(self._source)
        resolved = {
            "revision": self._source.commit,
            "dtype": loading.resolve_dtype(settings.dtype, device, config),
            "quantization": quantization.in_effect(settings.quantization, config),
        }
        super().__init__(settings, config, tokenizer, device, **resolved)
        self.notices += notices
        self.notices += quantization.notices(settings.quantization, config, self._skeleton)

    @cached_property
    def fingerprint(self) -> str:
        return self._hash_files()

    def generation_config(self) -> Any:
        return loading.load_generation_config(self._source)

    @property
    def weights_device(self) -> torch.device | None:
        is_mapped = self._given.device_map is not None and not self.settings.random_weights
        return None if is_mapped else self.device

    def site_width(self) -> int:
        if self.settings.site in USUAL_SITES:
            return hidden_width(self.config)
        return site_width(self._skeleton(), self.settings.site)

    def n_parameters(self) -> int | None:
        """The text tower's size. It is cached, so that a warm run need not import model code."""
        identity = ["parameters", self._source.config()]
        root = self._given.cache_dir
        with suppress(InputError):  # Some models cannot be built without weights.
            return int(cached_on_disk(root, identity, "[0-9]+", self._count_parameters))
        return None

    @contextmanager
    def loaded(self) -> Iterator[LoadedLlm]:
        with self._reused_or_new() as llm:
            llm.check_results.share_faults(self.faults)
            yield llm

    def _reused_or_new(self) -> AbstractContextManager[LoadedLlm]:
        if self._kept is not None:
            return nullcontext(self._kept)
        last = _LAST_LOADED.get()
        if last is None:
            return self._load()
        flags = values(self.settings, Tag.LOADING, but=Tag.NAME)
        key = (self.fingerprint, flags, self._given.device_map, self.device, self._with_head)
        return nullcontext(last.get_or_load(key, self._load()))

    @contextmanager
    def _load(self) -> Iterator[LoadedLlm]:
        settings = self.settings
        device_map = self._given.device_map
        if settings.random_weights:
            yield LoadedLlm(loading.random_llm(self._source, settings, self.device))
            return
        expected = self.fingerprint
        with scratch_folder(self._given.cache_dir) if device_map else nullcontext() as folder:
            placement = Placement(self.device, device_map, folder)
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
