"""Extraction against the baseline, the peers and the machine's limit.

Heats on a few rows find each peer's best batch size. The fastest peer then runs batches from all
over the dataset, half before ours and half after. Its time grows with the tokens, and is scaled by
them. Peers get their rows sorted by length, which spares them most padding. The targets are against
the fastest peer with our choice of library for its matrix products.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.speed.extractors import LLM
from benchmarks.speed.lines import Line, note
from benchmarks.speed.workers import PEERS, Bench, Worker, prompts_and_labels
from cd_lightning.base.products import MANY_ROWS, has_onednn, onednn_linear, prefers_onednn
from cd_lightning.llm.passes.tree import build_tree

ROWS = {"cities": 1496, "strategyqa": 512, "stsa": 512, "imdb": 192}
TARGETS = {"cities": (12, 5), "strategyqa": (10, 7.5), "stsa": (None, 1.15), "imdb": (None, 1.15)}
OF_LIMIT = 0.85
MEMORY = 1.5
AGREEMENT = 1e-4
OURS = "ours in parts"
TEAM = (OURS, "baseline", "outputs", "lmprobe", "transformer-lens", "nnsight")
BATCH_TOKENS = {"cpu": (512, 1024, 2048), "cuda": (2048, 8192, 32768)}
PEER_BATCHES = 6  # The fastest peer runs as many tokens as this many of the largest batches have.
BASELINE_ROWS = 8


def uses_onednn() -> bool:
    """Whether this CPU's products of many rows go through oneDNN."""
    return has_onednn() and prefers_onednn(MANY_ROWS)


def measure(bench: Bench, datasets: Sequence[str]) -> list[Line]:
    with ExitStack() as stack:
        team = {name: stack.enter_context(bench.worker("extractors", name)) for name in TEAM}
        loaded = _memory(team[OURS], "VmRSS")
        for worker in team.values():
            worker(list("abcdef"), 2)  # The first call sets things up.
        return [line for name in datasets for line in _contest(bench, team, name, loaded)]


