"""Where the time of our extraction goes on a CPU. On a GPU, calls return before their work ends."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from cd_lightning.llm.passes import linear_kernels
from cd_lightning.llm.passes.attention import Blocks
from cd_lightning.llm.passes.checks import SelfCheck, SpotCheck
from cd_lightning.llm.passes.strategies import Passes

CHECKS = "the checks against the plain pass"
_PARTS = [
    ("linear layers", linear_kernels, "_forward"),
    ("attention", Blocks, "attend"),
    ("norms, activations, rotations and reads", Passes, "_forward"),
    (CHECKS, SelfCheck, "__init__"),
    (CHECKS, SelfCheck, "choose"),
    (CHECKS, SpotCheck, "_compare"),
]


@contextmanager
def seconds_by_part() -> Iterator[dict[str, float]]:
    """Counts each moment for the innermost part that is running. A check counts as a whole."""
    seconds: defaultdict[str, float] = defaultdict(float)
    running = ["tokens, hashes and the cache"]
    last = time.perf_counter()

    def count() -> None:
        nonlocal last
        now = time.perf_counter()
        seconds[CHECKS if CHECKS in running else running[-1]] += now - last
        last = now

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            count()
            running.append(name)
            try:
                return function(*arguments)
            finally:
                count()
                running.pop()

        return wrapper

    with ExitStack() as patches:
        for name, owner, attribute in _PARTS:
            wrapper = timed(name, getattr(owner, attribute))
            patches.enter_context(patch.object(owner, attribute, wrapper))
        yield seconds
    count()
