"""Times extraction in 16 bits, against large products and sorted batches, and times training."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks import ours
from benchmarks.gpu_check import stand_ins
from benchmarks.gpu_check.rows import Row, error, failures, speed
from cd_lightning.base.devices import without_cudnn_attention
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.data.template import PLAIN, parse_template
from cd_lightning.llm.in_memory import InMemoryLlm
from cd_lightning.runs.given_llm import llm_settings
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.coverage import CacheCoverage, fill_cache
from cd_lightning.store.extraction import Extractor
from tests.oracles import _AS_IN_LLAMA, _LAYERS_AND_NORM, plain_states

OF_PRODUCTS, OVER_HOOKS, TRAINING_SECONDS = 0.65, {"Cities": 4, "STSA": 1.3, "IMDb": 1.3}, 5
HOOKS_TOKENS = (4096, 16384)
COMPARED, FEWEST_ROWS, ROUNDING = 6, 8, 5e-2


@dataclass(frozen=True)
class Extracted:
    states: Tensor
    coverage: CacheCoverage
    seconds: float


def extract(model: Any, texts: list[str], pooling: str = "last") -> Extracted:
    """Times extraction into an empty cache and the reading back, without the weights' hash."""
    with tempfile.TemporaryDirectory() as folder:
        settings = DataSettings(pooling=pooling, cache_dir=folder, data_dir=folder)
        objects = InMemory(model=model, tokenizer=stand_ins.tokenizer())
        started = time.perf_counter()
        llm = InMemoryLlm(llm_settings(settings), model.device, objects)
        ids = llm.tokenize(parse_template(PLAIN, ["text"]), [(each,) for each in texts]).ids
        cache = StateCache(settings.cache_dir, StateSpec("random", llm.n_layers, llm.settings))
        extractor = Extractor(llm, cache, llm.site_width())
        coverage = fill_cache(extractor, ids, ProcessGroup())
        states = cache.read(ids)[:, :].transpose(0, 1)
        return Extracted(states, coverage, time.perf_counter() - started)


def fallbacks(model: Any, found: Extracted) -> list[Row]:
    return failures(ours.fallbacks(model, found.coverage.notices))


def product_rate(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """The device's best FLOP/s on large square matrices."""
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(8):
            product = torch.nn.functional.linear(left, right)
        float(product[0, 0])
        seconds.append((time.perf_counter() - started) / 8)
    return 2 * size**3 / min(seconds)


def of_model(model: Any, rate: float, seconds: float) -> Iterator[Row]:
    """Each dataset is cut to the rows that would take these `seconds` at the products' `rate`."""
    tokenizer = stand_ins.tokenizer()
    most = rate / stand_ins.flop_per_token(model)
    for name, prompts in stand_ins.DATASETS.items():
        texts = prompts.texts()
        share = seconds * most / sum(each.count(" ") + 1 for each in texts)
        texts = texts[: max(FEWEST_ROWS, int(share * len(texts)))]
        plain = plain_states(model, tokenizer(texts[:COMPARED])["input_ids"])  # It warms up too.
        found = extract(model, texts)
        what = f"{name}, {len(texts):,} rows"
        # The median, since in 16 bits a router's near tie sends a few tokens to other experts.
        errors = (found.states[:COMPARED] - plain).norm(dim=-1) / plain.norm(dim=-1)
        yield error(f"{what}: states, median", float(errors.median()), ROUNDING)
        yield from fallbacks(model, found)
        own = found.coverage.extraction.tokens_per_second or 0
        yield Row(f"{what}: tokens a second", f"{own:,.0f}")
        yield speed(f"{what}: of large products", 100 * own / most, 100 * OF_PRODUCTS, "%")
        hooks = min(_with_hooks(model, tokenizer, texts, each) for each in HOOKS_TOKENS)
        yield speed(f"{what}: over sorted hooks", hooks / found.seconds, OVER_HOOKS[name], "x")


def of_probes(states: Tensor, labels: Tensor, test: Tensor, device: torch.device) -> Iterator[Row]:
    started = time.perf_counter()
    ours.train(states, labels, device)
    seconds = time.perf_counter() - started
    what = "{} x {:,} x {:,}".format(*states.shape)
    is_met = seconds <= TRAINING_SECONDS
    yield Row(what, f"{seconds:.2f} s", f"<= {TRAINING_SECONDS} s", "ok" if is_met else "missed")


@torch.no_grad()
def _with_hooks(model: Any, tokenizer: Any, texts: list[str], tokens: int) -> float:
    """The seconds of batches of like length, padded on the right. Infinite if they do not fit."""
    started = time.perf_counter()
    seen = list[Tensor]()
    states = []
    ids = sorted(tokenizer(texts)["input_ids"], key=len, reverse=True)

    def keep(_: Any, __: Any, values: Tensor) -> None:
        seen.append(values[rows, lasts])

    # cuDNN's plan for each new shape would slow this baseline, and flatter us.
    with without_cudnn_attention(), ExitStack() as hooks:
        path, norm = _LAYERS_AND_NORM.get(model.config.model_type, _AS_IN_LLAMA)
        for layer in model.get_submodule(path):
            hooks.enter_context(layer.get_submodule(norm).register_forward_hook(keep))
        while ids:
            size = max(1, tokens // len(ids[0]))
            batch = tokenizer.pad({"input_ids": ids[:size]}, return_tensors="pt").to(model.device)
            lasts = batch["attention_mask"].sum(1) - 1
            ids = ids[size:]
            rows = torch.arange(len(lasts), device=model.device)
            try:
                model.model(batch["input_ids"], batch["attention_mask"], use_cache=False)
            except torch.OutOfMemoryError:
                return float("inf")
            states.append(torch.stack(seen, 1).cpu())
            seen.clear()
    return time.perf_counter() - started
