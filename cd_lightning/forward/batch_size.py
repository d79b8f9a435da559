"""How many tokens go through the LLM at once: as many as the memory and the clock allow."""

from typing import Any

import torch

from cd_lightning.llm.architecture import input_device

CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192
# A killed run loses the batch that it was in. So a batch that takes longer than this is made
# smaller, though not so small that the time goes to fetching weights.
BATCH_SECONDS = 5.0
EFFICIENT_TOKENS = 64
THREAD_FLOP = 2e11  # What a slow CPU's thread does in that time. It sizes only the first batch.
FEWEST_TOKENS = 8


class BatchSize:
    """The tokens of the next batch, as an `int`."""

    def __init__(self, llm: Any) -> None:
        is_cpu = input_device(llm).type == "cpu"
        self._tokens = self._most = CPU_BATCH_TOKENS if is_cpu else GPU_BATCH_TOKENS
        # Offloaded weights are fetched once per batch, however small it is.
        self._is_paced = not any(each.is_meta for each in llm.parameters())
        if is_cpu:
            flop = 2 * llm.num_parameters(exclude_embeddings=True) * self._tokens
            self.pace(self._tokens, BATCH_SECONDS * flop / THREAD_FLOP / torch.get_num_threads())

    def __int__(self) -> int:
        return self._tokens

    def pace(self, tokens: int, seconds: float) -> None:
        """Shrinks after a slow batch, and grows after one whose rate leaves ample time for that."""
        if 4 * seconds * self._tokens < BATCH_SECONDS * tokens:
            self._tokens = min(2 * self._tokens, self._most)
        while self._is_paced and seconds > BATCH_SECONDS and self._tokens > EFFICIENT_TOKENS:
            self._tokens, seconds = self._tokens // 2, seconds / 2

    def halve(self) -> bool:
        """For good, since memory has run out. False if the batches are as small as they get."""
        if self._tokens <= FEWEST_TOKENS:
            return False
        self._tokens = self._most = self._tokens // 2
        return True
