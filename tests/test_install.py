"""The package as it is installed, far from its checkout. The libraries are this environment's."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from cd_lightning.cli import main
from tests.conftest import ROOT
from tests.run_folders import results

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    for name in ("cd_lightning", "configs"):
        shutil.copytree(
            ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def files_in(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_is_whole_and_runs_a_shipped_config(way, checkout, llama, tmp_path):
    expected = files_in(checkout / "cd_lightning")
    expected |= {"configs" / path for path in files_in(checkout / "configs")}
    if way == "wheel":
        call(*PIP, "wheel", *ALONE, "--wheel-dir", tmp_path, checkout)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
            call("git", *step, cwd=checkout)
        package = f"git+{checkout.as_uri()}"
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    call(tmp_path / "env/bin/python", *PIP[1:], "install", "--ignore-installed", *ALONE, package)
    shutil.rmtree(checkout)
    assert files_in(site / "cd_lightning") == expected
    assert Path("py.typed") in expected
    if way == "git":
        return  # The same files run the same way.

    flags = ["--config", "gemma2b_stsa", "--data.llm", llama, "--data.dataset", "geography"]
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    call(tmp_path / "env/bin/cd-lightning", "fit", *flags, env=variables)
    assert results(tmp_path / "lightning_logs/version_0")["n_train"] > 700


def test_every_library_that_is_imported_is_a_dependency():
    def plain(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    imported = set()
    for path in (ROOT / "cd_lightning").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or each.name for each in node.names]
                imported |= {name.partition(".")[0] for name in names}
    homes = packages_distributions()
    needed = {
        plain(homes[name][0]) for name in imported - sys.stdlib_module_names - {"cd_lightning"}
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["hosted"]]
    assert {"torch"} < needed <= set(map(plain, declared))


@pytest.mark.parametrize("name", ["gemma2b_stsa", "gemma2b_stsa.yaml", "configs/gemma2b_stsa.yaml"])
def test_a_shipped_config_is_found_by_name(name, capsys):
    with pytest.raises(SystemExit):
        main(["fit", f"--config={name}", "--print_config"])
    assert "llm: google/gemma-2b" in capsys.readouterr().out


def test_the_users_own_config_wins_and_an_unknown_one_lists_ours(capsys):
    Path("gemma2b_stsa.yaml").write_text("data: {llm: mine}")
    with pytest.raises(SystemExit):
        main(["fit", "--config", "gemma2b_stsa.yaml", "--print_config"])
    assert "llm: mine" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"no config gemma\. .*gemma2b_stsa"):
        main(["fit", "--config", "gemma"])
