"""Puts a twin's states into a row's forward pass, and measures the LLM's answer.

Every result is a log-odds: that of the twin's answer against the row's own.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, product

import torch
from torch import Tensor

from cd_lightning.config.errors import InputError
from cd_lightning.experiments.trace.plan import TwinPair
from cd_lightning.llm.answers import AnswerScorer, answer_prefixes
from cd_lightning.llm.architecture import ATTENTION_HEADS, HEAD, head_count
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Edit, Read, Request
from cd_lightning.llm.token_ids import TokenIds, shared_length
from cd_lightning.store.extraction import check_finite

Head = tuple[int, int]
"""A layer, and the number of one of its attention heads."""
Trial = tuple[Request, ...]
"""One way to run a prompt: a read of the LM head's input after each prefix of the answers."""

_WHOLE = slice(None)


class Patcher:
    """Runs patched prompts through a loaded LLM. `dtype` names what that computes in."""

    def __init__(self, llm: LoadedLlm, dtype: str) -> None:
        self.batcher = Batcher(Passes(llm), causal=True)
        self._dtype = dtype
        self._scorer = AnswerScorer(llm.tower)
        self._layers = len(llm.layers)
        self._heads = head_count(llm.text)
        self._finds_heads: bool | None = None

    def unpatched(self, pairs: Sequence[TwinPair]) -> Tensor:
        """[pairs, 2 + layers]: after the row's prompt, after the twin's, and by each layer's lens.

        The lens puts a layer's output in place of the last layer's, so that the model's own final
        norm and unembedding follow. It does so for each of the answers' tokens.
        """
        continued = [[pair.ids + each for each in answer_prefixes(pair.answers)] for pair in pairs]
        states = self.batcher.states(_read(ids, len(ids) - 1) for ids in chain(*continued))
        trials = []
        for pair, prompts in zip(pairs, continued, strict=True):
            own = [_trial(pair), _trial(replace(pair, ids=pair.twin_ids))]
            for layer in range(self._layers):
                own.append(tuple(self._through_lens(ids, layer, states) for ids in prompts))
            trials.append(own)
        return self._log_odds(pairs, trials)

    def shifts(self, pairs: Sequence[TwinPair]) -> Tensor:
        """[pairs, (spans + heads) × layers]: how far each patch moves the log-odds.

        A span's or a head's layers lie together. The heads' are NaN if they cannot be found.
        """
        spans = [[_changing(pair, *tokens) for tokens in pair.spans] for pair in pairs]
        reads = [
            _read(pair.twin_ids, position)
            for pair, own in zip(pairs, spans, strict=True)
            for _, theirs in own
            for position in theirs
        ]
        has_heads = self._has_heads(pairs[0])
        if has_heads:
            reads += [_read_heads(pair) for pair in pairs]
        states = self.batcher.states(reads)
        trials = []
        for pair, own_spans in zip(pairs, spans, strict=True):
            by_tokens = {each: self._span_trials(pair, *each, states) for each in set(own_spans)}
            own = [_trial(pair), *chain(*map(by_tokens.__getitem__, own_spans))]
            if has_heads:
                for head, layer in product(range(self._heads), range(self._layers)):
                    own.append(_trial(pair, self._head_edit(pair, (layer, head), states)))
            trials.append(own)
        odds = self._log_odds(pairs, trials)
        shifts = odds[:, 1:] - odds[:, :1]
        lacking = 0 if has_heads else self._heads * self._layers
        return torch.nn.functional.pad(shifts, (0, lacking), value=torch.nan)

    def shifts_together(self, pairs: Sequence[TwinPair], heads: Sequence[Head]) -> Tensor:
        """[pairs, 1]: how far the log-odds move when all these heads are patched at once."""
        states = self.batcher.states(map(_read_heads, pairs))
        trials = []
        for pair in pairs:
            edits = (self._head_edit(pair, head, states) for head in heads)
            trials.append([_trial(pair), _trial(pair, *edits)])
        return self._log_odds(pairs, trials).diff(dim=1)

    def _has_heads(self, pair: TwinPair) -> bool:
        """Whether every layer has one output projection whose input divides among the heads."""
        if self._finds_heads is None:
            self._finds_heads = False
            if self._heads:
                try:
                    (states,) = self.batcher.states([_read_heads(pair)]).values()
                except InputError:
                    return False
                self._finds_heads = states.shape[1] % self._heads == 0
        return self._finds_heads

    def _span_trials(
        self, pair: TwinPair, own: range, theirs: range, states: dict[Request, Tensor]
    ) -> list[Trial]:
        """A trial for each layer, with the twin's states at `theirs` in place of those at `own`."""
        plain = _trial(pair)
        if not own:
            return [plain] * self._layers
        donated = torch.stack([states[_read(pair.twin_ids, at)] for at in theirs], dim=1)
        trials = [
            _trial(pair, Edit(layer, tuple(own), vectors, replaces=_WHOLE))
            for layer, vectors in enumerate(donated)
        ]
        if own.stop < len(pair.ids):  # No layer is left that would carry it to the last token.
            trials[-1] = plain
        return trials

    def _head_edit(self, pair: TwinPair, head: Head, states: dict[Request, Tensor]) -> Edit:
        layer, number = head
        all_heads = states[_read_heads(pair)][layer]
        width = len(all_heads) // self._heads
        channels = slice(number * width, (number + 1) * width)
        last = (len(pair.ids) - 1,)
        return Edit(layer, last, all_heads[None, channels], ATTENTION_HEADS, channels)

    def _through_lens(self, ids: TokenIds, layer: int, states: dict[Request, Tensor]) -> Request:
        last = len(ids) - 1
        output = states[_read(ids, last)][layer]
        edit = Edit(self._layers - 1, (last,), output[None], replaces=_WHOLE)
        return Request(ids, Read(HEAD), (edit,))

    def _log_odds(self, pairs: Sequence[TwinPair], trials: list[list[Trial]]) -> Tensor:
        """[pairs, trials]. A trial that occurs twice is run and scored once."""
        distinct = [list(dict.fromkeys(own)) for own in trials]
        by_pair = self.batcher.stacked([list(chain(*own)) for own in distinct])
        scores = self._scorer.scores(by_pair, [pair.answers for pair in pairs])
        check_finite(scores, self._dtype)
        odds = []
        for own, own_distinct, own_scores in zip(trials, distinct, scores, strict=True):
            places = {trial: at for at, trial in enumerate(own_distinct)}
            odds.append(own_scores.diff(dim=1)[[places[trial] for trial in own], 0])
        return torch.stack(odds)


def _changing(pair: TwinPair, own: range, theirs: range) -> tuple[range, range]:
    """A span's tokens, less those before the twins' first difference, whose states are the same."""
    if own.start != theirs.start:
        return own, theirs
    same = max(0, shared_length(pair.ids, pair.twin_ids) - own.start)
    return own[same:], theirs[same:]


def _trial(pair: TwinPair, *edits: Edit) -> Trial:
    prefixes = answer_prefixes(pair.answers)
    return tuple(Request(pair.ids + prefix, Read(HEAD), edits) for prefix in prefixes)


def _read(ids: TokenIds, position: int) -> Request:
    return Request(ids, Read("residual", "last", (position,)))


def _read_heads(pair: TwinPair) -> Request:
    return Request(pair.twin_ids, Read(ATTENTION_HEADS))
