"""`make gpu-check`, with tiny models."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import generation, stand_ins
from cd_lightning.llm.generation import greedy
from cd_lightning.llm.passes import pooling
from cd_lightning.llm.passes.tree import build_tree
from tests.conftest import ROOT

MISSING_LIBRARIES = [
    "datasets",
    "jsonargparse",
    "bitsandbytes",
    "pydantic",
    "openpyxl",
    "platformdirs",
    "conllu",
    "pooch",
]
ROWS = 4  # Of each dataset: the fewest that are batched, and not run one at a time.
ON_THE_PRETEND_DEVICE = f"""
import dataclasses, gc, sys
import lightning.pytorch.cli  # It would take jsonargparse's metadata for the library itself.
sys.modules.update(dict.fromkeys({MISSING_LIBRARIES}))
from tests import pretend_device
pretend_device.install(has_float64=False)
from benchmarks.gpu_check import __main__ as gpu_check, stand_ins
for name, prompts in stand_ins.DATASETS.items():
    stand_ins.DATASETS[name] = dataclasses.replace(prompts, rows={ROWS})
del stand_ins.MODELS["Llama 3 8B"], stand_ins.MODELS["Gemma 2B"]  # The others need all they do.
gc.freeze()  # Each section collects garbage, and need not search the libraries.
gpu_check.main()
"""


def test_it_passes_on_another_device_with_few_libraries_and_no_network():
    command = [sys.executable, "-c", ON_THE_PRETEND_DEVICE, "--tiny", "--device", "pretend"]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert not [line for line in lines if line.endswith(("FAILED", "skipped"))]
    passed = "\n".join(line for line in lines if line.endswith("ok"))
    assert "scikit-learn" in passed
    checks = ("states, last", "states, mean", "edits", "generation", "spans", "heads", "lens")
    checks += ("folds", "parts", "token scores")
    for check in (*checks, *stand_ins.DATASETS):
        assert check in passed


def test_on_a_cpu_it_fails_for_wrong_states_that_the_self_check_cannot_see(monkeypatch, capsys):
    add_layer = pooling.Pool.add_layer

    def add_scaled_layer(pool, values, *rest):
        add_layer(pool, 1.1 * values, *rest)

    monkeypatch.setattr(pooling.Pool, "add_layer", add_scaled_layer)

    def with_another_head(decode):
        """Scales the logits in the generator's passes, and in those of its own check too."""

        def wrong(decoder, *given):
            with decoder._inner.lm_head.register_forward_hook(lambda _, __, logits: 1.1 * logits):
                return decode(decoder, *given)

        return wrong

    for name in ("shrinking", "plain_log_probs"):
        decode = getattr(greedy.GreedyDecoder, name)
        monkeypatch.setattr(greedy.GreedyDecoder, name, with_another_head(decode))
    monkeypatch.setattr(stand_ins, "MODELS", {"Llama": stand_ins.MODELS["Llama 3 8B"]})
    for name, prompts in stand_ins.DATASETS.items():
        monkeypatch.setitem(stand_ins.DATASETS, name, replace(prompts, rows=ROWS))
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--tiny", "--device", "cpu"])
    with pytest.raises(SystemExit) as stopped:
        gpu_check.main()
    assert stopped.value.code
    lines = capsys.readouterr().out.splitlines()
    failed = [line for line in lines if line.endswith("FAILED")]
    # Every comparison with the plain pass fails, and nothing else does.
    checks = ("states", "token scores", "edits", "log-probabilities")
    checks += ("trace, spans", "trace, parts", "trace, heads", "trace, lens")
    checks += ("were not patched",)  # The trace itself finds that its parts do not add up.
    assert failed == [line for line in lines if any(check in line for check in checks)]
    assert all(any(check in line for line in failed) for check in checks)


def test_it_fails_if_generation_falls_back_even_to_a_way_that_is_right(monkeypatch):
    def out_of_order(*_):
        raise IndexError

    model = stand_ins.model(stand_ins.config("Gemma 2B", True), torch.device("cpu"), torch.float32)
    assert [row.verdict for row in generation.of_model(model)] == ["ok"]
    monkeypatch.setattr(greedy.GreedyDecoder, "shrinking", out_of_order)
    assert [row.verdict for row in generation.of_model(model)] == ["ok", "FAILED"]


@pytest.mark.parametrize(
    ("name", "length", "kept"), [("Cities", 19.4, 0.23), ("STSA", 55.4, 0.97), ("IMDb", 321, 0.99)]
)
def test_the_prompts_have_the_lengths_and_sharing_of_the_datasets(name, length, kept):
    ids = stand_ins.tokenizer()(stand_ins.DATASETS[name].texts())["input_ids"]
    tokens = sum(map(len, ids))
    assert tokens / len(ids) == pytest.approx(length, rel=0.05)
    assert len(build_tree(list(map(tuple, ids)))) / tokens == pytest.approx(kept, abs=0.015)


def test_the_models_have_their_real_sizes():
    meta = torch.device("meta")
    sizes = []
    for name in stand_ins.MODELS:
        model = stand_ins.model(stand_ins.config(name, False), meta, torch.bfloat16)
        sizes.append(model.num_parameters() / 1e9)
    assert sizes == pytest.approx([2.5, 8.0, 3.3, 1.0, 1.2], abs=0.1)
