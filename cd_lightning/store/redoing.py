"""Takes back what a step has stored when one of its batches proves wrong, and does it again."""

import logging
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.forward.spot_check import WrongBatchError
from cd_lightning.llm.base import Llm

Value = TypeVar("Value")

log = logging.getLogger(__name__)


class Retractable(Protocol):
    def take_back(self) -> None:
        """Removes what was added through this object."""


def gather_checked(
    group: ProcessGroup,
    llm: Llm,
    stores: Sequence[Retractable],
    work: Callable[[], Value],
    show: Callable[[int], object],
) -> list[Value]:
    """As `group.gather`, for `work` that runs the LLM in batches and fills the `stores`.

    Only a few rows are compared with the plain pass. So if one is wrong, on any rank, all ranks
    take back all that they have added, and start again without the strategy that failed.
    """

    def take_back() -> None:
        for store in stores:
            store.take_back()

    def attempt() -> tuple[list[Value], dict[str, str]]:
        try:
            return [work()], {}
        except WrongBatchError as error:
            take_back()  # At once, since the run may be killed while it waits for the others.
            return [], {error.strategy: error.fault}

    while True:
        outcomes = group.gather(attempt, show)
        if all(values for values, _ in outcomes):
            return [value for (value,), _ in outcomes]
        for _, faults in outcomes:
            llm.faults.update(faults)
        if group.rank == 0:
            log.warning("A batch differed from the plain forward pass. Starting again, slower.")
        group.gather(take_back)
