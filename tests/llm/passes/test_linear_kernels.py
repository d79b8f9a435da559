import platform

import pytest
import torch

from cd_lightning import hidden_states
from cd_lightning.base import products
from cd_lightning.llm.passes import linear_kernels
from tests import tiny
from tests.extracting import PROMPTS
from tests.oracles import plain_states, relative_error

FASTEST = linear_kernels.fastest_linear


@pytest.fixture
def calls(monkeypatch):
    """Lets even tiny layers use the faster kernel, and gains an item for each call of it."""
    if platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs an x86 processor")
    seen = []
    monkeypatch.setattr(linear_kernels, "MIN_WEIGHTS", 0)

    def counted(*given):
        seen.append(1)
        return FASTEST(*given)

    monkeypatch.setattr(linear_kernels, "fastest_linear", counted)
    return seen


@pytest.mark.parametrize("family", ["llama", "opt", "bloom", "bert", "t5"])
def test_the_faster_products_give_the_plain_states(family, calls, extract):
    found = extract(tiny.save("llm", family))
    assert calls
    assert relative_error(found.states, plain_states(tiny.model(family), PROMPTS)) < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_rounded_as_by_the_model_itself(dtype, calls, extract, llama):
    found = extract(llama, dtype=dtype)
    kind = getattr(torch, dtype)
    assert not found.notices
    error = relative_error(found.states, plain_states(tiny.model(), PROMPTS))
    assert torch.finfo(kind).eps / 4 < error < 8 * torch.finfo(kind).eps


def test_products_that_fail_the_self_check_are_done_without(calls, extract, llama, monkeypatch):
    monkeypatch.setattr(linear_kernels, "fastest_linear", lambda *given: 1.01 * FASTEST(*given))
    found = extract(llama)
    assert not found.notices  # Prefixes are still shared.
    assert relative_error(found.states, plain_states(tiny.model(), PROMPTS)) < 1e-5


def test_a_users_model_keeps_its_hooks_and_is_left_as_it_was(calls):
    model = tiny.model()
    texts = [f"The city of {name}" for name in "ABCDE"]
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, out: 3 * out)
    found = hidden_states(texts, llm=model, tokenizer=tiny.tokenizer(), progress=False)
    assert calls
    assert relative_error(found, plain_states(model, tiny.tokenizer()(texts)["input_ids"])) < 1e-5
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_torch_without_the_private_operator_gets_the_usual_products(extract, llama, monkeypatch):
    def gone(*_):
        raise AttributeError

    monkeypatch.setattr(linear_kernels, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(products, "onednn_linear", gone)
    monkeypatch.setattr(linear_kernels, "has_onednn", linear_kernels.has_onednn.__wrapped__)
    assert not linear_kernels.layers_to_speed_up(tiny.model())
    assert relative_error(extract(llama).states, plain_states(tiny.model(), PROMPTS)) < 1e-5


@pytest.mark.parametrize("name", ["Intel Xeon 2.00GHz", "AMD EPYC 9B14"])
@pytest.mark.parametrize("shape", [(0,), (5,), (1, 300), (2, 64)])
def test_each_makers_kernel_gives_the_product(name, shape, calls, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": True})
    left = torch.randn(*shape, 40)
    right = torch.randn(24, 40)
    bias = torch.randn(24)
    expected = left.double() @ right.double().T + bias
    torch.testing.assert_close(FASTEST(left, right, bias).double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("flags", "native"),
    [
        ([], []),  # With AVX-512 alone, oneDNN emulates bfloat16 at under a third of the speed.
        (["avx512_bf16"], [torch.bfloat16]),
        (["avx512_bf16", "avx512_fp16"], [torch.bfloat16, torch.float16]),
    ],
)
def test_16_bits_are_multiplied_as_such_only_with_their_instructions(
    flags, native, calls, monkeypatch
):
    assert {"avx512_bf16", "avx512_fp16"} <= set(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(flags, True))
    for dtype in (torch.bfloat16, torch.float16):
        expected = dtype if dtype in native else torch.float32
        assert products.product_dtype(torch.empty(1, dtype=dtype)) == expected
