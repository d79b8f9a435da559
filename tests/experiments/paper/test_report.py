"""The anchors, the authors' files and the paper's tables in a report."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from cd_lightning.config.errors import InputError, Notice
from cd_lightning.experiments.paper import difficulty, published
from cd_lightning.experiments.paper.anchor.record import Anchor, write_anchor
from cd_lightning.experiments.paper.authors import size_in
from cd_lightning.experiments.paper.figures import like_sized
from cd_lightning.experiments.paper.report import layers_at, table_3
from cd_lightning.report.collecting import collect
from cd_lightning.report.contrasts import contrasts
from cd_lightning.report.study import Concept
from tests.report.test_collecting import theirs


def test_the_authors_files_are_named_by_their_file_names():
    theirs("common_Qwen-1.8B_32_non-noise_LR", F1=[0.4, 0.8], AUC=[float("nan"), 1])
    theirs("STSA_gemma-2b_8_noise_RF")
    Path("logs/other.json").write_text("[]")
    first, second = (study := collect(["logs"])).runs
    assert (first.dataset, first.model) == ("common_claim", "Qwen-1.8B (authors' code)")
    assert (first.n_parameters, first.points.jump.layer) == (1.8e9, 1)
    assert (second.dataset, second.variant) == ("stsa", "8-bit, noise, random forest")
    assert [row[3:5] + row[9:10] for row in table_3(study).rows[:3]] == [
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
    one_sided = "nearly always gives the same answer"
    assert difficulty.table_2(study).cells()[1] == ["cities", "0.550", "2", "0.920", one_sided]
    ours = ["cities", 0.5, 0.8, 10, 1, 0.6, 0.8, 10, 1]
    assert difficulty.table_5(study).rows[0] == [*ours, 0.7687, 0.9973, 0.9953, one_sided]
    assert difficulty.correlations(study).caption.endswith(
        "deepest. b gives nearly always one answer on 3 of 3 datasets, so its ranking says little."
    )
    by_anchor = {row[0]: row[3:8:4] for row in difficulty.correlations(study).rows}
    assert by_anchor["a"] == pytest.approx([-1, 1])
    assert by_anchor[difficulty.PAPERS] == pytest.approx([1, -1])


def test_the_means_of_table_5_are_those_that_the_paper_prints():
    printed = [0.9204, 0.6487, 0.7126, 0.9116, 0.9380, 0.6597, 0.7631, 0.6969, 0.5920]
    assert [round(published.mean_accuracy(name), 4) for name in published.TABLE_5] == printed


def test_a_models_size_is_read_from_its_name():
    found = ["Llama-2-13b-chat-hf", "Qwen1.5-0.5B", "gpt2-xl", "gpt2", "SmolLM2-360M-Instruct"]
    assert list(map(size_in, found)) == [13e9, 0.5e9, None, None, 360e6]
