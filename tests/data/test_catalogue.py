import json
import re
from collections import Counter
from dataclasses import replace

import pytest

from cd_lightning.config.errors import InputError
from cd_lightning.data.catalogue import CATALOGUE
from tests.run_folders import rows_of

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
    counts = Counter(row.label for row in rows_of(name, data_dir=paper_data))
    assert (counts[1], counts[0]) == COUNTS[name]


@pytest.mark.parametrize("name", COUNTS)
def test_each_template_is_the_papers(name, paper_data):
    paper = paper_data.parent.parent / "paper.txt"
    if not paper.exists():
        pytest.skip("needs the paper's text")
    appendix = re.sub(r"\s+", " ", paper.read_text().split("A.4 Examples of Each Dataset")[1])
    assert all(part.strip() in appendix for part in CATALOGUE[name].template.split("{text}"))


@pytest.mark.parametrize("name", ["cities", "counterfact"])
def test_a_true_statement_and_its_false_twin_share_a_group(name, paper_data):
    rows = rows_of(name, data_dir=paper_data)
    assert all(row.group in row.text for row in rows)
    true = Counter(row.group for row in rows if row.label == 1)
    false = Counter(row.group for row in rows if row.label == 0)
    assert true == false


def test_geography_says_one_true_and_one_false_thing_of_each_city():
    rows = rows_of("geography", group_column="city")
    assert len(rows) >= 600
    assert len({row.text for row in rows}) == len(rows)
    assert set(Counter((row.group, row.label) for row in rows).values()) == {1}
    assert {row.label for row in rows if row.text == "The city of Kyoto is in Japan."} == {1}


def test_in_geography_a_countrys_name_says_nothing_of_the_label():
    rows = rows_of("geography", group_column="country")
    true = Counter(row.group for row in rows if row.label == 1)
    false = Counter(row.group for row in rows if row.label == 0)
    assert true == false


def test_indirect_objects_twins_differ_only_in_who_gives():
    rows = rows_of("indirect_object")
    by_group = {}
    for row in rows:
        by_group.setdefault(row.group, []).append(row)
    assert len({row.texts for row in rows}) == len(rows) >= 200
    for one, other in by_group.values():
        assert one.label != other.label
        differing = [
            pair for pair in zip(one.texts, other.texts, strict=True) if pair[0] != pair[1]
        ]
        assert [set(pair) for pair in differing] == [set(one.texts[:2])]


def test_a_misspelt_dataset_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean strategyqa"):
        rows_of("StrategyQA")


def test_an_unknown_group_column_lists_the_columns():
    with pytest.raises(InputError, match=r'no column "town". It has: statement, label, city'):
        rows_of("geography", group_column="town")


def test_the_catalogues_columns_cannot_be_changed():
    with pytest.raises(InputError, match="label_column does not apply to geography"):
        rows_of("geography", label_column="country")


class TestImdbFile:
    """IMDb's file is the only one without a checksum, and users may save it by hand."""

    texts = ("one\x85line\u2028only", "NA", "007", *"abc", "a sixth no", "é ", *"def")
    labels = (0, 1, 0, 0, 0, 0, 0, 1.0, 1, 1, 1)

    @pytest.fixture
    def load(self, tmp_path, monkeypatch):
        monkeypatch.setitem(CATALOGUE, "imdb", replace(CATALOGUE["imdb"], per_label=5))

        def run(content):
            (tmp_path / "imdb.jsonl").write_bytes(content)
            return [(row.id, row.text, row.label) for row in rows_of("imdb", data_dir=tmp_path)]

        return run

    def test_the_first_rows_of_each_label_are_read_as_typed(self, load):
        rows = zip(self.texts, self.labels, strict=True)
        lines = (json.dumps({"text": text, "label": y}, ensure_ascii=False) for text, y in rows)
        expected = [(i, self.texts[i], self.labels[i]) for i in range(11) if i != 6]
        assert load("\n".join(lines).encode()) == expected

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            (b"", "is empty"),
            (b'[{"text": "a", "label": 0}]', "has 1 and 0 rows"),
            (b'{"text": "a", "label": -1}', 'Row 1 of .* "label" of 0 or 1'),
            (b'{"text": null, "label": 1}', 'Row 1 of .* needs a "text"'),
        ],
    )
    def test_a_faulty_file_is_refused(self, load, content, message):
        with pytest.raises(InputError, match=message):
            load(content)
