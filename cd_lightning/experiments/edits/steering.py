"""Adds a concept's direction to a user's own model, for as long as a context lasts."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import safetensors.torch
from torch import nn

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import listed, shown
from cd_lightning.data.spellings import match_labels
from cd_lightning.experiments.edits.record import MEANS
from cd_lightning.llm.architecture import hidden_width, text_tower
from cd_lightning.llm.hooks import first_tensor
from cd_lightning.llm.in_memory import unwrapped
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.runs.record import RunRecord


@contextmanager
def steering(
    run: RunRecord, model: Any, layer: int, towards: str, strength: float
) -> Iterator[None]:
    if MEANS not in run.files:
        raise InputError(
            "This run has no directions to steer with. They come from `fit` or probe on classes, "
            'with site="residual" or with answers.'
        )
    stored = safetensors.torch.load(run.files[MEANS])
    means = stored.get("within_groups", stored["means"])
    inner = unwrapped(model)
    label = match_labels([towards], run.classes).get(towards)
    if label is None:
        raise InputError(f'towards is "{shown(towards)}". Pass one of: {listed(run.classes)}.')
    if not isinstance(layer, Integral) or not 0 <= layer < len(means):
        raise InputError(f"layer is {layer!r}. Pass one from 0 to {len(means) - 1}.")
    llm = LoadedLlm(text_tower(inner, inner.config))
    n_layers = len(llm.layers)
    width = hidden_width(inner.config)
    if (n_layers, width) != (len(means), means.shape[2]):
        raise InputError(
            f"The model has {n_layers} layers of width {width}, and is not the run's {run.llm}. "
            "Pass that model."
        )
    others = (means[layer].sum(0) - means[layer, label]) / (len(run.classes) - 1)
    vector = strength * (means[layer, label] - others)

    def add(_: nn.Module, __: Any, output: Any) -> Any:
        values = first_tensor(output)
        moved = values.clone()
        moved[llm.active_stream_index(values)] += vector.to(values)
        return moved if output is values else (moved, *output[1:])

    with llm.modules("residual")[layer].register_forward_hook(add):
        yield
