import json
from dataclasses import replace
from itertools import count, permutations
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.reporting.study import difficulty, paper
from cd_lightning.reporting.study.collecting import collect
from cd_lightning.reporting.study.contrasts import contrasts, like_sized
from cd_lightning.reporting.study.naming import family_of, size_in
from cd_lightning.reporting.study.report import Report, write_report
from cd_lightning.reporting.study.run_tables import layers_at, table_3
from cd_lightning.reporting.study.table import Table
from cd_lightning.runs.anchors import Anchor, Concept, write_anchor
from cd_lightning.runs.files import to_json
from tests.reporting.examples import RESULT

NUMBERS = count()


def store(weights="w", **settings):
    prints = replace(RESULT.provenance.fingerprints, weights=weights)
    result = replace(
        RESULT,
        settings=replace(RESULT.settings, **{"llm": "a/m", **settings}),
        provenance=replace(RESULT.provenance, fingerprints=prints),
    )
    (folder := Path(f"logs/v{next(NUMBERS)}")).mkdir(parents=True)
    (folder / "results.json").write_bytes(to_json(result))
    return folder


def theirs(name, accuracy=(0.5, 0.9), **more):
    Path("logs").mkdir(exist_ok=True)
    Path(f"logs/{name}.json").write_text(json.dumps({"Acc": list(accuracy), **more}))


def names(field):
    return sorted(getattr(run, field) for run in collect(["logs"]).runs)


def test_other_weights_under_one_name_are_other_models():
    store("1", revision="aaa"), store("2", revision="bbb"), store("3", random_weights=True)
    store("4", llm="x/n"), store("5", llm="y/n"), store("6", llm="o"), store("6", llm="/copy/o")
    assert names("model") == [
        *("m (random weights)", "m (revision aaa)", "m (revision bbb)"),
        *("n (x/n)", "n (y/n)", "o", "o"),
    ]


def test_other_labels_of_one_file_are_other_datasets():
    store(dataset="/a/b/f.csv"), store(dataset="/a/b/f.csv", label_column="mood")
    assert names("dataset") == ["f.csv (label_column label)", "f.csv (label_column mood)"]


def test_the_usual_run_is_the_main_one_and_no_other_passes_for_it():
    store(noise=True), store(dtype="float16"), (usual := store()), store(dataset="b", noise=True)
    study = collect(["logs", usual])
    assert [run.title for run in study.main] == [
        "m, default (dtype float32) on cities",
        "m on b (noise)",
    ]
    assert [[run.variant for run in runs] for runs in study.ablations] == [
        ["default (dtype float32)", "default (dtype float16)", "noise"]
    ]


def test_repeats_are_named_by_their_folders_and_hidden_folders_are_passed_over():
    first = store()
    second = store()
    store().rename("logs/.default.partial")
    Path("logs/loop").symlink_to(".")
    assert names("variant") == sorted(f"default [{each.name}]" for each in (first, second))


def test_a_damaged_result_is_an_error_and_not_a_gap():
    store(), (store() / "results.json").write_text("{")
    with pytest.raises(InputError, match=r"results.json is not a result"):
        collect(["logs"])


def test_the_authors_files_are_named_by_their_file_names():
    theirs("common_Qwen-1.8B_32_non-noise_LR", F1=[0.4, 0.8], AUC=[float("nan"), 1])
    theirs("STSA_gemma-2b_8_noise_RF")
    Path("logs/other.json").write_text("[]")
    first, second = (study := collect(["logs"])).runs
    assert (first.dataset, first.model) == ("common_claim", "Qwen-1.8B (authors' code)")
    assert (first.n_parameters, first.points.jump.layer) == (1.8e9, 1)
    assert (second.dataset, second.variant) == ("stsa", "8-bit, noise, random forest")
    assert [row[3:5] + row[-2:-1] for row in table_3(study).rows[:3]] == [
        ["Accuracy", 0.5, 0.9],
        ["F1", 0.4, 0.8],
        ["AUC", None, 1.0],
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a_b", {"accuracy": []}, "has no accuracies"),
        ("a_b", {"accuracy": [50, 90]}, "Acc of layer 0 .* from 0 to 1"),
        ("a_b", {"accuracy": [0.5, None]}, "Acc of layer 1"),
        ("a_b", {"accuracy": [0.5, "0.6"]}, "Acc of layer 1"),
        ("a_b", {"F1": [0.5]}, "each of Acc's 2 layers"),
        ("mine", {}, "Name it DATASET_MODEL.json"),
    ],
)
def test_a_faulty_file_of_theirs_is_refused(name, content, message):
    theirs(name, **content)
    with pytest.raises(InputError, match=message):
        collect(["logs"])


def test_the_papers_models_pair_up_as_in_the_paper():
    sizes = {"gemma": (2, 7), "Llama": (7, 13), "Qwen": (0.5, 1.8, 4, 7, 14)}
    for family, own in sizes.items():
        for size in own:
            theirs(f"cities_{family}-{size}b", [0.5, 0.6 + size / 100])
    study = collect(["logs"])
    assert [run.model.split()[0] for run in like_sized(study.main)] == [
        "gemma-7b",
        "Llama-7b",
        "Qwen-7b",
    ]
    steps = [each.differences["peak"] for each in contrasts(study) if each.kind == "size"]
    assert [100 * each.difference for each in steps] == pytest.approx([5, 6, 1.3, 2.2, 3, 7])
    assert not any(each.interval for each in steps)


