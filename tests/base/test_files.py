import os
import resource

import pytest

from cd_lightning.base.files import write_together
from cd_lightning.config.errors import InputError

OLD = {"curve": b"old", "results": b"old"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_files_that_do_not_all_fit_leave_the_old_ones_as_they_were(tmp_path):
    write_together(tmp_path, OLD)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(InputError, match="Make room there"):
            write_together(tmp_path, {"curve": b"new", "results": bytes(10**7 + 1)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == OLD


def test_the_last_file_is_absent_while_the_others_are_replaced(tmp_path, monkeypatch):
    write_together(tmp_path, OLD)
    replace = os.replace
    seen = []

    def watched(*paths):
        replace(*paths)
        seen.append({name: text for name, text in contents(tmp_path).items() if name in OLD})

    monkeypatch.setattr(os, "replace", watched)
    write_together(tmp_path, dict.fromkeys(OLD, b"new"))
    assert seen == [{"curve": b"new"}, {"curve": b"new", "results": b"new"}]
