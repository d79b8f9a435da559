"""Puts a twin's states into a row's forward pass, and measures the LLM's answer.

The measure is the logit difference: the log-odds of the twin's answer against the row's own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise, product, starmap

import torch
from torch import Tensor

from cd_lightning.base.devices import CPU
from cd_lightning.config.errors import InputError
from cd_lightning.experiments.trace.plan import HIDDEN_STATE, TwinPair
from cd_lightning.experiments.trace.route import Head
from cd_lightning.llm.answers import AnswerScorer
from cd_lightning.llm.architecture import ATTENTION_HEADS, HEAD, has_two_parts, head_count
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batch_size import is_offloaded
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
    """Runs patched prompts through a loaded LLM. `dtype` names what that computes in.

    Attributes:
        device: Where the states are kept. They go back into the LLM, so they stay on its device,
            unless that is so full that weights are offloaded.
    """

    def __init__(self, llm: LoadedLlm, dtype: str) -> None:
        self._passes = Passes(llm)
        self._passes.keeps_on_device = not is_offloaded(llm)
        self.device = llm.device if self._passes.keeps_on_device else CPU
        self.batcher = Batcher(self._passes, causal=True)
        self._llm = llm
        self._dtype = dtype
        self._scorer = AnswerScorer(llm)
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
        likeliest = torch.tensor(self._scorer.likeliest_tokens(at_head))
        return torch.cat([likeliest[:, None], torch.stack(odds)], dim=1)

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
        patches = [list(self._patches(*each, states)) for each in zip(pairs, spans, strict=True)]
        trials = [
            [_trial(pair), *(_trial(pair, edit) for edit in chain(*own))]
            for pair, own in zip(pairs, patches, strict=True)
        ]
        odds, _ = self._log_odds(pairs, trials)
        is_run = torch.tensor([list(map(bool, own)) for own in patches])
        shifts = torch.zeros(*is_run.shape, self._layers, dtype=torch.float64)
        shifts[is_run] = torch.cat([own[1:] - own[0] for own in odds]).view(-1, self._layers)
        for pair, own in zip(pairs, shifts, strict=True):
            # No layer is left that would carry these to the last token, so they are only rounding.
            is_early = [tokens.stop < len(pair.ids) for tokens, _ in pair.spans] * len(SITES)
            own[: len(is_early), -1][is_early] = 0
        is_patched = [site in sites for site in SITES for _ in spans[0]] + [has_heads] * self._heads
        shifts[:, ~torch.tensor(is_patched)] = torch.nan
        return shifts.flatten(1)

    def outputs(self, pairs: Sequence[TwinPair], heads: Sequence[Head]) -> Tensor:
        """[pairs, channels]: these heads' outputs at each row's last token, side by side."""
        states = self.batcher.stacked([[_read_heads(pair.ids)] for pair in pairs])
        rows = [torch.cat([self._output(own, head) for head in heads]) for own in states]
        return torch.stack(rows).cpu().double()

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
        odds = torch.stack(self._log_odds(pairs, trials)[0])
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
            self._edit(site, range(at, at + 1), (last,), states[_read(twin, last, site)][:, None])
            for site, at in product(sites, layers)
        )
        patched = Request(ids, Read(HEAD), tuple(edits))
        states |= self._passes.for_check(PLAIN, [patched])
        own, theirs, found = (states[each].float() for each in (*plain, patched))
        check_finite([own, theirs], self._dtype)
        # In int8, a token's products depend a little on the other tokens.
        tolerance = 0.5 if computes_in_int8(self._llm.tower) else 0.05
        return bool((found - theirs).norm() <= tolerance * (own - theirs).norm())

    def _patches(
        self, pair: TwinPair, spans: Sequence[tuple[range, range]], states: dict[Request, Tensor]
    ) -> Iterator[list[Edit]]:
        """For each site and span, and then for each head, the edits that patch it layer by layer.

        There are none where a patch is not possible, or can change nothing.
        """
        sites, has_heads = self.patchable
        for site, (own, theirs) in product(SITES, spans):
            if site not in sites or not own:
                yield []
                continue
            donated = torch.stack([states[_read(pair.twin_ids, at, site)] for at in theirs], dim=1)
            yield [self._edit(site, run, own, donated) for run in self._of_one_width(site)]
        if not has_heads:
            yield from [[]] * self._heads
            return
        runs = self._of_one_width(ATTENTION_HEADS)
        donated = states[_read_heads(pair.twin_ids)][:, None]
        last = (len(pair.ids) - 1,)
        for number in range(self._heads):
            yield [self._edit(ATTENTION_HEADS, run, last, donated, number) for run in runs]

    def _of_one_width(self, site: str) -> list[range]:
        """Cuts the layers into runs, in each of which a site has one width."""
        lengths = (len(list(run)) for _, run in groupby(self._llm.widths(site)))
        return list(starmap(range, pairwise(accumulate(lengths, initial=0))))

    def _edit(
        self,
        site: str,
        layers: range,
        tokens: Sequence[int],
        donated: Tensor,
        head: int | None = None,
    ) -> Edit:
        """Patches a site, or one `head` of it, in some layers in turn.

        donated: [all layers, tokens, the widest layer's width].
        """
        first = layers.start
        width = self._llm.widths(site)[first]
        channels = slice(width) if head is None else self._channels((first, head))
        vectors = donated[first : layers.stop, :, channels].squeeze(0)
        return Edit(first, tuple(tokens), vectors, site, channels, len(layers))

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
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each pair's logit differences, one for each turn of its trials, and its head's inputs."""
        by_stem = [list(chain(*zip(*own, strict=True))) for own in trials]
        by_pair = self.batcher.stacked(by_stem)
        scores = self._scorer.scores(by_pair, [pair.answers for pair in pairs])
        check_finite(scores, self._dtype)
        odds = []
        for pair, of_pair in zip(pairs, scores, strict=True):
            own, theirs = (each.logsumexp(1) for each in of_pair.tensor_split([pair.n_own], dim=1))
            odds.append(theirs - own)
        return odds, by_pair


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
