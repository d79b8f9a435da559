"""Folds and the choice of λ and layer in whole runs, against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import log_loss

from cd_lightning import load
from cd_lightning.data.split import fold_numbers
from cd_lightning.runs.fitting import Fitting
from cd_lightning.runs.settings import probe_settings
from cd_lightning.runs.states import StateLoader
from tests.first_letters import LABELS, TEXTS, all_states, file_flags, logits_of, words
from tests.processes import all_finished, start_ranks
from tests.run_folders import plan_of, results, scores


@pytest.mark.parametrize("standardize", [False, True])
def test_folds_test_every_row_once_by_probes_that_never_saw_its_group(
    standardize, fit, command, llama
):
    flags = file_flags()
    states = all_states()
    flags["folds"] = 4
    folder = fit(*words(flags), "--model.standardize", standardize)
    ids, _, logits = scores(folder)
    by_id = plan_of(llm=llama, **flags).split.folds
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
    ids = np.array(list(by_id))
    folds = np.array(list(by_id.values()))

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
def test_penalty_and_layer_are_chosen_on_training_rows_alone(folds, fit, command, llama, capsys):
    flags = file_flags()
    states = all_states()
    flags |= {"folds": folds} if folds else {}
    folder = fit(*words(flags), "--model.l2", "[30,0.01,1]")
    plan = plan_of(llm=llama, **flags)
    training = results(folder)["training"]
    ids, _, logits = scores(folder)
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


def test_the_layer_can_be_chosen_with_one_penalty(fit, llama):
    flags = file_flags()
    states = all_states()
    plan = plan_of(llm=llama, **flags)
    best = chosen_by_hand(states, plan.split.train, plan.prompts, [1])
    assert load(fit(*words(flags), "--model.choose_layer=true")).training.best_layer == best.index(
        max(best)
    )


def test_two_ranks_make_the_same_choices_and_folds(fit, llama, tmp_path):
    flags = file_flags()
    asked = [*words(flags), "--data.folds=2", "--model.l2=[0.1,10]", "--model.standardize=true"]
    all_finished(start_ranks(llama, 2, *asked, "--data.memory_gb=1e-4"))
    two = load(tmp_path / "lightning_logs/version_0")
    one = load(fit(*asked))
    assert (two.training.l2, two.training.best_layer) == (one.training.l2, one.training.best_layer)
    assert scores(two.folder)[2] == pytest.approx(scores(one.folder)[2], abs=2e-3)
    assert two.selectivity == pytest.approx(one.selectivity, abs=1 / 240)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("--data.folds 1", "Pass 2 or more"),
        ("--data.repeats 1000000", "at most 1,000"),
        ("--data.folds 1000000", "cannot make 1000000 folds"),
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


def test_rows_without_their_weights_in_each_fold_are_not_trained_on(llama):
    plan = plan_of(llm=llama, folds=2, limit=20)
    fitting = Fitting(plan, probe_settings(None))
    rows = StateLoader(plan).train_batch()
    stack = fitting.new_stack(plan.source.n_layers, plan.source.width)
    with pytest.raises(ValueError, match="lack their weights"):
        fitting.start(rows, stack, fitting.new_optimizer(stack))
