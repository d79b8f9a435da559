"""The table that ends a run."""

import sys
import textwrap
from pathlib import Path

from cd_lightning.reporting.result import Result

BAR_WIDTH = 20


def show(result: Result, folder: Path) -> None:
    encoding = sys.stdout.encoding or "ascii"
    block = "█" if "█".encode(encoding, "ignore") else "#"
    text = summary(result, folder, block)
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def summary(result: Result, folder: Path, block: str) -> str:
    extraction = result.extraction
    ranks = f" on {len(result.ranks)} ranks" if len(result.ranks) > 1 else ""
    lines = [
        "",
        f"{result.title}: {result.n_train:,} training rows, {result.n_test:,} test rows",
        "",
        f"layer  depth     F1    AUC  accuracy  {'0.5':<{BAR_WIDTH - 1}}1",
        *(_row(result, layer, block) for layer in range(result.n_layers)),
        "",
    ]
    if absent := [name for name, point in result.points.named() if point is None]:
        lines.append(f"This curve has no {' or '.join(absent)} point.")
    lines += [
        f"States: {extraction.computed:,} of {extraction.prompts:,} prompts computed "
        f"({extraction.tokens:,} tokens){ranks}, in {extraction.seconds:.1f} s",
        f"Probes: {sum(result.training.converged)} of {result.n_layers} at the optimum after "
        f"{result.training.iterations:,} iterations, in {result.training.seconds:.1f} s",
        *(
            textwrap.fill(
                f"Warning: {notice.message}", 80, subsequent_indent="  ", break_on_hyphens=False
            )
            for notice in result.notices
        ),
        f"Saved in {folder}",
    ]
    return "\n".join(lines)


def _row(result: Result, layer: int, block: str) -> str:
    accuracy = result.accuracy[layer]
    f1, auc = (
        "-" if each[layer] is None else f"{each[layer]:.3f}" for each in (result.f1, result.auc)
    )
    bar = block * round((accuracy - 0.5) * 2 * BAR_WIDTH)
    return (
        f"{layer:5}  {layer / result.n_layers:5.2f}  {f1:>5}  {auc:>5}  {accuracy:8.3f}  "
        f"{bar:<{BAR_WIDTH}}  {', '.join(result.points.at(layer))}"
    ).rstrip()
