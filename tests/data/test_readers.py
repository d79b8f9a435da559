"""A file as people save it gives the rows of a clean one, or a message that names the cause."""

import csv
import gzip
import json
import random
import re
import zipfile
from itertools import chain
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest

from cd_lightning.config.errors import InputError
from cd_lightning.data.readers import sheets
from tests.run_folders import loaded, rows_of
from tests.tables import LABELS, ROWS, TEXTS, write_csv

CELL_LIMIT = 1_000_000  # As docs/reference/data.md has it.
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS})
RECORDS = FRAME.to_dict("records")
FILLER = "".join(f"row {i},{i % 2}\n" for i in range(10))


def read(name, **flags):
    return [(row.text, row.label) for row in rows_of(str(name), **flags)]


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def left_out(name, **flags):
    found = loaded(name, **flags)
    return {each.reason: each.first for each in found.row_log.report(found.rows, 2).left_out}


def workbook(name, **by_title):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in by_title.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in chain.from_iterable(sheet.iter_rows()):
            if cell.data_type == "f":  # A text such as "=1+1" must not become a formula.
                cell.data_type = "s"
    book.save(name)
    return name


@pytest.mark.parametrize("seed", range(60))
def test_a_csv_file_gives_the_same_rows_however_it_is_saved(seed):
    pick = random.Random(seed).choice
    delimiter = pick(",;\t|")
    order = pick([1, -1])
    spelling = pick([("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("no", "yes"), ("neg", "pos")])
    title = pick([[], [["My survey"]], [["Exported", "by text", "today"], []], [["Text", ""]]])
    header = [pick(["text", "Text", " TEXT", "sentence"]), pick(["label", "Label ", "class"])]
    rows = [header[::order]]
    for text, label in ROWS:
        case = pick([str.lower, str.upper, str.title, lambda word: f" {word} "])
        rows.append([text, case(spelling[label])][::order])
        blank_rows = pick([[], [], [[]], [["", ""]]])
        rows += blank_rows
    rows = title + [row + pick([[], [""]]) for row in rows]
    quoting = pick([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    name = pick(["a.csv", "a.CSV", "a.tsv", "a.txt", "a"])
    write_csv(name, rows[0], rows[1:], delimiter=delimiter, quoting=quoting)
    text = Path(name).read_text().replace("\n", pick(["\n", "\r\n", "\r"]))
    encoding = pick(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
    assert read(saved(name, text.encode(encoding))) == ROWS


WRITERS = {
    "a.parquet": FRAME.to_parquet,
    "records.json": lambda name: FRAME.to_json(name, orient="records", indent=2),
    "columns.json": FRAME.to_json,
    "index.json": lambda name: FRAME.to_json(name, orient="index"),
    "split.json": lambda name: FRAME.to_json(name, orient="split"),
    "table.json": lambda name: FRAME.to_json(name, orient="table"),
    "lists.json": lambda name: saved(name, json.dumps(FRAME.to_dict("list"))),
    "wrapped.json": lambda name: saved(name, json.dumps({"name": "x", "examples": RECORDS})),
    "a.jsonl": lambda name: FRAME.to_json(name, orient="records", lines=True),
    "lines.json": lambda name: FRAME.to_json(name, orient="records", lines=True),
    "utf16.txt": lambda name: saved(name, json.dumps(RECORDS).encode("utf-16")),
    "index.csv": FRAME.to_csv,
    "sep.csv": lambda name: saved(name, "sep=;\n" + FRAME.to_csv(sep=";")),
    "a.xlsx": lambda name: workbook(
        name, s=[["Title"], [], [None, "Text", "Label "], *([None, *row] for row in ROWS)]
    ),
    "notes.xlsx": lambda name: workbook(name, notes=[["hi"]], rows=[list(FRAME), *ROWS], void=[]),
    "saved": lambda name: datasets.Dataset.from_pandas(FRAME).save_to_disk(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(name):
    WRITERS[name](name)
    assert read(name) == ROWS


def test_lines_of_a_label_and_a_text_are_read_as_rows():
    rows = [(text.replace("\n", "\x85"), label) for text, label in ROWS]
    for line in ("{1} {0}\n", "{1}\t{0}\r\n\n", "__label__{1} {0}\n"):
        assert read(saved("a.train", "".join(line.format(*row) for row in rows))) == rows


def test_a_label_that_is_a_columns_usual_name_is_no_header():
    lines = "".join(f"{['question', 'statement'][i % 2]}\trow {i}\n" for i in range(10))
    assert read(saved("a.txt", lines)) == [(f"row {i}", i % 2) for i in range(10)]


def test_a_file_may_have_thousands_of_other_columns():
    header = [*(f"embedding_{i}" for i in range(3000)), *FRAME]
    assert read(write_csv("a.csv", header, [(*[0.5] * 3000, *row) for row in ROWS])) == ROWS


def test_numbers_as_texts_stay_as_they_are_typed_or_shown():
    lines = "".join(f'{{"text": 1.{i}0, "label": {i % 2}}}\n' for i in range(10))
    assert read(saved("a.jsonl", lines))[0] == ("1.00", 0)
    book = openpyxl.load_workbook(workbook("a.xlsx", s=[list(FRAME), [7, 0], [2.0, 1], *ROWS]))
    book["s"]["A2"].number_format = "000"
    book.save("a.xlsx")
    assert read("a.xlsx")[:2] == [("007", 0), ("2", 1)]


def test_nested_fields_are_columns():
    rows = [{"in": {"body": text}, "out": {"y": label}} for text, label in ROWS]
    pd.DataFrame(rows).to_parquet("a.parquet")
    for name in ("a.parquet", saved("a.json", json.dumps(rows))):
        assert read(name, text_column="in.body", label_column="out.y") == ROWS


def test_spaces_around_a_text_are_dropped_only_where_they_are_accidents():
    rows = [(f" {text} ", label) for text, label in ROWS]
    assert read(write_csv("a.csv", list(FRAME), rows)) == ROWS
    assert "dropped in 12 rows" in loaded("a.csv").row_log.notes[0]
    assert read(saved("a.json", json.dumps([{"text": x, "label": y} for x, y in rows]))) == rows
    spaced = "label, text\n" + "".join(f'{i % 2}, "a, {i}"\n' for i in range(10))
    assert read(saved("b.csv", spaced))[0] == ("a, 0", 0)


@pytest.mark.parametrize("quotes", [('"Hi" he said', "x"), ('"opens', 'closes"')])
def test_a_tsv_file_without_quoting_keeps_its_quotes_and_rows(quotes):
    rows = [(text, i % 2) for i, text in enumerate([quotes[0], *"abcdefgh", quotes[1]])]
    assert read(saved("a.tsv", "text\tlabel\n" + "".join(f"{x}\t{y}\n" for x, y in rows))) == rows


def test_every_row_that_is_left_out_is_named():
    content = f"Title\ntext,label\n,1\nno label,\n\nerror,#N/A\ntext,label\n{FILLER}short\n\n"
    assert left_out(saved("a.csv", content)) == {
        "above the header": ["line 1"],
        "blank": ["line 5"],
        "the header again": ["line 7"],
        "without a text": ["line 3"],
        "without a label": ["line 4", "line 6", "line 18"],
    }
    (notice,) = loaded("a.csv").row_log.all_notices()
    assert notice.message.startswith("Left out 4 rows of a.csv: 1 without a text (line 3); 3 ")


FRENCH = "Hier, nous sommes allés à la boulangerie près de l’église, et c’était très bon."  # noqa: RUF001
RUSSIAN = "Вчера мы пошли в город и купили свежий хлеб."
SENTENCES = {
    "cp1250": "Včera jsme šli do města a koupili čerstvý chléb, máslo a žlutý sýr.",
    "iso8859_2": "Wczoraj poszliśmy do miasta i kupiliśmy świeży chleb, masło oraz żółty ser.",
    "cp1251": RUSSIAN,
    "koi8_r": RUSSIAN,
    "gbk": "昨天我们去城里买了新鲜的面包。",
    "shift_jis": "昨日は町へ行って、新しいパンを買いました。",
    "euc_jp": "昨日は町へ行って、新しいパンを買いました。",
    "cp1252": FRENCH,
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"], FRENCH),
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_files_encoding_is_detected_and_named_unless_it_is_unicode(encoding):
    rows = [(f"{SENTENCES[encoding]} {i}", i % 2) for i in range(10)]
    assert read(write_csv("a.csv", list(FRAME), rows, encoding)) == rows
    notices = loaded("a.csv").row_log.notices
    if encoding.startswith("utf"):
        assert not notices
        return
    (notice,) = notices
    named = re.search(r"read as (\S+),", notice.message)[1]
    assert read("a.csv", encoding=named) == rows
    assert not loaded("a.csv", encoding=named).row_log.notices


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_may_come_late(encoding):
    rows = [(f"{i} We went for a long walk." * 1000, i % 2) for i in range(10)] + [("A café", 1)]
    assert read(write_csv("a.csv", list(FRAME), rows, encoding)) == rows
    assert Path("a.csv").read_bytes().index(b"A caf") > 200_000


@pytest.mark.parametrize("word", ["café", "naïve", "señor", "£5"])
def test_a_single_accent_is_right_in_utf8_and_otherwise_shown_as_it_was_read(word):
    content = f"text,label\n{FILLER}{word},1\n"
    assert read(saved("a.csv", content))[-1] == (word, 1)
    found = loaded(saved("a.csv", content.encode("cp1252")))
    (notice,) = found.row_log.notices
    assert notice.code == "encoding"
    assert f"{max(found.rows[-1].text)}. If they are wrong, pass --data.encoding" in notice.message
    assert read("a.csv", encoding="cp1252")[-1] == (word, 1)


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[m" * 9, "+ZeVnLIqe- and +AOk-"])
def test_ascii_is_read_as_it_is(text):
    assert read(saved("a.csv", f"text,label\n{text},1\n{FILLER}"))[0] == (text, 1)


def test_a_stray_byte_in_utf8_is_never_read_in_silence():
    saved("a.csv", f"text,label\n{FILLER}“é”,1\n".encode() + b"\xe9,0")
    assert [notice.code for notice in loaded("a.csv").row_log.notices] == ["encoding"]
    with pytest.raises(InputError, match=r"Line 13 of a.csv is not valid utf-8.* --data.encoding"):
        read("a.csv", encoding="utf-8")


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(InputError, match=f'--data.encoding "{encoding}" is unknown'):
        read(saved("a.csv", f"text,label\n{FILLER}"), encoding=encoding)


def test_one_of_several_tables_must_be_chosen():
    workbook("a.xlsx", one=[list(FRAME), *ROWS[::-1]], two=[list(FRAME), *ROWS])
    saved("a.json", json.dumps({"one": RECORDS[::-1], "two": RECORDS}))
    for name in ("a.xlsx", "a.json"):
        with pytest.raises(InputError, match=r"several.*one, two"):
            read(name)
        assert read(name, subset="two") == ROWS
        with pytest.raises(InputError, match=r'"three".*one, two'):
            read(name, subset="three")


def test_a_datasets_splits_are_one_table_and_its_labels_keep_their_names():
    names = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["ham", "eggs"])
    )
    whole = datasets.Dataset.from_dict({"text": [*TEXTS, "x"], "label": [*LABELS, -1]}, names)
    parts = {
        "train": whole.select(range(8)),
        "validation": whole.select(range(8, 12)),
        "test": whole.select([12]),
    }
    datasets.DatasetDict(parts).save_to_disk("saved")
    assert read("saved") == ROWS
    assert loaded("saved").classes == ["ham", "eggs"]
    assert left_out("saved") == {"without a label": ["row 13"]}
    sides = [row.side for row in rows_of("saved", split_column="split")]
    assert sides == ["train"] * 8 + ["test"] * 4
    with pytest.raises(InputError, match="8 usable rows"):
        read("saved", subset="train")


NESTED = '{"a":' * 40 + "1" + "}" * 40
REFUSED = {
    "empty": ("a.csv", "\ufeff \n", "is empty"),
    "no bytes": ("a.csv", "", "is empty"),
    "header only": ("a.csv", "text,label\n", "has no rows"),
    "other names": ("a.csv", f"Satz,Note\n{FILLER}", 'no column "text". It has: Satz, Note'),
    "unquoted comma": ("a.csv", f"text,label\n{FILLER}a, b,1\n", "Line 12 .* 3 cells.* quotes"),
    "open quote": ("a.csv", f'text,label\n"open,1\n{FILLER}', "quote in line 2"),
    "stray quotes": ("a.csv", f'text,label\n{FILLER}"a,1\nb,0\nc",1\n', "quote in line 12"),
    "a column twice": ("a.csv", f"text,label,label\n{FILLER}", '2 columns "label"'),
    "two texts": ("a.csv", f"review,label,comment\n{FILLER}", "review, comment.* --data.text_col"),
    "cut UTF-16": ("a.csv", "text,label\né,1".encode("utf-16")[:-1], "Line 2 .* --data.encoding"),
    "huge cell": ("a.csv", f"text,label\n{'x' * (CELL_LIMIT + 1)},1", "line 2 .* 1,000,000"),
    "huge string": ("a.json", json.dumps([{"text": "x" * (CELL_LIMIT + 1), "y": 1}]), "1,000,000"),
    "deep objects": ("a.json", f"[{NESTED}]", "more than 32 levels"),
    "deep lists": ("a.json", "[" * 10**6, "more than 32 levels"),
    "cut JSON": ("a.jsonl", '{"text": "a", "label": 0}\n{"text": "cut', "JSON in line 2"),
    "a key twice": ("a.jsonl", '{"text": "a", "label": 0, "label": 1}', '"label" twice'),
    "lists as rows": ("a.json", '[["a", 0]]', "Row 1 .* not an object"),
    "a number": ("a.json", "7", "holds no rows"),
    "a list as text": ("a.json", '[{"text": ["a"], "label": 0}]', "row 1 .* holds a list"),
    "a surrogate": ("a.json", r'[{"text": "\ud83d", "label": 0}]', "row 1 .* lone surrogate"),
    "uneven columns": ("a.json", '{"text": ["a", "b"], "label": [1]}', "text 2, label 1"),
    "gzip": ("a.csv.gz", gzip.compress(b"text,label"), "is compressed"),
    "xls": ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as xlsx"),
    "cut xlsx": ("a.xlsx", b"PK\x03\x04abc", "not an xlsx workbook"),
    "cut Parquet": ("a.parquet", b"PAR1abc", "not a whole Parquet file"),
    "binary": ("a.npy", b"NUMPY\x01\x00v\x00", "NUL"),
    "web page": ("a.csv", "<!DOCTYPE html>", "web page"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_faulty_file_is_refused_in_a_few_lines(case):
    name, content, message = REFUSED[case]
    limit = csv.field_size_limit()
    with pytest.raises(InputError, match=message) as error:
        read(saved(name, content))
    assert len(str(error.value)) < 400
    assert csv.field_size_limit() == limit


def test_a_cell_at_the_limit_is_read():
    file = saved("a.csv", f"text,label\n{'x' * CELL_LIMIT},1\n{FILLER}")
    text, _ = read(file)[0]
    assert len(text) == 10**6


def test_a_workbook_is_refused_before_it_is_unpacked(monkeypatch):
    with zipfile.ZipFile(workbook("a.xlsx", s=[list(FRAME), *ROWS]), "a") as archive:
        archive.writestr("xl/more.xml", " " * 10**6, zipfile.ZIP_DEFLATED)
    monkeypatch.setattr(sheets, "UNPACKED_LIMIT", 10**6)
    with pytest.raises(InputError, match=r"unpacks to 1(\.0\d)? MB"):
        read("a.xlsx")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data/reviews.csv", "There is no file /.*/data/reviews.csv"),
        ("reviews", "no dataset or file"),
        ("file:///reviews.csv", "takes no address"),
        (".", "holds no dataset"),
    ],
)
def test_a_dataset_that_is_not_there_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        read(name)


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("neg_cities.csv", [748, 748]),
        ("companies_true_false.csv", [600, 600]),
        ("cities_de.csv", [25, 25]),
        ("TREC.train.all", [1162, 1250, 86, 1223, 835, 896]),
    ],
)
def test_public_files_are_read_as_they_are(file, counts, extra_data):
    found = loaded(extra_data / file)
    reading = found.row_log.report(found.rows, len(found.classes))
    assert (reading.class_counts, reading.left_out) == (counts, [])
