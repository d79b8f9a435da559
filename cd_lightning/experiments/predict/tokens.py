"""Token scores: a linear probe's logit on the state of each token of some rows.

The LLM's pass projects each state onto the probe's weights, so no token's state is ever kept.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import pad

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.data.examples import Example
from cd_lightning.llm.base import Llm
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Projection, Read, Request
from cd_lightning.llm.whole_prompts import Piece, WholePrompt
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.runs.checkpoints import CheckpointInfo
from cd_lightning.runs.plan import DraftPlan, Plan
from cd_lightning.stats.arrays import Array
from cd_lightning.store.computing import compute_missing
from cd_lightning.store.coverage import shares_to_compute
from cd_lightning.store.extraction import check_finite
from cd_lightning.store.keyed_store import KeyedStore
from cd_lightning.store.keys import SpanKey, key_digest

BLOCK = 64  # A store's tensors have one width, so scores are cached in blocks of so many tokens.


@dataclass(frozen=True)
class TokenScores:
    """By row id, a whole prompt's scores: [layers, tokens]. Outside its spans they are NaN."""

    of_rows: dict[int, Array]
    notices: list[Notice]


def check_has_direction(trained: CheckpointInfo, asked: str) -> None:
    if not trained.has_one_direction:
        raise InputError(
            f"{asked} needs a linear probe of two labels, whose logit any token can get. `fit` on "
            "two labels, such as by --data.classes, and without --model.probe mlp."
        )


def score_caveat(trained: CheckpointInfo) -> str:
    """What a reader of token scores must know of the probe."""
    if trained.is_mean_of_tokens:
        return "The probe was trained on the mean of the tokens, so single tokens are noisy."
    return (
        f"The probe was trained with {trained.settings.pooling} pooling, so it has not learned "
        "what the score of every token should be."
    )


def colour_reach(scores: Array) -> float:
    """The size of score at which a colour is full. A few tokens, such as the first, lie far out."""
    return max(1.0, float(np.nanquantile(np.abs(scores), 0.95, method="lower")))


def whole_prompts(draft: DraftPlan, rows: Sequence[Example]) -> dict[int, WholePrompt]:
    """By row id, the uncut prompt of each of these rows that has its span."""
    llm = draft.extractor.llm
    if not getattr(llm.tokenizer, "is_fast", False):
        raise InputError(
            "Tokens are scored by their characters, which this LLM's tokenizer does not give. Pass "
            "a fast tokenizer, or split long texts into rows like the training rows."
        )
    loaded = replace(draft.loaded, rows=list(rows))
    settings = loaded.settings
    if settings.reads_response:
        read = {row.id: draft.tokenized[row.id] for row in rows}
        decoded = partial(WholePrompt.decoded, llm.tokenizer)
        return {row: decoded(prompt.ids, prompt.tokens) for row, prompt in read.items()}
    answers = draft.tokenized[rows[0].id].answers
    tokenizer = llm.prompt_tokenizer(loaded.template, bool(answers) or settings.generates)
    prompts = tokenizer.whole(
        loaded.texts(), loaded.marks(), answers, settings.span, settings.generates
    )
    return {row.id: prompt for row, prompt in zip(rows, prompts, strict=True) if prompt.spans}


def token_scores(
    plan: Plan, prompts: Mapping[int, WholePrompt], stack: ProbeStack, layers: range
) -> TokenScores:
    """The logits of the plan's positive label at some `layers`. All ranks must call it together."""
    llm = plan.extractor.llm
    group = plan.context.group
    raw = stack.for_raw_states(plan.task.export_tolerance)
    weight = raw["weight"][: layers.stop, 0].contiguous()
    bias = raw["bias"][layers.start : layers.stop].numpy()

    limit = piece_limit(plan)
    pieces = {row: list(each.pieces(limit, llm.is_causal)) for row, each in prompts.items()}
    blocks = {piece: _blocks(piece) for own in pieces.values() for piece in own}
    share = set(shares_to_compute(list({each.ids for each in blocks}), group.size)[group.rank])
    own = [key for piece, keys in blocks.items() if piece.ids in share for key in keys]

    facts = plan.extractor.cache.spec.facts() | {
        "content": "token scores",
        "layers": [layers.start, layers.stop],
        "probes": xxhash.xxh3_128_hexdigest(weight[layers.start :].numpy().tobytes()),
    }
    store = KeyedStore(plan.extractor.cache.root, facts, len(layers), torch.float32, key_digest)
    compute = partial(_projected, llm, Projection(weight), layers)
    title = "Token scores" if plan.context.progress else None
    found = compute_missing(llm, store, own, compute, group, title, are_own=True, unit="blocks")
    by_key: dict[SpanKey, Array] = {}
    for keys, tensors in group.gather(lambda: (own, [each.numpy() for each in found.tensors])):
        by_key.update(zip(keys, tensors, strict=True))

    of_rows = {}
    for row, prompt in prompts.items():
        products = np.full((len(layers), len(prompt.ids)), np.nan, dtype=np.float32)
        for piece in pieces[row]:
            joined = np.concatenate([by_key[key] for key in blocks[piece]], axis=1)
            products[:, piece.tokens] = joined[:, : len(piece.tokens)]
        products[:, ~prompt.is_in_span] = np.nan
        of_rows[row] = plan.sign * (products + bias)
    return TokenScores(of_rows, found.notices)


def piece_limit(plan: Plan) -> int | None:
    """The most tokens that are read at once. A response has been generated, so it fits."""
    return None if plan.settings.reads_response else plan.settings.max_tokens


def _blocks(piece: Piece) -> list[SpanKey]:
    first = piece.tokens.start + piece.shift
    stop = piece.tokens.stop + piece.shift
    return [SpanKey(piece.ids, at, min(at + BLOCK, stop)) for at in range(first, stop, BLOCK)]


def _projected(
    source: Llm, projection: Projection, layers: range, llm: LoadedLlm, keys: list[SpanKey]
) -> Iterator[tuple[list[SpanKey], list[Tensor]]]:
    """Yields each prompt's blocks with their products, [layers, BLOCK], from one pass."""
    by_prompt = defaultdict(list)
    for key in keys:
        by_prompt[key.ids].append(key)
    requests = {}
    for ids, own in by_prompt.items():
        tokens = range(min(key.start for key in own), max(key.stop for key in own))
        read = Read(source.settings.site, "each", tuple(tokens), projection)
        requests[Request(ids, read)] = tokens.start
    batcher = Batcher(Passes(llm, layers.stop), source.is_causal)
    for batch in batcher.batches(list(requests)):
        check_finite(batch.states.values(), source.settings.dtype)
        for request, products in batch.states.items():
            first = requests[request]
            own = by_prompt[request.ids]
            parts = (products[layers.start :, key.start - first : key.stop - first] for key in own)
            yield own, [pad(each, (0, BLOCK - each.shape[1])) for each in parts]
