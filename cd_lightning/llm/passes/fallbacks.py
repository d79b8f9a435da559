"""What happens when a way to batch fails: smaller batches, a slower strategy, or an error."""

import logging
from collections.abc import Callable, Iterable

from cd_lightning.base.devices import is_out_of_memory
from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.llm.layout import LoadedLlm
from cd_lightning.llm.weights.loading import MEMORY_ADVICE

# For the user's notice: what each strategy is called when it fails, and what is said when it is
# used in place of a faster one. "plain" is the last resort of all.
_WORDING = {
    "forked": ("starting at the edited layer", ""),
    "tree": ("prefix sharing", "All layers were computed"),
    "padded": ("padding", "Slower padded batches were used"),
    "shrinking": ("generating in shrinking batches", ""),
    "left_padded": ("generating in padded batches", ""),
    "plain": ("", "Prompts went one at a time"),
}

log = logging.getLogger(__name__)


class WrongBatchError(InputError):
    """A batch disagreed with the plain pass, so its strategy's earlier ones are in doubt too.

    Its arguments are the strategy's name and the fault in words.
    """

    def __str__(self) -> str:
        strategy, fault = self.args
        return (
            f"Checked against the plain forward pass, the {strategy} pass {fault}. "
            "Try another --data.dtype, or another version of torch."
        )


class Fallbacks:
    """Keeps track of the strategies that have failed, and picks the fastest that is left.

    Args:
        halve: Makes the next batches smaller, or gives False if they cannot be.
        length_flags: What the user can lower if even one prompt is too long.

    Attributes:
        faults: What went wrong with a strategy before it gave any result, by its name.
    """

    def __init__(
        self, llm: LoadedLlm, halve: Callable[[], bool], length_flags: str = "--data.max_tokens"
    ) -> None:
        self._wrong = llm.check_results.faults
        self._halve = halve
        self._length_flags = length_flags
        self.faults: dict[str, str] = {}

    def fault(self, name: str) -> str | None:
        """What is known to be wrong with a strategy. Forks are built on the tree."""
        known = self.faults | self._wrong
        return known.get(name) or (known.get("tree") if name == "forked" else None)

    def choose(
        self, names: Iterable[str], trial: Callable[[str], str | None] = lambda _: None
    ) -> tuple[str, list[Notice]]:
        """The first strategy with no known fault and none in its `trial`, or else "plain".

        The notices say why no earlier one was taken.
        """
        faults = {}
        for name in [*names, "plain"]:
            fault = name != "plain" and (self.fault(name) or trial(name))
            if not fault:
                break
            faults[name] = f"{_WORDING[name][0]} {fault}"
        _, instead = _WORDING[name]
        if not (faults and instead):
            return name, []
        found = ", and ".join(faults.values())
        message = f"Checked against the plain forward pass, {found}. {instead} instead."
        if faults.keys() & self._wrong.keys():
            message += (
                " What the step had stored was computed again. If earlier runs on this device "
                "stored states of this LLM, remove them with `cd-lightning cache`."
            )
        return name, [Notice("slow_path", message)]

    def recover(self, error: Exception, name: str | None, longest: int) -> None:
        """Prepares a safer next try after a strategy has raised, or raises if there is none.

        `name` is None for the self-check. `longest` is the most tokens of a prompt.
        """
        if isinstance(error, InputError):
            raise error
        if is_out_of_memory(error):
            if name == "plain" or not self._halve():
                raise InputError(
                    f"Out of memory, even with one prompt at a time, of up to {longest:,} tokens. "
                    f"Lower {self._length_flags}. {MEMORY_ADVICE}."
                ) from error
            log.warning("Out of memory. Going on with batches of half the size.")
        elif name is None or name == "plain":
            raise InputError(
                f"The LLM's plain forward pass failed on prompts of up to {longest:,} tokens: "
                f"{described(error)}. Lower {self._length_flags}, or try another --data.dtype, "
                "--data.quantization or --data.llm."
            ) from error
        else:
            self.faults[name] = f"raised {type(error).__name__}"
