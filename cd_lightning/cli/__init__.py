"""The command line. Lightning takes seconds to import, so only its own subcommands load it."""

import errno
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cd_lightning.base.errors import EchoedError, InputError
from cd_lightning.cli import cache, compare


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    try:
        if args[:1] == ["cache"]:
            cache.run(args[1:])
        elif args[:1] == ["compare"]:
            compare.run(args[1:])
        else:
            with _quick_imports():
                from cd_lightning.cli import trainer

            trainer.run(args)
    except EchoedError:
        sys.exit(1)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # From a library that writes into the run's folder.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"error: The disk is full ({error}). Make room, and run the same command again.")


@contextmanager
def _quick_imports() -> Iterator[None]:
    """A quarter of Lightning's import goes to searching for garbage among objects that stay."""
    if "lightning" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
