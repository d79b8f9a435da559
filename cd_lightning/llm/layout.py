"""A loaded model's sites: found, checked against a trial pass, and read or edited in any pass."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.llm.architecture import (
    HEAD,
    active_stream,
    input_device,
    is_read_at_input,
    layer_list,
    may_pad,
    site_modules,
    text_config,
)
from cd_lightning.llm.hooks import StopPassError, first_tensor, hook_inputs, plain_pass

TRIAL_LENGTH = 7  # A prime, and so hardly any model's width or number of heads.
Recorded = dict[nn.Module, list[Tensor | None]]
"""For each module, the first tensor of its input or output in each call."""
Index = tuple[int | slice, ...]
Visit = Callable[[str, int, Tensor], Tensor]
"""Takes a site, a layer and the values there, [tokens, width]. Returns the values to go on with."""


@dataclass(frozen=True)
class Trial:
    """The watched modules' inputs and outputs, and the model's `output_hidden_states`, if any."""

    inputs: Recorded
    outputs: Recorded
    hidden_states: list[Tensor]


@dataclass
class SelfCheckResults:
    """The results of a model's trial passes and self-checks, kept so that each runs only once.

    It holds names and no modules, so it does not keep the model alive.

    Attributes:
        sites: The names of each checked site's modules.
        widths: The width of each checked site, in each layer.
        pads_input: Whether the model pads its own input.
        choices: The batching strategies that the self-check chose, by layers and kinds of request.
        references: A made-up prompt's states, by cache key, to compare with those of a cache.
        credits: The tokens that spot checks may spend, by the kind of batch.
        faults: How a real batch of a strategy differed from the plain pass, by its name.
    """

    sites: dict[str, list[str]] = field(default_factory=dict)
    widths: dict[str, list[int]] = field(default_factory=dict)
    pads_input: bool = False
    notices: list[Notice] = field(default_factory=list)
    choices: dict[Hashable, Any] = field(default_factory=dict)
    references: dict[Hashable, Tensor] = field(default_factory=dict)
    credits: dict[Hashable, float] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)


class LoadedLlm:
    """A text tower, or a whole language model, that is ready to run, and its sites.

    A name can lead to a wrong module, so a site is tried before its first use. It must give one
    vector per token, once in every layer, and `residual` must be the model's own hidden states.

    Attributes:
        wrapper: The PEFT model around the tower, if there is one.
        model: What the plain pass calls: the wrapper, or else the tower.
        text: The configuration of the text tower.
        device: The device for token ids.
        trial_ids: A made-up prompt. It avoids the vocabulary's ends, where special tokens lie.
        notices: Warnings about the passes so far, such as that a slower strategy had to be used.
    """

    def __init__(self, tower: Any, wrapper: Any = None) -> None:
        self.tower = tower
        self.wrapper = wrapper
        self.model = tower if wrapper is None else wrapper
        self.text = text_config(tower.config)
        self.device = input_device(tower)
        self.layers = layer_list(tower)
        size = self.text.vocab_size
        self.trial_ids = tuple((size // 3 + step) % size for step in range(TRIAL_LENGTH))
        self.check_results = SelfCheckResults()
        self.notices: list[Notice] = []
        self._stream = active_stream(tower.config)

    def note(self, *notices: Notice) -> None:
        self.notices += [each for each in notices if each not in self.notices]

    def modules(self, site: str, layers: int | None = None) -> list[nn.Module]:
        """The module whose input or output is the site, in each layer or in the first `layers`."""
        checked = self.check_results.sites
        if site not in checked:
            is_shallow = layers is not None and layers < len(self.layers)
            if is_shallow and site != "residual" and not may_pad(self.tower.config):
                # No trial, since it would run all layers. Each pass checks the shapes anyway.
                return site_modules(self.tower, site)[:layers]
            names = {module: name for name, module in self.tower.named_modules()}
            checked[site] = [names[module] for module in self._checked_modules(site)]
        return list(map(self.tower.get_submodule, checked[site][:layers]))

    def widths(self, site: str) -> list[int]:
        """A site's width in each layer. Gemma 4's heads are wider in some layers than in others."""
        if site not in self.check_results.widths:
            self.modules(site)
        return self.check_results.widths[site]

    @contextmanager
    def visiting(
        self,
        modules: Mapping[str, list[nn.Module]],
        visit: Visit,
        shape: Sequence[int],
        wrapped: bool,
    ) -> Iterator[None]:
        """Calls `visit` at each of the sites' `modules`, during one forward pass in the context.

        The pass is stopped after the last visit. `shape` is that of the token ids, [rows, length].
        `wrapped` says that the pass goes through the PEFT wrapper.
        """
        n_visited = dict.fromkeys(modules, 0)
        virtual_tokens = self._virtual_tokens if wrapped else 0

        def unfinished() -> list[str]:
            return [site for site, count in n_visited.items() if count < len(modules[site])]

        def visited(site: str, layer: int, given: Any) -> Any:
            values = first_tensor(given)
            if layer != n_visited[site] or not isinstance(values, Tensor):
                raise _not_once_error(site)
            n_visited[site] += 1
            part = self._prompt_part(values, shape, virtual_tokens)
            flat = values[part].reshape(-1, values.shape[-1])
            changed = visit(site, layer, flat)
            if not unfinished():
                raise StopPassError
            if changed is flat:
                return given
            whole = values.clone()
            whole[part] = changed.view(whole[part].shape)
            return whole if given is values else (whole, *given[1:])

        def on_output(site: str, layer: int, _: Any, __: Any, output: Any) -> Any:
            return visited(site, layer, output)

        with ExitStack() as hooks, suppress(StopPassError):
            for site in modules:
                for layer, module in enumerate(modules[site]):
                    if is_read_at_input(site):
                        hook = hook_inputs(module, partial(visited, site, layer))
                    else:
                        hook = module.register_forward_hook(partial(on_output, site, layer))
                    hooks.enter_context(hook)
            yield
        if missed := unfinished():
            raise _not_once_error(missed[0])

    def _prompt_part(self, values: Tensor, shape: Sequence[int], virtual_tokens: int = 0) -> Index:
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
    def _virtual_tokens(self) -> int:
        """How many tokens the wrapper puts ahead of a prompt, as in prompt tuning."""
        if self.check_results.pads_input:
            if self.wrapper.active_peft_config.is_prompt_learning:
                # Virtual tokens cannot be told from the model's own padding.
                raise not_one_vector_error()
            return 0
        (output,) = self.layer_outputs(self.trial_ids, layers=1)
        return output.shape[-2] - TRIAL_LENGTH

    def layer_outputs(self, ids: Sequence[int], layers: int) -> list[Tensor]:
        """The outputs of the first `layers` layers in the plain pass, which then stops."""
        outputs = []

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append(first_tensor(output).clone())
            if len(outputs) == layers:
                raise StopPassError

        with ExitStack() as hooks, suppress(StopPassError):
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            plain_pass(self.model, ids, self.device)
        return outputs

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
        widths = []
        for module in modules:
            calls = trial.inputs[module] if is_read_at_input(site) else trial.outputs[module]
            if len(calls) != 1 or calls[0] is None:
                raise _not_once_error(site)
            self._prompt_part(calls[0], (1, TRIAL_LENGTH))
            widths.append(calls[0].shape[-1])
        self.check_results.widths[site] = widths
        return modules

    def _trial(self, watched: list[nn.Module]) -> Trial:
        """Sends the made-up prompt through the whole tower."""
        inputs: Recorded = defaultdict(list)
        outputs: Recorded = defaultdict(list)

        def before(module: nn.Module, given: Any) -> Any:
            inputs[module].append(_copy_of_first_tensor(given))
            return given

        def after(module: nn.Module, _: Any, output: Any) -> None:
            outputs[module].append(_copy_of_first_tensor(output))

        options = {"output_hidden_states": True, "return_dict": True}
        try:
            with _removing_leftover_hooks(self.tower), ExitStack() as hooks:
                for module in set(watched):
                    hooks.enter_context(hook_inputs(module, partial(before, module)))
                    hooks.enter_context(module.register_forward_hook(after))
                output = plain_pass(self.tower, self.trial_ids, self.device, **options)
        except Exception as error:  # Models fail in every possible way.
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The LLM's plain forward pass failed on a prompt of {TRIAL_LENGTH} tokens: "
                f"{described(error)}. Try another --data.dtype, --data.quantization or --data.llm."
            ) from error
        return Trial(inputs, outputs, list(getattr(output, "hidden_states", None) or ()))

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
        if hidden_state.ndim == 3:
            values = values[self.active_stream_index(values)]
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


def _not_once_error(site: str) -> InputError:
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


def _copy_of_first_tensor(given: Any) -> Tensor | None:
    """Copies a module's main input or output, since the model may change it in place later."""
    values = first_tensor(given)
    return values.clone() if isinstance(values, Tensor) else None


@contextmanager
def _removing_leftover_hooks(tower: Any) -> Iterator[None]:
    """Removes the hooks that transformers leaves when it is asked for hidden states."""
    before = {}
    for module in tower.modules():
        before[module] = set(module._forward_hooks), set(vars(module))
    try:
        yield
    finally:
        for module, (hooks, names) in before.items():
            for key in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[key]
            if isinstance(module, transformers.PreTrainedModel):
                # transformers also sets an attribute, to note that its hooks are installed.
                for name in vars(module).keys() - names:
                    delattr(module, name)
