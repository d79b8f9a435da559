"""Puts a twin's states into a row's forward pass, and measures the LLM's answer.

The measure is the logit difference: the log-odds of the twin's answer against the row's own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, product

import torch
from torch import Tensor

from cd_lightning.config.errors import InputError
from cd_lightning.experiments.trace.plan import HIDDEN_STATE, TwinPair
from cd_lightning.experiments.trace.route import Head
from cd_lightning.llm.answers import AnswerScorer, likeliest_tokens
from cd_lightning.llm.architecture import ATTENTION_HEADS, HEAD, has_two_parts, head_count
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import PLAIN, Passes
from cd_lightning.llm.requests import Edit, Read, Request
from cd_lightning.llm.token_ids import TokenIds, shared_length
from cd_lightning.llm.weights.placement import computes_in_int8
from cd_lightning.store.extraction import check_finite

Trial = tuple[Request, ...]
"""One way to run a prompt: a read of the LM head's input after each prefix of the answers."""

# What a part adds to a token's residual stream depends only on that token's values at its site. A
# part's output would not do as well: in some models it has the residual stream added already.
PARTS = {"attention": ATTENTION_HEADS, "mlp": "mlp_input"}
SITES = ("residual", *PARTS.values())
_WHOLE = slice(None)


class Patcher:
    """Runs patched prompts through a loaded LLM. `dtype` names what that computes in."""

    def __init__(self, llm: LoadedLlm, dtype: str) -> None:
        self._passes = Passes(llm)
        self.batcher = Batcher(self._passes, causal=True)
        self._llm = llm
        self._dtype = dtype
        self._scorer = AnswerScorer(llm.tower)
        self._layers = len(llm.layers)
        self._heads = head_count(llm.text)

    def unpatched(self, pairs: Sequence[TwinPair]) -> Tensor:
        """[pairs, 3 + layers]: the likeliest token, and then logit differences.

        Those are after the row's prompt, after the twin's, and by each layer's lens. The lens puts
        a layer's output in place of the last layer's, so that the model's own final norm and
        unembedding follow. It does so for each of the answers' tokens.
        """
        if self._has_hidden_state:
            raise InputError(HIDDEN_STATE)
        prompts = (ids for pair in pairs for ids in pair.continued)
        states = self.batcher.states(_read(ids, len(ids) - 1) for ids in prompts)
        trials = []
        for pair in pairs:
            own = [_trial(pair), _trial(replace(pair, ids=pair.twin_ids))]
            for layer in range(self._layers):
                own.append(tuple(self._through_lens(ids, layer, states) for ids in pair.continued))
            trials.append(own)
        odds, at_head = self._log_odds(pairs, trials)
        likeliest = torch.tensor(likeliest_tokens(self._llm.tower, at_head))
        return torch.cat([likeliest[:, None], odds], dim=1)

    def shifts(self, pairs: Sequence[TwinPair]) -> Tensor:
        """[pairs, (SITES × spans + heads) × layers]: how far each patch moves the logit difference.

        They are NaN for the parts, or for the heads, if those cannot be patched in this LLM.
        """
        sites, has_heads = self.patchable
        spans = [[_changing(pair, *tokens) for tokens in pair.spans] for pair in pairs]
        reads = [
            _read(pair.twin_ids, position, site)
            for pair, own in zip(pairs, spans, strict=True)
            for site, (_, theirs) in product(sites, own)
            for position in theirs
        ]
        if has_heads:
            reads += [_read_heads(pair.twin_ids) for pair in pairs]
        states = self.batcher.states(reads)
        heads = range(self._heads if has_heads else 0)
        trials = []
        for pair, own_spans in zip(pairs, spans, strict=True):
            own = [_trial(pair)]
            for site, tokens in product(sites, own_spans):
                own += self._span_trials(pair, site, *tokens, states)
            for number, layer in product(heads, range(self._layers)):
                output = self._output(states[_read_heads(pair.twin_ids)], (layer, number))
                own.append(_trial(pair, self._head_edit(pair, (layer, number), output)))
            trials.append(own)
        odds, _ = self._log_odds(pairs, trials)
        is_patched = [site in sites for site in SITES for _ in spans[0]] + [has_heads] * self._heads
        shifts = odds.new_full((len(pairs), len(is_patched), self._layers), torch.nan)
        shifts[:, is_patched] = (odds[:, 1:] - odds[:, :1]).unflatten(1, (-1, self._layers))
        return shifts.flatten(1)

    def outputs(self, pairs: Sequence[TwinPair], heads: Sequence[Head]) -> Tensor:
        """[pairs, channels]: these heads' outputs at each row's last token, side by side."""
        states = self.batcher.stacked([[_read_heads(pair.ids)] for pair in pairs])
        rows = [torch.cat([self._output(own, head) for head in heads]) for own in states]
        return torch.stack(rows).double()

    def together(self, pairs: Sequence[TwinPair], heads: Sequence[Head], means: Tensor) -> Tensor:
        """[pairs, 2]: the shifts when all these heads are patched, and when they are knocked out.

        A head is knocked out by setting its output to its part of `means`, a mean of `outputs`.
        """
        of_twins = self.outputs([replace(pair, ids=pair.twin_ids) for pair in pairs], heads)
        widths = [self._head_width(layer) for layer, _ in heads]
        trials = []
        for pair, of_twin in zip(pairs, of_twins, strict=True):
            own = [_trial(pair)]
            for outputs in (of_twin, means):
                parts = zip(heads, outputs.float().split(widths), strict=True)
                own.append(_trial(pair, *(self._head_edit(pair, *each) for each in parts)))
            trials.append(own)
        odds, _ = self._log_odds(pairs, trials)
        return odds[:, 1:] - odds[:, :1]

    @cached_property
    def patchable(self) -> tuple[Sequence[str], bool]:
        """The sites that can be patched in this LLM, and whether its heads can."""
        widths = self._found_widths(ATTENTION_HEADS)
        has_heads = bool(self._heads and widths) and not any(each % self._heads for each in widths)
        has_parts = (
            all(map(self._found_widths, PARTS.values()))
            and all(map(has_two_parts, self._llm.layers))
            and self._makes_twin(list(PARTS.values()), range(self._layers))
        )
        return SITES if has_parts else SITES[:1], has_heads

    @cached_property
    def _has_hidden_state(self) -> bool:
        return not self._makes_twin(["residual"], [self._layers - 1])

    def _found_widths(self, site: str) -> list[int]:
        """A site's width in each layer. Empty unless every layer has that site once."""
        try:
            return self._llm.widths(site)
        except InputError:
            return []

    def _makes_twin(self, sites: Sequence[str], layers: Sequence[int]) -> bool:
        """Whether patches at the last token give a made-up prompt the final state of its twin.

        The two end in the same token. So the patches fail only if something else reaches it.
        """
        twin = self._llm.trial_ids
        ids = (*(token // 2 for token in twin[:-1]), twin[-1])
        last = len(ids) - 1
        plain = [Request(each, Read(HEAD)) for each in (ids, twin)]
        reads = [_read(twin, last, site) for site in sites]
        states = self._passes.for_check(PLAIN, [*plain, *reads])
        edits = (
            self._edit(site, layer, range(last, last + 1), states[_read(twin, last, site)][:, None])
            for site, layer in product(sites, layers)
        )
        patched = Request(ids, Read(HEAD), tuple(edits))
        states |= self._passes.for_check(PLAIN, [patched])
        own, theirs, found = (states[each].float() for each in (*plain, patched))
        check_finite([own, theirs], self._dtype)
        # In int8, a token's products depend a little on the other tokens.
        tolerance = 0.5 if computes_in_int8(self._llm.tower) else 0.05
        return bool((found - theirs).norm() <= tolerance * (own - theirs).norm())

    def _span_trials(
        self, pair: TwinPair, site: str, own: range, theirs: range, states: dict[Request, Tensor]
    ) -> list[Trial]:
        """A trial for each layer, with the twin's values at `theirs` in place of those at `own`."""
        plain = _trial(pair)
        if not own:
            return [plain] * self._layers
        donated = torch.stack([states[_read(pair.twin_ids, at, site)] for at in theirs], dim=1)
        trials = [_trial(pair, self._edit(site, at, own, donated)) for at in range(self._layers)]
        if own.stop < len(pair.ids):  # No layer is left that would carry it to the last token.
            trials[-1] = plain
        return trials

    def _edit(self, site: str, layer: int, tokens: range, donated: Tensor) -> Edit:
        """donated: [layers, tokens, the widest layer's width]."""
        vectors = donated[layer, :, : self._llm.widths(site)[layer]]
        return Edit(layer, tuple(tokens), vectors, site, _WHOLE)

    def _head_width(self, layer: int) -> int:
        return self._llm.widths(ATTENTION_HEADS)[layer] // self._heads

    def _channels(self, head: Head) -> slice:
        layer, number = head
        width = self._head_width(layer)
        return slice(number * width, (number + 1) * width)

    def _output(self, all_heads: Tensor, head: Head) -> Tensor:
        """all_heads: [layers, width]."""
        return all_heads[head[0], self._channels(head)]

    def _head_edit(self, pair: TwinPair, head: Head, output: Tensor) -> Edit:
        last = (len(pair.ids) - 1,)
        return Edit(head[0], last, output[None], ATTENTION_HEADS, self._channels(head))

    def _through_lens(self, ids: TokenIds, layer: int, states: dict[Request, Tensor]) -> Request:
        last = len(ids) - 1
        output = states[_read(ids, last)][layer]
        edit = Edit(self._layers - 1, (last,), output[None], replaces=_WHOLE)
        return Request(ids, Read(HEAD), (edit,))

    def _log_odds(
        self, pairs: Sequence[TwinPair], trials: list[list[Trial]]
    ) -> tuple[Tensor, list[Tensor]]:
        """[pairs, trials], and each pair's inputs of the head. No trial is run or scored twice."""
        distinct = [list(dict.fromkeys(own)) for own in trials]
        by_pair = self.batcher.stacked([list(chain(*own)) for own in distinct])
        scores = self._scorer.scores(by_pair, [pair.answers for pair in pairs])
        check_finite(scores, self._dtype)
        odds = []
        for pair, wanted, run, of_run in zip(pairs, trials, distinct, scores, strict=True):
            own, theirs = (each.logsumexp(1) for each in of_run.tensor_split([pair.n_own], dim=1))
            places = {trial: at for at, trial in enumerate(run)}
            odds.append((theirs - own)[[places[trial] for trial in wanted]])
        return torch.stack(odds), by_pair


def _changing(pair: TwinPair, own: range, theirs: range) -> tuple[range, range]:
    """A span's tokens, less those before the twins' first difference, whose states are the same."""
    if own.start != theirs.start:
        return own, theirs
    same = max(0, shared_length(pair.ids, pair.twin_ids) - own.start)
    return own[same:], theirs[same:]


def _trial(pair: TwinPair, *edits: Edit) -> Trial:
    return tuple(Request(ids, Read(HEAD), edits) for ids in pair.continued)


def _read(ids: TokenIds, position: int, site: str = "residual") -> Request:
    return Request(ids, Read(site, "last", (position,)))


def _read_heads(ids: TokenIds) -> Request:
    return _read(ids, len(ids) - 1, ATTENTION_HEADS)
