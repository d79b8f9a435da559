"""Where a loaded model's sites are, checked against a pass of the model itself."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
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
from cd_lightning.llm.trial import TRIAL_LENGTH, Trial, count_wrapped_tokens, run_trial

Index = tuple[int | slice, ...]


@dataclass
class SelfCheckResults:
    """The results of a model's trial passes and self-checks, kept so that each runs only once.

    It holds names and no modules, so it does not keep the model alive.

    Attributes:
        sites: The names of each checked site's modules.
        pads_input: Whether the model pads its own input.
        choices: The batching strategies that the self-check chose, by layers and kinds of request.
        references: A made-up prompt's states, by cache key, to compare with those of a cache.
        credits: The tokens that spot checks may spend, by the kind of batch.
        faults: What a real batch has shown to be wrong with a strategy, by its name.
    """

    sites: dict[str, list[str]] = field(default_factory=dict)
    pads_input: bool = False
    notices: list[Notice] = field(default_factory=list)
    choices: dict[Hashable, Any] = field(default_factory=dict)
    references: dict[Hashable, Tensor] = field(default_factory=dict)
    credits: dict[Hashable, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)

    def share_faults(self, faults: dict[str, str]) -> None:
        """Makes a run's `faults` and these one record, so that each learns of the other's."""
        faults.update(self.faults)
        self.faults = faults


class LoadedLlm:
    """A text tower, or a whole language model, that is ready to run, and its sites.

    A name can lead to a wrong module, so a site is tried before its first use. It must give one
    vector per token, once in every layer, and `residual` must be the model's own hidden states.

    Attributes:
        wrapper: The PEFT model around the tower, if there is one.
    """

    def __init__(self, tower: Any, wrapper: Any = None) -> None:
        self.tower = tower
        self.wrapper = wrapper
        self.layers = layer_list(tower)
        self.check_results = SelfCheckResults()
        self._stream = active_stream(tower.config)
        self._checked: dict[str, list[nn.Module]] = {}

    def modules(self, site: str, layers: int | None = None) -> list[nn.Module]:
        """The module whose input or output is the site, in each layer or in the first `layers`."""
        if site not in self._checked and site in self.check_results.sites:
            self._checked[site] = list(
                map(self.tower.get_submodule, self.check_results.sites[site])
            )
        if site not in self._checked:
            is_shallow = layers is not None and layers < len(self.layers)
            if is_shallow and site != "residual" and not may_pad(self.tower.config):
                # No trial, since it would run all layers. Each pass checks the shapes anyway.
                return site_modules(self.tower, site)[:layers]
            self._checked[site] = self._checked_modules(site)
            names = {module: name for name, module in self.tower.named_modules()}
            self.check_results.sites[site] = [names[module] for module in self._checked[site]]
        return self._checked[site][:layers]

    def prompt_part(self, values: Tensor, shape: Sequence[int], virtual_tokens: int = 0) -> Index:
        """An index that picks the prompts' tokens out of a site's `values`.

        It leaves out leading `virtual_tokens`, the model's own padding and other residual streams.
        `shape` is that of the token ids, [prompts, length]. What is picked must be
        [prompts, length, width], [length, prompts, width] or [prompts * length, width].
        """
        n_prompts, length = shape
        index = self.active_stream_index(values)
        if virtual_tokens or self.check_results.pads_input:
            has_prompt_axis = values.ndim - len(index) == 3
            if has_prompt_axis:
                index += (slice(None),)
            stop = virtual_tokens + length if self.check_results.pads_input else None
            index += (slice(virtual_tokens, stop),)
        sizes = list(values[index].shape[:-1]) if values.ndim > 1 else []
        if sizes not in ([n_prompts, length], [length, n_prompts], [n_prompts * length]):
            raise not_one_vector_error()
        return index

    def active_stream_index(self, values: Tensor) -> Index:
        """An index of the active stream, if `values` is [streams, prompts, length, width]."""
        return (self._stream,) if values.ndim == 4 and self._stream is not None else ()

    @cached_property
    def virtual_tokens(self) -> int:
        """How many tokens the wrapper puts ahead of a prompt, as in prompt tuning."""
        if not self.check_results.pads_input:
            return count_wrapped_tokens(self.wrapper, self.tower, self.layers[0]) - TRIAL_LENGTH
        if self.wrapper.active_peft_config.is_prompt_learning:
            # Virtual tokens cannot be told from the model's own padding.
            raise not_one_vector_error()
        return 0

    def _checked_modules(self, site: str) -> list[nn.Module]:
        """Finds a site's modules, and refuses the site unless a trial pass bears them out."""
        modules = site_modules(self.tower, site)
        trial = self._trial([*modules, *self.layers])
        if site != HEAD and len(trial.hidden_states) > len(self.layers) + 2:
            raise InputError(
                f"{type(self.tower).__name__} has {len(trial.hidden_states) - 1} hidden states, "
                f"but {len(self.layers)} layers to read them from. Choose another --data.llm."
            )
        self.check_results.pads_input = self._is_padded(trial)
        if site == "residual" and not self._are_hidden_states(modules, trial):
            trial = self._trial(list(self.tower.modules()))
            modules = self._modules_giving_hidden_states(trial)
        for module in modules:
            calls = trial.inputs[module] if is_read_at_input(site) else trial.outputs[module]
            if len(calls) != 1 or calls[0] is None:
                raise not_once_error(site)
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
        unpadded = first[:, :TRIAL_LENGTH]
        return any(_are_same_states(unpadded, state) for state in trial.hidden_states[:2])

    def _gives(self, module: nn.Module, trial: Trial, hidden_state: Tensor) -> bool:
        """Whether a module ran once in the trial, and its output was `hidden_state`."""
        calls = trial.outputs[module]
        if len(calls) != 1 or calls[0] is None:
            return False
        values = calls[0]
        if values.ndim == 4 and hidden_state.ndim == 3 and self._stream is not None:
            values = values[self._stream]
        if self.check_results.pads_input and values.ndim == 3:
            values = values[:, :TRIAL_LENGTH]
        return _are_same_states(values, hidden_state)

    def _are_hidden_states(self, modules: list[nn.Module], trial: Trial) -> bool:
        """Whether the modules' outputs are the hidden states that the model itself reports.

        The last layer is not compared, since the model reports it only after the final norm.
        """
        if not trial.hidden_states:
            message = (
                "The LLM gives no hidden states of its own, so it could not be checked that its "
                "layers' outputs are its residual stream."
            )
            self.check_results.notices.append(Notice("site_unchecked", message))
            return True
        compared = modules[:-1]
        # Most models list their embeddings first, and some do not.
        for states in (trial.hidden_states[1:], trial.hidden_states):
            if len(states) < len(compared):
                continue
            pairs = zip(compared, states, strict=False)
            if all(self._gives(module, trial, state) for module, state in pairs):
                return True
        return False

    def _modules_giving_hidden_states(self, trial: Trial) -> list[nn.Module]:
        """Searches all modules for the hidden states, in a model that does more between layers."""
        names = {module: name for name, module in self.tower.named_modules()}
        finished = [module for module in reversed(trial.outputs) if module is not self.tower]
        found: list[nn.Module] = []
        for hidden_state in trial.hidden_states[1 : len(self.layers)]:
            for module in finished:
                if self._gives(module, trial, hidden_state):
                    found.append(module)
                    break
        if found and len(found) == len(self.layers) - 1:
            # The last layer cannot be compared, so its name is guessed from the layer before.
            last = len(found)
            name = names[found[-1]]
            following = re.sub(rf"\.{last - 1}\b", f".{last}", name, count=1)
            if following == name:
                return [*found, self.layers[-1]]
            with suppress(AttributeError):
                return [*found, self.tower.get_submodule(following)]
        raise InputError(
            f"No module of {type(self.tower).__name__} gives the hidden states that the model "
            "itself reports, so its residual stream cannot be read. Choose another --data.site."
        )


def not_once_error(site: str) -> InputError:
    advice = "--data.llm" if site == "residual" else "--data.site, such as residual"
    return InputError(f"The site {site} does not run once in every layer. Choose another {advice}.")


def not_one_vector_error() -> InputError:
    return InputError(
        "This site does not give one vector of one width per token and layer. "
        "Choose another --data.site, such as residual or mlp_input."
    )


def _are_same_states(values: Tensor, hidden_state: Any) -> bool:
    """Whether two tensors hold the same vectors for the trial's one prompt.

    Both are squeezed, since a model may use [1, tokens, width] or [tokens, 1, width].
    """
    if not isinstance(hidden_state, Tensor):
        return False
    found = values.squeeze()
    expected = hidden_state.squeeze()
    if found.shape != expected.shape:
        return False
    return torch.allclose(found.to(expected), expected, rtol=1e-5, atol=0, equal_nan=True)
