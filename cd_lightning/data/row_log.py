"""Accounts for every row of a source: each is used, or left out for a stated reason."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cd_lightning.config.errors import Notice
from cd_lightning.config.wording import counted
from cd_lightning.data.examples import Example
from cd_lightning.data.table import Table

PLACES_SHOWN = 5


@dataclass(frozen=True)
class LeftOut:
    """Rows that were left out for one reason. `first` names a few places, such as "line 5"."""

    reason: str
    count: int
    first: list[str]

    def __str__(self) -> str:
        summary = f"{self.count:,} {self.reason}"
        if not self.first:
            return summary
        places = ", ".join(self.first)
        if self.count > len(self.first) == PLACES_SHOWN:
            places += ", ..."
        return f"{summary} ({places})"


@dataclass(frozen=True)
class RowReport:
    """What became of a source's rows. `class_counts` has the used rows of each class, if any."""

    n_rows: int
    n_used: int
    class_counts: list[int]
    left_out: list[LeftOut]
    notes: list[str]


class RowLog:
    """Collects what happens to a table's rows on their way to a run."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.notes = list(table.notes)
        self.notices = list(table.notices)
        skipped = {why: list(at) for why, at in table.skipped.items() if at}
        self._numbers = defaultdict(list, skipped)
        self._by_choice: dict[str, bool] = {}  # The reader's own skipped lines are not in it.

    def leave_out(self, reason: str, ids: Iterable[int], by_choice: bool = False) -> None:
        """Counts rows as left out. Those that go `by_choice` cause no warning."""
        for row in ids:
            self._numbers[reason].append(self.table.numbers[row])
            self._by_choice[reason] = by_choice

    def report(self, used: Sequence[Example], classes: int) -> RowReport:
        left_out = [self._entry(reason) for reason in self._numbers]
        n_rows = len(self.table) + sum(map(len, self.table.skipped.values()))
        assert n_rows == len(used) + sum(each.count for each in left_out), "a row has vanished"
        counts = Counter(row.label for row in used)
        class_counts = [counts[label] for label in range(classes)]
        return RowReport(n_rows, len(used), class_counts, left_out, self.notes)

    def all_notices(self) -> list[Notice]:
        """The notices so far, and one about the rows that were left out for a fault."""
        faults = [self._entry(reason) for reason, chosen in self._by_choice.items() if not chosen]
        if not faults:
            return list(self.notices)
        total = counted(sum(each.count for each in faults), "row")
        message = f"Left out {total} of {self.table.name}: {'; '.join(map(str, faults))}."
        return [*self.notices, Notice("rows_left_out", message)]

    def _entry(self, reason: str) -> LeftOut:
        numbers = self._numbers[reason]
        first = [] if self._by_choice.get(reason) else sorted(set(numbers))[:PLACES_SHOWN]
        return LeftOut(reason, len(numbers), [f"{self.table.unit} {number}" for number in first])
