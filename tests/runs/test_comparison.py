"""`compare`."""

import json

import pytest

from cd_lightning import InputError, compare, load
from cd_lightning.cli import main
from tests import tiny
from tests.first_letters import (
    file_flags,
    words,
)
from tests.run_folders import results


def test_two_runs_are_compared_on_the_same_resamples(fit, tmp_path, capsys):
    flags = file_flags()
    first = fit(*words(flags))
    same = compare(first, load(first))
    assert {(*each.interval,) for each in same.depths.values() if each.interval} == {(0, 0)}
    deeper = fit(*words(flags), llm=tiny.save(tmp_path / "deep", num_hidden_layers=5, seed=1))
    capsys.readouterr()
    main(["compare", str(first), str(deeper), "--json"])
    found = json.loads(capsys.readouterr().out)
    a, b = map(results, (first, deeper))
    for entry, key in ((found["depths"]["peak"], "depth"), (found["peak_accuracy"], "accuracy")):
        assert entry["difference"] == pytest.approx(b["peak"][key] - a["peak"][key])
        assert entry["interval"][0] < entry["interval"][1]
    with pytest.raises(SystemExit, match="not tested on the same rows"):
        main(["compare", str(first), str(fit(*words(flags), "--data.seed=1"))])
    (deeper / "test_scores.csv").write_bytes((first / "test_scores.csv").read_bytes())
    with pytest.raises(InputError, match="missing or changed"):
        compare(first, deeper)


def test_raw_and_standardized_probes_are_not_compared_without_saying_so(fit):
    flags = words(file_flags())
    usual = fit(*flags)
    found = compare(usual, fit(*flags, "--model.standardize=false"))
    assert "on standardized states" in found.first
    assert "on raw states" in found.second
    assert "states" not in compare(usual, usual).first.partition(" (")[0]
