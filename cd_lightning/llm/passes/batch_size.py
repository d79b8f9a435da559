"""How many tokens go through the LLM at once: as many as the memory and the clock allow."""

import torch

from cd_lightning.llm.layout import LoadedLlm

CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192
# A killed run loses the batch that it was in. So a batch that takes longer than this is made
# smaller, but only down to EFFICIENT_TOKENS, below which the time goes to fetching weights.
BATCH_SECONDS = 5.0
EFFICIENT_TOKENS = 64
# The operations that one thread of a slow CPU does in BATCH_SECONDS. It sizes only the first batch.
THREAD_FLOP = 2e11
MIN_BATCH_TOKENS = 8
# However few its tokens, a pass fetches all weights and starts all kernels. That takes about as
# long as this share of a full batch.
LEAST_PASS_SHARE = 1 / 8


class BatchSize:
    """A batch size in tokens that adapts as batches run. `int(size)` gives the current one."""

    def __init__(self, llm: LoadedLlm) -> None:
        is_cpu = llm.device.type == "cpu"
        self._max_tokens = CPU_BATCH_TOKENS if is_cpu else GPU_BATCH_TOKENS
        self._tokens = self._max_tokens
        # Offloaded weights are fetched once per batch, however small it is.
        self._shrinks_when_slow = not is_offloaded(llm)
        if is_cpu:
            flop = 2 * llm.tower.num_parameters(exclude_embeddings=True) * self._tokens
            expected_seconds = BATCH_SECONDS * flop / THREAD_FLOP / torch.get_num_threads()
            self.pace(self._tokens, expected_seconds)

    def __int__(self) -> int:
        return self._tokens

    def cost_of_pass(self, tokens: int) -> float:
        """What a pass of so few tokens costs, in tokens of a full batch."""
        share = LEAST_PASS_SHARE if self._shrinks_when_slow else 1
        return max(tokens, share * self._max_tokens)

    def pace(self, tokens: int, seconds: float) -> None:
        """Adapts the size to the time that a batch of `tokens` took.

        The size doubles if, at that rate, a full batch takes under a quarter of `BATCH_SECONDS`.
        After a batch that took longer than `BATCH_SECONDS`, it is halved until one would not.
        """
        if 4 * seconds * self._tokens < BATCH_SECONDS * tokens:
            self._tokens = min(2 * self._tokens, self._max_tokens)
        if not self._shrinks_when_slow:
            return
        while seconds > BATCH_SECONDS and self._tokens > EFFICIENT_TOKENS:
            self._tokens //= 2
            seconds /= 2

    def halve(self) -> bool:
        """Halves the batch size, and never lets it grow back. False if it is at its minimum."""
        if self._tokens <= MIN_BATCH_TOKENS:
            return False
        self._tokens //= 2
        self._max_tokens = self._tokens
        return True


def is_offloaded(llm: LoadedLlm) -> bool:
    """Whether a device map keeps some weights off their device, and fetches them for each pass."""
    return any(each.is_meta for each in llm.tower.parameters())
