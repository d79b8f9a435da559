"""Checks states, token scores and edits in float32, where rounding hides no fault, and probes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import ours
from benchmarks.gpu_check import stand_ins
from benchmarks.gpu_check.rows import Row, error, failures
from benchmarks.gpu_check.timing import extract, fallbacks
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Projection, Read, Request
from tests import oracles

ROWS, EDITED_ROWS, ANSWERS = 8, 4, ["w2", "w3"]
FOLDS = 5


def of_model(model: Any) -> Iterator[Row]:
    tokenizer = stand_ins.tokenizer()
    texts = [text for each in stand_ins.DATASETS.values() for text in each.texts()[:ROWS]]
    ids = tokenizer(texts)["input_ids"]
    for pooling in ("last", "mean"):
        found = extract(model, texts, pooling)
        plain = oracles.plain_states(model, ids, pooling=pooling)
        yield error(f"states, {pooling}", oracles.relative_error(found.states, plain), 1e-4)
        yield from fallbacks(model, found)
    # One batch of 65 tokens, a length that one attention kernel misreads under a mask.
    odd = [" ".join(f"w{2 + row + at}" for at in range(13)) for row in range(5)]
    found = extract(model, odd)
    plain = oracles.plain_states(model, tokenizer(odd)["input_ids"])
    yield error("states, 32n + 1 tokens", oracles.relative_error(found.states, plain), 1e-4)
    yield from fallbacks(model, found)
    yield from _of_token_scores(model, ids)
    layers, width = model.config.num_hidden_layers, model.config.hidden_size
    # As large as the stream itself, so that an edit that is lost shows.
    size = oracles.plain_states(model, ids[:1], "residual").std()
    shifts = size * torch.randn(EDITED_ROWS, 1, layers, width)
    odds = ours.edit(model, tokenizer, texts[:EDITED_ROWS], shifts, ANSWERS)
    words = tokenizer(ANSWERS)["input_ids"]
    scores = [
        [oracles.answer_scores(model, own, words, (n, [-2], each)) for n, each in enumerate(kind)]
        for own, (kind,) in zip(ids, shifts, strict=False)
    ]
    expected = np.diff(scores)[..., 0]
    yield error("edits, log-odds", float(abs(odds - expected).max() / expected.std()), 1e-3)


def _of_token_scores(model: Any, prompts: list[list[int]]) -> Iterator[Row]:
    """A random probe's logit on every token, as the pass itself computes it."""
    weight = torch.randn(model.config.num_hidden_layers, model.config.hidden_size)
    read = Read(pooling="each", projection=Projection(weight))
    batcher = Batcher(Passes(LoadedLlm(model)), causal=True)
    found = batcher.stacked([[Request(tuple(ids), read)] for ids in prompts])
    states = [oracles.plain_states(model, [ids], pooling="each")[0] for ids in prompts]
    plain = torch.einsum("ltw,lw->lt", torch.cat(states, dim=1), weight)
    yield error(
        "token scores", float((torch.cat(found, 1) - plain).abs().max() / plain.std()), 1e-3
    )
    yield from failures(ours.fallbacks(model, batcher.notices))


def of_probes(states: Any, labels: Any, test: Any, device: torch.device) -> Iterator[Row]:
    """Checks the final probes and those of five folds, each standardized by its own rows."""
    excess, changed = [], []
    weights, biases = ours.train(states, labels, device, standardize=True, folds=FOLDS)
    members = ours.fold_members(len(labels), FOLDS)
    for fit, layer in np.ndindex(biases.shape):
        own = states[layer, members[fit]].double().numpy()
        own_labels = labels[members[fit]].numpy()
        unseen = test[layer].double().numpy()
        weight, bias = weights[fit, layer], biases[fit, layer]
        best, logits = oracles.sklearn_probe(own, own_labels, standardize=True)
        value = oracles.objective(own, own_labels, weight * own.std(0), own @ weight + bias)
        excess.append(value / best - 1)
        changed.append(logits(unseen) * (unseen @ weight + bias) < 0)
    yield error("folds, objective over scikit-learn's", max(excess), 1e-6)
    yield error("folds, share of other predictions", float(np.mean(changed)), 1e-3)
