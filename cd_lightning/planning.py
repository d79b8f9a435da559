"""All that is settled before the weights load: rows, prompts, the split, and the cache's key."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cd_lightning.base.errors import InputError, Notice, check_choice
from cd_lightning.data.catalogue import find_dataset
from cd_lightning.data.examples import check_template, fingerprint
from cd_lightning.data.loading import load_examples
from cd_lightning.data.split import Split, check_seed, sample, split
from cd_lightning.llm import architecture, loading, preflight, remote_code
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.fingerprint import weights_fingerprint
from cd_lightning.llm.loading import DeviceMap, Dtype, Quantization, Spread
from cd_lightning.llm.passes import Pooling
from cd_lightning.llm.prompts import Prompter, TokenIds
from cd_lightning.llm.source import Source, find_source
from cd_lightning.reporting.result import Fingerprints, Settings


@dataclass(frozen=True)
class Request:
    """`HiddenStateDataModule`'s arguments, with the defaults that need no file filled in."""

    llm: str
    dataset: str
    revision: str | None
    dtype: Dtype
    quantization: Quantization | None
    site: str
    pooling: Pooling | None
    template: str
    chat_template: bool
    max_tokens: int | None
    trust_remote_code: bool
    device_map: DeviceMap | None
    memory_gb: float | None
    limit: int | None
    test_size: float
    group_column: str | None
    seed: int
    data_dir: Path
    cache_dir: Path

    def __post_init__(self) -> None:
        check_template(self.template)
        check_choice("--data.dtype", self.dtype, Dtype)
        for name, choices in (("pooling", Pooling), ("quantization", Quantization)):
            if getattr(self, name) is not None:
                check_choice(f"--data.{name}", getattr(self, name), choices)
        if not isinstance(self.device_map, dict | None):
            check_choice("--data.device_map", self.device_map, Spread)
        for name in ("chat_template", "trust_remote_code"):
            if not isinstance(value := getattr(self, name), bool):  # "false" would count as yes.
                raise InputError(f"--data.{name} is {value!r}. Pass True or False.")
        if not 0 < self.test_size < 1:
            raise InputError(f"--data.test_size is {self.test_size}. Pass a share such as 0.2.")
        for name, unit in (("limit", "rows"), ("max_tokens", "tokens"), ("memory_gb", "gigabytes")):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"--data.{name} is {value}. Pass a number of {unit}, or omit it.")
        check_seed("--data.seed", self.seed)


@dataclass(frozen=True)
class Plan:
    """`prompts` are by the rows' ids. `width` is the one that the states are expected to have."""

    source: Source
    config: Any
    cache: StateCache
    width: int
    split: Split
    prompts: dict[int, TokenIds]
    n_truncated: int
    settings: Settings
    fingerprints: Fingerprints
    notices: list[Notice]


def make_plan(request: Request, device: torch.device) -> Plan:
    """The quick checks come first, so that a mistake does not wait for a download."""
    dataset = find_dataset(request.dataset)
    rows = load_examples(dataset, request.data_dir, request.group_column)
    rows = sample(rows, request.limit or len(rows), request.seed)
    parts = split(rows, request.test_size, request.seed)

    source = find_source(request.llm, request.revision, request.trust_remote_code)
    notices = remote_code.check_consent(source)
    config = loading.load_config(source)
    text = architecture.text_config(config)
    prompter = Prompter(
        loading.load_tokenizer(source),
        text,
        request.template,
        request.chat_template,
        request.max_tokens,
    )
    prompts = prompter([row.text for row in rows])
    if prompts.n_cut:  # Texts that have become the same must stay on one side.
        cut = [replace(row, text=kept) for row, kept in zip(rows, prompts.texts, strict=True)]
        parts = split(cut, request.test_size, request.seed)
    width = preflight.site_width(source, config, request.site)
    preflight.check_device_map(source, config, request.device_map)

    spec = StateSpec(
        weights=weights_fingerprint(source, config, request.cache_dir),
        dtype=loading.resolve_dtype(request.dtype, device),
        quantization=request.quantization,
        site=request.site,
        pooling=request.pooling or ("mean" if architecture.is_encoder(config) else "last"),
        layers=text.num_hidden_layers,
    )
    settings = Settings(
        llm=request.llm,
        revision=source.commit,
        dataset=request.dataset,
        classes=list(dataset.classes),
        template=request.template,
        chat_template=request.chat_template,
        max_tokens=prompts.max_tokens,
        site=spec.site,
        pooling=spec.pooling,
        dtype=spec.dtype,
        quantization=spec.quantization,
        limit=request.limit,
        test_size=request.test_size,
        group_column=request.group_column,
        seed=request.seed,
    )
    return Plan(
        source=source,
        config=config,
        cache=StateCache(request.cache_dir, spec),
        width=width,
        split=parts,
        prompts={row.id: ids for row, ids in zip(rows, prompts.ids, strict=True)},
        n_truncated=prompts.n_cut,
        settings=settings,
        fingerprints=Fingerprints(
            weights=spec.weights,
            data=fingerprint(rows),
            split=fingerprint(parts.train, parts.test),
            prompts=_tokens_fingerprint(prompts.ids),
        ),
        notices=[*notices, *prompts.notices],
    )


def _tokens_fingerprint(prompts: list[TokenIds]) -> str:
    digest = hashlib.sha256()
    for ids in prompts:
        digest.update(np.array([len(ids), *ids], dtype="<u4").tobytes())
    return digest.hexdigest()
