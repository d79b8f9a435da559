"""Statistics, controls, folds and other probes in whole runs, against scikit-learn."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestCentroid
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from cd_lightning import InputError, LayerProbes, compare, hidden_states, load, probe
from cd_lightning.analysis.text_baseline import text_guesses
from cd_lightning.cli import main
from cd_lightning.data.folds import fold_numbers, shuffled_labels
from cd_lightning.data.split import split
from tests import tiny
from tests.oracles import sklearn_probe
from tests.processes import finished, start
from tests.runs import plan_of, results, rows_of, scores, table
from tests.tables import facts, write_csv

TEXTS, TRUTHS, CITIES = map(list, zip(*facts(240), strict=True))
# A concept that a random model has some hold on: the first letter of the country.
THREE = np.array([np.searchsorted(["J", "R"], text.rpartition(" in ")[2]) for text in TEXTS])
LABELS = THREE.clip(max=1)
QUIET = {"progress": False, "device": "cpu"}


@pytest.fixture(scope="module")
def states():
    return tiny.states(TEXTS).double().numpy()


@pytest.fixture
def flags():
    rows = write_csv("a.csv", ["text", "label", "city"], zip(TEXTS, LABELS, CITIES, strict=True))
    return {"dataset": rows, "group_column": "city"}


def words(flags):
    return [f"--data.{name}={value}" for name, value in flags.items()]


def sides(folder):
    test = scores(folder)[0]
    return np.setdiff1d(range(len(TEXTS)), test), test


def logits_of(states, labels, train, test, l2=1.0, standardize=False):
    scaled = StandardScaler(with_std=standardize).fit(states[train]).transform(states)
    return sklearn_probe(scaled[train], labels[train], l2)[1](scaled[test])


def test_a_run_has_intervals_baselines_and_a_control(fit, flags, states, llama):
    folder = fit(*words(flags))
    run, (train, test), parts = results(folder), sides(folder), plan_of(llm=llama, **flags).split
    assert all(
        a < x < b for x, (a, b) in zip(run["accuracy"], run["accuracy_interval"], strict=True)
    )
    assert run["peak"]["interval"][0] <= run["peak"]["layer"] <= run["peak"]["interval"][1]
    assert run["n_units"] == len({row["unit"] for row in table(folder / "test_scores.csv")}) == 24
    texts = np.array(TEXTS)
    guesses = text_guesses(texts[train], LABELS[train], [1, 1], texts[test])
    majority = np.bincount(LABELS[train]).argmax()
    assert run["baselines"] == {
        "majority": np.mean(LABELS[test] == majority),
        "text": np.mean(guesses == LABELS[test]),
    }
    moved = shuffled_labels([parts.train, parts.test], 0)
    shuffled = np.array([moved[row] for row in range(len(TEXTS))])
    assert sorted(shuffled[train]) == sorted(LABELS[train])
    assert 0.3 < np.mean(shuffled != LABELS) < 0.7
    for layer in range(3):
        control = np.mean(
            (logits_of(states[:, layer], shuffled, train, test) > 0) == shuffled[test]
        )
        assert run["control_accuracy"][layer] == control
        assert run["selectivity"][layer] == pytest.approx(run["accuracy"][layer] - control)


def test_one_flag_turns_the_statistics_off_and_changes_no_score(fit, flags, command):
    on, off = fit(*words(flags)), fit(*words(flags), "--model.statistics", "false")
    assert scores(off)[2] == pytest.approx(scores(on)[2], abs=1e-4)
    run = results(off)
    absent = ("accuracy_interval", "selectivity", "verdict", "onset")
    assert [run[key] for key in absent] + [run["baselines"]["text"]] == [None] * 5
    assert len(LayerProbes.from_run(off).stack.weight) == 1
    later = load(command("test", "--ckpt_path", off, "--model.statistics", "true"))
    assert (later.accuracy_interval, later.selectivity) == (load(on).accuracy_interval, None)


def test_twins_across_the_split_are_named_as_the_cause(fit):
    warnings = {
        each.code: each.message for each in load(fit("--data.group_column", "none")).warnings
    }
    assert "--data.group_column" in warnings["below_chance"]
    assert "below_chance" not in [each.code for each in load(fit()).warnings]


@pytest.mark.parametrize("standardize", [False, True])
def test_folds_test_every_row_once_by_probes_that_never_saw_its_group(
    standardize, fit, command, flags, states, llama
):
    flags["folds"] = 4
    folder = fit(*words(flags), "--model.standardize", standardize)
    (ids, _, logits), by_id = scores(folder), plan_of(llm=llama, **flags).split.folds
    folds = np.array([by_id[row] for row in ids])
    assert ids.tolist() == list(range(len(TEXTS)))
    assert np.bincount(folds).tolist() == [60] * 4
    assert (folds[::2] == folds[1::2]).all()
    assert np.ptp([LABELS[folds == fold].sum() for fold in range(4)]) <= 1
    result = load(folder)
    for layer in range(3):
        for fold in range(4):
            expected = logits_of(
                states[:, layer], LABELS, folds != fold, folds == fold, 1, standardize
            )
            assert logits[layer, folds == fold] == pytest.approx(expected, abs=2e-3)
        exported = states[:, layer] @ result.weight[layer, 0].numpy() + result.bias[layer].item()
        expected = logits_of(states[:, layer], LABELS, ids, ids, 1, standardize)
        assert exported == pytest.approx(expected, abs=2e-3)
    assert load(command("test", "--ckpt_path", folder)).statistics == result.statistics


def chosen_by_hand(states, rows, prompts, penalties):
    """Each layer's best (rows right, minus loss, λ), by cross-validation on these rows."""
    by_id = fold_numbers(rows, 5, 0, prompts, "")
    ids, folds = np.array(list(by_id)), np.array(list(by_id.values()))

    def merit(layer, l2):
        found = np.zeros(len(ids))
        for fold in range(5):
            found[folds == fold] = logits_of(
                layer, LABELS, ids[folds != fold], ids[folds == fold], l2
            )
        return (
            np.sum((found > 0) == LABELS[ids]),
            -log_loss(LABELS[ids], 1 / (1 + np.exp(-found))),
            l2,
        )

    return [max(merit(states[:, layer], l2) for l2 in penalties) for layer in range(3)]


