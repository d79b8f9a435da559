"""Where a loaded model's sites are, checked against a pass of the model itself."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.llm.architecture import (
    HEAD,
    active_stream,
    is_read_at_input,
    layer_list,
    may_pad,
    site_modules,
)
from cd_lightning.llm.trial import TRIAL_LENGTH, Trial, run_trial, tokens_under

Index = tuple[int | slice, ...]


@dataclass
class Findings:
    """What trials of a model have shown, so that they run once. It does not keep the model alive.

    Attributes:
        sites: The names of each site's modules.
        pads: Whether the model pads its input.
        choices: The self-check's, by what it tried.
        references: A made-up prompt's states, by what was read.
    """

    sites: dict[str, list[str]] = field(default_factory=dict)
    pads: bool = False
    notices: list[Notice] = field(default_factory=list)
    choices: dict[Hashable, Any] = field(default_factory=dict)
    references: dict[Hashable, Tensor] = field(default_factory=dict)


class LoadedLlm:
    """A text tower, or a whole language model, that is ready to run, and its sites.

    A name can lead to a wrong module, so a site is tried before its first use. It must give one
    vector per token, once in every layer, and `residual` must be the model's own hidden states.

    Attributes:
        wrapper: What its user calls, if that adds to the tower, as PEFT's models do.
    """

    def __init__(self, tower: Any, wrapper: Any = None) -> None:
        self.tower, self.wrapper, self.layers = tower, wrapper, layer_list(tower)
        self.findings, self._stream = Findings(), active_stream(tower.config)
        self._checked: dict[str, list[nn.Module]] = {}

    def modules(self, site: str, layers: int | None = None) -> list[nn.Module]:
        """Each layer's module whose input or output is the site, or the first `layers`'."""
        if site not in self._checked and site in self.findings.sites:
            self._checked[site] = list(map(self.tower.get_submodule, self.findings.sites[site]))
        if site not in self._checked:
            is_shallow = layers is not None and layers < len(self.layers)
            if is_shallow and site != "residual" and not may_pad(self.tower.config):
                # The trial would run the other layers too, and each pass checks the shapes.
                return site_modules(self.tower, site)[:layers]
            self._checked[site] = self._check(site)
            names = {module: name for name, module in self.tower.named_modules()}
            self.findings.sites[site] = [names[module] for module in self._checked[site]]
        return self._checked[site][:layers]

    def prompt_part(self, values: Tensor, shape: Sequence[int], ahead: int = 0) -> Index:
        """Where the prompts' tokens lie in a site's values, for ids of `shape`: [prompts, length].

        Beside them may be virtual tokens `ahead`, the model's padding, or other streams.
        """
        stream = self.stream_of(values)
        tokens = slice(ahead, ahead + shape[1] if self.findings.pads else None)
        by_prompt = (slice(None),) * (values.ndim - len(stream) == 3)
        index = (*stream, *by_prompt, tokens) if ahead or self.findings.pads else stream
        sizes = list(values[index].shape[:-1]) if values.ndim > 1 else []
        if sizes not in ([*shape], [shape[1], shape[0]], [shape[0] * shape[1]]):
            raise not_one_vector()
        return index

    def stream_of(self, values: Tensor) -> Index:
        return (self._stream,) if values.ndim == 4 and self._stream is not None else ()

    @cached_property
    def virtual_tokens(self) -> int:
        """How many tokens the wrapper puts ahead of a prompt, as in prompt tuning."""
        if not self.findings.pads:
            return tokens_under(self.wrapper, self.tower, self.layers[0]) - TRIAL_LENGTH
        if self.wrapper.active_peft_config.is_prompt_learning:
            raise not_one_vector()  # They cannot be told from the model's own padding.
        return 0

    def _check(self, site: str) -> list[nn.Module]:
        modules = site_modules(self.tower, site)
        trial = self._trial([*modules, *self.layers])
        if site != HEAD and len(trial.hidden_states) > len(self.layers) + 2:
            raise InputError(
                f"{type(self.tower).__name__} has {len(trial.hidden_states) - 1} hidden states, "
                f"but {len(self.layers)} layers to read them from. Choose another --data.llm."
            )
        self.findings.pads = self._is_padded(trial)
        if site == "residual" and not self._are_hidden_states(modules, trial):
            trial = self._trial(list(self.tower.modules()))
            modules = self._makers_of_hidden_states(trial)
        for module in modules:
            calls = (trial.inputs if is_read_at_input(site) else trial.outputs)[module]
            if len(calls) != 1 or calls[0] is None:
                raise not_once(site)
            self.prompt_part(calls[0], (1, TRIAL_LENGTH))
        return modules

    def _trial(self, watched: list[nn.Module]) -> Trial:
        try:
            return run_trial(self.tower, watched)
        except Exception as error:  # Models fail in every possible way.
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The LLM's plain forward pass failed on a prompt of {TRIAL_LENGTH} tokens: "
                f"{described(error)}. Try another --data.dtype, --data.quantization or --data.llm."
            ) from error

    def _is_padded(self, trial: Trial) -> bool:
        """Whether the model pads its input on the right, as Longformer does, and hides that."""
        first = next(iter(trial.outputs[self.layers[0]]), None)
        if first is None or first.ndim != 3 or first.shape[1] <= TRIAL_LENGTH:
            return False
        return any(_same(first[:, :TRIAL_LENGTH], own) for own in trial.hidden_states[:2])

    def _gives(self, module: nn.Module, trial: Trial, own: Tensor) -> bool:
        calls = trial.outputs[module]
        if len(calls) != 1 or (values := calls[0]) is None:
            return False
        if values.ndim == 4 and own.ndim == 3 and self._stream is not None:
            values = values[self._stream]
        return _same(
            values[:, :TRIAL_LENGTH] if self.findings.pads and values.ndim == 3 else values, own
        )

    def _are_hidden_states(self, modules: list[nn.Module], trial: Trial) -> bool:
        """Of all layers but the last, whose state the model gives only after its final norm."""
        if not trial.hidden_states:
            message = (
                "The LLM gives no hidden states of its own, so it could not be checked that its "
                "layers' outputs are its residual stream."
            )
            self.findings.notices.append(Notice("site_unchecked", message))
            return True
        return any(  # Most models list their embeddings first.
            len(owns := trial.hidden_states[first:]) >= len(modules) - 1
            and all(self._gives(m, trial, own) for m, own in zip(modules[:-1], owns, strict=False))
            for first in (1, 0)
        )

    def _makers_of_hidden_states(self, trial: Trial) -> list[nn.Module]:
        """For a model that does more between its layers, the modules that give its states."""
        names = {module: name for name, module in self.tower.named_modules()}
        finished = [module for module in reversed(trial.outputs) if module is not self.tower]
        found: list[nn.Module] = []
        for own in trial.hidden_states[1 : len(self.layers)]:
            makers = (module for module in finished if self._gives(module, trial, own))
            found += list(islice(makers, 1))
        if found and len(found) == len(self.layers) - 1:
            # The last layer's module is the one after that of the layer before.
            last, name = len(found), names[found[-1]]
            following = re.sub(rf"\.{last - 1}\b", f".{last}", name, count=1)
            if following == name:
                return [*found, self.layers[-1]]
            with suppress(AttributeError):
                return [*found, self.tower.get_submodule(following)]
        raise InputError(
            f"No module of {type(self.tower).__name__} gives the hidden states that the model "
            "itself reports, so its residual stream cannot be read. Choose another --data.site."
        )


def not_once(site: str) -> InputError:
    cure = "--data.llm" if site == "residual" else "--data.site, such as residual"
    return InputError(f"The site {site} does not run once in every layer. Choose another {cure}.")


def not_one_vector() -> InputError:
    return InputError(
        "This site does not give one vector of one width per token and layer. "
        "Choose another --data.site, such as residual or mlp_input."
    )


def _same(values: Tensor, own: Any) -> bool:
    """Whether they are the same tokens' vectors. Some models put the tokens before the prompts."""
    if not isinstance(own, Tensor) or values.squeeze().shape != own.squeeze().shape:
        return False
    return torch.allclose(values.squeeze().to(own), own.squeeze(), 1e-5, 0, equal_nan=True)
