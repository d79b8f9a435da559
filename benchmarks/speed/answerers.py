"""Contenders that let an LLM answer: ours, which also reads both spans, and `generate` alone."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.speed.editors import _model
from benchmarks.speed.extractors import LLM, _tokenizer
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.settings import InMemory
from cd_lightning.data.readers import memory
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.runs.plan import Context
from cd_lightning.runs.planning import plan_fit
from cd_lightning.runs.settings import data_settings
from cd_lightning.store.coverage import fill_cache

MAX_NEW_TOKENS = 32
Answerer = Callable[[list[str], int], list[str]]
"""From prompts and a batch size to the responses."""
_OPEN = ExitStack()


def ours(device: str) -> Answerer:
    """What a sweep over both spans does before it trains, with an empty cache."""
    _OPEN.enter_context(reusing_llms())
    cache = Path(_OPEN.enter_context(tempfile.TemporaryDirectory()))

    def answer(prompts: list[str], _: int) -> list[str]:
        grades = [str(at % 2) for at in range(len(prompts))]
        table = memory.from_object({"text": prompts, "answer": grades})
        rows = InMemory(table, functions={"grade": lambda _, reference: reference == "1"})
        flags = {"reference_column": "answer", "max_new_tokens": MAX_NEW_TOKENS}
        before = data_settings(llm=LLM, dtype="float32", cache_dir=cache, **flags)
        spans = (before, replace(before, span="response"))
        first, second = (plan_fit(each, Context(torch.device(device), rows)) for each in spans)
        companions = [(second.extractor, list(second.keys.values()))]
        keys = list(first.keys.values())
        fill_cache(first.extractor, keys, ProcessGroup(), companions=lambda: companions)
        for shard in cache.glob("states/*/*/*.safetensors"):
            shard.unlink()
        return [first.responses[row].text for row in range(len(prompts))]

    return answer


def generate(device: str) -> Answerer:
    """Batches of sorted prompts, in which each row stops at its first line end."""
    tokenizer = _tokenizer()
    model = _model(device)
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    ends = [tokenizer.eos_token_id, *(token for token, text in enumerate(pieces) if "\n" in text)]

    @torch.inference_mode()
    def answer(prompts: list[str], batch_size: int) -> list[str]:
        ordered = sorted(prompts, key=lambda prompt: len(tokenizer(prompt)["input_ids"]))
        found = {}
        for start in range(0, len(ordered), batch_size):
            batch = ordered[start : start + batch_size]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(device)
            ids = model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=MAX_NEW_TOKENS,
                eos_token_id=ends,
                pad_token_id=tokenizer.pad_token_id,
            )
            new = ids[:, inputs["input_ids"].shape[1] :]
            texts = tokenizer.batch_decode(new, skip_special_tokens=True)
            found |= dict(zip(batch, texts, strict=True))
        return [found[prompt].partition("\n")[0].strip() for prompt in prompts]

    return answer


CONTENDERS = {"ours": ours, "generate": generate}
