"""Names an LLM by its content, and remembers file hashes so that a warm run reads no weights."""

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

    With a `seed`, the weights are random, and are known by it and by the libraries that draw them.
    """
    if seed is None:
        with ThreadPoolExecutor() as pool:
            hashes = list(pool.map(lambda path: _hash(path, cache_root), source.weight_files()))
    else:
        hashes = [
            f"random {seed}",
            *(version(name).split("+")[0] for name in ("torch", "transformers")),
        ]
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
    root: Path, identity: Sequence[object], form: str, find: Callable[[], str]
) -> str:
    """What `find` gave for this identity before, if that still has the right form."""
    name = hashlib.sha256(" ".join(map(ascii, map(str, identity))).encode()).hexdigest()
    memo = root / "hashes" / name
    with suppress(OSError):
        if re.fullmatch(form.encode(), known := memo.read_bytes()):
            return known.decode()
    found = find()
    with suppress(InputError):  # A full or read-only cache still serves what it has.
        write_whole(memo, found.encode())
    return found
