"""One batch of greedy decoding with transformers' `generate`."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from cd_lightning.llm.architecture import is_hybrid, misread_window, narrowest_window
from cd_lightning.llm.generation.endings import Ending
from cd_lightning.llm.hooks import plain_pass
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.attention import is_misread_length
from cd_lightning.llm.token_ids import TokenIds, shared_length

FINISHED_SHARE = 0.25  # Once this share of a batch has finished, those rows are taken out of it.
SHORTEST_PREFIX = 2
PAD = 0  # Any token does, since it is masked.


@dataclass
class Generated:
    """The tokens after one prompt, up to the one that ends them, and their log-probabilities."""

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class GreedyDecoder:
    """Continues prompts with the likeliest token, until the `ending` or `max_new_tokens`."""

    def __init__(self, llm: LoadedLlm, ending: Ending, max_new_tokens: int) -> None:
        self._inner = llm.tower
        self._model = llm.model
        self._text = llm.text
        self._ending = ending
        self._max_new_tokens = max_new_tokens
        self._device = llm.device
        self._trial_ids = llm.trial_ids
        takes = inspect.signature(llm.tower.forward).parameters
        self._cache_name = "cache" if "cache" in takes else "past_key_values"
        self._can_skip_logits = "logits_to_keep" in takes

    def padded(self, prompts: Sequence[TokenIds]) -> list[Generated]:
        """Decodes in the usual way: padded on the left, until the last row has finished."""
        found = [Generated() for _ in prompts]
        ids, mask = self._laid_out(prompts, 0)
        self._extend(found, ids, mask, len(prompts))
        return found

    def shrinking(self, prompts: Sequence[TokenIds]) -> list[Generated]:
        """Decodes with the prompts' common beginning computed once, and finished rows taken out."""
        prefix = self.shared_prefix(prompts)
        ids, mask = self._laid_out(prompts, prefix)
        cache = transformers.DynamicCache(config=self._text)
        with_cache = {self._cache_name: cache}
        if prefix:
            self._model(input_ids=ids[:1, :prefix], use_cache=True, **with_cache, **self._last(1))
            cache.reorder_cache(ids.new_zeros(len(prompts)))  # type: ignore[arg-type]
        found = [Generated() for _ in prompts]
        active = found
        while True:
            enough = max(1, round(FINISHED_SHARE * len(active)))
            ids = self._extend(active, ids, mask, enough, **with_cache)
            going_on = [at for at, row in enumerate(active) if not self._is_finished(row)]
            if not going_on:
                return found
            active = [active[at] for at in going_on]
            kept = torch.tensor(going_on, device=self._device)
            cache.reorder_cache(kept)  # type: ignore[arg-type]
            ids = ids[kept]
            mask = torch.nn.functional.pad(mask[kept], (0, ids.shape[1] - mask.shape[1]), value=1)

    def shared_prefix(self, prompts: Sequence[TokenIds]) -> int:
        """How many first tokens `shrinking` computes only once."""
        longest = max(map(len, prompts))
        # Padding follows the prefix. It would push that out of a sliding window, and would enter a
        # recurrent layer's state.
        window = 0 if is_hybrid(self._text) else narrowest_window(self._text)
        if len(prompts) == 1 or longest + self._max_new_tokens + 2 > window:
            return 0
        prefix = min(shared_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)
        return prefix if prefix >= SHORTEST_PREFIX else 0

    @cached_property
    def cache_bytes(self) -> tuple[float, float]:
        """What the model's cache keeps of a row: for each token, and whatever the row's length.

        It is measured, since heads share keys in many ways, and recurrent layers have a state.
        """
        ids = torch.tensor([self._trial_ids], device=self._device)
        output = self._model(input_ids=ids, use_cache=True, **self._last(1))
        kept = set(_tensors_in([each for name, each in output.items() if name != "logits"]))
        of_tokens = sum(each.nbytes for each in kept if ids.shape[1] in each.shape)
        return of_tokens / ids.shape[1], sum(each.nbytes for each in kept) - of_tokens

    def plain_log_probs(self, prompt: TokenIds, tokens: Sequence[int]) -> Tensor:
        """The plain pass's log-probabilities before each of `tokens`: [tokens, vocabulary]."""
        ids = [*prompt, *tokens[:-1]]
        if self._is_misread(len(ids), is_masked=False):
            ids.append(PAD)  # No token before it sees it.
        kept = len(ids) - len(prompt) + 1
        logits: Tensor = plain_pass(self._model, ids, self._device, **self._last(kept)).logits
        return logits[0, -kept:][: len(tokens)].float().log_softmax(-1)

    def _is_misread(self, length: int, is_masked: bool) -> bool:
        """Whether CUDA may get a pass wrong. `is_masked` says that it has a mask at any length."""
        return is_misread_length(length) and (is_masked or length >= misread_window(self._text))

    def _last(self, positions: int) -> dict[str, int]:
        """The option by which a pass computes only its last logits, if the model has it."""
        return {"logits_to_keep": positions} if self._can_skip_logits else {}

    def _laid_out(self, prompts: Sequence[TokenIds], prefix: int) -> tuple[Tensor, Tensor]:
        """The token ids and their mask, each [prompts, length], padded after the `prefix`."""
        width = max(map(len, prompts))
        is_masked = prefix > 0 or min(map(len, prompts)) < width
        while any(self._is_misread(each, is_masked) for each in (width, width - prefix)):
            width += 1
        ids = []
        mask = []
        for prompt in prompts:
            gap = width - len(prompt)
            ids.append([*prompt[:prefix], *[PAD] * gap, *prompt[prefix:]])
            mask.append([1] * prefix + [0] * gap + [1] * (len(prompt) - prefix))
        return torch.tensor(ids, device=self._device), torch.tensor(mask, device=self._device)

    def _extend(
        self, rows: list[Generated], ids: Tensor, mask: Tensor, enough: int, **options: Any
    ) -> Tensor:
        """Adds tokens to the rows until `enough` have finished. Returns `ids` with those tokens."""
        log_probs = _ChosenLogProbs()
        stop = _EnoughFinished(self._ending, rows, ids.shape[1], enough)
        greedy = transformers.GenerationConfig(
            do_sample=False,
            max_new_tokens=self._max_new_tokens - len(rows[0].tokens),
            pad_token_id=PAD,
            use_cache=True,
        )
        with _without_own_generation_config(self._inner):
            longer: Tensor = self._model.generate(
                input_ids=ids,
                attention_mask=mask,
                generation_config=greedy,
                logits_processor=transformers.LogitsProcessorList([log_probs]),
                stopping_criteria=transformers.StoppingCriteriaList([stop]),
                **options,
            )
        new_tokens = longer[:, ids.shape[1] :].tolist()
        new_log_probs = torch.stack(log_probs.by_step, dim=1).tolist()
        for row, tokens, own_log_probs in zip(rows, new_tokens, new_log_probs, strict=True):
            row.tokens += tokens
            row.log_probs += own_log_probs
            end = self._ending.place(row.tokens)
            length = len(row.tokens) if end is None else end + 1
            del row.tokens[length:]
            del row.log_probs[length:]
        return longer

    def _is_finished(self, row: Generated) -> bool:
        return len(row.tokens) >= self._max_new_tokens or self._ending.place(row.tokens) is not None


