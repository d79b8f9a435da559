"""Shares out a memory budget among the states, the preconditioner and the work on them."""

from dataclasses import dataclass
from pathlib import Path

from cd_lightning.config.errors import Notice

USABLE = 0.9  # The allocator loses some memory between tensors.
BLOCK_BYTES = 2**24  # For a CPU's cache.
GPU_BLOCK_BYTES = 2**29  # Small ones would leave a GPU waiting for its next kernel.
LEAST_BLOCK_BYTES = 2**17  # Smaller ones would spend their time in Python.
BLOCK_COPIES = 8  # A block is read, widened and centred, in float64 at worst, beside the last one.
ROW_VECTORS = 6  # Logits, their change and their derivatives: in float64, by layer and row.
ROW_WORK = 10  # More of those, for the one layer that is being worked on.
PARAMETER_VECTORS = 56  # L-BFGS's history of 20 pairs, and its work.
HESSIAN_COPIES = 3  # Beside those being summed: a factor being made or read, and the one before.
SKETCH_RANK = 32
SKETCH_COPIES = 3
CLASSWISE_BYTES = 2**30  # The most that a factor for every class and layer may take.
HESSIAN_ROWS = 256  # With fewer rows to a block, summing Hessians is bound by memory.


@dataclass(frozen=True)
class MemoryBudget:
    """What one rank may keep on its device.

    Attributes:
        block_bytes: The float32 states that one product takes.
        held_rows: The most rows that stay in memory. The rest are read again in every pass.
        hessians: The layers whose Hessians are summed in one pass.
        spill: The folder for the preconditioner, if it does not stay in memory.
        spill_bytes: What it takes there.
        least_bytes: The smallest budget that could be kept.
    """

    block_bytes: int = BLOCK_BYTES
    held_rows: int = 2**62
    hessians: int = 1
    spill: Path | None = None
    spill_bytes: int = 0
    least_bytes: int = 0


@dataclass(frozen=True)
class Workload:
    """What training needs for each layer: a row's `logits` in all fits, and Hessians' `factors`.

    `squares` counts the float32 matrices of width × width that it works on at a time.
    """

    logits: int = 1
    factors: int = 1
    squares: int = HESSIAN_COPIES + 1
    classes: int = 1


def factors_per_layer(classes: int, layers: int, width: int) -> int:
    """One for each class if there is room, since each class has its own doubtful rows."""
    return classes if 4 * classes * layers * (width + 1) ** 2 <= CLASSWISE_BYTES else 1


def allot(
    budget: float,
    shape: tuple[int, int, int],
    ranks: int,
    scratch: Path,
    load: Workload | None = None,
    on_cpu: bool = True,
) -> MemoryBudget:
    """Shares out `budget` bytes. The preconditioner comes before the states.

    shape: [layers, this rank's rows, width].
    """
    (layers, rows, width), load = shape, load or Workload()
    budget *= USABLE
    row, hessian = 4 * layers * width, 4 * (width + 1) ** 2
    factors = -(-layers // ranks) * load.factors * hessian
    factors *= factors_per_layer(load.classes, layers, width)
    values = (ROW_VECTORS * layers + ROW_WORK) * rows + PARAMETER_VECTORS * layers * (width + 1)
    vectors = 8 * load.logits * values
    # The sketch is made before any Hessian, and only one copy of it stays.
    sketch = row * min(SKETCH_RANK, width)
    fixed = vectors + sketch + max((SKETCH_COPIES - 1) * sketch, load.squares * hessian)
    least_block = max(row, LEAST_BLOCK_BYTES)
    most_block = BLOCK_BYTES if on_cpu else GPU_BLOCK_BYTES
    block = int(max(least_block, min(most_block, (budget - fixed) / (4 * BLOCK_COPIES))))
    left = budget - fixed - BLOCK_COPIES * block
    spilled = factors > left
    left = max(0, left if spilled else left - factors)
    more = 0
    if left < rows * row:  # Each pass reads the disk, so it should serve as many layers as it can.
        more = int(
            max(0, min(layers - 1, left // hessian, block // (4 * width * HESSIAN_ROWS) - 1))
        )
    return MemoryBudget(
        block_bytes=block,
        held_rows=int((left - more * hessian) // row),
        hessians=1 + more,
        spill=scratch if spilled else None,
        spill_bytes=factors if spilled else 0,
        least_bytes=int((fixed + BLOCK_COPIES * least_block) / USABLE),
    )


def over_budget(gigabytes: float | None, least_bytes: int) -> list[Notice]:
    """The warning that a run has used more than --data.memory_gb, if it has."""
    if gigabytes is None or gigabytes >= least_bytes / 1e9:
        return []
    message = (  # Rounded up, so that the figure can be passed as it stands.
        f"--data.memory_gb is {gigabytes:g}, but these states need at least "
        f"{1.005 * least_bytes / 1e9:.3g}, which is what the run used."
    )
    return [Notice("over_budget", message)]
