"""An LLM in files, whose weights are loaded only when they are needed.

It is identified by its content. The files' hashes come from the Hub or are cached, so a warm run
reads no weights.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from cd_lightning.base.devices import release_memory
from cd_lightning.base.files import file_sha256, scratch_folder, unreadable, write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.llm.architecture import (
    USUAL_SITES,
    hidden_width,
    ignores_soft_cap,
    site_width,
    soft_cap,
    text_config,
)
from cd_lightning.llm.base import Llm
from cd_lightning.llm.layout import LoadedLlm, SelfCheckResults
from cd_lightning.llm.prompts import private_copy
from cd_lightning.llm.settings import LlmSettings
from cd_lightning.llm.weights import loading
from cd_lightning.llm.weights.placement import Placement, quantization_in_effect
from cd_lightning.llm.weights.source import Source, check_consent, find_source

# Entries of config.json that describe the saving or text generation. Any other may change a state.
_NO_EFFECT = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}
_SHA256 = "[0-9a-f]{64}"
LINK_SECONDS = 60  # The Hub's client links a file into its snapshot once it has downloaded it.
QUICK_HASH_SECONDS = 1.0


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
        settings: LlmSettings,
        device: torch.device,
        tokenizer: Any = None,
        with_head: bool = False,
    ) -> None:
        self._cache_dir = settings.cache_dir
        self._with_head = with_head or settings.needs_head
        self._seed = settings.seed if settings.random_weights else None
        self._own = _LastLoaded()
        self._early: LoadedLlm | None = None  # Loaded while its files were hashed.
        self._offload_folder = ExitStack()
        source = find_source(settings.llm, settings.revision, bool(settings.trust_remote_code))
        notices = check_consent(source, settings.trust_remote_code is False)
        config = loading.load_config(source)
        loading.check_device_map(source, config, settings.device_map, self._with_head)
        tokenizer = private_copy(tokenizer) or loading.load_tokenizer(source)
        self._source = source
        self._skeleton = partial(loading.load_skeleton, source, config)
        quantization, more = quantization_in_effect(settings.quantization, config, self._skeleton)
        dtype = loading.resolve_dtype(settings.dtype, device, config)
        self._placement = Placement(device, dtype, quantization, settings.device_map)
        resolved = {"revision": source.commit, "dtype": dtype, "quantization": quantization}
        super().__init__(settings, config, tokenizer, device, **resolved)
        self.notices = notices + more
        self.weights_device = None if settings.device_map else device

    @cached_property
    def fingerprint(self) -> str:
        return self._hash_files(meanwhile=self._load_early)

    def generation_config(self) -> Any:
        return loading.load_generation_config(self._source)

    def restores_soft_cap(self) -> bool:
        if not soft_cap(self._text_config):  # So that a warm run need not import model code.
            return False
        return ignores_soft_cap(text_config(self._skeleton().config))

    def site_width(self) -> int:
        if self.settings.site in USUAL_SITES:
            return hidden_width(self.config)
        return site_width(self._skeleton(), self.settings.site)

    def n_parameters(self) -> int | None:
        """The text tower's size. It is cached, so that a warm run need not import model code."""

        def count() -> str:
            return str(self._skeleton().num_parameters())

        identity = ["parameters", self._source.config()]
        with suppress(InputError):  # Some models cannot be built without weights.
            return int(_cached_on_disk(self._cache_dir, identity, "[0-9]+", count))
        return None

    def release(self) -> None:
        super().release()
        self._own.clear()
        if self._early is not None:
            self._early = None
            self._offload_folder.close()
            release_memory()

    def _ready(self) -> AbstractContextManager[LoadedLlm]:
        key = (self.fingerprint, self._placement, self._with_head)
        return nullcontext(self._holder().get_or_load(key, self._load()))

    def _holder(self) -> _LastLoaded:
        return _LAST_LOADED.get() or self._own

    def _load_early(self) -> None:
        """Loads weights that were never hashed here, and so hardly have states in the cache."""
        self._holder().clear()
        with suppress(InputError):  # It is raised again if the run does need them.
            self._early = self._read_weights()

    @contextmanager
    def _load(self) -> Iterator[LoadedLlm]:
        llm = self._early or self._read_weights()
        self._early = None
        with self._offload_folder:
            if self._hash_files() != self.fingerprint:
                raise _changed_error(self._source)
            yield llm

    def _read_weights(self) -> LoadedLlm:
        placement = self._placement
        if self._seed is not None:
            return LoadedLlm(loading.random_llm(self._source, self.config, placement, self._seed))
        with ExitStack() as stack:
            if placement.device_map:
                folder = stack.enter_context(scratch_folder(self._cache_dir))
                placement = replace(placement, folder=folder)
            llm = loading.load_llm(self._source, placement, self._with_head)
            self._offload_folder = stack.pop_all()
        return llm

    def _hash_files(self, meanwhile: Callable[[], None] = lambda: None) -> str:
        return weights_fingerprint(
            self._source, self.config, self._cache_dir, self._seed, meanwhile
        )


