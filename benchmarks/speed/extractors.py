"""The contenders in extraction. Each loads the model, and gives (prompts, batch size) -> states.

States are [prompts, layers, width], of the last token, at the input of the feed-forward block.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor

LLM = "HuggingFaceTB/SmolLM2-135M"
Extract = Callable[..., Any]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def ours(device: str, dtype: torch.dtype = torch.float32) -> Extract:
    """The whole public call: tokenizing, hashing, the self-check, and an empty cache's writing."""
    from cd_lightning import hidden_states

    model = transformers.AutoModel.from_pretrained(LLM, dtype=dtype).to(device)
    options = {"llm": model, "tokenizer": _tokenizer(), "progress": False}

    def extract(prompts: list[str], _: int) -> Any:
        with tempfile.TemporaryDirectory() as cache:
            return hidden_states(prompts, cache_dir=cache, **options).float().numpy()

    return extract


def ours_in_parts(device: str) -> Extract:
    """As `ours`, but gives the states together with the seconds that each part of the work took."""
    from benchmarks.speed.shares import seconds_by_part

    extract = ours(device)

    def extract_in_parts(prompts: list[str], size: int) -> Any:
        with seconds_by_part() as seconds:
            states = extract(prompts, size)
        return states, dict(seconds)

    return extract_in_parts


def baseline(device: str, site: str = "post_attention_layernorm") -> Extract:
    """The paper's way: one prompt at a time through the full model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(LLM, dtype=torch.float32).to(device)
    tokenizer = _tokenizer()
    seen = list[Tensor]()
    for layer in model.model.layers:
        layer.get_submodule(site).register_forward_hook(lambda _, __, out: seen.append(out[:, -1]))

    def one(prompts: list[str]) -> Tensor:
        seen.clear()
        model(**tokenizer(prompts, return_tensors="pt").to(device))
        return torch.stack(seen, 1)

    return lambda prompts, _: _batched(one)(prompts, 1)


def hooks(device: str, dtype: torch.dtype = torch.float32) -> Extract:
    """Plain hooks on the model without its head."""
    model = transformers.AutoModel.from_pretrained(LLM, dtype=dtype).to(device)
    tokenizer = _tokenizer()
    seen = list[Tensor]()
    for layer in model.layers:
        site = layer.post_attention_layernorm
        site.register_forward_hook(lambda _, __, out: seen.append(out[:, -1].clone()))

    def batch(prompts: list[str]) -> Tensor:
        seen.clear()
        model(**_left_padded(tokenizer, prompts, device), use_cache=False)
        return torch.stack(seen, 1).float()

    return _batched(batch)


def lmprobe(device: str) -> Extract:
    """lmprobe, which reads each layer's output and no other site."""
    from lmprobe.extraction import ActivationExtractor

    extractor = ActivationExtractor(LLM, device, layers="all", dtype=torch.float32)
    layers = extractor.layer_indices

    def batch(prompts: list[str]) -> Tensor:
        states, mask = extractor.extract_batch(prompts, layers)
        return states[range(len(prompts)), mask.cumsum(1).argmax(1)].unflatten(1, (len(layers), -1))

    return _batched(batch)


def transformer_lens(device: str) -> Extract:
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(LLM, device=device)
    tokenizer = _tokenizer()
    names = [f"blocks.{layer}.ln2.hook_out" for layer in range(model.cfg.n_layers)]

    def batch(prompts: list[str]) -> Tensor:
        given = _left_padded(tokenizer, prompts, device)
        options = {"names_filter": names, "pos_slice": -1, "logits_to_keep": 1, "use_cache": False}
        _, cache = model.run_with_cache(given.pop("input_ids"), **options, **given)
        return torch.stack([cache[name].reshape(len(prompts), -1) for name in names], 1)

    return _batched(batch)


def nnsight(device: str) -> Extract:
    from nnsight import NNsight

    model = transformers.AutoModel.from_pretrained(LLM, dtype=torch.float32).to(device)
    traced = NNsight(model)
    tokenizer = _tokenizer()

    def batch(prompts: list[str]) -> Tensor:
        seen = []
        given = _left_padded(tokenizer, prompts, device)
        with traced.trace(**given, use_cache=False) as tracer:
            for layer in traced.layers:
                seen.append(layer.post_attention_layernorm.output[:, -1].clone())
            tracer.stop()
        return torch.stack(seen, 1)

    return _batched(batch)


def _tokenizer() -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _left_padded(tokenizer: Any, prompts: list[str], device: str) -> dict[str, Tensor]:
    given = dict(tokenizer(prompts, padding=True, return_tensors="pt").to(device))
    return given | {"position_ids": (given["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def _batched(batch: Callable[[list[str]], Tensor]) -> Extract:
    @torch.no_grad()
    def extract(prompts: list[str], size: int, our_products: bool = False) -> Any:
        parts = (prompts[start : start + size] for start in range(0, len(prompts), size))
        with _with_our_products() if our_products else nullcontext():
            return np.concatenate([batch(each).cpu().numpy() for each in parts])

    return extract


@contextmanager
def _with_our_products() -> Iterator[None]:
    """Sends every linear layer to the library that we would choose.

    Replacing `Linear.forward` would not do, since nnsight holds on to the one that it first saw.
    """
    from cd_lightning.base.products import fastest_linear

    calls = count()

    def linear(*given: Tensor) -> Tensor:
        next(calls)
        return fastest_linear(*given)

    with patch("torch.nn.modules.linear.F", SimpleNamespace(linear=linear)):
        yield
    if not next(calls):
        raise SystemExit("A peer did not get our library for its products.")


CONTENDERS = {
    "ours": ours,
    "ours in parts": ours_in_parts,
    "ours in bfloat16": partial(ours, dtype=torch.bfloat16),
    "hooks": hooks,
    "hooks in bfloat16": partial(hooks, dtype=torch.bfloat16),
    "baseline": baseline,
    "outputs": lambda device: baseline(device, site=""),  # To check lmprobe against.
    "lmprobe": lmprobe,
    "transformer-lens": transformer_lens,
    "nnsight": nnsight,
}
