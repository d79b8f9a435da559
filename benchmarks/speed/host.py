"""The host's time for a traced row: all that a GPU cannot do for us, and would wait for.

It needs no GPU. A narrow stand-in with the layers and heads of Llama 3 8B is traced in a GPU's
batches. Each operation inside the model counts as the launch of a kernel. The width does not
matter, since a trace's states stay on the device.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.overrides import TorchFunctionMode

from benchmarks.speed.lines import Line
from cd_lightning.experiments.trace import patching
from cd_lightning.experiments.trace.patches import SITES, Patcher
from cd_lightning.experiments.trace.plan import plan_trace
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.passes import attention, batch_size
from cd_lightning.runs.plan import Context
from cd_lightning.runs.settings import data_settings

LAYERS, HEADS, WIDTH = 32, 32, 64
LAUNCH_SECONDS = 5e-6
H100_MILLISECONDS = 20  # About what a row's products take there.
AS_ON_A_GPU = [
    (batch_size, "CPU_BATCH_TOKENS", batch_size.GPU_BATCH_TOKENS),
    (batch_size, "BATCH_SECONDS", 1e9),
    (batch_size, "THREAD_FLOP", 1e30),
    (attention, "CPU_BLOCK", attention.GPU_BLOCK),
    (attention, "CPU_KEYS", attention.GPU_KEYS),
    (patching, "CPU_TOKENS_AT_ONCE", patching.GPU_TOKENS_AT_ONCE),
    (torch.nn.functional, "scaled_dot_product_attention", lambda query, *_, **__: query),
]


def measure() -> list[Line]:
    """The prompts are those of `indirect_object`. The self-checks, which run once, are left out."""
    plan = plan_trace(data_settings(dataset="indirect_object", answers="auto"), Context())
    pairs = plan.pairs
    llm = LoadedLlm(_stand_in(len(plan.extractor.llm.tokenizer)))
    extractor = replace(plan.extractor, width=WIDTH)
    steps = {Patcher.unpatched: 1, Patcher.shifts: len(SITES) * len(plan.spans) + HEADS}

    def trace(some: list[Any]) -> None:
        for step, per_layer in steps.items():
            list(patching.patched_chunks(extractor, step, per_layer, llm, some))

    with ExitStack() as patches:
        for each in AS_ON_A_GPU:
            patches.enter_context(patch.object(*each))
        trace([max(pairs, key=lambda pair: len(pair.ids)), *pairs[:3]])
        with _arithmetic_of(llm.tower) as arithmetic:
            started = time.perf_counter()
            trace(pairs)
            seconds = time.perf_counter() - started - arithmetic.seconds
    if llm.notices:
        raise SystemExit(llm.notices[0].message)
    work = f"a traced row of {LAYERS * steps[Patcher.shifts]:,} patches, the host's time"
    milliseconds = 1000 * seconds / len(pairs)
    return [Line(work, "an H100's", H100_MILLISECONDS, milliseconds, at_most=1, unit="ms")]


def _stand_in(vocabulary: int) -> Any:
    config = transformers.LlamaConfig(
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=8,
        hidden_size=WIDTH,
        head_dim=2,
        intermediate_size=8,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


class _Arithmetic(TorchFunctionMode):
    """Adds up the time that operations on floats take beyond a launch.

    Those on integers plan the batch, and `stack` gathers its edits. Both stay on the host.
    """

    seconds = 0.0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        seconds = time.perf_counter() - started
        if seconds > LAUNCH_SECONDS and function is not torch.stack:
            is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
            self.seconds += is_float * (seconds - LAUNCH_SECONDS)
        return result


@contextmanager
def _arithmetic_of(model: Any) -> Iterator[_Arithmetic]:
    arithmetic = _Arithmetic()
    forward = model.forward

    def counted(*args: Any, **kwargs: Any) -> Any:
        with arithmetic:
            return forward(*args, **kwargs)

    with patch.object(model, "forward", counted):
        yield arithmetic
