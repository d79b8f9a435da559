"""Goes through a sweep's cells, and tells how it is going."""

import json
import re
import time
import traceback
from argparse import ArgumentError
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from cd_lightning.cli.anchor import ANCHOR_FLAGS, anchor_settings
from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.config.errors import InputError, LostRankError, described
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import counted, size_in_words
from cd_lightning.experiments.grid import Cell
from cd_lightning.experiments.sweep import AnchorCell, FitCell
from cd_lightning.experiments.trainer_defaults import rank
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.reporting import terminal


class Sweep:
    """A loop over cells that share a loaded LLM. Every rank goes through all, and rank 0 speaks."""

    def __init__(self, name: str, cells: Sequence[Cell], extra: list[str]) -> None:
        self._name, self._cells, self._extra = name, cells, extra
        self._failures: dict[str, str] = {}

    def check_flags(self) -> None:
        """Checks each flag's every value once, so that a typo does not wait for its turn."""
        known: set[str] = set()
        for cell in self._cells:
            settings = {
                repr((cell.is_anchor, each)) for each in cell.flags.items() if each[0] != "data.llm"
            }
            if not settings <= known:
                known |= settings
                try:
                    self._prepared(cell)
                except InputError as error:
                    raise InputError(f"In the cell {cell.name}: {error}") from error

    def run(self) -> None:
        folder = None
        with reusing_llms():
            for number, cell in enumerate(self._cells, 1):
                _say(f"[{number}/{len(self._cells)}] {cell.name}")
                started = time.perf_counter()
                fit = None
                try:
                    fit = self._prepared(cell)
                    if isinstance(fit, FitCell):
                        fit.data.companions = self._companions(number, fit.data.settings)
                    with worded_errors():
                        gist, is_new = fit.run()
                except Exception as error:
                    # After any other failure, the ranks may be at different collectives.
                    in_step = isinstance(error, InputError) and not isinstance(error, LostRankError)
                    if fit and fit.trainer.world_size > 1 and not in_step:
                        raise
                    _say(f"  failed: {self._fail(cell, error)}")
                    continue
                took = f"{time.perf_counter() - started:.0f} s" if is_new else "done before"
                folder = fit.folder.parents[2]
                _say(f"  {gist} ({took})")
                is_kept = not is_new and rank() == 0
                if is_kept and isinstance(fit, FitCell) and (flags := fit.earlier_flags()):
                    _say(f"  It keeps an earlier release's defaults: {' '.join(flags)}")
        done = len(self._cells) - len(self._failures)
        where = f", in {folder}" if folder else ""
        _say(f"{done} of {counted(len(self._cells), 'cell')} done{where}")
        self._end()

    def preview(self) -> None:
        width = max([4, *(len(cell.name) for cell in self._cells)])
        _say(f"{'cell':<{width}}  {'prompts':>8}  {'tokens':>11}  {'disk':>8}")
        left: dict[object, tuple[int, int]] = {}
        for cell in self._cells:
            try:
                seen = self._prepared(cell).preview()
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

    def _prepared(self, cell: Cell) -> FitCell | AnchorCell:
        """Parses and checks the cell's flags. The command line's win."""
        # A dataset's answers are for its anchors, and do not disturb its probes.
        of_anchor = {
            k: v
            for k, v in cell.flags.items()
            if k in ANCHOR_FLAGS and (cell.is_anchor or k == "answers")
        }
        own = json.dumps({k: v for k, v in cell.flags.items() if k not in of_anchor}, default=str)
        try:
            with worded_errors():
                cli = ConceptDepthCLI("fit", ["--config", own, *self._extra], exit_on_error=False)
            anchor = anchor_settings(of_anchor) if cell.is_anchor else None
        except ArgumentError as error:
            raise InputError(str(error)) from error
        cli.model.settings.for_task(cli.datamodule.settings)
        if cli.config.ckpt_path is not None:
            raise InputError("A sweep resumes by itself. Leave out --ckpt_path.")
        if re.search("spawn|fork|notebook", str(cli.config.trainer.strategy)):
            raise InputError("This strategy would load the LLM for each cell anew. Use ddp.")
        folder = Path(cli.trainer.default_root_dir, "lightning_logs", self._name, cell.name)
        if anchor is not None:
            return AnchorCell(cell, folder, cli.trainer, cli.datamodule.settings, anchor)
        config = yaml.safe_load(cli.dumped())
        return FitCell(
            cell, folder, cli.trainer, cli.model, cli.datamodule, config, cli.under_earlier_defaults
        )

    def _companions(self, number: int, settings: DataSettings) -> list[DataSettings]:
        """The settings of the cells after that one which differ only in where they read."""
        cell, found = self._cells[number - 1], []
        usual = {name: getattr(DataSettings, name) for name in cell.read}
        for other in self._cells[number:]:
            if other.read != cell.read and other.prompts == cell.prompts:
                with suppress(InputError):
                    found.append(replace(settings, **usual | other.read))
        return found

    def _fail(self, cell: Cell, error: Exception) -> str:
        if not isinstance(error, InputError):
            traceback.print_exception(error)
        self._failures[cell.name] = (
            str(error) if isinstance(error, InputError) else described(error)
        )
        return self._failures[cell.name]

    def _end(self) -> None:
        """Fails if a cell has, but only on rank 0, which Lightning kills if another fails."""
        if self._failures and rank() == 0:
            lines = [f"  {name}: {why}" for name, why in self._failures.items()]
            raise InputError("\n".join([f"{counted(len(lines), 'cell')} failed:", *lines]))


def _say(line: str) -> None:
    if rank() == 0:
        terminal.show([line])
