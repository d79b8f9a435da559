"""Time and memory of whole runs on many rows, on wide states, and on a large model.

From the repository's root, on Linux: python -m benchmarks.scale [rows] [widest] [gemma] [words]
The models run on the CPU, and are random. `words` takes SmolLM2-135M, and the treebank
en_ewt-ud-dev.conllu in a folder extra beside CD_LIGHTNING_DATA.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import benchmarks.comparisons  # noqa: F401
from cd_lightning.config.settings import DataSettings
from tests import tiny
from tests.oracles import plain_states, relative_error
from tests.run_folders import plan_of, results

GEMMA_2B = {
    "vocab_size": 256_000,
    "hidden_size": 2048,
    "intermediate_size": 16_384,
    "num_hidden_layers": 18,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "initializer_range": 0.02,
}


def data_flags(root: Path, rows: int) -> dict[str, str]:
    """The flags of a run. Each number of rows has a cache of its own."""
    cache = str(root / f"cache_{rows}")
    return {"llm": str(root / "llm"), "dataset": "comparisons", "folds": "none", "cache_dir": cache}


def run(root: Path, rows: int, memory_gb: float = 4, *more: str, **data: str) -> float:
    """Prints one line on a run in a process of its own, and gives its seconds."""
    flags = data_flags(root, rows) | {"memory_gb": str(memory_gb)} | data
    command = [sys.executable, "-m", "benchmarks.comparisons", "fit", "--trainer.accelerator=cpu"]
    command += [f"--trainer.default_root_dir={root}", "--trainer.enable_progress_bar=false"]
    command += ["--model.standardize=false", "--model.class_weight=null"]
    os.environ["ROWS"] = str(rows)
    command += [f"--data.{name}={value}" for name, value in flags.items()] + list(more)
    # VmHWM, since a child's ru_maxrss starts from its parent's.
    peak = 0
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            peak = max(peak, 1024 * int((status.split() or ["0"])[0]))
            time.sleep(0.05)
    seconds = time.perf_counter() - started
    assert process.returncode == 0
    done = results(max(root.glob("lightning_logs/*"), key=os.path.getmtime))
    training = done["training"]
    hidden = transformers.AutoConfig.from_pretrained(flags["llm"])
    raw = 4 * rows * done["n_layers"] * hidden.hidden_size
    stored = sum(path.stat().st_size for path in Path(flags["cache_dir"]).rglob("*"))
    extraction = done["extraction"]
    print(
        f"{rows:6,} rows, budget {memory_gb} GB: {seconds:.0f} s "
        f"(states {extraction['seconds']:.1f} s, {extraction['computed']:,} computed; "
        f"probes {training['seconds']:.1f} s, {training['iterations']} iterations, "
        f"{sum(training['converged'])} of {done['n_layers']} converged), peak {peak / 1e9:.2f} GB, "
        f"{raw / 1e9:.3f} GB of states, cache {stored / raw - 1:+.2%}",
        flush=True,
    )
    return seconds


def many_rows(root: Path) -> None:
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 8}
    tiny.save(root / "llm", **sizes, initializer_range=0.02)
    run(root, 40, 0.25)
    for cache in ("empty", "full"):
        few, many = (run(root, rows, 0.25) for rows in (7_000, 70_000))
        print(f"cache {cache}: ten times the rows take {many / few:.1f} times as long")


def widest(root: Path) -> None:
    """Llama-2-13B's states on STSA's number of rows, from a model that is thin inside."""
    inside = {"intermediate_size": 16, "head_dim": 8, "initializer_range": 0.02}
    tiny.save(root / "llm", hidden_size=5120, num_hidden_layers=40, **inside)
    run(root, 6920, 1)


def gemma(root: Path) -> None:
    config = tiny.config("gemma", **GEMMA_2B)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    print(f"{model.num_parameters():,} parameters")
    model.save_pretrained(root / "llm")
    tiny.tokenizer().save_pretrained(root / "llm")
    del model
    run(root, 200, 4, "--model.statistics=false")
    plan = plan_of(**data_flags(root, 200))
    writes = sorted(
        path.stat().st_mtime for path in plan.extractor.cache.folder.glob("*.safetensors")
    )
    print(f"longest time between two shards: {np.diff(writes).max():.1f} s")
    prompts = list(plan.prompts.values())[:8]
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "llm", dtype=torch.float32)
    states = plan.extractor.cache.read(prompts)[:, :].transpose(0, 1)
    print(f"worst state of 8 prompts: {relative_error(states, plain_states(model, prompts)):.1e}")


def words(root: Path) -> None:
    """Parts of speech: 17 labels on 25,147 words."""
    treebank = DataSettings().data_dir.parent / "extra/en_ewt-ud-dev.conllu"
    run(root, 25_147, llm=DataSettings.llm, dataset=str(treebank))
    done = results(root / "lightning_logs/version_0")
    print(
        done["verdict"]["sentence"],
        done["baselines"],
        max(done["accuracy"]),
        max(done["control_accuracy"]),
    )


def main() -> None:
    transformers.logging.disable_progress_bar()
    cases = {"rows": many_rows, "widest": widest, "gemma": gemma, "words": words}
    for name in sys.argv[1:] or cases:
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as root:
            cases[name](Path(root))


if __name__ == "__main__":
    main()
