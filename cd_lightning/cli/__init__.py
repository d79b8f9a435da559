"""The command line. Lightning takes seconds to import, so only the chosen command is loaded."""

import errno
import os
import sys
from importlib import import_module

from cd_lightning.base.signals import INTERRUPTED, Terminated, handling_sigterm
from cd_lightning.cli.arguments import split_command
from cd_lightning.cli.process import keep_freed_memory, quick_imports, terminate_ranks
from cd_lightning.config.errors import EchoedError, InputError

STOPPED = (
    "Stopped by {} before the end. The states and answers computed so far are in the cache, "
    "and a sweep's finished cells are kept. To go on, run the same command again."
)


def main(args: list[str] | None = None) -> None:
    if args is None:
        args = sys.argv[1:]
        keep_freed_memory()
    try:
        command, args = split_command(args)
        with quick_imports():
            module = import_module(f"{__name__}.{command}")
        with handling_sigterm(terminate_ranks):
            module.run(args)
    except Terminated:
        print(STOPPED.format("SIGTERM"), file=sys.stderr)
        raise
    except (KeyboardInterrupt, SystemExit) as error:
        # Lightning answers Ctrl-C with an exit of its own, whose status is 1.
        if not any(isinstance(each, KeyboardInterrupt) for each in (error, error.__context__)):
            raise
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"\n{STOPPED.format('Ctrl-C')}", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except EchoedError:
        sys.exit(1)
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # From a library that writes into the run's folder.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"error: The disk is full ({error}). Make room, and run the same command again.")
