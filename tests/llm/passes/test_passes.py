import pytest
import torch

from cd_lightning.config.errors import InputError
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import attention as blocks
from cd_lightning.llm.passes import linear_kernels, tree
from cd_lightning.llm.passes.strategies import BatchingStrategy, Passes
from cd_lightning.llm.requests import Read, Request
from tests import tiny
from tests.extracting import branching_prompts
from tests.oracles import plain_states, relative_error


def states_of(model, strategy, requests, batch_tokens):
    passes = Passes(LoadedLlm(model.base_model))
    batches = list(
        passes.run(
            BatchingStrategy(strategy, fast_products=strategy != "plain"), requests, batch_tokens
        )
    )
    found = {request: states for each in batches for request, states in each.states.items()}
    assert sum(len(each.states) for each in batches) == len(requests)
    return [found[request] for request in requests]


def run(model, strategy, prompts, batch_tokens, site="mlp_input", pooling="last"):
    requests = [Request(prompt, Read(site, pooling)) for prompt in prompts]
    return torch.stack(states_of(model, strategy, requests, batch_tokens))


def leaking(firsts, stops, depths):
    """A faulty `Keys`: every later token of the batch sees a key, whichever prompt it is in."""
    return blocks.Keys(firsts, stops + 10_000, depths)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK", 8)
    monkeypatch.setattr(blocks, "GPU_BLOCK", 8)
    monkeypatch.setattr(blocks, "CPU_KEYS", 40)
    monkeypatch.setattr(linear_kernels, "MIN_WEIGHTS", 0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "opt"])
@pytest.mark.parametrize("strategy", ["tree", "padded", "plain"])
def test_states_equal_the_plain_forward_pass(family, strategy, device):
    model = tiny.model(family, sliding_window=99).to(device)
    prompts = branching_prompts(0)
    assert relative_error(run(model, strategy, prompts, 50), plain_states(model, prompts)) < 1e-4


@pytest.mark.parametrize("batch_tokens", [5, 50, 1000])
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3_text", "gpt_oss", "llama4_text"])
def test_prompts_past_a_window_or_a_chunk_share_prefixes_too(family, batch_tokens, device):
    model = tiny.model(family).to(device)
    prompts = branching_prompts(batch_tokens, count=60)
    assert max(map(len, prompts)) >= 2 * tiny.WINDOW
    found = run(model, "tree", prompts, batch_tokens)
    assert relative_error(found, plain_states(model, prompts)) < 1e-4


def test_a_window_whose_mask_does_not_reach_attention_is_refused(monkeypatch):
    monkeypatch.setattr("cd_lightning.llm.passes.attention._window", lambda **_: None)
    with pytest.raises(NotImplementedError, match="windows are unknown"):
        run(tiny.model("mistral"), "tree", branching_prompts(0), 50)


def test_attention_never_goes_to_cudnn_and_the_users_setting_is_kept():
    model = tiny.model()
    seen = []
    model.model.layers[0].register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    run(model, "tree", branching_prompts(0), 50)
    assert set(seen[1:]) == {False}  # After the trial of the site.
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_sharing_prefixes_is_silently_wrong_on_lfm2():
    model = tiny.model("lfm2")
    prompts = branching_prompts(0)
    assert relative_error(run(model, "tree", prompts, 50), plain_states(model, prompts)) > 0.1


def test_a_site_may_be_named_by_the_end_of_its_path():
    model = tiny.model()
    prompts = branching_prompts(0)
    expected = plain_states(model, prompts, "mlp.up_proj")
    assert relative_error(run(model, "tree", prompts, 50, "up_proj"), expected) < 1e-4


@pytest.mark.parametrize("strategy", ["tree", "padded"])
@pytest.mark.parametrize("pooling", ["last", "mean"])
@pytest.mark.parametrize("site", ["mlp_input", "residual", "self_attn", "input_layernorm"])
def test_every_site_and_pooling_equals_the_plain_forward_pass(site, pooling, strategy):
    model = tiny.model()
    prompts = branching_prompts(1)
    found = run(model, strategy, prompts, 20, site, pooling)
    assert relative_error(found, plain_states(model, prompts, site, pooling)) < 1e-4


@pytest.mark.parametrize("batch_tokens", [1, 2, 7, 8, 33, 10_000])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_each_prefix_goes_through_once_wherever_the_batches_are_cut(batch_tokens, attention):
    model = tiny.model()
    prompts = branching_prompts(batch_tokens)
    model.set_attn_implementation(attention)
    expected = plain_states(model, prompts)
    sizes = []
    model.model.embed_tokens.register_forward_hook(lambda _, i, o: sizes.append(i[0].numel()))
    assert relative_error(run(model, "tree", prompts, batch_tokens), expected) < 1e-4
    del sizes[0]  # The trial of the site.
    assert sum(sizes) == len({p[: end + 1] for p in prompts for end in range(len(p))})
    assert max(sizes) <= batch_tokens
    assert model.config._attn_implementation == attention


def test_the_comparison_would_notice_a_leak_between_branches(monkeypatch):
    monkeypatch.setattr(tree, "Keys", leaking)
    model = tiny.model()
    prompts = branching_prompts(0)
    assert relative_error(run(model, "tree", prompts, 50), plain_states(model, prompts)) > 0.1


def test_nothing_after_the_last_site_runs():
    model = tiny.model()
    ran = set()
    llm = LoadedLlm(model)
    llm.modules("mlp_input")  # The site's trial runs the whole model, so it is done first.
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: ran.add(name))
    list(Passes(llm).tree(list(map(Request, branching_prompts(0))), 50))
    assert {"model.layers.1.mlp.up_proj", "model.layers.2.self_attn"} <= ran
    assert not {"model.layers.2.mlp.up_proj", "model.norm", "lm_head"} & ran


def test_a_users_shortcuts_in_precision_do_not_reach_the_states(device):
    model = tiny.model().to(device)
    prompts = branching_prompts(0)
    expected = plain_states(model, prompts)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            found = run(model, "tree", prompts, 50)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "site", "message"),
    [
        ("llama", "ffn_out", "no site 'ffn_out'.*self_attn.q_proj"),
        ("mamba", "mlp_input", "no MLP block.* --data.site residual"),
        ("gpt2", "c_proj", "ambiguous. Pass one of: attn.c_proj, mlp.c_proj"),
        ("gpt2", "attn.attn_dropout", "does not run once in every layer"),
    ],
)
def test_an_unusable_site_is_refused(family, site, message):
    with pytest.raises(InputError, match=message):
        run(tiny.model(family), "plain", [(1, 2, 3)], 50, site)