@pytest.mark.parametrize("folds", [None, 2])
def test_penalty_and_layer_are_chosen_on_training_rows_alone(
    folds, fit, command, flags, states, llama, capsys
):
    flags |= {"folds": folds} if folds else {}
    folder, plan = fit(*words(flags), "--model.l2", "[30,0.01,1]"), plan_of(llm=llama, **flags)
    training, (ids, _, logits) = results(folder)["training"], scores(folder)
    best = chosen_by_hand(states, plan.split.train, plan.prompts, [0.01, 1, 30])
    assert (training["l2"], training["best_layer"]) == ([b[2] for b in best], best.index(max(best)))
    assert training["converged"] == [True] * 3
    for part in plan.split.test_parts():
        rows = [row for row in plan.split.train if row not in part]
        train, test = ([row.id for row in each] for each in (rows, part))
        for layer, (*_, l2) in enumerate(chosen_by_hand(states, rows, plan.prompts, [0.01, 1, 30])):
            expected = logits_of(states[:, layer], LABELS, train, test, l2)
            assert logits[layer, np.isin(ids, test)] == pytest.approx(expected, abs=1e-2, rel=1e-3)
    command("predict", "--ckpt_path", folder, "--data.dataset", "a.csv")
    assert f"at layer {training['best_layer']} (as chosen), for 240 rows" in capsys.readouterr().out


def test_the_layer_can_be_chosen_with_one_penalty(fit, flags, states, llama):
    plan = plan_of(llm=llama, **flags)
    best = chosen_by_hand(states, plan.split.train, plan.prompts, [1])
    assert load(fit(*words(flags), "--model.choose_layer=true")).training.best_layer == best.index(
        max(best)
    )


def test_standardizing_does_not_blow_up_rounding(fit, tmp_path):
    run = load(fit("--model.standardize=true", llm=tiny.save(tmp_path / "pythia", "gpt_neox")))
    assert [bool(layer.any()) for layer in run.weight] == [False, True, True]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("labels", [LABELS, THREE])
def test_the_difference_of_means_is_the_nearest_centroid(labels, standardize, states, llama):
    options = {"probe": "mean_difference", "standardize": standardize, "root_dir": "."}
    result = probe(TEXTS, labels, llm=llama, **options, **QUIET)
    train, test = sides(result.folder)
    for layer, own in enumerate(states.transpose(1, 0, 2)):
        scaled = StandardScaler(with_std=standardize).fit(own[train]).transform(own)
        nearest = NearestCentroid().fit(scaled[train], labels[train])
        assert result.accuracy[layer] == nearest.score(scaled[test], labels[test])
        if labels.max() == 1 and not standardize:
            assert result.weight[layer].numpy() == pytest.approx(
                np.diff(nearest.centroids_, axis=0), abs=1e-4
            )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("labels", [LABELS, THREE])
def test_an_mlp_reaches_the_objective_of_scikit_learns_and_exports_whole(labels, states, llama):
    result = probe(TEXTS, labels, llm=llama, probe="mlp", standardize=True, root_dir=".", **QUIET)
    (train, test), tensors = sides(result.folder), load_file(result.folder / "probes.safetensors")
    assert result.training.converged == [True] * 3
    restored = LayerProbes.from_run(result.folder)(torch.tensor(states).transpose(0, 1)).detach()
    for layer, own in enumerate(states.transpose(1, 0, 2)):
        theirs = MLPClassifier(
            [64], alpha=1, solver="lbfgs", max_iter=300, tol=1e-3, random_state=0
        )
        theirs.fit(StandardScaler().fit_transform(own[train]), labels[train])
        assert result.training.objective[layer] == pytest.approx(theirs.loss_, abs=0.03)
        w, b, v, c = (
            tensors[f"{at}_{name}"][layer].numpy()
            for at in ("hidden", "output")
            for name in ("weight", "bias")
        )
        found = (np.maximum(own[test] @ w.T + b, 0) @ v.T + c).squeeze()
        assert found == pytest.approx(restored[layer, test].numpy(), abs=1e-3)
        guesses = found > 0 if found.ndim == 1 else found.argmax(1)
        assert result.accuracy[layer] == np.mean(guesses == labels[test])
    with pytest.raises(InputError, match="no single weight"):
        _ = result.weight


