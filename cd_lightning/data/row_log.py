"""The account of a source's rows: each is used, or left out for a stated reason."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cd_lightning.config.errors import Notice
from cd_lightning.config.wording import counted
from cd_lightning.data.examples import Example
from cd_lightning.data.table import Table

PLACES = 5


@dataclass(frozen=True)
class LeftOut:
    """Rows that were left out for one reason. `first` names a few places, such as "line 5"."""

    reason: str
    count: int
    first: list[str]

    def __str__(self) -> str:
        places = ", ".join(self.first) + (", ..." if self.count > len(self.first) else "")
        return f"{self.count:,} {self.reason}" + (f" ({places})" if self.first else "")


@dataclass(frozen=True)
class RowReport:
    """What became of a source's `n_rows`. `class_counts` go with the classes, if there are any."""

    n_rows: int
    n_used: int
    class_counts: list[int]
    left_out: list[LeftOut]
    notes: list[str]


class RowLog:
    """Collects what happens to a table's rows on their way to a run."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.notes, self.notices = list(table.notes), list(table.notices)
        self._numbers = defaultdict(list, {why: list(at) for why, at in table.skipped.items()})
        self._by_choice: set[str] = set()
        self._faults: list[str] = []

    def leave_out(self, reason: str, ids: Iterable[int], by_choice: bool = False) -> None:
        """Counts rows as left out. Those that go `by_choice` cause no warning."""
        if numbers := [self.table.numbers[each] for each in ids]:
            self._numbers[reason] += numbers
            if by_choice:
                self._by_choice.add(reason)
            elif reason not in self._faults:
                self._faults.append(reason)

    def report(self, used: Sequence[Example], classes: int) -> RowReport:
        left_out, counts = list(map(self._entry, self._numbers)), Counter(row.label for row in used)
        n_rows = len(self.table) + sum(map(len, self.table.skipped.values()))
        assert n_rows == len(used) + sum(each.count for each in left_out), "a row has vanished"
        return RowReport(
            n_rows, len(used), [counts[at] for at in range(classes)], left_out, self.notes
        )

    def all_notices(self) -> list[Notice]:
        faults = list(map(self._entry, self._faults))
        total = counted(sum(each.count for each in faults), "row")
        message = f"Left out {total} of {self.table.name}: {'; '.join(map(str, faults))}."
        return self.notices + ([Notice("rows_left_out", message)] if faults else [])

    def _entry(self, reason: str) -> LeftOut:
        numbers = self._numbers[reason]
        first = [] if reason in self._by_choice else sorted(numbers)[:PLACES]
        return LeftOut(reason, len(numbers), [f"{self.table.unit} {number}" for number in first])
