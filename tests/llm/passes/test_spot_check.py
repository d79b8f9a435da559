"""A kernel that is wrong only on shapes that the self-check does not try leaves nothing behind."""

import os

import pytest
import torch
import torch.distributed as dist

from cd_lightning import probe, trace
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import attention as blocks
from cd_lightning.llm.passes import batch_size, checks, tolerance
from cd_lightning.llm.passes.batching import Batcher
from cd_lightning.llm.passes.fallbacks import WrongBatchError
from cd_lightning.llm.passes.strategies import Passes
from cd_lightning.llm.requests import Request
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.store import keyed_store
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.coverage import fill_cache
from cd_lightning.store.extraction import Extractor
from tests import tiny
from tests.extracting import PROMPTS, branching_prompts
from tests.llm.passes.test_self_check import with_ties
from tests.oracles import plain_states, relative_error
from tests.processes import FORKS

MANY = branching_prompts(0, count=300)
BATCH = 128


def spoil_attention(monkeypatch, is_wrong):
    """Makes attention in blocks wrong whenever `is_wrong(number of queries)`."""
    attend = blocks.Blocks.attend

    def wrong(self, attention, window, query, key, value):
        output = attend(self, attention, window, query, key, value)
        return -output if is_wrong(len(query)) else output

    monkeypatch.setattr(blocks.Blocks, "attend", wrong)


def use_small_batches(monkeypatch):
    """Each batch is written at once, so that wrong ones are on disk before one is compared."""
    monkeypatch.setattr(batch_size, "CPU_BATCH_TOKENS", BATCH)
    monkeypatch.setattr(keyed_store, "SHARD_SECONDS", 0)


def test_wrong_states_that_were_stored_are_taken_back_and_computed_again(
    extract, llama, monkeypatch
):
    use_small_batches(monkeypatch)
    extract(llama, MANY[:5])
    spoil_attention(monkeypatch, lambda queries: queries == BATCH)
    found = extract(llama, MANY)
    assert relative_error(found.states, plain_states(tiny.model(), MANY)) < 1e-4
    assert found.notices == ["slow_path"]
    assert extract(llama, MANY).done.computed == 0


def test_the_self_check_alone_does_not_see_that_fault(extract, llama, monkeypatch):
    use_small_batches(monkeypatch)
    spoil_attention(monkeypatch, lambda queries: queries == BATCH)
    monkeypatch.setattr(checks, "UNCHECKED_TOKENS", 1e9)
    found = extract(llama, MANY)
    assert relative_error(found.states, plain_states(tiny.model(), MANY)) > 0.1
    assert found.notices == []


@pytest.mark.parametrize("run", [probe, trace])
def test_wrong_edits_and_patches_are_computed_again(run, llama, monkeypatch):
    def effects(cache):
        options = {"llm": llama, "limit": 60, "answers": "auto", "statistics": False}
        found = run("agreement", **options, cache_dir=cache, progress=False)
        messages = [each.message for each in found.warnings if each.code == "slow_path"]
        if run is trace:
            return found.route.lens.values, messages
        return found.causal.effect, messages

    monkeypatch.setattr(checks, "UNCHECKED_TOKENS", 0)
    expected, messages = effects("right")
    assert messages == []
    forked = Passes.forked

    def wrong_beyond_the_sample(passes, requests, batch_tokens):
        for batch in forked(passes, requests, batch_tokens):
            for request, states in batch.states.items():
                if request.edits and len(requests) > 12:
                    states.neg_()
            yield batch

    monkeypatch.setattr(Passes, "forked", wrong_beyond_the_sample)
    found, (message,) = effects("wrong")
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)
    assert "edited layer was off by 2.0e+00 on a real batch" in message


def test_rows_are_compared_all_through_a_run_for_a_few_percent_of_its_tokens(monkeypatch):
    use_small_batches(monkeypatch)
    random = torch.Generator().manual_seed(0)
    prompts = torch.randint(50, (400, 20), generator=random).tolist()
    passes = Passes(LoadedLlm(tiny.model().model))
    batches = Batcher(passes, causal=True).batches([Request(tuple(each)) for each in prompts])
    spent = [passes.check_tokens for _ in batches]
    assert 0.01 < (spent[-1] - spent[0]) / (400 * 20) < 0.03
    assert spent[-1] > spent[len(spent) // 2] > spent[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_fault_in_the_last_layer_alone_is_found(dtype, monkeypatch):
    use_small_batches(monkeypatch)
    tree = Passes.tree

    def with_an_outlier(passes, requests, batch_tokens):
        for batch in tree(passes, requests, batch_tokens):
            for states in batch.states.values() if batch.tokens == BATCH else ():
                states[-1] *= 1.25
            yield batch

    monkeypatch.setattr(Passes, "tree", with_an_outlier)
    batcher = Batcher(Passes(LoadedLlm(tiny.model().to(dtype).model)), causal=True)
    with pytest.raises(WrongBatchError):
        list(batcher.batches(list(map(Request, MANY))))


def run_a_mixture(monkeypatch, model, prompts=PROMPTS):
    use_small_batches(monkeypatch)
    monkeypatch.setattr(checks, "SHARE", 1)
    monkeypatch.setattr(checks, "UNCHECKED_TOKENS", 0)
    batcher = Batcher(Passes(LoadedLlm(model.model)), causal=True)
    list(batcher.batches(list(map(Request, prompts))))
    return batcher.notices


def test_a_routers_near_tie_in_a_real_batch_is_no_fault(monkeypatch):
    assert run_a_mixture(monkeypatch, with_ties("mixtral", 1e-6)) == []
    monkeypatch.setattr(tolerance, "has_experts", lambda _: False)
    with pytest.raises(WrongBatchError):
        run_a_mixture(monkeypatch, with_ties("mixtral", 1e-6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_kernel_is_still_found_in_a_mixture(dtype, monkeypatch):
    spoil_attention(monkeypatch, lambda queries: queries == BATCH)
    with pytest.raises(WrongBatchError):
        run_a_mixture(monkeypatch, tiny.model("mixtral").to(dtype), MANY)


def as_rank(rank, llama, folder):
    """Both ranks compute wrong batches, but only the second compares any."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    patch = pytest.MonkeyPatch()
    use_small_batches(patch)
    spoil_attention(patch, lambda queries: queries == BATCH)
    patch.setattr(checks, "UNCHECKED_TOKENS", 2 * BATCH if rank else 1e9)
    llm = SavedLlm(DataSettings(llm=llama, cache_dir=folder), torch.device("cpu"))
    cache = StateCache(folder, StateSpec(llm.fingerprint, llm.n_layers, llm.settings))
    fill_cache(Extractor(llm, cache, llm.site_width()), MANY, ProcessGroup(rank, 2))
    states = cache.read(MANY)[:, :].transpose(0, 1)
    assert relative_error(states, plain_states(tiny.model(), MANY)) < 1e-4
    dist.destroy_process_group()


def test_a_fault_that_one_rank_finds_makes_all_start_again(llama, tmp_path):
    torch.multiprocessing.start_processes(
        as_rank, (llama, tmp_path), 2, start_method=FORKS.get_start_method()
    )