def weights_fingerprint(
    source: Source,
    config: Any,
    cache_root: Path,
    seed: int | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> str:
    """SHA-256 over the weights, the configuration and any code of the model's own that runs.

    A `seed` means random weights, which are identified by it and by the libraries' versions.
    `meanwhile` is called if the hashing takes long, and runs beside it.
    """
    if seed is None:
        files = source.weight_files() + (source.adapter.files if source.adapter else [])
        before = list(map(_identity, files))
        with ThreadPoolExecutor() as pool:
            hashing = [pool.submit(_hash, path, cache_root) for path in files]
            if wait(hashing, QUICK_HASH_SECONDS).not_done:
                meanwhile()
        hashes = [each.result() for each in hashing]
        if before != list(map(_identity, files)):
            raise _changed_error(source)
    else:
        versions = [version(name).split("+")[0] for name in ("torch", "transformers")]
        hashes = [f"random {seed}", *versions]
    hashes += map(file_sha256, loading.own_code(source, config))
    relevant = {key: value for key, value in source.config().items() if key not in _NO_EFFECT}
    return hashlib.sha256(json.dumps([relevant, hashes], sort_keys=True).encode()).hexdigest()


def _changed_error(source: Source) -> InputError:
    return InputError(
        f"The files of {source.name} changed while the run started. "
        "Wait until they are written, and run the same command again."
    )


def _identity(path: Path) -> tuple[object, ...]:
    try:
        status = path.stat()
    except OSError as error:
        raise unreadable(path, error) from error
    # The change time gives away new weights even where a copy kept the other two.
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(path: Path, cache_root: Path) -> str:
    try:
        read = partial(file_sha256, path)
        return _hubs_hash(path) or _cached_on_disk(cache_root, _identity(path), _SHA256, read)
    except OSError as error:
        raise unreadable(path, error) from error


def _hubs_hash(path: Path) -> str | None:
    """The SHA-256 that names a large file in the Hub's cache, unless it was changed since it came.

    Saving a model into its snapshot would write through the link, and leave the name as it is.
    """
    if not path.is_symlink():
        return None
    blob = path.readlink()
    link = path.lstat()
    status = path.stat()
    is_as_downloaded = 0 <= link.st_mtime - status.st_mtime < LINK_SECONDS
    is_as_downloaded &= status.st_ctime <= link.st_ctime
    is_blob = blob.parent.name == "blobs" and re.fullmatch(_SHA256, blob.name)
    return blob.name if is_blob and is_as_downloaded else None


def _cached_on_disk(
    root: Path, identity: Sequence[object], pattern: str, compute: Callable[[], str]
) -> str:
    """The result of `compute`, cached in a small file that is named after `identity`.

    A cached value that does not match the regular expression `pattern` is computed again.
    """
    description = " ".join(ascii(str(each)) for each in identity)
    path = root / "hashes" / hashlib.sha256(description.encode()).hexdigest()
    with suppress(OSError):
        cached = path.read_bytes()
        if re.fullmatch(pattern.encode(), cached):
            return cached.decode()
    value = compute()
    with suppress(InputError):  # A full or read-only cache still serves what it has.
        write_whole(path, value.encode())
    return value
