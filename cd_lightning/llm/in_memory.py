"""A model that the user has in memory. It runs where and as it is, and is left as it was found."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
import xxhash
from torch import Tensor, nn

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import InMemory
from cd_lightning.llm.architecture import is_encoder, site_width, text_tower
from cd_lightning.llm.base import Llm
from cd_lightning.llm.hooks import plain_pass
from cd_lightning.llm.layout import LoadedLlm, SelfCheckResults
from cd_lightning.llm.prompts import private_copy
from cd_lightning.llm.settings import LlmSettings
from cd_lightning.llm.special_tokens import TRIAL_TEXT

IN_MEMORY_WEIGHTS = "memory:"  # Begins the fingerprint of a model that has no files.
_QUANTIZED = {"Linear8bitLt": "int8", "Linear4bit": "nf4"}
HASHING_THREADS = 4
# Each model's results are reused by later calls, while nothing that could affect them has changed.
_CHECK_RESULTS: WeakKeyDictionary[nn.Module, tuple[object, SelfCheckResults]] = WeakKeyDictionary()


class InMemoryLlm(Llm):
    """A transformers model, as it is or inside PEFT's wrapper.

    Attributes:
        actual: Its name, dtype and quantization, which no setting can change.
    """

    owns_weights = False

    def __init__(self, settings: LlmSettings, device: torch.device, objects: InMemory) -> None:
        self._model = _uncompiled(objects.model)
        inner = unwrapped(self._model)
        self._tower = text_tower(inner, inner.config)
        if (
            settings.needs_head
            and not is_encoder(inner.config)
            and inner.get_output_embeddings() is None
        ):
            raise InputError(
                f"A {type(inner).__name__} has no head to give answers with. Load the model with "
                "AutoModelForCausalLM."
            )
        # PEFT adds virtual tokens, and switches some adapters on, only in its wrapper's forward.
        wrapper = None if self._model is inner else self._model
        self._loaded = LoadedLlm(inner if settings.needs_head else self._tower, wrapper)
        if objects.tokenizer is None:
            raise InputError("A model in memory needs its tokenizer. Pass tokenizer=...")
        kinds = {type(module).__name__ for module in self._tower.modules()}
        self.actual = {
            "llm": inner.name_or_path or type(inner).__name__,
            "dtype": str(self._tower.dtype).removeprefix("torch."),
            "quantization": next((_QUANTIZED[kind] for kind in _QUANTIZED if kind in kinds), None),
        }
        super().__init__(
            settings, inner.config, private_copy(objects.tokenizer), device, **self.actual
        )
        self.n_layers = len(self._loaded.layers)  # The user may have cut layers off.
        self.weights_device = self._loaded.device

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the configuration, the weights and one prompt's states.

        The states reveal an adapter that was scaled or switched off, which changes no weight.
        """
        digest = hashlib.sha256(self.config.to_json_string().encode())
        tensors = chain(self._model.parameters(), self._model.buffers(), [self._trial_states()])
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            digest.update(b"".join(pool.map(tensor_digest, tensors)))
        found = IN_MEMORY_WEIGHTS + digest.hexdigest()
        if can_be_cached(self._model):
            self._reuse_check_results(found)
        return found

    def head_fingerprint(self) -> str:
        """A hash of one prompt's logits, since an adapter past the last layer changes no state."""
        with self._ready() as llm:
            return tensor_digest(plain_pass(llm.tower, self._trial_ids(), llm.device).logits).hex()

    def generation_config(self) -> Any:
        return getattr(self._loaded.tower, "generation_config", None)

    def _trial_ids(self) -> list[int]:
        return list(self.tokenizer(TRIAL_TEXT)["input_ids"])

    def _reuse_check_results(self, fingerprint: str) -> None:
        """Takes over an earlier call's results if the model is unchanged, and registers ours."""
        modules = [(name, type(each)) for name, each in self._loaded.tower.named_modules()]
        devices = [each.device for each in self._model.parameters()]
        state = fingerprint, modules, devices, self._text_config._attn_implementation
        if self._model in _CHECK_RESULTS:
            earlier_state, earlier_results = _CHECK_RESULTS[self._model]
            if earlier_state == state:
                self._loaded.check_results = earlier_results
        _CHECK_RESULTS[self._model] = state, self._loaded.check_results

    def site_width(self) -> int:
        if self._model in _CHECK_RESULTS:
            # Hashing restores the earlier results, which may spare the site's trial pass.
            _ = self.fingerprint
        with self._ready() as llm:
            llm.modules(self.settings.site)
        return site_width(self._tower, self.settings.site)

    def n_parameters(self) -> int | None:
        return int(self._tower.num_parameters())

    @contextmanager
    def _ready(self) -> Iterator[LoadedLlm]:
        """The model in evaluation mode, which is undone afterwards.

        It sets the `training` flags directly, since some modules' `eval` merges adapters.
        """
        training = [module for module in self._model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield self._loaded
        finally:
            for module in training:
                module.training = True

    def _trial_states(self) -> Tensor:
        """Every layer's mean output for one prompt, as one tensor: [1, layers * width].

        The result is hashed, so any change to this arithmetic would orphan users' caches.
        """
        ids = self._trial_ids()
        with self._ready() as llm:
            outputs = llm.layer_outputs(ids, len(llm.layers))
        means = []
        for values in outputs:
            # Any virtual tokens come first, and are left out.
            tokens = values.reshape(1, -1, values.shape[-1])[:, -len(ids) :].float()
            mean = tokens.sum(1) / torch.tensor([[len(ids)]], device=tokens.device)
            means.append(mean.cpu())
        return torch.cat(means, dim=1).to(self._tower.dtype)


def tensor_digest(tensor: Tensor) -> bytes:
    if tensor.is_meta:
        return b""
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return xxhash.xxh3_128_digest(content.data)


def can_be_cached(model: Any) -> bool:
    """Whether the model's fingerprint can be trusted.

    A hook or a patched forward may do anything, and offloaded weights cannot be hashed.
    """
    model = _uncompiled(model)
    unwrapped(model)  # Refuses anything but a model of transformers or PEFT.
    hooks = [
        *nn.modules.module._global_forward_hooks.values(),
        *nn.modules.module._global_forward_pre_hooks.values(),
    ]
    for module in model.modules():
        if "forward" in vars(module):
            return False
        hooks += module._forward_hooks.values()
        hooks += module._forward_pre_hooks.values()
    for hook in hooks:
        # transformers leaves harmless hooks of its own, once it has been asked for hidden states.
        defined_in = getattr(hook, "__module__", None) or ""
        if not defined_in.startswith("transformers."):
            return False
    return not any(each.is_meta for each in model.parameters())


def _uncompiled(model: Any) -> Any:
    """The model without the wrapper of torch.compile."""
    return getattr(model, "_orig_mod", model)


def unwrapped(model: Any) -> Any:
    """The model of transformers, without the wrappers of PEFT and torch.compile."""
    model = _uncompiled(model)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if isinstance(each, transformers.PreTrainedModel)), None)
    if inner is None or not (inner is model or hasattr(model, "peft_config")):
        raise InputError(
            f"llm is a {type(model).__name__}. Pass a name, a folder, or a model of transformers "
            "or PEFT."
        )
    return inner
