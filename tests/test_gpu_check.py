"""`make gpu-check`, with tiny models."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import stand_ins
from cd_lightning.forward import pooling
from cd_lightning.forward.tree import build_tree
from tests.conftest import ROOT

LACKING = [
    "datasets",
    "jsonargparse",
    "bitsandbytes",
    "pydantic",
    "openpyxl",
    "platformdirs",
    "conllu",
    "pooch",
]
ELSEWHERE = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({LACKING}))
from tests import pretend_device
pretend_device.install(has_float64=False)
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""


def test_it_passes_on_another_device_with_few_libraries_and_no_network():
    command = [sys.executable, "-c", ELSEWHERE, "--tiny", "--device", "pretend"]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = [line for line in done.stdout.splitlines() if "<= " in line and "e-0" in line]
    assert len(checks) == 2 + len(stand_ins.MODELS) * (3 + len(stand_ins.DATASETS))
    assert all(line.endswith("ok") for line in checks)


def test_on_a_cpu_it_fails_for_wrong_states_that_the_self_check_cannot_see(monkeypatch, capsys):
    add = pooling.Pool.add_layer
    monkeypatch.setattr(pooling.Pool, "add_layer", lambda p, v, *rest: add(p, 1.1 * v, *rest))
    monkeypatch.setattr(stand_ins, "MODELS", {"Llama": stand_ins.MODELS["Llama 3 8B"]})
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--tiny", "--device", "cpu"])
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    failed = [line for line in capsys.readouterr().out.splitlines() if line.endswith("FAILED")]
    assert [sum(word in line for line in failed) for word in ("states", "edits")] == [5, 1]
    assert len(failed) == 6


@pytest.mark.parametrize(
    ("name", "length", "kept"), [("Cities", 19.4, 0.23), ("STSA", 55.4, 0.97), ("IMDb", 321, 0.99)]
)
def test_the_prompts_have_the_lengths_and_sharing_of_the_datasets(name, length, kept):
    ids = stand_ins.tokenizer()(stand_ins.DATASETS[name].texts())["input_ids"]
    tokens = sum(map(len, ids))
    assert tokens / len(ids) == pytest.approx(length, rel=0.05)
    assert len(build_tree(list(map(tuple, ids)))) / tokens == pytest.approx(kept, abs=0.015)


def test_the_models_have_their_real_sizes():
    meta, sizes = torch.device("meta"), []
    for name in stand_ins.MODELS:
        model = stand_ins.model(stand_ins.config(name, False), meta, torch.bfloat16)
        sizes.append(model.num_parameters() / 1e9)
    assert sizes == pytest.approx([2.5, 8.0, 3.3], abs=0.1)
