"""Goes through a sweep's cells, and tells how it is going."""

import time
import traceback
from collections.abc import Sequence

from cd_lightning.base.errors import InputError, described
from cd_lightning.base.files import size_in_words
from cd_lightning.base.team import LOST
from cd_lightning.base.words import counted
from cd_lightning.cli.cells import run_of
from cd_lightning.cli.grid import Cell
from cd_lightning.cli.trainer import rank
from cd_lightning.reporting import terminal


class Sweep:
    """With several ranks, each goes through all cells, and rank 0 speaks."""

    def __init__(self, name: str, cells: Sequence[Cell], extra: list[str]) -> None:
        self._name, self._cells, self._extra = name, cells, extra
        self._failures: dict[str, str] = {}

    def check_flags(self) -> None:
        """Each flag's every value once, so that a typo does not wait for its turn."""
        known: set[str] = set()
        for cell in self._cells:
            settings = {
                repr((cell.is_anchor, each)) for each in cell.flags.items() if each[0] != "data.llm"
            }
            if not settings <= known:
                known |= settings
                try:
                    run_of(self._name, cell, self._extra)
                except InputError as error:
                    raise InputError(f"In the cell {cell.name}: {error}") from error

    def run(self) -> None:
        from cd_lightning.llm.origin import keeping_llms

        folder = None
        with keeping_llms():
            for number, cell in enumerate(self._cells, 1):
                _say(f"[{number}/{len(self._cells)}] {cell.name}")
                started, fit = time.perf_counter(), None
                try:
                    fit = run_of(self._name, cell, self._extra)
                    gist, is_new = fit.run()
                except Exception as error:
                    # After any other failure, the ranks may be at different collectives.
                    in_step = isinstance(error, InputError) and str(error) != LOST
                    if fit and fit.trainer.world_size > 1 and not in_step:
                        raise
                    _say(f"  failed: {self._fail(cell, error)}")
                    continue
                took = f"{time.perf_counter() - started:.0f} s" if is_new else "done before"
                folder = fit.folder.parents[2]
                _say(f"  {gist} ({took})")
        done, where = len(self._cells) - len(self._failures), f", in {folder}" if folder else ""
        _say(f"{done} of {counted(len(self._cells), 'cell')} done{where}")
        self._end()

    def preview(self) -> None:
        width = max([4, *(len(cell.name) for cell in self._cells)])
        _say(f"{'cell':<{width}}  {'prompts':>8}  {'tokens':>11}  {'disk':>8}")
        left: dict[object, tuple[int, int]] = {}
        for cell in self._cells:
            try:
                seen = run_of(self._name, cell, self._extra).preview()
            except Exception as error:
                _say(f"{cell.name:<{width}}  cannot be planned")
                self._fail(cell, error)
                continue
            if not seen.is_done:
                left[seen.work] = seen.tokens, seen.size
            counts = f"{seen.prompts:8,}  {seen.tokens:11,}  {size_in_words(seen.size):>8}"
            _say(f"{cell.name:<{width}}  {counts}{'  done' if seen.is_done else ''}")
        tokens, size = (sum(each[at] for each in left.values()) for at in (0, 1))
        _say(f"Left, with an empty cache: {tokens:,} tokens, and {size_in_words(size)} of states")
        self._end()

    def _fail(self, cell: Cell, error: Exception) -> str:
        if not isinstance(error, InputError):
            traceback.print_exception(error)
        self._failures[cell.name] = (
            str(error) if isinstance(error, InputError) else described(error)
        )
        return self._failures[cell.name]

    def _end(self) -> None:
        """Only rank 0 fails, since Lightning kills it when another does."""
        if self._failures and rank() == 0:
            lines = [f"  {name}: {why}" for name, why in self._failures.items()]
            raise InputError("\n".join([f"{counted(len(lines), 'cell')} failed:", *lines]))


def _say(line: str) -> None:
    if rank() == 0:
        terminal.show([line])
