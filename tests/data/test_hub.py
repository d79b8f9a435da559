"""Reads a dataset from a local stand-in for the Hub.

The reading runs in a subprocess, since the libraries fix the Hub's address when they are imported.
"""

import hashlib
import json
import os
import subprocess
import sys

from tests.conftest import ROOT
from tests.tables import ROWS

COMMIT = "a" * 40
CARD = {
    "configs": [
        {"config_name": name, "data_files": [{"split": "train", "path": f"{name}.jsonl"}]}
        for name in ("forward", "backward")
    ]
}
FILES = {
    "README.md": f"---\n{json.dumps(CARD)}\n---\n",
    "forward.jsonl": "".join(json.dumps({"text": x, "label": y}) + "\n" for x, y in ROWS),
    "backward.jsonl": "".join(json.dumps({"text": x, "label": y}) + "\n" for x, y in ROWS[::-1]),
}
SCRIPT = """
import json
from cd_lightning import InputError
from cd_lightning.data.loading import load_rows
from cd_lightning.config.settings import DataSettings

cases = [("facts", "backward"), ("facts", "forward/train"), ("facts", None), ("x", None)]
for name, subset in cases:
    try:
        rows = load_rows(DataSettings(dataset=f"acme/{name}", subset=subset)).rows
        print(json.dumps([(row.text, row.label) for row in rows]))
    except InputError as error:
        print(error)
"""


def test_a_dataset_is_read_from_the_hub_by_its_name_and_configuration(server, tmp_path):
    def answer(content):
        return 200, {"Content-Type": "application/json"}, json.dumps(content).encode()

    listing = []
    for name, text in FILES.items():
        tag = hashlib.sha1(text.encode()).hexdigest()
        listing.append({"type": "file", "path": name, "size": len(text), "oid": tag})
        for revision in ("main", COMMIT):
            headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"'}
            route = f"/datasets/acme/facts/resolve/{revision}/{name}"
            server.routes[route] = (200, headers, text.encode())
    about = {"id": "acme/facts", "sha": COMMIT, "siblings": [{"rfilename": each} for each in FILES]}
    server.routes |= {
        "/api/datasets/acme/facts": answer(about),
        f"/api/datasets/acme/facts/revision/{COMMIT}": answer(about),
        f"/api/datasets/acme/facts/tree/{COMMIT}": answer(listing),
    }
    server.otherwise = (404, {"X-Error-Code": "EntryNotFound"}, b"")
    variables = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    variables |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    # The library would otherwise ask other hosts: for a dataset's summary, and to count downloads.
    variables |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    script = f"import datasets; datasets.config.USE_PARQUET_EXPORT = False\n{SCRIPT}"
    done = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    backward, forward, unchosen, absent = done.stdout.splitlines()
    expected = [list(row) for row in ROWS]
    assert json.loads(forward) == expected, server.requests
    assert json.loads(backward) == expected[::-1], server.requests
    assert unchosen.endswith("Pass --data.subset, one of: forward, backward.")
    assert "the Hugging Face Hub gave no dataset of that name" in absent
