"""Finds each row's twin: a near prompt with another answer, whose states are patched into its own.

The time is linear in the rows, since each is compared with a bounded number of others.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from cd_lightning.data.examples import Example
from cd_lightning.data.split import group_numbers
from cd_lightning.llm.prompts import AnswerIds
from cd_lightning.llm.token_ids import TokenIds

SHORTLIST = 8  # In a large group, only so many rows with the most tokens in common are aligned.
WINDOW = 128  # A row is compared with at least so many on each side, in each of three orders.
ROUNDS = 8  # Of pairing off the rows whose nearest others were all taken.
ENDINGS = (3, 2, 1, 0)  # The numbers of last tokens that rows which are paired off may share.

Twins = dict[int, Example]
"""Each row's twin, by the row's id. Some rows may have none."""


@dataclass(frozen=True)
class TwinFinder:
    """Finds twins among rows. By each row's id, it knows the prompt, own answers and label."""

    prompts: Mapping[int, TokenIds]
    answers: Mapping[int, AnswerIds]
    labels: Mapping[int, int]

    def in_groups(self, rows: Sequence[Example]) -> Twins:
        """For each row, the one of its group whose prompt differs least."""
        twins = {}
        for group in _sets_of(rows, group_numbers(rows)):
            shortlists: Sequence[Iterable[int]] = [range(len(group))] * len(group)
            if len(group) > SHORTLIST:
                shortlists = self._shortlists(group)
            for at, (row, shortlist) in enumerate(zip(group, shortlists, strict=True)):
                others = [group[place] for place in sorted(shortlist)]
                others = [other for other in others if self._can_pair(row, other)]
                if len(others) > 1:
                    changes = {other.id: self._distance(row, other) for other in others}
                    fewest = min(changes.values())
                    others = [other for other in others if changes[other.id] == fewest]
                if others:  # Equally near rows take turns, so that no single one sets the effects.
                    twins[row.id] = others[at % len(others)]
        return twins

    def paired_off(
        self, rows: Sequence[Example], kinds: Mapping[int, Hashable], seed: int
    ) -> Twins:
        """Pairs near rows of the same kind, each at most once. `kinds` are by id.

        Twins share as many last tokens as leave half of the rows a partner. In a file of facts,
        they then ask the same question of two subjects.
        """
        shuffled = [rows[at] for at in np.random.RandomState(seed).permutation(len(rows))]
        by_ending = []
        for ending in ENDINGS:
            keys = ((kinds[row.id], self.prompts[row.id][::-1][:ending]) for row in shuffled)
            twins: Twins = {}
            for alike in _sets_of(shuffled, keys):
                twins |= self._matched(alike)
            if 2 * len(twins) >= len(rows):
                return twins
            by_ending.append(twins)
        most = max(map(len, by_ending))
        return next(twins for twins in by_ending if 2 * len(twins) >= most)

    def _matched(self, rows: list[Example]) -> Twins:
        """Pairs the rows greedily, from the nearest two on."""
        twins: Twins = {}
        for _ in range(ROUNDS):
            shortlists = enumerate(self._shortlists(rows))
            offers = [(far, at, to) for at, own in shortlists for to, far in own.items()]
            for _, at, to in sorted(offers):
                row = rows[at]
                other = rows[to]
                if row.id not in twins and other.id not in twins and self._can_pair(row, other):
                    twins |= {row.id: other, other.id: row}
            rows = [row for row in rows if row.id not in twins]
            if len(rows) < 2 or not offers:
                break
        return twins

    def _shortlists(self, rows: Sequence[Example]) -> list[dict[int, float]]:
        """For each row, the places of its nearest candidates, with their distances in tokens."""
        from sklearn.feature_extraction.text import CountVectorizer  # Both are slow to import.
        from sklearn.metrics.pairwise import manhattan_distances

        near: list[dict[int, float]] = [{} for _ in rows]
        if len({self.labels[row.id] for row in rows}) < 2:
            return near
        counts = CountVectorizer(analyzer=list).fit_transform(self.prompts[r.id] for r in rows)
        traits = (self.labels, self.prompts, self.answers)  # Twins differ in each.
        codes = np.array([[hash(trait[row.id]) for trait in traits] for row in rows])
        for order in self._orders(rows):
            for start in range(0, len(rows), WINDOW):
                own = order[start : start + WINDOW]
                others = order[max(0, start - WINDOW) : start + 2 * WINDOW]
                distances = manhattan_distances(counts[own], counts[others])
                # Of equally near rows, the next ones win, so that all do not pick the same.
                distances += (others - own[:, None]) % len(rows) / len(rows)
                distances[(codes[own, None] == codes[others]).any(axis=2)] = np.inf
                for at, far in zip(own, distances, strict=True):
                    best = far.argsort()[: min(SHORTLIST, np.isfinite(far).sum())]
                    near[at] |= zip(others[best], far[best], strict=True)
        return [dict(sorted(own.items(), key=lambda each: each[1])[:SHORTLIST]) for own in near]

    def _orders(self, rows: Sequence[Example]) -> Iterable[np.ndarray]:
        """Orders in which twins lie close: by beginning, by ending, and by rank within a label."""
        places = range(len(rows))
        yield np.array(sorted(places, key=lambda at: self.prompts[rows[at].id]))
        if len(rows) <= WINDOW:
            return
        yield np.array(sorted(places, key=lambda at: self.prompts[rows[at].id][::-1]))
        sizes = Counter(row.label for row in rows)
        seen: Counter[int] = Counter()
        ranks = []
        for row in rows:
            ranks.append(seen[row.label] / sizes[row.label])
            seen[row.label] += 1
        yield np.argsort(ranks, kind="stable")

    def _can_pair(self, row: Example, other: Example) -> bool:
        return (
            self.labels[row.id] != self.labels[other.id]
            and self.prompts[row.id] != self.prompts[other.id]
            and set(self.answers[row.id]).isdisjoint(self.answers[other.id])
        )

    def _distance(self, row: Example, other: Example) -> int:
        """The number of tokens that must change to make one prompt of the other."""
        matcher = SequenceMatcher(None, self.prompts[row.id], self.prompts[other.id], False)
        changes = (each[1:] for each in matcher.get_opcodes() if each[0] != "equal")
        return sum(max(stop - start, until - since) for start, stop, since, until in changes)


def _sets_of(rows: Sequence[Example], keys: Iterable[Hashable]) -> Iterable[list[Example]]:
    sets = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        sets[key].append(row)
    return sets.values()
