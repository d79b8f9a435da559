"""No masked attention has a length that CUDA's memory-efficient kernel gets wrong."""

import random

import pytest
import torch

from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import attention as blocks
from cd_lightning.llm.passes.strategies import BatchingStrategy, Passes
from cd_lightning.llm.requests import Edit, Read, Request
from tests import tiny
from tests.llm.passes.test_passes import run
from tests.oracles import plain_states, relative_error

LENGTHS = [1, 2, 31, 32, 33, 34, 64, 65, 97, 129]


@pytest.fixture
def masked_lengths(monkeypatch):
    """The numbers of queries and of keys in every call of attention that has a mask."""
    lengths = set()
    attention = torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, value, attn_mask=None, *more, **options):
        if attn_mask is not None:
            lengths.update((query.shape[-2], key.shape[-2]))
        return attention(query, key, value, attn_mask, *more, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    return lengths


def prompts_of(longest):
    draw = random.Random(longest)
    first = tuple(draw.choices(range(2, tiny.VOCABULARY), k=longest))
    return list({first, (*first[: draw.randrange(longest)], 1)})


@pytest.mark.parametrize("block", [blocks.CPU_BLOCK, blocks.GPU_BLOCK])
@pytest.mark.parametrize("family", ["gemma", "gemma3_text"])
def test_no_strategy_or_batch_size_gives_a_misread_length(
    family, block, masked_lengths, monkeypatch
):
    monkeypatch.setattr(blocks, "CPU_BLOCK", block)
    model = tiny.model(family, num_key_value_heads=1)
    for longest in LENGTHS:
        prompts = prompts_of(longest)
        expected = plain_states(model, prompts)
        masked_lengths.clear()
        strategies = [("tree", size) for size in (7, 33, 65, 1000)] + [
            ("padded", 1000),
            ("plain", 0),
        ]
        for strategy, size in strategies:
            assert relative_error(run(model, strategy, prompts, size), expected) < 1e-4
        assert masked_lengths
        assert [length for length in masked_lengths if length % 32 == 1] == []


def test_forks_of_edited_prompts_give_no_misread_length(masked_lengths):
    passes = Passes(LoadedLlm(tiny.model("gemma", num_key_value_heads=1)))
    for longest in LENGTHS:
        requests = [
            Request(ids, Read(HEAD), (Edit(0, (at,), torch.ones(32)),))
            for ids in prompts_of(longest)
            for at in {0, len(ids) - 1}
        ]
        list(passes.run(BatchingStrategy("forked"), requests, 33))
    assert len(masked_lengths) > 5
    assert [length for length in masked_lengths if length % 32 == 1] == []
