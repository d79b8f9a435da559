"""A model that the user has in memory. It runs where and as it is, and is left as it was found."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import transformers
import xxhash
from torch import nn

from cd_lightning.base.errors import InputError, Notice
from cd_lightning.llm import architecture, preflight
from cd_lightning.llm.cache import StateSpec
from cd_lightning.llm.fingerprint import IN_MEMORY
from cd_lightning.llm.options import LlmOptions, Quantization
from cd_lightning.llm.origin import Running
from cd_lightning.llm.passes import Passes
from cd_lightning.llm.prompts import spared
from cd_lightning.llm.sites import Sites

_QUANTIZED: dict[str, Quantization] = {"Linear8bitLt": "int8", "Linear4bit": "nf4"}
_TRIAL = "The city of Paris is in France."


class BorrowedLlm:
    """A transformers model, as it is or inside PEFT's wrapper."""

    def __init__(self, options: LlmOptions) -> None:
        self._model = getattr(options.model, "_orig_mod", options.model)  # Less torch.compile.
        inner = _inner(self._model)
        self._tower = architecture.text_tower(inner, inner.config)
        # PEFT adds virtual tokens, and switches some adapters on, only in its own forward.
        self._wrapper = self._model if self._model is not inner else None
        self._tokenizer = spared(options.tokenizer)
        if self._tokenizer is None:
            raise InputError("A model in memory needs its tokenizer. Pass tokenizer=...")
        self.name = inner.name_or_path or type(inner).__name__
        self.commit: str | None = None
        self.is_random, self.config = False, inner.config
        self.notices: list[Notice] = []
        kinds = {type(module).__name__ for module in self._tower.modules()}
        self.quantization = next((_QUANTIZED[kind] for kind in _QUANTIZED if kind in kinds), None)
        own = {"dtype": ("auto", self.dtype()), "quantization": (None, self.quantization)}
        for name in (*own, "revision", "device_map"):
            if getattr(options, name) not in own.get(name, (None,)):
                raise InputError(
                    f"A model in memory runs as it is, so {name} cannot be chosen. "
                    "Leave it out, or pass the model's name as llm."
                )

    def tokenizer(self) -> Any:
        return self._tokenizer

    def dtype(self, device: torch.device | None = None) -> str:
        return str(self._tower.dtype).removeprefix("torch.")

    def site_width(self, site: str) -> int:
        return preflight.width_in(self._tower, site)

    def fingerprint(self) -> str:
        """Of the tensors, and of a prompt's states: adapters are scaled or switched off unseen."""
        with self._evaluating():
            layers = architecture.text_config(self.config).num_hidden_layers
            sites = Sites(self._tower, "residual", layers)
            passes = Passes(self._tower, sites, "mean", wrapper=self._wrapper)
            (trial,) = passes.plain([tuple(self.tokenizer()(_TRIAL)["input_ids"])])
        digest = hashlib.sha256(self.config.to_json_string().encode())
        for tensor in chain(self._model.parameters(), self._model.buffers(), [trial.states]):
            if not tensor.is_meta:
                content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                digest.update(xxhash.xxh3_128_digest(content.data))
        return IN_MEMORY + digest.hexdigest()

    def parameters(self) -> int | None:
        return int(self._tower.num_parameters())

    @contextmanager
    def running(self, spec: StateSpec, device: torch.device) -> Iterator[Running]:
        with self._evaluating():
            yield Running(self._tower, self._wrapper)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """By the flags alone, since some modules' `eval` merges their adapters."""
        training = [module for module in self._model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True


def can_be_cached(model: Any) -> bool:
    """A hook or a patched forward may do anything, and offloaded weights cannot be hashed."""
    hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    model = getattr(model, "_orig_mod", model)
    _inner(model)
    for module in model.modules():
        hooks += [module._forward_hooks, module._forward_pre_hooks]
        if "forward" in vars(module):
            return False
    homes = (getattr(hook, "__module__", None) or "" for each in hooks for hook in each.values())
    # transformers leaves hooks of its own, once it has been asked for hidden states.
    ours = all(home.startswith("transformers.") for home in homes)
    return ours and not any(each.is_meta for each in model.parameters())


def _inner(model: Any) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if isinstance(each, transformers.PreTrainedModel)), None)
    if inner is None or not (inner is model or hasattr(model, "peft_config")):
        raise InputError(
            f"llm is a {type(model).__name__}. Pass a name, a folder, or a model of transformers "
            "or PEFT."
        )
    return inner