class _ChosenLogProbs(transformers.LogitsProcessor):
    """Notes the log-probability of each step's likeliest token, and changes nothing."""

    def __init__(self) -> None:
        self.by_step: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        self.by_step.append(scores.log_softmax(-1).amax(-1))
        return scores


class _EnoughFinished(transformers.StoppingCriteria):
    """Stops all rows once `enough` have finished. Their new tokens begin at position `start`."""

    def __init__(self, ending: Ending, rows: list[Generated], start: int, enough: int) -> None:
        self._ending = ending
        self._rows = rows
        self._start = start
        self._enough = enough
        self._finished: set[int] = set()

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Any:
        for at, new in enumerate(input_ids[:, self._start :].tolist()):
            if at in self._finished or not self._ending.may_end(new[-1]):
                continue
            if self._ending.place(self._rows[at].tokens + new) is not None:
                self._finished.add(at)
        stops = len(self._finished) >= self._enough
        return torch.full((len(input_ids),), stops, device=input_ids.device)


def _tensors_in(kept: object) -> Iterator[Tensor]:
    """The tensors in a cache, which may lie in lists, dictionaries and attributes."""
    if isinstance(kept, Tensor):
        yield kept
    elif isinstance(kept, list | tuple):
        for each in kept:
            yield from _tensors_in(each)
    elif isinstance(kept, dict):
        yield from _tensors_in(list(kept.values()))
    elif re.search("Cache|Layer", type(kept).__name__):
        yield from _tensors_in(vars(kept))


@contextmanager
def _without_own_generation_config(model: Any) -> Iterator[None]:
    """Hides a model's own settings, from which `generate` would fill in a penalty or a ban."""
    own = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
