"""A word on each line, and a blank line after each sentence."""

from pathlib import Path

import pytest

from cd_lightning import InputError
from tests.run_folders import loaded

SENTENCES = [
    [("Ann", "B-PER"), ("met", "O"), (name, "B-PER"), (",", "O"), ("#fun", "O"), ('"', "O")]
    for name in ("Bob", "Eve", "Jo", "Li", "Al", "Ed")
]
EXPECTED = [
    (" ".join(word for word, _ in sentence), word, tag)
    for sentence in SENTENCES
    for word, tag in sentence
]


def written(name, line, head="", between="\n\n"):
    blocks = (
        "\n".join(line.format(word, tag, at) for at, (word, tag) in enumerate(sentence, 1))
        for sentence in SENTENCES
    )
    Path(name).write_text(head + between.join(blocks) + "\n")
    return name


@pytest.mark.parametrize(
    ("name", "line", "layout", "label"),
    [
        ("a.txt", "{0}\t{1}", {}, None),
        ("a.conll", "{0}\t{1}", {"between": "\n\t\n"}, None),
        ("a.tsv", "{0}\t{1}", {"head": "token\ttag\n"}, None),
        ("a.bio", "{1}\t{0}", {"between": "\n\n\n"}, None),
        ("eng.train", "{0} NN I-NP {1}", {"head": "-DOCSTART- -X- -X- O\n\n"}, "4"),
        ("a.iob2", "{2}\t{0}\t{1}\t-", {"between": "\n\n# sent_id = 7\n"}, "3"),
    ],
)
def test_each_word_is_read_in_its_sentence(name, line, layout, label):
    found = loaded(written(name, line, **layout), label_column=label)
    assert [(row.text, row.word, found.classes[row.label]) for row in found.rows] == EXPECTED
    assert len({row.group for row in found.rows}) == len(SENTENCES)


def test_of_several_tags_one_must_be_named():
    with pytest.raises(InputError, match=r"--data\.label_column"):
        loaded(written("a.txt", "{0} NN I-NP {1}"))


def test_a_line_without_its_tag_is_refused():
    file = Path(written("a.txt", "{0} {1}"))
    file.write_text(file.read_text().replace("Eve B-PER", "Eve"))
    with pytest.raises(InputError, match=r"Line 10 of a\.txt has 1 column"):
        loaded("a.txt")


def test_a_list_of_labelled_words_with_blank_rows_has_no_sentences():
    lines = []
    for at in range(40):
        lines.append(f"word{at}\t{at % 2}")
        if at % 5 == 4:
            lines.append("")
    Path("a.tsv").write_text("\n".join(["text\tlabel", *lines]))
    assert [row.text for row in loaded("a.tsv").rows] == [f"word{at}" for at in range(40)]


def treebank(between, first=1):
    blocks = (
        "\n".join(
            f"{at}\t{word}\t_\t{tag}\t_\t_\t0\tdep\t_\t_"
            for at, (word, tag) in enumerate(sentence, first)
        )
        for sentence in SENTENCES
    )
    Path("a.conllu").write_text(between.join(blocks))
    return "a.conllu"


@pytest.mark.parametrize("between", ["\n", "\n# sent_id = 2\n"])
def test_a_treebank_without_blank_lines_gives_the_same_sentences(between):
    found = loaded(treebank(between))
    assert [(row.text, row.word, found.classes[row.label]) for row in found.rows] == EXPECTED


def test_a_word_numbered_0_is_refused():
    with pytest.raises(InputError, match=r"line 1 of a\.conllu has the number 0, where 1 is due"):
        loaded(treebank("\n\n", first=0))


def test_sentences_may_be_as_long_as_documents():
    sentence = "".join(f"word{at % 50}\t{at % 2}\n" for at in range(2500))
    Path("a.conll").write_text("\n".join(f"first{at}\t0\n{sentence}" for at in range(6)))
    assert len(loaded("a.conll").rows) == 6 * 2501
