"""The contenders in edits of the last token. Each gives (prompts, shifts, batch size) -> log-odds.

shifts: [prompts, layers, width], by the layer that each is added to. The log-odds of " True"
against " False" are [prompts, layers].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks.speed.extractors import LLM, _left_padded, _tokenizer

ANSWERS = [" False", " True"]
Editor = Callable[[list[str], dict[int, Any], int], Any]


def ours(device: str) -> Editor:
    """Our edits, with the self-check and the cache. The batch size is the edits per layer."""
    from benchmarks.ours import edit as edited

    model = _model(device)
    tokenizer = _tokenizer()

    def edit(prompts: list[str], shifts: dict[int, Any], kinds: int) -> Any:
        every = torch.tensor(np.stack(list(shifts.values()), 1))[:, None].repeat(1, kinds, 1, 1)
        return edited(model, tokenizer, prompts, every, ANSWERS)[:, : len(shifts)]

    return edit


def hooks(device: str) -> Editor:
    model = _model(device)

    def one_pass(given: dict[str, Tensor], layer: int, shift: Tensor) -> Tensor:
        def add(_: Any, __: Any, output: Tensor) -> None:
            output[:, -1] += shift

        with model.model.layers[layer].register_forward_hook(add):
            return model(**given, use_cache=False, logits_to_keep=1).logits

    return _by_layer(one_pass, device)


def nnsight(device: str) -> Editor:
    import nnsight

    traced = nnsight.NNsight(_model(device))

    def one_pass(given: dict[str, Tensor], layer: int, shift: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with traced.trace(**given, use_cache=False, logits_to_keep=1):
            traced.model.layers[layer].output[:, -1] += shift
            seen.append(traced.lm_head.output)
        return seen[0]

    return _by_layer(one_pass, device)


def _model(device: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(LLM, dtype=torch.float32).to(device)


def _by_layer(one_pass: Callable[[dict[str, Tensor], int, Tensor], Tensor], device: str) -> Editor:
    tokenizer = _tokenizer()
    no, yes = (each[0] for each in tokenizer(ANSWERS)["input_ids"])

    @torch.no_grad()
    def edit(prompts: list[str], shifts: dict[int, Any], size: int) -> Any:
        parts = []
        for start in range(0, len(prompts), size):
            given = _left_padded(tokenizer, prompts[start : start + size], device)
            own = {
                k: torch.tensor(v[start : start + size], device=device) for k, v in shifts.items()
            }
            logits = torch.stack([one_pass(given, *each)[:, -1] for each in own.items()], 1)
            parts.append((logits[..., yes] - logits[..., no]).cpu().numpy())
        return np.concatenate(parts)

    return edit


CONTENDERS = {"ours": ours, "hooks": hooks, "nnsight": nnsight}
