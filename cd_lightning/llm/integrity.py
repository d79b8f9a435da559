"""Refuses weights that did not load as they were saved. transformers only logs most such cases."""

from itertools import chain
from typing import Any

from torch import nn
from transformers.quantizers.auto import AutoHfQuantizer

from cd_lightning.config.errors import InputError
from cd_lightning.llm.architecture import text_config

# Buffers that old checkpoints hold, and that a model computes for itself.
_DERIVED = (
    *("inv_freq", "position_ids", "token_type_ids", "cos_cached", "sin_cached"),
    *(".masked_bias", "attn.bias", "attention.bias", "causal_mask", "_float_tensor"),
    "_extra_state",
)
# Config entries that count layers for multi-token prediction. Such layers are saved after the
# model's own, and are not loaded.
_SPARE_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def check_quantization(name: str, config: Any) -> None:
    """Refuses a quantization method that transformers would skip, reading the weights unscaled."""
    for part in (config, text_config(config)):
        saved = getattr(part, "quantization_config", None)
        if isinstance(saved, dict) and not AutoHfQuantizer.supports_quant_method(saved):
            raise InputError(
                f"{name} is quantized with {saved.get('quant_method')}, which transformers cannot "
                "read. Pass the model without quantization, or in a method that transformers knows."
            )


def missing_weights(model: Any, llm: Any, report: dict[str, Any]) -> list[str]:
    """The names of the weights that did not load, and that transformers filled at random.

    Only those of `llm` count, the part of `model` that is used. `report` is the loading info of
    `from_pretrained`.
    """
    used = {id(each) for each in chain(llm.parameters(), llm.buffers())}
    tensors = model.state_dict(keep_vars=True)
    unusable = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    missing = []
    for name in unusable:
        is_used = name not in tensors or id(tensors[name]) in used
        is_pooler = "pooler" in name.split(".")  # A pooler comes after every site.
        if is_used and not is_pooler:
            missing.append(name)
    return sorted(missing)


def check_weights(name: str, model: Any, llm: Any, report: dict[str, Any]) -> None:
    """Refuses a model that lacks weights, or that has saved weights which it did not load."""
    if missing := missing_weights(model, llm, report):
        raise InputError(
            f"The weights of {name} do not fit its config.json: {len(missing)} are missing "
            f"or of another shape, such as {missing[0]}. Download or save the model again."
        )
    if unread := _unread_weights(model, llm, report):
        raise InputError(
            f"The weights of {name} do not fit its config.json: {len(unread)} have no place in "
            f"the model, such as {unread[0]}, so it would not compute what was saved. Save it "
            "again with its own config, and with any adapters merged."
        )


def _unread_weights(model: Any, llm: Any, report: dict[str, Any]) -> list[str]:
    """The saved tensors that lie inside a module of `llm`, and were not loaded."""
    inside = {id(module) for module in llm.modules()} - {id(llm), id(llm.base_model)}
    prefix = f"{model.base_model_prefix}."
    text = text_config(model.config)
    paths = {name.removeprefix(prefix): module for name, module in model.named_modules()}
    has_spare_layers = any(getattr(text, name, 0) for name in _SPARE_LAYERS)

    def matters(key: str) -> bool:
        path = key.removeprefix(prefix)
        while path not in paths:
            path = path.rpartition(".")[0]
        is_spare = has_spare_layers and isinstance(paths[path], nn.ModuleList)
        return id(paths[path]) in inside and not is_spare and not key.endswith(_DERIVED)

    return sorted(filter(matters, report["unexpected_keys"]))