def test_random_weights_are_seeded_and_never_the_trained_ones(llama, fit, command, tmp_path):
    def drawn(seed, llm=llama, **options):
        return hidden_states(TEXTS[:8], llm=llm, random_weights=True, seed=seed, **options, **QUIET)

    state, first = torch.get_rng_state(), drawn(5)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, drawn(5, cache_dir="another"))
    for other in (drawn(6), hidden_states(TEXTS[:8], llm=llama, **QUIET)):
        assert (first - other).norm() > first.norm() / 2
    bare = tiny.save(tmp_path / "bare")
    (tmp_path / "bare/model.safetensors").unlink()
    assert torch.equal(first, drawn(5, bare))
    run = fit("--data.random_weights=true", "--data.seed=5", "--data.limit=60")
    other = ["--data.dataset", write_csv("b.csv", ["text", "label", "city"], facts(20))]
    assert "with random weights" in load(command("test", "--ckpt_path", run, *other)).title
    with pytest.raises(SystemExit, match=r"trained with --data\.random_weights True"):
        command("test", "--ckpt_path", run, *other, "--data.random_weights=false")


def test_two_runs_are_compared_on_the_same_resamples(fit, flags, tmp_path, capsys):
    first = fit(*words(flags))
    same = compare(first, load(first))
    assert {(*each.interval,) for each in same.depths.values() if each.interval} == {(0, 0)}
    deeper = fit(*words(flags), llm=tiny.save(tmp_path / "deep", num_hidden_layers=5, seed=1))
    capsys.readouterr()
    main(["compare", str(first), str(deeper), "--json"])
    found, (a, b) = json.loads(capsys.readouterr().out), map(results, (first, deeper))
    for entry, key in ((found["depths"]["peak"], "depth"), (found["peak_accuracy"], "accuracy")):
        assert entry["difference"] == pytest.approx(b["peak"][key] - a["peak"][key])
        assert entry["interval"][0] < entry["interval"][1]
    with pytest.raises(SystemExit, match="not tested on the same rows"):
        main(["compare", str(first), str(fit(*words(flags), "--data.seed=1"))])
    (deeper / "test_scores.csv").write_bytes((first / "test_scores.csv").read_bytes())
    with pytest.raises(InputError, match="missing or changed"):
        compare(first, deeper)


def test_two_ranks_make_the_same_choices_and_folds(fit, flags, llama, tmp_path):
    asked = [*words(flags), "--data.folds=2", "--model.l2=[0.1,10]", "--model.standardize=true"]
    finished(
        start(
            llama, *asked, "--trainer.devices=2", "--trainer.strategy=ddp", "--data.memory_gb=1e-4"
        )
    )
    two, one = load(tmp_path / "lightning_logs/version_0"), load(fit(*asked))
    assert (two.training.l2, two.training.best_layer) == (one.training.l2, one.training.best_layer)
    assert scores(two.folder)[2] == pytest.approx(scores(one.folder)[2], abs=2e-3)
    assert two.selectivity == pytest.approx(one.selectivity, abs=1 / 240)


@pytest.mark.parametrize(("name", "accuracy"), [("stsa", 0.79), ("imdb", 0.89), ("cities", 0.5)])
def test_words_alone_score_what_is_known_of_the_papers_data(name, accuracy, paper_data):
    parts = split(rows_of(name, data_dir=paper_data), 0.2, 0)
    (old, labels), (new, truth) = (
        ([row.text for row in rows], [row.label for row in rows])
        for rows in (parts.train, parts.test)
    )
    assert np.mean(text_guesses(old, labels, [1, 1], new) == truth) == pytest.approx(
        accuracy, abs=0.05
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("--data.folds 1", "Pass 2 or more"),
        ("--data.folds 5 --data.test_size 0.3", "tests every row"),
        ("--data.folds 20 --data.limit 12", "cannot make 20 folds"),
        (
            "--model.l2 [1,2] --data.limit 5 --data.test_size 0.4",
            "cannot make 5 folds.* --model.l2",
        ),
        ("--model.l2 [1,0]", "--model.l2 is"),
        ("--model.l2 []", "--model.l2 is"),
        ("--model.probe mean_difference --model.l2 3", "no penalty"),
        ("--model.probe mean_difference --model.optimizer torch.optim.Adam", "needs no"),
        ("--data.random_weights true --data.quantization nf4", "cannot be used with"),
    ],
)
def test_a_mistake_is_refused_before_the_llm_runs(asked, message, fit, tmp_path):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        fit(*asked.split())
    assert not list(tmp_path.glob("cache/states"))
