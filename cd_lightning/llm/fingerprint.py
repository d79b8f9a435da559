"""Identifies an LLM by its content. File hashes are cached, so a warm run reads no weights."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cd_lightning.base.files import file_sha256, unreadable, write_whole
from cd_lightning.config.errors import InputError
from cd_lightning.llm import loading
from cd_lightning.llm.source import Source

# Entries of config.json that describe the saving or text generation. Any other may change a state.
_NO_EFFECT = {"_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache"}


def weights_fingerprint(
    source: Source, config: Any, cache_root: Path, seed: int | None = None
) -> str:
    """SHA-256 over the weights, the configuration and any code of the model's own that runs.

    A `seed` means random weights, which are identified by it and by the libraries' versions.
    """
    if seed is None:
        with ThreadPoolExecutor() as pool:
            hashes = list(pool.map(lambda path: _hash(path, cache_root), source.weight_files()))
    else:
        versions = [version(name).split("+")[0] for name in ("torch", "transformers")]
        hashes = [f"random {seed}", *versions]
    if source.adapter is not None and seed is None:
        hashes += (_hash(path, cache_root) for path in source.adapter.files)
    hashes += map(file_sha256, loading.own_code(source, config))
    relevant = {key: value for key, value in source.config().items() if key not in _NO_EFFECT}
    return hashlib.sha256(json.dumps([relevant, hashes], sort_keys=True).encode()).hexdigest()


def _hash(path: Path, cache_root: Path) -> str:
    try:
        return _remembered_hash(path, cache_root)
    except OSError as error:
        raise unreadable(path, error) from error


def _remembered_hash(path: Path, cache_root: Path) -> str:
    status = path.stat()
    # The change time gives away new weights even where a copy kept the size and modification time.
    identity = (path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cached_on_disk(cache_root, identity, "[0-9a-f]{64}", lambda: file_sha256(path))


def cached_on_disk(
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
