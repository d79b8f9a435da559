"""From the repository's root: python -m benchmarks.gpu_check [--tiny] [--device DEVICE]"""

import argparse
import logging
import platform
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers

from benchmarks.gpu_check import exactness, generation, stand_ins, timing, tracing
from benchmarks.gpu_check.rows import FAILED, Row
from benchmarks.synthetic import states_and_labels
from cd_lightning.base.devices import find_device, is_out_of_memory, release_memory
from cd_lightning.config import VERSION
from cd_lightning.config.errors import InputError, described
from cd_lightning.config.wording import aligned
from cd_lightning.llm.weights.loading import resolve_dtype

EXACT_LAYERS = 3
SECONDS = 4  # Per model and dataset, at the products' rate. Each runs three times, and slower.
LAYERS, ROWS, WIDTH = 40, 6920, 5120
LARGE_PROBES_RATE = 2e13  # A slower device trains a tenth of the layers.


def sections(device: torch.device, is_tiny: bool) -> dict[str, Callable[[], Iterator[Row]]]:
    saved = transformers.LlamaConfig(dtype="bfloat16")  # As the real models are.
    name = "bfloat16" if device.type == "cpu" else resolve_dtype("auto", device, saved)
    dtype = getattr(torch, name)
    rate = timing.product_rate(
        device, dtype, 64 if is_tiny else 2048 * (1 + 3 * (device.type == "cuda"))
    )

    def exact(model: str) -> Iterator[Row]:
        config = stand_ins.config(model, is_tiny, EXACT_LAYERS)
        built = stand_ins.model(config, device, torch.float32)
        for check in (exactness, generation, tracing):
            yield from check.of_model(built)

    def timed(model: str) -> Iterator[Row]:
        built = stand_ins.model(stand_ins.config(model, is_tiny), device, dtype)
        yield from timing.of_model(built, rate, 0 if is_tiny else SECONDS)
        yield from generation.of_whole_model(built)

    def probes(
        check: Callable[..., Iterator[Row]], layers: int, rows: int, width: int
    ) -> Iterator[Row]:
        states, labels = states_and_labels((layers, rows + rows // 4, width), device, dtype)
        return check(states[:, :rows], labels[:rows], states[:, rows:], device)

    layers = LAYERS if rate >= LARGE_PROBES_RATE else LAYERS // 10
    found: dict[str, Callable[[], Iterator[Row]]] = {
        "Large products": lambda: iter([Row(name, f"{rate / 1e12:.3g} TFLOP/s")]),
        "Probes": partial(probes, exactness.of_probes, 2, *((300, 64) if is_tiny else (1200, 256))),
        "Probes on fewer rows than features": partial(probes, exactness.of_probes, 2, 100, 128),
        "Training": partial(
            probes, timing.of_probes, *((2, 200, 32) if is_tiny else (layers, ROWS, WIDTH))
        ),
    }
    for model in stand_ins.MODELS:
        found[f"{model}: {EXACT_LAYERS} layers in float32"] = partial(exact, model)
        found[f"{model}: whole, in {name}"] = partial(timed, model)
    return found


def rows_of(section: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """Runs one section. An error ends only that section, and not the whole check."""
    try:
        yield from section()
    except Exception as error:
        if is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error):
            yield Row("does not fit in memory", "", "", "skipped")
        else:
            traceback.print_exc()
            yield Row(described(error), "", "", FAILED)
    release_memory()


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check")
    parser.add_argument("--tiny", action="store_true", help="tiny models, which a CPU can run")
    parser.add_argument("--device", help="by default a GPU")
    asked = parser.parse_args()
    started = time.perf_counter()
    try:
        device = find_device(asked.device)
    except InputError as error:
        parser.error(str(error))
    if device.type == "cpu" and not (asked.tiny or asked.device):
        parser.error("there is no GPU here. With --tiny the check runs on a CPU.")
    transformers.logging.set_verbosity_error()
    logging.getLogger("cd_lightning.api").setLevel(logging.ERROR)  # The table has what matters.
    table = [Row("", "measured", "target")]
    for title, section in sections(device, asked.tiny).items():
        print(f"{time.perf_counter() - started:.0f} s: {title}", file=sys.stderr, flush=True)
        table.append(Row(title, ""))
        for row in rows_of(section):
            print(" ", *row, file=sys.stderr, flush=True)  # In case the process is killed.
            table.append(row._replace(what=f"  {textwrap.shorten(row.what, 70)}"))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(
        "```",
        f"cd_lightning {VERSION} on {name}{', with tiny models' * asked.tiny}, "
        f"in {time.perf_counter() - started:.0f} s. The speed targets are an H100's.",
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}, {platform.system()} {platform.machine()}",
        *aligned(table, "<>><"),
        "```",
        sep="\n",
    )
    sys.exit(any(row.verdict == FAILED for row in table))


if __name__ == "__main__":
    main()
