"""Rows that hold several examples: words with their tags, and contrast pairs."""

import json
from pathlib import Path

import datasets
import pytest

from cd_lightning import InputError
from cd_lightning.data.readers import read_table
from cd_lightning.data.table import ReaderHints
from tests.run_folders import loaded

TREEBANK = """# text = I don't  know.
1 I I PRON _ Number=Sing 4 nsubj _ _
2-3 don't _ _ _ _ _ _ _ _
2 do do AUX _ _ 4 aux _ _
3 n't not PART _ _ 4 advmod _ _
4 know know VERB _ _ 0 root _ SpaceAfter=No
4.1 it it PRON _ _ _ _ _ _
5 . . PUNCT _ _ 4 punct _ _

1-2 del _ _ _ _ _ _ _ _
1 de de ADP _ _ 3 case _ _
2 el el DET _ _ 3 det _ _
3 río río NOUN _ Number=Sing 0 root _ SpaceAfter=No
4 ! ! _ _ _ 3 punct _ _
"""
SENTENCES = [{"tokens": ["The", name, "."], "tags": ["D", "N", "P"]} for name in "abcdef"]


def saved(rows):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "a.jsonl"


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
def test_a_treebanks_words_are_found_in_their_sentence(name):
    lines = (each if "#" in each else each.replace(" ", "\t") for each in TREEBANK.splitlines())
    Path(name).write_text("\r\n".join(lines))
    table = read_table(name, ReaderHints())
    texts = table.texts("text")
    assert sorted(set(texts)) == ["I don't  know.", "del río!"]
    spelled = [text[start:stop] for text, (start, stop) in zip(texts, table.words, strict=True)]
    assert spelled == ["I", "do", "n't", "know", ".", "del", "del", "río", "!"]
    assert table.texts("upos")[-3:] == table.texts("label")[-3:] == ["DET", "NOUN", ""]
    assert table.texts("feats.Number")[0] == "Sing"
    assert table.numbers[:3] == [2, 4, 5]


def test_each_word_is_a_row_of_its_sentences_group():
    found = loaded(saved([SENTENCES[0] | {"text": "The a."}, *SENTENCES[1:]]))
    assert found.classes == ["D", "N", "P"]
    assert found.settings.span == "word"
    assert [(row.word, row.label, row.group) for row in found.rows[1:4]] == [
        ("a", 1, "The a."),
        (".", 2, "The a."),
        ("The", 0, "The b ."),
    ]
    assert len({(row.word, row.control) for row in found.rows}) == 8  # One label for each type.


def test_a_datasets_numbered_tags_get_their_names():
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-LOC"]))
    rows = [{"tokens": ["in", name], "ner_tags": [0, 1], "pos_tags": [1, 0]} for name in "abcdef"]
    datasets.Dataset.from_list(rows).cast_column("ner_tags", tags).save_to_disk("saved")
    with pytest.raises(InputError, match="several labels for each word: ner_tags, pos_tags"):
        loaded("saved")
    found = loaded("saved", label_column="ner_tags")
    assert found.classes == ["O", "B-LOC"]
    assert [row.label for row in found.rows] == [0, 1] * 6


def test_a_sentence_with_too_few_tags_is_refused_and_one_with_a_label_stays_whole():
    with pytest.raises(InputError, match=r'Line 7 .* has 2 words, but 1 "tags"'):
        loaded(saved([*SENTENCES, {"tokens": ["a", "b"], "tags": ["N"]}]))
    whole = [row | {"text": f"row {n}", "label": n % 2} for n, row in enumerate(SENTENCES * 2)]
    assert len(loaded(saved(whole)).rows) == 12


@pytest.mark.parametrize(
    "names",
    [("sentence_good", "sentence_bad"), ("Chosen", "Rejected"), ("true_claim", "false_claim")],
)
def test_a_contrast_pair_is_two_rows_of_one_group(names):
    rows = [dict(zip(names, (f"{n} is", f"{n} are"), strict=True)) for n in range(6)]
    extra = {"word_good": "is", "word_bad": "are"} if "good" in names[0] else {}
    found = loaded(saved([row | extra for row in rows])).rows
    assert [(row.text, row.label) for row in found[:2]] == [("0 is", 1), ("0 are", 0)]
    assert len(found) == 12
    assert found[0].group == found[1].group != found[2].group
