import json
import re
from collections import Counter
from dataclasses import replace

import pytest

from cd_lightning.base.errors import InputError
from cd_lightning.data.catalogue import CATALOGUE, find_dataset
from cd_lightning.data.loading import load_examples

COUNTS = {
    "cities": (748, 748),
    "common_claim": (3000, 3000),
    "counterfact": (2000, 2000),
    "stsa": (3610, 3310),
    "imdb": (1000, 1000),
    "sarcasm": (3000, 3000),
    "hateeval": (3000, 3000),
    "strategyqa": (1071, 1219),
    "coinflip": (253, 247),
}


@pytest.mark.parametrize("name", COUNTS)
def test_each_dataset_has_the_papers_label_counts(name, paper_data):
    dataset = CATALOGUE[name]
    counts = Counter(row.label for row in load_examples(dataset, paper_data, dataset.group_column))
    assert (counts[1], counts[0]) == COUNTS[name]


@pytest.mark.parametrize("name", COUNTS)
def test_each_template_is_the_papers(name, paper_data):
    paper = paper_data.parent.parent / "paper.txt"
    if not paper.exists():
        pytest.skip("needs the paper's text")
    appendix = re.sub(r"\s+", " ", paper.read_text().split("A.4 Examples of Each Dataset")[1])
    assert all(part.strip() in appendix for part in CATALOGUE[name].template.split("{text}"))


@pytest.mark.parametrize("name", ["cities", "counterfact"])
def test_twins_share_a_group(name, paper_data):
    dataset = CATALOGUE[name]
    rows = load_examples(dataset, paper_data, dataset.group_column)
    assert all(row.group in row.text for row in rows)
    assert Counter(row.group for row in rows if row.label) == Counter(
        row.group for row in rows if not row.label
    )


def test_geography_says_one_true_and_one_false_thing_of_each_city(tmp_path):
    rows = load_examples(CATALOGUE["geography"], tmp_path, "city")
    assert len(rows) >= 600
    assert len({row.text for row in rows}) == len(rows)
    assert set(Counter((row.group, row.label) for row in rows).values()) == {1}
    assert {row.label for row in rows if row.text == "The city of Kyoto is in Japan."} == {1}


def test_in_geography_a_countrys_name_says_nothing_of_the_label(tmp_path):
    rows = load_examples(CATALOGUE["geography"], tmp_path, "country")
    true, false = (Counter(row.group for row in rows if row.label == label) for label in (1, 0))
    assert true == false


def test_a_misspelt_dataset_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean strategyqa"):
        find_dataset("StrategyQA")


def test_an_unknown_group_column_lists_the_columns(tmp_path):
    with pytest.raises(InputError, match=r'no column "town". It has: statement, label, city'):
        load_examples(CATALOGUE["geography"], tmp_path, "town")


class TestImdbFile:
    """The one file without a checksum, which users may save by hand."""

    dataset = replace(CATALOGUE["imdb"], per_label=2)
    texts = ("one\x85line\u2028only", "NA", "007", "a third no", "é")
    labels = (0, 1, 0, 0, 1.0)

    def load(self, folder, content):
        (folder / "imdb.jsonl").write_bytes(content)
        return [(row.id, row.text, row.label) for row in load_examples(self.dataset, folder, None)]

    def lines(self, end="\n"):
        rows = zip(self.texts, self.labels, strict=True)
        return "".join(
            json.dumps({"text": text, "label": label}, ensure_ascii=False) + end
            for text, label in rows
        )

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
    @pytest.mark.parametrize("end", ["\n", "\r\n", "\n\n"])
    def test_the_first_rows_of_each_label_are_read_as_typed(self, tmp_path, encoding, end):
        expected = [(i, self.texts[i], self.labels[i]) for i in (0, 1, 2, 4)]
        assert self.load(tmp_path, self.lines(end).encode(encoding)) == expected

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            (b"", "has 0 and 0 rows"),
            (b'{"text": "a", "label": 0}\n{"text": "cut', "Line 2 of .* is not a JSON object"),
            (b'[{"text": "a", "label": 0}]', "Line 1 of .* is not a JSON object"),
            (b'{"text": "a", "label": -1}', 'Row 1 of .* "label" of 0 or 1'),
            (b'{"text": null, "label": 1}', 'Row 1 of .* needs a "text"'),
            ("{}".encode("utf-16"), "is not UTF-8"),
        ],
    )
    def test_a_faulty_file_is_refused(self, tmp_path, content, message):
        with pytest.raises(InputError, match=message):
            self.load(tmp_path, content)
