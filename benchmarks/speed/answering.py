"""Generating responses and reading both spans, against a tuned batched `generate` alone."""

from benchmarks.speed.lines import Line
from benchmarks.speed.workers import Bench
from cd_lightning.data import geography

ROWS = {"cpu": 80}
GPU_ROWS = 448
BATCH_SHARES = (1, 2, 4)  # The batch sizes to try are the rows over each of these.
OVER_GENERATE = 1.3
SAME_RESPONSES = 0.95  # The rest may part at a near tie.
TEMPLATES = {
    "short answers": "Q: In which country is Rouen? A: France\nQ: In which country is {}? A:",
    "whole sentences": "Q: Where is {}? A:",
}


def measure(bench: Bench) -> list[Line]:
    cities = geography.statements().texts("city")[::2][: ROWS.get(bench.device.type, GPU_ROWS)]
    lines = []
    with bench.worker("answerers", "ours") as ours, bench.worker("answerers", "generate") as theirs:
        warming = [TEMPLATES["short answers"].format(f"the city of {city}") for city in cities[:12]]
        for contender in (ours, theirs):
            contender(warming, len(warming))  # The first call sets things up.
        for name, template in TEMPLATES.items():
            prompts = list(map(template.format, cities))
            sizes = [len(prompts) // share for share in BATCH_SHARES]
            by_size = {size: theirs(prompts, size) for size in sizes}
            size = min(sizes, key=lambda each: by_size[each][0])
            seconds, expected = by_size[size]
            own_seconds, found = ours(prompts, 0)
            same = sum(a == b for a, b in zip(found, expected, strict=True)) / len(prompts)
            if same < SAME_RESPONSES:
                raise SystemExit(f"Only {same:.0%} of our responses are those of generate.")
            work = f"{len(prompts)} {name}, and both spans"
            against = f"generate alone, batch {size}"
            lines.append(Line(work, against, seconds, own_seconds, at_most=OVER_GENERATE))
    return lines
