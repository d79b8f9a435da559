import pytest

from cd_lightning.config.errors import InputError
from cd_lightning.data.template import parse_template
from cd_lightning.experiments.paper.anchor.local import answer_tokens
from cd_lightning.experiments.paper.anchor.question import Question, question_for
from tests import tiny
from tests.run_folders import loaded
from tests.tables import write_csv

READ = {
    1: ["Yes", " yes.", "**YES**", '"Yes"', "Answer: Yes", "The answer is: yes!", "Yes, it is so.",
        "<think>No. Or?</think>\nYes", "Yes - no doubt", "Yes\n\nThere is no other way."],
    0: ["No", "No.", "no (I think)", "**Answer:** No"],
    None: ["", "Maybe", "No doubt it is", "Yes or no?", "Yes/No", "Not sure", "Yesterday", "Yes?",
           "Yes. No.", "Yes, no", "I would say yes", "<think>Yes.", "No-one knows", "No.1 is"],
}  # fmt: skip


@pytest.mark.parametrize(("label", "reply"), [(k, each) for k in READ for each in READ[k]])
def test_a_reply_is_read_only_if_it_is_clear(label, reply):
    assert Question(parse_template("{text}"), ["No", "Yes"]).read(reply) == label


def test_answers_may_contain_each_other():
    question = Question(parse_template("{text}"), ["not ok", "ok", "1.5", "-1", "1"])
    assert list(map(question.read, ["Not ok.", "OK", "1.5", "-1", "1."])) == [0, 1, 2, 3, 4]


def test_the_answers_follow_their_labels_whichever_is_positive():
    for positive, answers in ((None, ["False", "True"]), ("false", ["True", "False"])):
        question = question_for(loaded("geography", positive_label=positive), None)
        assert question.answers == answers
        assert question.template.render(["X."]).endswith(
            f"X.\nAnswer with one word: {answers[1]} or {answers[0]}."
        )
    rows = loaded(write_csv("a.csv", ["text", "label"], [(n, "abc"[n % 3]) for n in range(30)]))
    assert question_for(rows, ["c=Cat", "a=Ant"]).template.parts[-1].endswith(": Ant, b or Cat.")
    with pytest.raises(InputError, match="LABEL=WORD, for any of: a, b, c"):
        question_for(rows, ["Cat"])
    with pytest.raises(InputError, match="cannot be told apart"):
        question_for(rows, ["a=B"])


def test_the_papers_datasets_have_the_answers_that_their_prompts_ask_for(paper_data):
    for name, answers in {"sarcasm": ["No", "Yes"], "stsa": ["Negative", "Positive"]}.items():
        assert question_for(loaded(name, data_dir=paper_data), None).answers == answers


def test_answers_that_begin_alike_are_refused():
    with pytest.raises(InputError, match="token of their own"):
        answer_tokens(tiny.tokenizer(), ["qa", "qb"])
