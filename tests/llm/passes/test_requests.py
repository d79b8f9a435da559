"""Reads at any positions, and edits, against hooks on the plain forward pass."""

import random
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from cd_lightning.llm.architecture import HEAD
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import attention, tree
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.strategies import BatchingStrategy, Passes
from cd_lightning.llm.requests import Edit, Projection, Read, Request
from tests import tiny
from tests.extracting import PROMPTS, branching_prompts
from tests.llm.passes.test_passes import states_of
from tests.oracles import POOLINGS, relative_error


@torch.no_grad()
def by_hand(model, request):
    """A Llama's states for one request. Its feed-forward block's input is a norm's output."""
    ids, read, edits = request
    seen = []

    def hook(site, layer, _, __, values):
        values = values.clone()
        for edit in edits:
            if (edit.site, edit.layer) == (site, layer):
                values[0, list(edit.positions)] += edit.vector
        if site == read.site:
            own = values[0, list(read.positions or range(len(ids)))]
            projection = read.projection
            seen.append(
                own @ projection.weight[layer] if projection else POOLINGS[read.pooling](own)
            )
        return values

    with ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            sites = {"mlp_input": layer.post_attention_layernorm, "residual": layer}
            for site, module in (sites | {"up_proj": layer.mlp.up_proj}).items():
                hooks.enter_context(module.register_forward_hook(partial(hook, site, number)))
        model(torch.tensor([ids]))
    return torch.stack(seen)


def random_requests(seed):
    """Several for each prompt. Prompts that share a prefix may share an edit of it, or not."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    edits = [
        Edit(rng.randrange(3), positions, torch.randn(32), rng.choice(["residual", "mlp_input"]))
        for positions in [(0,), (1,), (1,), (0, 2), (3, 4), (6,)]
    ]
    requests = []
    for ids in 3 * branching_prompts(seed, count=12):
        positions = tuple(sorted(rng.sample(range(len(ids)), rng.randint(1, len(ids)))))
        site = rng.choice(["mlp_input", "residual", "up_proj"])
        read = Read(site, rng.choice(list(POOLINGS)), rng.choice([None, positions, positions]))
        fitting = [each for each in rng.sample(edits, 2) if each.positions[-1] < len(ids)]
        requests.append(Request(ids, read, tuple(fitting[: rng.randrange(3)])))
    projections = [Projection(torch.randn(3, 32)) for _ in range(2)]
    for ids, read, own_edits in requests[::3]:
        projected = Read("residual", "each", read.positions, rng.choice(projections))
        requests.append(Request(ids, projected, own_edits))
    return list(dict.fromkeys(requests))


@pytest.mark.parametrize("strategy", ["tree", "padded", "plain"])
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_reads_and_edits_equals_plain_hooks(strategy, seed, monkeypatch):
    monkeypatch.setattr(attention, "CPU_BLOCK", 8)
    model = tiny.model()
    requests = random_requests(seed)
    found = states_of(model, strategy, requests, batch_tokens=[5, 23, 1000][seed])
    for request, states in zip(requests, found, strict=True):
        assert relative_error(states, by_hand(model, request)) < 1e-4


@pytest.mark.parametrize("strategy", ["forked", "tree", "padded", "plain"])
@pytest.mark.parametrize("seed", range(3))
def test_an_edit_with_turns_equals_an_edit_at_each_of_its_layers(strategy, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = tiny.model(num_hidden_layers=5)
    requests = []
    for ids in 2 * branching_prompts(seed, count=6):
        first = rng.randrange(4)
        vectors = torch.randn(rng.randint(2, 5 - first), 32)
        site = rng.choice(["residual", "mlp_input"])
        edit = Edit(first, (rng.randrange(len(ids)),), vectors, site, turns=len(vectors))
        requests += [Request(ids + stem, Read(HEAD), (edit,)) for stem in [(), (9,)]]
    passes = Passes(LoadedLlm(model))
    found = passes.for_check(BatchingStrategy(strategy), requests, [5, 23, 1000][seed])
    assert found.keys() == set(requests)
    for (ids, _, (edit,)), states in found.items():
        expected = []
        for layer, vector in enumerate(edit.vector, edit.layer):
            single = (Edit(layer, edit.positions, vector, edit.site),)
            expected.append(by_hand(model, Request(ids, Read("residual"), single))[-1])
        assert relative_error(states, model.model.norm(torch.stack(expected)).detach()) < 1e-4


def test_an_edit_changes_its_own_request_from_its_layer_on_and_no_other():
    model = tiny.model()
    ids = (3, 4, 5, 6)
    edit = Edit(1, (1,), torch.ones(32))
    read = Read("residual")
    plain, edited = states_of(model, "tree", [Request(ids, read), Request(ids, read, (edit,))], 50)
    assert relative_error(plain, by_hand(model, Request(ids, read))) < 1e-5
    # The last token learns of an edit at another one in the next layer's attention.
    has_changed = [relative_error(a, b) > 1e-3 for a, b in zip(plain, edited, strict=True)]
    assert has_changed == [False, False, True]


def test_many_reads_cost_one_pass_and_nothing_runs_past_the_last_read_or_before_an_edit_twice():
    passes = Passes(LoadedLlm(tiny.model().model))
    ids = tuple(range(10))

    def tokens(*requests):
        return sum(batch.tokens for batch in passes.run(BatchingStrategy("tree"), requests, 100))

    reads = [Read(), Read("residual", "mean"), Read(positions=(2, 3)), Read("up_proj", "max")]
    assert tokens(*(Request(ids, read) for read in reads)) == 10
    assert tokens(Request(ids, Read(positions=(2, 3)))) == 4
    assert tokens(Request(ids), Request(ids, edits=(Edit(0, (8,), torch.ones(32)),))) == 12


def test_the_self_check_tries_each_kind_of_request(monkeypatch):
    model = tiny.model()
    odd = Request(PROMPTS[5], Read(pooling="first"))
    requests = [*map(Request, PROMPTS), odd]
    monkeypatch.setattr(tree.TreeBatch, "readable", doubling_site("residual"))
    for extra, notices in (([], []), ([Request(PROMPTS[6], Read("residual"))], ["slow_path"])):
        batcher = Batcher(Passes(LoadedLlm(model.model)), causal=True)
        found = {}
        for batch in batcher.batches(requests + extra):
            found |= batch.states
        assert [notice.code for notice in batcher.notices] == notices
        assert max(relative_error(found[each], by_hand(model, each)) for each in found) < 1e-4


def doubling_site(spoiled_site):
    """A faulty `TreeBatch.readable`, which doubles the values of one site."""
    readable = tree.TreeBatch.readable

    def spoiled(batch, site, *more):
        values = readable(batch, site, *more)
        return 2 * values if site == spoiled_site else values

    return spoiled


@pytest.mark.parametrize(
    "request_",
    [
        Request((1, 2), Read(positions=(2,))),
        Request((1, 2), Read(positions=(-1,))),
        Request((1, 2), Read(positions=(1, 0))),
        Request((1, 2), Read(positions=())),
        Request((1, 2), edits=(Edit(0, (2,), torch.ones(32)),)),
        Request((1, 2), edits=(Edit(3, (0,), torch.ones(32)),)),
        Request((1, 2), edits=(Edit(2, (0,), torch.ones(2, 32), turns=2),)),
    ],
)
def test_a_place_that_does_not_exist_is_refused(request_):
    with pytest.raises(ValueError, match=r"no rising positions|outside the model"):
        next(Batcher(Passes(LoadedLlm(tiny.model().model)), True).batches([request_]))
