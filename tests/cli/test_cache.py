import subprocess
import sys

import pytest

from cd_lightning.cli import main
from tests import tiny
from tests.run_folders import results


@pytest.fixture
def cache(capsys):
    def run(*args):
        capsys.readouterr()
        main(["cache", *map(str, args)])
        return capsys.readouterr().out

    return run


def listed(cache):
    """Each entry's words, by its id."""
    table = cache().split("\n\n")[0].splitlines()[1:]
    return {line.split()[0]: line.split()[1:] for line in table}


def test_it_lists_what_runs_stored_and_removes_only_what_is_asked(cache, fit, llama, tmp_path):
    assert cache().startswith("No states are stored in")
    other = tiny.save(tmp_path / "other", seed=1)
    fit("--data.limit", 60)
    fit("--data.limit", 40, "--data.site", "residual")
    fit("--data.limit", 20, llm=other)
    newest, middle, oldest = listed(cache).items()
    assert newest[1][-1] == other
    size, unit, prompts, _, _, *settings = oldest[1]
    assert (float(size), unit, prompts) == (pytest.approx(24.9, abs=0.5), "kB", "60")
    assert settings == ["mlp_input", "last", "float32", llama]

    with pytest.raises(SystemExit, match='no id or LLM "typo", so nothing was removed'):
        cache("remove", middle[0], "typo")
    assert len(listed(cache)) == 3
    cache("remove", middle[0])
    assert list(listed(cache)) == [newest[0], oldest[0]]
    assert results(fit("--data.limit", 60))["extraction"]["computed"] == 0
    assert "Freed 24." in cache("remove", llama)
    assert list(listed(cache)) == [newest[0]]


def test_removing_all_spares_every_file_that_is_not_a_state(cache, fit, tmp_path):
    fit("--data.limit", 20, "--data.cache_dir", "mine")
    files = ["data/cities.csv", "states/v1/notes/a", "scratch/a", "scratch/run-x/a"]
    for name in files:
        (tmp_path / "mine" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "mine" / name).write_text("12345")
    assert "5 bytes of temporary files" in cache("--data.cache_dir", "mine")
    cache("--data.cache_dir", "mine", "remove", "--all")
    assert [(tmp_path / "mine" / name).exists() for name in files] == [True, True, True, False]
    assert not list(tmp_path.glob("mine/**/*.safetensors"))


def test_a_damaged_entry_is_still_listed_and_can_be_removed(cache, fit, tmp_path):
    fit("--data.limit", 20)
    for path in tmp_path.glob("cache/states/*/*/*"):
        path.write_bytes(b"\xff[")
    (name,) = listed(cache)
    cache("remove", name)
    assert not list(tmp_path.glob("cache/states/*/*"))


@pytest.mark.parametrize("args", ["remove", "remove abc --all", "--all", "list abc", "clear"])
def test_an_unclear_request_is_refused(args, cache):
    with pytest.raises(SystemExit, match="2"):
        cache(*args.split())


def test_it_is_in_the_help_and_does_not_wait_for_torch(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert "List the cached hidden states" in capsys.readouterr().out
    code = "import sys, cd_lightning.cli as c; c.main(['cache']); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
