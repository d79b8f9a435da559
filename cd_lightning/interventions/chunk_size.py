"""How many edited tokens are scored and stored at once. A killed run loses one such chunk."""

import time
from typing import Any

from cd_lightning.forward.batch_size import BATCH_SECONDS, BatchSize, is_offloaded
from cd_lightning.llm.architecture import input_device

FIRST_GPU_TOKENS = 32


class ChunkSize:
    """A chunk's size in edited tokens per layer. `int(size)` gives the current one.

    GPUs differ a hundredfold in speed. So there a chunk starts small, and doubles up to
    `gpu_tokens` for as long as it is quick. On a CPU it has `cpu_tokens`, or fewer if the LLM is
    so large that its batches are smaller.
    """

    def __init__(self, llm: Any, cpu_tokens: int, gpu_tokens: int) -> None:
        is_cpu = input_device(llm).type == "cpu"
        cpu_tokens = min(cpu_tokens, int(BatchSize(llm)))
        self._tokens = cpu_tokens if is_cpu else FIRST_GPU_TOKENS
        self._max_tokens = cpu_tokens if is_cpu else gpu_tokens
        # Offloaded weights are fetched as often for a small chunk as for a large one.
        self._always_grows = is_offloaded(llm)
        self._started = time.monotonic()

    def __int__(self) -> int:
        return self._tokens

    def pace(self) -> None:
        """Adapts the size to the time of the chunk that has just been finished."""
        now = time.monotonic()
        if self._always_grows or 2 * (now - self._started) < BATCH_SECONDS:
            self._tokens = min(2 * self._tokens, self._max_tokens)
        self._started = now
