"""A model that the user has in memory. It runs where and as it is, and is left as it was found."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
import xxhash
from torch import Tensor, nn

from cd_lightning.base.devices import exact_inference
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, non_default
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.llm.architecture import input_device, is_encoder, site_width, text_tower
from cd_lightning.llm.base import Llm
from cd_lightning.llm.hooks import first_tensor
from cd_lightning.llm.layout import Findings, LoadedLlm
from cd_lightning.llm.prompts import private_copy
from cd_lightning.llm.special_tokens import TRIAL_TEXT
from cd_lightning.llm.trial import StopPassError

IN_MEMORY_WEIGHTS = "memory:"  # Begins the fingerprint of a model that has no files.
_QUANTIZED = {"Linear8bitLt": "int8", "Linear4bit": "nf4"}
HASHING_THREADS = 4
# A model's findings serve later calls, as long as it is the same in all that could change them.
_FINDINGS: WeakKeyDictionary[nn.Module, tuple[object, Findings]] = WeakKeyDictionary()


class InMemoryLlm(Llm):
    """A transformers model, as it is or inside PEFT's wrapper."""

    owns_weights = False

    def __init__(self, settings: DataSettings, device: torch.device, objects: InMemory) -> None:
        self._model = getattr(objects.model, "_orig_mod", objects.model)  # Less torch.compile.
        inner = unwrapped(self._model)
        self._tower = text_tower(inner, inner.config)
        # PEFT adds virtual tokens, and switches some adapters on, only in its own forward.
        if (
            settings.answers
            and not is_encoder(inner.config)
            and inner.get_output_embeddings() is None
        ):
            raise InputError(
                f"A {type(inner).__name__} has no head to give answers with. Load the model with "
                "AutoModelForCausalLM."
            )
        run = inner if settings.answers else self._tower
        self._loaded = LoadedLlm(run, self._model if self._model is not inner else None)
        if objects.tokenizer is None:
            raise InputError("A model in memory needs its tokenizer. Pass tokenizer=...")
        kinds = {type(module).__name__ for module in self._tower.modules()}
        own = {
            "llm": inner.name_or_path or type(inner).__name__,
            "dtype": str(self._tower.dtype).removeprefix("torch."),
            "quantization": next((_QUANTIZED[kind] for kind in _QUANTIZED if kind in kinds), None),
        }
        for name, value in non_default(settings, Tag.LOADING).items():
            if value != own.get(name):
                raise InputError(
                    f"A model in memory runs as it is, so {name} cannot be chosen. "
                    "Leave it out, or pass the model's name as llm."
                )
        super().__init__(settings, inner.config, private_copy(objects.tokenizer), device, **own)
        self.n_layers = len(self._loaded.layers)  # Some may have been cut off.

    @cached_property
    def fingerprint(self) -> str:
        """Covers a prompt's states too, since adapters are scaled or switched off unseen."""
        digest = hashlib.sha256(self.config.to_json_string().encode())
        tensors = chain(self._model.parameters(), self._model.buffers(), self._trial_states())
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            digest.update(b"".join(pool.map(_digest, tensors)))
        found = IN_MEMORY_WEIGHTS + digest.hexdigest()
        if can_be_cached(self._model):
            self._recall_findings(found)
        return found

    def head_fingerprint(self) -> str:
        """One prompt's logits, since an adapter past the last layer changes no state."""
        model = self._loaded.tower
        ids = self._trial_ids()
        with self.loaded(), exact_inference(ids.device):
            output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return _digest(output.logits).hex()

    def _trial_ids(self) -> Tensor:
        ids = self.tokenizer(TRIAL_TEXT)["input_ids"]
        return torch.tensor([ids], device=input_device(self._tower))

    def _recall_findings(self, fingerprint: str) -> None:
        modules = [(name, type(each)) for name, each in self._loaded.tower.named_modules()]
        devices = [each.device for each in self._model.parameters()]
        state = fingerprint, modules, devices, self._text._attn_implementation
        then, findings = _FINDINGS.get(self._model, (None, self._loaded.findings))
        if then == state:
            self._loaded.findings = findings
        _FINDINGS[self._model] = state, self._loaded.findings

    def site_width(self) -> int:
        if self._model in _FINDINGS:
            _ = self.fingerprint  # It may show that the site has been tried.
        with self.loaded() as llm:
            llm.modules(self.settings.site)
        return site_width(self._tower, self.settings.site)

    def n_parameters(self) -> int | None:
        return int(self._tower.num_parameters())

    @contextmanager
    def loaded(self) -> Iterator[LoadedLlm]:
        """In evaluation mode by the flags alone, since some modules' `eval` merges adapters."""
        training = [module for module in self._model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield self._loaded
        finally:
            for module in training:
                module.training = True

    def _trial_states(self) -> list[Tensor]:
        """Every layer's mean output for one prompt. Caches are known by their very bits."""
        ids = self._trial_ids()
        means = []
        device = ids.device

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            values = first_tensor(output)
            own = values.reshape(1, -1, values.shape[-1])[:, -ids.numel() :].float()
            means.append((own.sum(1) / torch.tensor([[ids.numel()]], device=own.device)).cpu())
            if len(means) == len(self._loaded.layers):
                raise StopPassError

        model = self._tower if self._loaded.wrapper is None else self._loaded.wrapper
        with self.loaded(), exact_inference(device), ExitStack() as hooks, suppress(StopPassError):
            for layer in self._loaded.layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return [torch.cat(means, dim=1).to(self._tower.dtype)]


def _digest(tensor: Tensor) -> bytes:
    if tensor.is_meta:
        return b""
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return xxhash.xxh3_128_digest(content.data)


def can_be_cached(model: Any) -> bool:
    """Whether the model's fingerprint can be trusted.

    A hook or a patched forward may do anything, and offloaded weights cannot be hashed.
    """
    hooks = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    model = getattr(model, "_orig_mod", model)
    unwrapped(model)
    for module in model.modules():
        hooks += [module._forward_hooks, module._forward_pre_hooks]
        if "forward" in vars(module):
            return False
    homes = (getattr(hook, "__module__", None) or "" for each in hooks for hook in each.values())
    # transformers leaves hooks of its own, once it has been asked for hidden states.
    ours = all(home.startswith("transformers.") for home in homes)
    return ours and not any(each.is_meta for each in model.parameters())


def unwrapped(model: Any) -> Any:
    """The model of transformers, without the wrappers of PEFT and torch.compile."""
    model = getattr(model, "_orig_mod", model)
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((each for each in modules if isinstance(each, transformers.PreTrainedModel)), None)
    if inner is None or not (inner is model or hasattr(model, "peft_config")):
        raise InputError(
            f"llm is a {type(model).__name__}. Pass a name, a folder, or a model of transformers "
            "or PEFT."
        )
    return inner
