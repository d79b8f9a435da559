"""Checks responses that were generated in batches against the plain pass, one prompt at a time."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.gpu_check import stand_ins
from benchmarks.gpu_check.rows import Row, error, failures
from cd_lightning.base.devices import budget_bytes
from cd_lightning.llm.generation.endings import Ending
from cd_lightning.llm.generation.generator import Generator
from cd_lightning.llm.generation.greedy import Generated
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.token_ids import TokenIds

NEW_TOKENS = 8
ROWS = 8
TIMED_ROWS = 512
LONGEST = 33  # One attention kernel misreads a mask of this length.


def of_model(model: Any) -> Iterator[Row]:
    """In float32, each token must be the plain pass's likeliest, with its log-probability."""
    texts = stand_ins.DATASETS["STSA"].texts()[:ROWS]
    ids = stand_ins.tokenizer()(texts)["input_ids"]
    # They share their beginning, and have unlike lengths.
    prompts = [(2, 3, 4, *own)[: LONGEST - 3 * at] for at, own in enumerate(ids)]
    responses, fallbacks = _generate(model, prompts)
    errors = [_error(model, prompt, responses[prompt]) for prompt in prompts]
    yield error("generation, log-probabilities", float(torch.cat(errors).max()), 1e-3)
    yield from fallbacks


def of_whole_model(model: Any) -> Iterator[Row]:
    """In 16 bits, the generator's own comparisons must pass. It is timed too."""
    texts = stand_ins.DATASETS["Cities"].texts()[:TIMED_ROWS]
    prompts = list(dict.fromkeys(map(tuple, stand_ins.tokenizer()(texts)["input_ids"])))
    started = time.perf_counter()
    responses, fallbacks = _generate(model, prompts)
    seconds = time.perf_counter() - started
    tokens = sum(len(each.tokens) for each in responses.values())
    yield Row("generation: new tokens a second", f"{tokens / seconds:,.0f}")
    yield from fallbacks


def _generate(model: Any, prompts: list[TokenIds]) -> tuple[dict[TokenIds, Generated], list[Row]]:
    # Every fifth token ends a response, so that the rows finish at unlike times.
    ending = Ending(stand_ins.tokenizer(), range(0, model.config.vocab_size, 5), stops=())
    generator = Generator(LoadedLlm(model), ending, NEW_TOKENS, budget_bytes(None, model.device))
    responses: dict[TokenIds, Generated] = {}
    for batch in generator.batches(prompts):
        responses |= batch
    faults = generator.faults.items()
    return responses, failures(f"generation fell back: {name} {fault}" for name, fault in faults)


@torch.no_grad()
def _error(model: Any, prompt: TokenIds, response: Generated) -> torch.Tensor:
    """For each token, how far it lies from the plain pass's log-probability, or from its best."""
    ids = torch.tensor([[*prompt, *response.tokens[:-1]]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :]
    plain = logits.cpu().log_softmax(-1)
    chosen = plain[range(len(plain)), response.tokens]
    return torch.maximum(abs(chosen - torch.tensor(response.log_probs)), plain.amax(-1) - chosen)
