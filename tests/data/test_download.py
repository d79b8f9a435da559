import hashlib
import socket
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cd_lightning.config.errors import InputError
from cd_lightning.data.catalogue import CATALOGUE
from cd_lightning.data.download import Download, fetch_dataset
from tests.run_folders import rows_of

CONTENT = b"statement,label\nWater is wet.,1\n"


@pytest.fixture
def download(server):
    server.routes["/facts.csv"] = (200, {}, CONTENT)
    return Download("facts.csv", f"{server.url}/facts.csv", hashlib.sha256(CONTENT).hexdigest())


def test_a_file_is_downloaded_once(download, server, tmp_path):
    for _ in range(2):
        assert fetch_dataset(download, tmp_path / "new").read_bytes() == CONTENT
    assert server.requests == ["/facts.csv"]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, {}, b"<html>Log in to the wifi</html>"), "does not match the known hash"),
        ((200, {"Content-Length": 999}, CONTENT[:9]), "IncompleteRead"),
        ((404, {}, b""), "Not Found"),
    ],
)
def test_a_failed_download_leaves_no_file(download, server, tmp_path, answer, cause):
    server.routes["/facts.csv"] = answer
    with pytest.raises(InputError, match=cause):
        fetch_dataset(download, tmp_path)
    assert not list(tmp_path.iterdir())


def test_offline_the_error_names_the_file_its_address_and_its_place(download, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # Ours, and not listening.
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/facts.csv"
        with pytest.raises(InputError) as error:
            fetch_dataset(replace(download, url=url), tmp_path)
    for part in ("facts.csv is not in", url, str(tmp_path / "facts.csv"), "--data.data_dir"):
        assert part in str(error.value)


def test_a_changed_file_is_refused_and_kept(download, tmp_path):
    (tmp_path / "facts.csv").write_bytes(b"my own work")
    with pytest.raises(InputError, match="not the paper's file"):
        fetch_dataset(download, tmp_path)
    assert (tmp_path / "facts.csv").read_bytes() == b"my own work"


def test_hatevals_terms_are_shown_when_it_is_downloaded(download, tmp_path, caplog):
    fetch_dataset(replace(download, terms=CATALOGUE["hateeval"].source.terms), tmp_path)
    assert "non-commercial" in caplog.text
    assert "offensive" in caplog.text


@pytest.fixture
def imdb(server, monkeypatch):
    source = replace(CATALOGUE["imdb"].source, url=f"{server.url}/t")
    monkeypatch.setitem(CATALOGUE, "imdb", replace(CATALOGUE["imdb"], source=source, per_label=5))
    return "imdb"


def test_imdb_arrives_as_parquet_and_is_kept_as_json_lines(imdb, server, tmp_path):
    bad = ["bad\x85film", 'so "bad"\n', "worse", "dull", "slow", "one too many"]
    good = ["très bon", "<br />good", "fine", "fun", "great"]
    pq.write_table(pa.table({"text": bad + good, "label": [0] * 6 + [1] * 5}), tmp_path / "t")
    server.routes["/t"] = (200, {}, (tmp_path / "t").read_bytes())
    rows = rows_of(imdb)
    assert [row.text for row in rows] == bad[:5] + good
    assert [row.label for row in rows] == [0] * 5 + [1] * 5
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["imdb.jsonl"]


def test_imdb_that_is_not_parquet_is_refused(imdb, server, tmp_path):
    server.routes["/t"] = (200, {}, b"<html>Log in to the wifi</html>")
    with pytest.raises(InputError, match=r"download failed: .*Parquet"):
        rows_of(imdb)
