"""Shares out a memory budget among the states, the preconditioner and the work on them."""

import math
from dataclasses import dataclass
from pathlib import Path

from cd_lightning.config.errors import Notice

USABLE = 0.9  # The share of a budget that is handed out. The allocator loses the rest.
BLOCK_BYTES = 2**24  # The largest block of states on a CPU, which should fit its cache.
GPU_BLOCK_BYTES = 2**29  # Small blocks would leave a GPU waiting for its next kernel.
LEAST_BLOCK_BYTES = 2**17  # With smaller blocks, most of the time would be spent in Python.
BLOCK_COPIES = 8  # A block is read, widened and centred, in float64 at worst, beside the last one.
ROW_VECTORS = 6  # Float64 values per layer, row and logit: the logit, its change and derivatives.
ROW_WORK = 10  # Further float64 values per row and logit, for the layer that is being worked on.
PARAMETER_VECTORS = 36  # L-BFGS's history of 10 pairs, and its work.
HESSIAN_COPIES = 4  # The Hessian being summed and the last, a factor being made and one being read.
CLASSWISE_BYTES = 2**30  # Each class gets its own Hessian factor only if all fit in this.


@dataclass(frozen=True)
class MemoryBudget:
    """What one rank may keep on its device.

    Attributes:
        block_bytes: The size of the block of float32 states that one matrix product takes.
        held_rows: The most rows that stay in memory. The rest are read again in every pass.
        row_space_bytes: The room for training in the row space, which needs no wide Hessian.
        spill: The folder for the preconditioner, if it does not stay in memory.
        spill_bytes: The preconditioner's size in that folder.
        least_bytes: The smallest budget that training could stay within.
    """

    block_bytes: int = BLOCK_BYTES
    held_rows: int = 2**62
    row_space_bytes: int = 2**30
    spill: Path | None = None
    spill_bytes: int = 0
    least_bytes: int = 0


@dataclass(frozen=True)
class Workload:
    """What training must hold in memory for each layer.

    Attributes:
        logits: The number of logits of one row, over all fits.
        factors: The number of Hessian factors, before any split by class.
        squares: The number of float32 matrices of width × width that are worked on at a time.
    """

    logits: int = 1
    factors: int = 1
    squares: int = HESSIAN_COPIES
    classes: int = 1


def factors_per_layer(classes: int, layers: int, width: int) -> int:
    """The number of Hessian factors of a layer: one for each class if there is room, else one.

    A factor for each class helps because each class is uncertain about different rows.
    """
    return classes if 4 * classes * layers * (width + 1) ** 2 <= CLASSWISE_BYTES else 1


def allot(
    budget: float,
    shape: tuple[int, ...],
    ranks: int,
    scratch: Path,
    load: Workload | None = None,
    on_cpu: bool = True,
) -> MemoryBudget:
    """Divides `budget` bytes among the parts of training.

    The preconditioner is given room before the states. shape: [layers, this rank's rows, width].
    """
    layers, rows, width = shape
    load = load or Workload()
    budget *= USABLE
    row_bytes = 4 * layers * width
    hessian_bytes = 4 * (width + 1) ** 2

    own_layers = math.ceil(layers / ranks)
    factor_bytes = own_layers * load.factors * hessian_bytes
    factor_bytes *= factors_per_layer(load.classes, layers, width)

    row_values = (ROW_VECTORS * layers + ROW_WORK) * rows
    parameter_values = PARAMETER_VECTORS * layers * (width + 1)
    vector_bytes = 8 * load.logits * (row_values + parameter_values)
    work_bytes = load.squares * hessian_bytes
    fixed_bytes = vector_bytes + work_bytes

    least_block = max(row_bytes, LEAST_BLOCK_BYTES)
    most_block = BLOCK_BYTES if on_cpu else GPU_BLOCK_BYTES
    affordable_block = (budget - fixed_bytes) / (4 * BLOCK_COPIES)
    block_bytes = int(max(least_block, min(most_block, affordable_block)))

    left = budget - fixed_bytes - BLOCK_COPIES * block_bytes
    # In the row space, wide Hessians are only a last resort, for which nothing is set aside.
    has_few_rows = rows * ranks < width
    is_spilled = has_few_rows or factor_bytes > left
    left = max(0, left if is_spilled else left - factor_bytes)
    return MemoryBudget(
        block_bytes=block_bytes,
        held_rows=int(left // row_bytes),
        row_space_bytes=int(work_bytes + max(0, left - rows * row_bytes)),
        spill=scratch if is_spilled else None,
        spill_bytes=factor_bytes if is_spilled and not has_few_rows else 0,
        least_bytes=int((fixed_bytes + BLOCK_COPIES * least_block) / USABLE),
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
