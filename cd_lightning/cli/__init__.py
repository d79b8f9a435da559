"""The command line. Lightning takes seconds to import, so only its own subcommands load it."""

import errno
import sys

from cd_lightning.base.errors import EchoedError, InputError
from cd_lightning.cli import anchor, cache, compare, report, sweep
from cd_lightning.cli.importing import quick_imports

OWN_SUBCOMMANDS = {
    "sweep": sweep,
    "anchor": anchor,
    "report": report,
    "compare": compare,
    "cache": cache,
}


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    try:
        if args and args[0] in OWN_SUBCOMMANDS:
            OWN_SUBCOMMANDS[args[0]].run(args[1:])
        else:
            with quick_imports():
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
