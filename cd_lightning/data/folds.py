"""Folds for cross-validation, and shuffled labels for the control."""

from collections.abc import Iterable, Sequence

import numpy as np

from cd_lightning.base.errors import InputError
from cd_lightning.data.examples import Example
from cd_lightning.data.split import Prompts, draw, inseparable, quotas


def fold_numbers(
    rows: Sequence[Example], count: int, seed: int, prompts: Prompts, flag: str
) -> dict[int, int]:
    """By id, from 0. Stratified as far as whole groups allow. `flag` is what asked for them."""
    units = left = inseparable(rows, prompts)
    folds: dict[int, int] = {}
    for fold in range(count):
        rest = [row for unit in left for row in unit]
        chosen = draw(left, quotas(rest, len(rest) // (count - fold)), seed) if rest else set()
        chosen = chosen or {row.id for unit in sorted(left, key=len)[:1] for row in unit}
        trained_on = {row.label for row in rows if row.id not in chosen}
        if not chosen or trained_on != {row.label for row in rows}:
            raise InputError(
                f"{len(rows)} rows in {len(units)} groups cannot make {count} folds that each "
                f"leave every label to train on. Add rows, or change {flag} or --data.group_column."
            )
        folds |= dict.fromkeys(chosen, fold)
        left = [unit for unit in left if unit[0].id not in chosen]
    return folds


def shuffled_labels(parts: Iterable[Sequence[Example]], seed: int) -> dict[int, int]:
    """By id. Labels move only within a part, so each keeps its shares and learns of no other's."""
    labels: dict[int, int] = {}
    for rows in parts:
        generator = np.random.RandomState([seed, rows[0].id])
        moved = generator.permutation([row.label for row in rows]).tolist()
        labels.update(zip((row.id for row in rows), moved, strict=True))
    return labels
