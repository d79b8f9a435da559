"""Runs real models on geography, and compares their states with the plain forward pass.

From the repository's root: python -m benchmarks.real_models
"""

import contextlib
import io
import os
import random
import tempfile
from pathlib import Path

import torch
import transformers

from cd_lightning.cli import main as fit
from tests import tiny
from tests.oracles import plain_states, relative_error
from tests.run_folders import plan_of, results

COMPARED = 40
SMOL = "HuggingFaceTB/SmolLM2-135M"
CASES: list[dict[str, object]] = [
    {"llm": "openai-community/gpt2"},
    {"llm": "EleutherAI/pythia-70m"},
    {"llm": "google-bert/bert-base-uncased"},
    {"llm": "FacebookAI/roberta-base"},
    {"llm": "google-t5/t5-small"},
    {"llm": f"{SMOL}-Instruct", "chat_template": True},
    {"llm": SMOL, "dtype": "bfloat16"},
    {"llm": SMOL, "dtype": "float16"},
    {"llm": SMOL, "quantization": "int8", "limit": 200},
    {"llm": SMOL, "quantization": "nf4"},
]


def measure(flags: dict[str, object], root: str) -> str:
    flags = {"dtype": "float32", "folds": "none", **flags}
    arguments = [f"--data.{name}={value}" for name, value in flags.items()]
    arguments += [f"--trainer.default_root_dir={root}", "--trainer.enable_progress_bar=false"]
    arguments += ["--model.standardize=false"]
    with contextlib.redirect_stdout(io.StringIO()):
        fit(["fit", *arguments])
    run = results(Path(root, "lightning_logs/version_0"))
    plan = plan_of(**flags)
    prompts = random.Random(0).sample(list(plan.prompts.values()), COMPARED)
    states = plan.extractor.cache.read(prompts)[:, :].transpose(0, 1)
    model = tiny.auto_class(plan.extractor.llm.config.model_type).from_pretrained(
        run["llm"], dtype=torch.float32
    )
    expected = plain_states(model, prompts, pooling=run["settings"]["pooling"])
    typical = ((states - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
    return (
        f"error {typical:.1e} median, {relative_error(states, expected):.1e} worst; "
        f"peak {run['peak']['accuracy']:.3f} at layer {run['peak']['layer']} of {run['n_layers']}; "
        f"warnings: {[warning['code'] for warning in run['warnings']]}"
    )


def main() -> None:
    transformers.logging.set_verbosity_error()
    for flags in CASES:
        with tempfile.TemporaryDirectory() as root:
            os.environ["CD_LIGHTNING_CACHE"] = root
            print(*flags.values(), measure(flags, root), flush=True)


if __name__ == "__main__":
    main()