def _contest(bench: Bench, team: dict[str, Worker], dataset: str, loaded: float) -> Iterator[Line]:
    given, _ = prompts_and_labels(dataset, ROWS[dataset])
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLM)
    ids = dict(zip(given, map(tuple, tokenizer(given)["input_ids"]), strict=True))
    prompts = sorted(given, key=lambda each: len(ids[each]))

    def scaled(seconds: float, some: Sequence[str]) -> float:
        return seconds * sum(len(ids[p]) for p in prompts) / sum(len(ids[p]) for p in some)

    usual = mean(len(ids[each]) for each in prompts)
    sizes = sorted({max(1, round(tokens / usual)) for tokens in BATCH_TOKENS[bench.device.type]})
    middle = sum(len(ids[each]) < usual for each in prompts)
    heat = prompts[max(0, middle - sizes[-1] // 2) :][: sizes[-1]]
    heats = _heats(team, heat, sizes)
    name = min(heats, key=heats.__getitem__)
    peer, size = team[name], heats[name][1]

    step = len(prompts) // BASELINE_ROWS
    spread = slice(step // 2, None, step)
    batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]
    most = PEER_BATCHES * sizes[-1] // size
    batches = batches[(skip := max(1, len(batches) // most)) // 2 :: skip]
    # The last batch may be short, and stays last in its half.
    halves = [[each for batch in batches[half::2] for each in batch] for half in (0, 1)]
    has_own_products = bench.device.type == "cpu" and uses_onednn()
    first = peer(halves[0], size, has_own_products)
    first_plain = team["baseline"](prompts[spread], 1)
    before = _rates(bench.device)
    Path(f"/proc/{team[OURS].pid}/clear_refs").write_text("5")  # Starts the peak anew.
    ours, (states, parts) = team[OURS](prompts, 0)
    peak = _memory(team[OURS], "VmHWM")
    after = _rates(bench.device)
    plain = team["baseline"](prompts[spread], 1)
    second = peer(halves[1], size, has_own_products)
    _check_agreement("ours", states[spread], plain[1])
    if name != "lmprobe":
        places = {prompt: place for place, prompt in enumerate(prompts)}
        for half, (_, found) in zip(halves, (first, second), strict=True):
            _check_agreement(name, found, states[[places[each] for each in half]])

    work = f"{dataset}, {len(prompts):,} rows"
    over_baseline, over_peer = TARGETS[dataset]
    paper = scaled(mean([first_plain[0], plain[0]]), prompts[spread])
    yield Line(work, "the baseline, scaled", paper, ours, over_baseline)
    theirs = scaled(first[0] + second[0], [*halves[0], *halves[1]])
    yield Line(work, f"{name}, batch {size}, scaled", theirs, ours, over_peer)
    mixed = given[: 2 * sizes[-1]]
    unsorted = scaled(peer(mixed, size, has_own_products)[0], mixed)
    yield Line(work, f"{name}, unsorted, scaled", unsorted, ours, over_peer)
    if has_own_products:
        # The heats ran on the default products too, so the others are scaled from this time.
        theirs = scaled(peer(halves[0], size)[0], halves[0])
        yield Line(work, f"{name} on torch's default products, scaled", theirs, ours)
    for other, (seconds, its_size) in heats.items():
        if other != name:
            its = theirs * seconds / heats[name][0]
            yield Line(work, f"{other}, batch {its_size}, scaled", its, ours)
    if bench.device.type == "cpu":
        for part, seconds in parts.items():
            yield Line(work, f"of which {part}", seconds, ours)
    flop = _flop(list(ids.values()))
    best, plainest = map(mean, zip(before, after, strict=True))
    yield Line(work, f"the limit, at {best / 1e9:.0f} GFLOP/s", flop / best, ours, OF_LIMIT)
    yield Line(work, f"the same at torch.mm's {plainest / 1e9:.0f}", flop / plainest, ours)
    yield Line(work, "the loaded model's memory", loaded, peak, at_most=MEMORY, unit="GB")


def _heats(
    team: dict[str, Worker], heat: list[str], sizes: list[int]
) -> dict[str, tuple[float, int]]:
    """Each peer's best time in seconds on some trial prompts, and the batch size that gave it."""
    peers = [name for name in team if name in PEERS]
    truth = {site: team[site](heat[:2], 1)[1] for site in ("baseline", "outputs")}
    times: dict[str, list[tuple[float, int]]] = {name: [] for name in peers}
    for size in sizes:
        for name in peers:
            seconds, states = team[name](heat, size)
            _check_agreement(
                name, states[:2], truth["outputs" if name == "lmprobe" else "baseline"]
            )
            times[name].append((seconds, size))
    note("Heats:", {name: [(round(t, 2), size) for t, size in own] for name, own in times.items()})
    return {name: min(own) for name, own in times.items()}


def _check_agreement(name: str, found: Any, expected: Any) -> None:
    error = (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
    if not error < AGREEMENT:
        raise SystemExit(f"The states of {name} are off by {error:.1e}.")


def _flop(prompts: list[tuple[int, ...]]) -> float:
    """2 × the layers' parameters × the tree's tokens, and attention's two products per edge."""
    config = transformers.AutoConfig.from_pretrained(LLM)
    tree = build_tree(prompts)
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config).layers
    per_edge = 4 * config.num_attention_heads * config.head_dim * len(layers)
    parameters = sum(each.numel() for each in layers.parameters())
    return float(2 * parameters * len(tree) + per_edge * int((tree.depths + 1).sum()))


def _rates(device: torch.device) -> tuple[float, float]:
    """FLOP/s on large square matrices: of the faster of torch's two kernels, and of the default."""
    size = 2048 if device.type == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device)

    fast = onednn_linear if device.type == "cpu" and has_onednn() else torch.mm

    def rate(product: Any) -> float:
        started = time.perf_counter()
        float(product(left, right)[0, 0])
        return 2 * size**3 / (time.perf_counter() - started)

    other, usual = map(median, zip(*((rate(fast), rate(torch.mm)) for _ in range(9)), strict=True))
    return max(other, usual), usual


def _memory(worker: Worker, key: str) -> float:
    status = Path(f"/proc/{worker.pid}/status").read_text()
    return int(status.partition(f"{key}:")[2].split()[0]) * 1024 / 1e9
