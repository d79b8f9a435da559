"""Where an LLM comes from, and the usual answer: files, which are loaded only when needed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.base.memory import release_memory
from cd_lightning.llm import inventory, loading, preflight, remote_code
from cd_lightning.llm.cache import StateSpec
from cd_lightning.llm.fingerprint import weights_fingerprint
from cd_lightning.llm.options import LlmOptions, Quantization
from cd_lightning.llm.prompts import spared
from cd_lightning.llm.sites import HEAD
from cd_lightning.llm.source import find_source


@dataclass(frozen=True)
class Running:
    """A text tower that is ready to run. `wrapper` is what its user calls, if that adds to it."""

    tower: Any
    wrapper: Any = None


class Origin(Protocol):
    """`config` is the whole model's. `commit` is the one that the Hub served."""

    name: str
    commit: str | None
    is_random: bool
    config: Any
    quantization: Quantization | None
    notices: list[Notice]

    def tokenizer(self) -> Any: ...

    def dtype(self, device: torch.device) -> str: ...

    def site_width(self, site: str) -> int:
        """The width that the states are expected to have. A wrong site is refused."""

    def fingerprint(self) -> str: ...

    def parameters(self) -> int | None:
        """Of the text tower."""

    def running(self, spec: StateSpec, device: torch.device) -> AbstractContextManager[Running]: ...


class _Shelf:
    """Holds the LLM that was loaded last, and frees it before the next one is loaded."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._held: tuple[object, Running] | None = None

    def take(self, key: object, loading: AbstractContextManager[Running]) -> Running:
        if self._held is None or self._held[0] != key:
            self.clear()
            self._held = key, self._stack.enter_context(loading)
        return self._held[1]

    def clear(self) -> None:
        self._held = None
        self._stack.close()
        release_memory()


_SHELF: ContextVar[_Shelf | None] = ContextVar("shelf", default=None)


@contextmanager
def keeping_llms() -> Iterator[None]:
    """Within it, runs that follow each other with one LLM load it once."""
    token = _SHELF.set(shelf := _Shelf())
    try:
        yield
    finally:
        _SHELF.reset(token)
        shelf.clear()


class StoredLlm:
    """In a folder, or on the Hugging Face Hub."""

    def __init__(self, options: LlmOptions) -> None:
        self._options = options
        self._source = find_source(options.llm, options.revision, options.trust_remote_code)
        self.name, self.commit = options.llm, self._source.commit
        self.is_random = options.random_weights
        self.quantization = options.quantization
        self.notices = remote_code.check_consent(self._source)
        self.config = loading.load_config(self._source)
        preflight.check_device_map(self._source, self.config, options.device_map)

    def tokenizer(self) -> Any:
        return spared(self._options.tokenizer) or loading.load_tokenizer(self._source)

    def dtype(self, device: torch.device) -> str:
        return loading.resolve_dtype(self._options.dtype, device)

    def site_width(self, site: str) -> int:
        return preflight.site_width(self._source, self.config, site)

    def fingerprint(self) -> str:
        if self._options.without_weights:
            return ""
        seed = self._options.seed if self._options.random_weights else None
        return weights_fingerprint(self._source, self.config, self._options.cache_dir, seed)

    def parameters(self) -> int | None:
        return preflight.parameter_count(self._source, self.config, self._options.cache_dir)

    def running(self, spec: StateSpec, device: torch.device) -> AbstractContextManager[Running]:
        if (shelf := _SHELF.get()) is None:
            return self._loaded(spec, device)
        key = (
            spec.weights,
            spec.dtype,
            spec.quantization,
            spec.site == HEAD,
            device,
            self._options.device_map,
        )
        return nullcontext(shelf.take(key, self._loaded(spec, device)))

    @contextmanager
    def _loaded(self, spec: StateSpec, device: torch.device) -> Iterator[Running]:
        if self._options.random_weights:
            yield Running(loading.random_llm(self._source, spec.dtype, self._options.seed, device))
            return
        with ExitStack() as kept:
            placement = loading.Placement(device)
            if (device_map := self._options.device_map) is not None:
                folder = kept.enter_context(inventory.scratch_folder(self._options.cache_dir))
                placement = loading.Placement(device, device_map, folder)
            tower = loading.load_llm(
                self._source, spec.dtype, spec.quantization, placement, spec.site == HEAD
            )
            if self.fingerprint() != spec.weights:
                raise InputError(
                    f"The files of {self.name} changed while the run started. "
                    "Wait until they are written, and run the same command again."
                )
            yield Running(tower)
