import os
import sys
from dataclasses import replace

import pytest
import torch

from cd_lightning import probe
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.settings import DataSettings
from cd_lightning.llm.saved import SavedLlm
from cd_lightning.runs import device_lines
from cd_lightning.runs.plan import Context
from tests import tiny
from tests.tables import facts

CPU_LINE = "Device: CPU, with the LLM in float32"


def printed(capsys):
    return " ".join(capsys.readouterr().out.split())


def run(llm, **options):
    texts, labels, cities = zip(*facts(20), strict=True)
    probe(list(texts), labels, groups=cities, llm=llm, device="cpu", statistics=False, **options)


def test_every_command_that_runs_the_llm_names_its_device_and_dtype(fit, command, llama, capsys):
    rows = ["--data.dataset=agreement", "--data.limit=20"]
    folder = fit(*rows, "--data.dtype=float16", "--model.statistics=false")
    assert "Device: CPU, with the LLM in float16" in printed(capsys)
    command("test", "--ckpt_path", folder)
    assert "Device: CPU, with the LLM in float16" in printed(capsys)
    command("predict", "--ckpt_path", folder, *rows, "--data.dtype=auto")
    assert CPU_LINE in printed(capsys)
    command("trace", "--data.llm", llama, *rows, "--data.answers=auto", "--data.unequal_spans=last")
    assert CPU_LINE in printed(capsys)


def test_a_gpu_that_is_left_unused_is_named_with_the_way_to_use_it(llama, monkeypatch, capsys):
    monkeypatch.setattr(device_lines, "find_device", lambda _: torch.device("cuda"))
    run(llama)
    assert f"{CPU_LINE} A GPU is present and unused" in printed(capsys)
    run(tiny.model(), tokenizer=tiny.tokenizer())
    assert 'unused. To run on it, move the model there with model.to("cuda")' in printed(capsys)
    run(llama, progress=False)
    assert printed(capsys) == ""


def test_further_gpus_are_counted_but_not_those_of_a_device_map(llama, monkeypatch, capsys):
    monkeypatch.setattr(device_lines, "find_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "H100")
    gpu = torch.device("cuda", 0)
    context = Context(gpu, group=ProcessGroup(size=2), devices=2)
    settings = DataSettings(llm=llama, dtype="float16", quantization="nf4")
    device_lines.show_device(SavedLlm(settings, gpu), context)
    assert printed(capsys) == (
        "Device: cuda:0 (H100), in the first of 2 processes, with the LLM in float16 and nf4 "
        "2 more GPUs present and unused. To use all, pass --trainer.devices 4."
    )
    device_lines.show_device(SavedLlm(replace(settings, device_map="auto"), gpu), context)
    assert printed(capsys).endswith("nf4, placed by --data.device_map")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
@pytest.mark.parametrize(
    ("listing", "cuda", "visible", "cause"),
    [
        ("GPU 0: NVIDIA H100 (UUID: GPU-1)", None, "0", "built without CUDA"),
        ("GPU 0: NVIDIA H100 (UUID: GPU-1)", "13.0", "0", "needs a driver for CUDA 13.0"),
        ("GPU 0: NVIDIA H100 (UUID: GPU-1)", "13.0", "", "CUDA_VISIBLE_DEVICES hides it"),
        ("No devices found.", None, "0", None),
    ],
)
def test_a_gpu_that_torch_cannot_see_is_named_with_the_cause(
    listing, cuda, visible, cause, llama, tmp_path, monkeypatch, capsys
):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{listing}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(device_lines, "find_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(device_lines, "_has_nvidia_gpu", device_lines._has_nvidia_gpu.__wrapped__)
    run(llama)
    output = printed(capsys)
    assert cause in output if cause else "GPU" not in output
