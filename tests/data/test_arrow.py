"""The `datasets` features that Arrow stores encoded: ClassLabel and Json."""

import json

import datasets
import pytest

from tests.run_folders import loaded


def test_each_split_numbers_its_labels_in_its_own_way():
    def split(names):
        rows = [{"text": f"{names[n % 2]} {n}", "label": n % 2} for n in range(10)]
        rows.append({"text": "unlabelled", "label": -1})
        labels = datasets.ClassLabel(names=names)
        return datasets.Dataset.from_list(rows).cast_column("label", labels)

    parts = {"train": split(["dog", "cat"]), "test": split(["cat", "dog"])}
    datasets.DatasetDict(parts).save_to_disk("pets")
    found = loaded("pets")
    assert found.classes == ["dog", "cat"]
    assert len(found.rows) == 20
    assert all(row.text.startswith(found.classes[row.label]) for row in found.rows)


@pytest.mark.parametrize("name", ["folder", "a.parquet"])
def test_a_conversation_of_json_items_stays_a_conversation(name):
    chats = [[{"role": "user", "content": f"Row {n}"}] for n in range(10)]
    features = {"messages": datasets.List(datasets.Json()), "label": datasets.Value("int8")}
    rows = datasets.Dataset.from_dict(
        {"messages": chats, "label": [0, 1] * 5}, datasets.Features(features)
    )
    if name == "folder":
        rows.save_to_disk(name)
    else:
        rows.to_parquet(name)
    assert [json.loads(row.text) for row in loaded(name).rows] == chats
