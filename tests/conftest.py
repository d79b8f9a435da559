"""How pytest runs the tests. The fixtures are in fixtures.py."""

import gc
from pathlib import Path

from cd_lightning.cli.process import keep_freed_memory, quick_imports

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    # The process that only hands out tests would keep its workers waiting while it imports.
    if config.getoption("numprocesses", None) and not hasattr(config, "workerinput"):
        return
    keep_freed_memory()  # As the command line does.
    with quick_imports():
        config.pluginmanager.import_plugin("tests.fixtures")


def pytest_collection_modifyitems(items):
    """The real model's tests are the longest. They start first, so that no worker ends alone."""
    items.sort(key=lambda item: item.get_closest_marker("real") is None)


def pytest_runtest_setup():
    gc.collect()
    gc.freeze()  # Each run collects garbage, and need not search the libraries every time.
