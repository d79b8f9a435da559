"""The fixtures that all tests can use."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from cd_lightning.cli import main
from cd_lightning.data import geography
from cd_lightning.data.catalogue import JUDGE
from tests import shortcuts, tiny
from tests.conftest import ROOT
from tests.extracting import extract, on_load  # noqa: F401

PAPER_DATA = Path(os.environ.get("CD_LIGHTNING_DATA", ROOT.parent / "shared/data/paper")).resolve()


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test sees the user's cache, or the seed that another test left in the environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CD_LIGHTNING_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CD_LIGHTNING_DATA", str(tmp_path / "data"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    # Processes that start in the test's folder, such as the fork server, must find `tests`.
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def quick_runs(request, monkeypatch):
    """The parser, drawing and resampling are most of a tiny run. Other tests have them in full."""
    shortcuts.reuse_parsers(monkeypatch)
    is_of_report = request.path.parent.name == "report" or request.path.name == "test_report.py"
    if not is_of_report and not request.node.get_closest_marker("draws"):
        shortcuts.skip_drawing(monkeypatch)
    if request.path.relative_to(ROOT).parts[1] in FEW_RESAMPLES:
        monkeypatch.setattr("cd_lightning.stats.bootstrap.RESAMPLES", 40)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def paper_data():
    if not (PAPER_DATA / "cities.csv").exists():
        pytest.skip("needs the paper's files: set CD_LIGHTNING_DATA to their folder")
    return PAPER_DATA


@pytest.fixture(scope="session")
def extra_data(paper_data):
    if not (paper_data.parent / "extra/neg_cities.csv").exists():
        pytest.skip("needs the folder extra beside the paper's files")
    return paper_data.parent / "extra"


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama_truth():
    """The plain states of `llama` for all of geography, and the labels."""
    rows = geography.statements()
    states = tiny.states([JUDGE.format(text=text) for text in rows.texts("statement")])
    return states, list(map(int, rows.texts("label")))


@pytest.fixture
def command(tmp_path):
    """Runs the command line in this process. Gives the run's folder, if it has made one."""

    def run(subcommand, *flags):
        before = set(tmp_path.glob("lightning_logs/*"))
        main([subcommand, "--trainer.accelerator", "cpu", *map(str, flags)])
        return next(iter(set(tmp_path.glob("lightning_logs/*")) - before), None)

    return run


@pytest.fixture
def fit(llama, command):
    """On `llama` by default."""
    return lambda *flags, llm=llama: command("fit", *(["--data.llm", llm] if llm else []), *flags)


@pytest.fixture
def server():
    """A loopback server. Put `(status, headers, body)` in its `routes`, by path. None hangs up.

    A POST gets what its `respond(path, headers, body)` gives.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            httpd.requests.append(self.path)
            return self.send(httpd.routes.get(self.path.partition("?")[0], httpd.otherwise))

        def send(self, answer):
            if answer is None:
                return b""
            status, headers, body = answer
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            return body

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(self.send(httpd.respond(self.path, self.headers, body)))

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.routes, httpd.requests, httpd.otherwise = {}, [], (404, {}, b"")
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


FEW_RESAMPLES = ("cli", "experiments", "llm", "probes", "test_recovery.py", "test_tokens.py")