def test_the_pairs_of_many_like_sized_models_grow_no_faster_than_their_number():
    for number in range(40):
        theirs(f"cities_family{number}-7b")
    pairs = [(each.first.model, each.second.model) for each in contrasts(collect(["logs"]))]
    assert len(set(pairs)) == len(pairs) <= 3 * 40
    assert len({model for pair in pairs for model in pair}) == 40


def test_a_family_is_a_name_without_its_size():
    found = ["Llama-2-13b-chat-hf", "Qwen1.5-0.5B", "gpt2-xl", "gpt2", "SmolLM2-360M-Instruct"]
    assert list(map(family_of, found)) == ["Llama-2", "Qwen1.5", "gpt2", "gpt2", "SmolLM2"]
    assert list(map(size_in, found)) == [13e9, 0.5e9, None, None, 360e6]


def test_table_3_takes_the_nearest_layers():
    assert layers_at(30) == [0, 8, 15, 20, 25, 29]
    assert layers_at(18) == [0, 5, 9, 12, 15, 17]
    assert layers_at(1) == [0] * 6


@pytest.mark.parametrize("seed", range(3))
def test_the_rank_correlation_is_scipys_and_its_p_counts_all_orders(seed):
    x, y = np.random.RandomState(seed).randint(4, size=(2, 5))
    rho, p = difficulty.spearman(x, y)
    assert rho == pytest.approx(stats.spearmanr(x, y).statistic)
    others = [abs(stats.spearmanr(each, y).statistic) for each in permutations(x)]
    assert p == pytest.approx(np.mean(np.array(others) >= abs(rho) - 1e-9))
    assert difficulty.spearman(x, [1] * 5) == [None, None]


def test_anchors_meet_the_probes_and_the_paper_by_dataset():
    curves = {"cities": [0.5, 0.9, 0.9], "stsa": [0.5, 0.6, 0.8], "coinflip": [0.5, 0.5, 0.6]}
    for (name, curve), accuracy in zip(curves.items(), (0.5, 0.6, 0.7), strict=True):
        theirs(f"{name}_m", curve)
        for llm, rows, gain in (("a", 10, 0), ("a", 5, 0.2), ("b", 10, 0.1)):
            counts = (rows, 0, 1, [], accuracy + gain, [0, 1], 0.5, 0.8)
            notices = [Notice("one_answer", "")] if llm == "b" else []
            anchor = Anchor(llm, Concept(name), "", [], *counts, {}, notices)
            write_anchor(Path("logs", name, f"{llm}{rows}"), anchor, b"")
    study = collect(["logs"])
    assert len(study.notes) == 3
    assert difficulty.table_2(study).cells()[1] == ["cities", "0.550", "2", "0.920"]
    ours = ["cities", 0.5, 0.8, 10, 1, 0.6, 0.8, 10, 1]
    assert difficulty.table_5(study).rows[0] == [*ours, 0.7687, 0.9973, 0.9953]
    assert difficulty.correlations(study).caption.endswith(
        "datasets. b gives nearly always one answer on 3 of 3 datasets, so its ranking says little."
    )
    by_anchor = {row[0]: row[3:8:4] for row in difficulty.correlations(study).rows}
    assert by_anchor["a"] == pytest.approx([-1, 1])
    assert by_anchor[difficulty.PAPERS] == pytest.approx([1, -1])


def test_the_means_of_table_5_are_those_that_the_paper_prints():
    printed = [0.9204, 0.6487, 0.7126, 0.9116, 0.9380, 0.6597, 0.7631, 0.6969, 0.5920]
    assert [round(paper.mean_accuracy(name), 4) for name in paper.TABLE_5] == printed


def test_text_stays_text_in_each_kind_of_table():
    files = Table("t", "50%", ["a_b", "n"], [["=x|<b>y</b> & 50% \\z\n[1]", 0.12345]]).files()
    assert "\"'=x|" in files["t.csv"].decode()
    assert rb"| =x\|\<b\>y\</b\> \& 50% \\z\\n\[1\] | 0.123 |" in files["t.md"]
    assert (
        rb"/b\textgreater{} \& 50\% \textbackslash{}z\textbackslash{}n{[}1{]} & 0.123"
        in files["t.tex"]
    )


def test_a_report_replaces_an_earlier_one_and_nothing_else():
    (folder := Path("out")).mkdir()
    (folder / "mine.png").write_text("mine")
    write_report(folder, Report({"a": b"1", "b": b"1"}, [], []))
    write_report(folder, Report({"a": b"2"}, [], []))
    with pytest.raises(InputError, match=r"has mine.png, which no report wrote"):
        write_report(folder, Report({"a": b"3", "mine.png": b""}, [], []))
    assert {p.name: p.read_text() for p in folder.glob("[!.]*")} == {"a": "2", "mine.png": "mine"}
