"""When a response is right, wrong or unclear. The expected grades are those a reader would give."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from cd_lightning import InputError, grade
from cd_lightning.experiments.own_answers.grading import Grader

WORDS = {
    True: [
        ("It is PARIS, of course.", "Paris"),
        ("France's capital", "france"),
        ("the U.S.A.", "USA"),
        ("USA", "U.S.A."),
        ("Jean Paul Sartre", "Jean-Paul Sartre"),
        ("Netherlands", "the Netherlands"),
        ("a tale of two cities", "A Tale of Two Cities"),
        ("STRASSE", "Straße"),
        ("Sa\u0303o Paulo", "São Paulo"),
        ("Sao Paulo", "São Paulo"),
        ("Łódź", "Lodz"),
        ("Tromso", "Tromsø"),
        ("It is 12.", "12"),
        ("12.0", "12"),
        ("$1,200", "1200"),
        ("−5 degrees", "-5"),
        ("from 1990-1995", "1995"),
        ("on 12/05/1990", "1990"),
        ("(B) Paris", "B"),
        ("C++.", "c++"),
        ("首都是北京。", "北京"),
        ("答案是12个", "12"),
        ("\uff11\uff12", "12"),
        ("東京タワーです", "東京"),
        ("เมืองหลวงคือกรุงเทพครับ", "กรุงเทพ"),
        ("서울입니다", "서울"),
        ("यह दिल्ली है", "दिल्ली"),
        ("3 < 4", "<"),
        ("Rome is larger, but the answer is **Paris**.", "Paris"),
        ("The answer is Mt. Everest.", "Everest"),
        ("Answer: J. K. Rowling", "Rowling"),
        ("The answer is Yahoo! Japan.", "Yahoo! Japan"),
        ("Paris. I hope that this answer is helpful.", "Paris"),
        ("Paris\n#### Why\nIt is the seat of government.", "Paris"),
        (r"So \boxed{\text{New York}}", "New York"),
    ],
    False: [
        ("120", "12"),
        ("12.5", "12"),
        ("12.5", "5"),
        ("12,000", "12"),
        ("12,5", "12"),
        ("1/2", "2"),
        ("1-2", "12"),
        ("-12", "12"),
        ("12", "-12"),
        ("-$12", "12"),
        ("100", "1"),
        ("答案是120个", "12"),
        ("Nigeria", "Niger"),
        ("no table", "notable"),
        ("York, New", "New York"),
        ("a dog", "A"),
        ("I'd say", "d"),
        ("the U.S.A.", "A"),
        ("C#", "C"),
        ("दिल्ली", "दिल"),
        ("", "Paris"),
        ("Paris", "<"),
        ("It may be Paris or Rome. The answer is Rome.", "Paris"),
        ("Final answer: Rome. Paris is too far north.", "Paris"),
        ("Paris is near. <answer>Rome</answer> Not Paris.", "Paris"),
    ],
}
MATH = {
    True: [
        ("18", "18"),
        (" 18.0", "18"),
        ("$18.00", "18"),
        (r"\$18", "18"),
        ("**18**", "18"),
        ("1,200", "1200"),
        ("It costs $1,200.", "1,200"),
        ("42{,}000", "42000"),
        ("about .50", "0.5"),
        ("−5 degrees", "-5"),
        ("She lost -$12", "-12"),
        ("50%", "50"),
        ("18 km", "18"),
        ("She has some left (18).", "18"),
        ("答案是12个", "12"),
        ("一共有12个", "12"),
        ("3 + 4 = 7", "7"),
        ("3 + 4 = 7\n7 * 2 = 14", "14"),
        ("x = 5", "5"),
        ("It was on 1969-07-20.", "1969-07-20"),
        ("He scored 4 + 5 = <<4+5=9>>9 points in the 40 minutes.", "9"),
        ("60 - 40 = 20\nSo Wendi needs 20 cups for her 15 hens.", "20"),
        ("10 + 5 = 15 and twice that is 30.", "30"),
        ("So the share = 3/4 of it.", "0.75"),
        (r"$\frac{672}{10^7}=\boxed{.0000672}.$", "0.0000672"),
        (r"They are $\boxed{2}$ and $\boxed{3}$.", "2, 3"),
        ("It is an even function.", "even"),
        ("She makes 9 * 2 = $<<9*2=18>>18 a day\nA: 18", "16 - 7 = 9\n#### 18"),
        ("#### 18\nThat took 2 steps.", "18"),
        ("The answer is 18 dollars for 9 eggs.", "18"),
        ("The answer is $18, as 9 eggs cost $2 each.", "18"),
        ("Answer: 14\nExplanation: 3 + 4 = 7", "14"),
        ("Answer: 3 + 4 = 7 apples.\nTwice that is 14.", "14"),
        ("To answer this, take 3 + 4. Twice that is 14.", "14"),
        ("#### Step 1\nTake 3.\n#### Step 2\nIt is 14.", "14"),
        ("The answer is 7. No, wait. The answer is 14.", "14"),
        ("**Final Answer**\n14\nIn 2 steps.", "14"),
        (r"So \boxed{\dfrac{4}{7}}", r"\frac{4}{7}"),
        (r"The answer is $\frac{1}{2}$ cup.", "0.5"),
        (r"\frac12", "1/2"),
        ("x^{2}", "x^2"),
        (r"\boxed{6 + y}", r"We add, and get $\boxed{y+6}$."),
        ("The answer is 3 and 2.", "2, 3"),
        (r"\[ x = 2\sqrt{2} \]", r"$\sqrt{8}$"),
    ],
    False: [
        ("", "18"),
        ("I do not know.", "18"),
        ("No one knows.", "1"),
        ("180", "18"),
        ("-18", "18"),
        ("18.5", "18"),
        ("10 + 5 = 15, and twice that is 30. The answer is 30.", "15"),
        ("10 + 5 = 15, and twice that is 30.", "15"),
        ("3 + 1 = 5", "3"),
        ("1939-1943", "1914-1918"),
        ("The answer is 5:15.", "10:30"),
        ("He scored 4 + 5 = 9 points in the 40 minutes.", "40"),
        ("The answer is 9 eggs, for 18 dollars.", "18"),
        ("The answer is 2 or 3.", "2"),
        ("It is 2.", "Add 2 and then take 1.\n#### 20"),
        (r"7\sqrt{3}", "7"),
        (r"The answer is 7\sqrt{3}.", "7"),
        (r"\frac{3}{5}", "5"),
        (r"\boxed{y-6}", "y+6"),
        (r"\boxed{-\frac{2}{9}}", r"\frac{2}{9}"),
        (r"\boxed{[3, 8)}", "(3, 8]"),
        ("2^{11}", "11"),
    ],
    None: [("In 1969, on 20 July", "1969"), ("There are twelve.", "12")],
}
UNCLEAR = "?"
# By response, the option that it chooses.
LETTERS = {
    "B": "B",
    "(b)": "B",
    "**B**": "B",
    "B. A crate": "B",
    "B) library\nThe bank, as in A, has none.": "B",
    "A crate can be heavy. The answer is C.": "C",
    "A crate can be heavy, so C.": "C",
    "It is not C. The answer is A.": "A",
    "The answer is B, not A.": "B",
    "The answer is B because A is too small.": "B",
    "The answer is B. A is too small.": "B",
    "The correct option is (D).": "D",
    "The answer to this question is:\n\nC": "C",
    "Between A and B, I choose A.": "A",
    "I think A is best.": "A",
    "A is correct.": "A",
    r"\boxed{\text{D}}": "D",
    '{"answer": "C"}': "C",
    "B looks good. The answer is E.": None,
    "I do not know.": None,
    "A good question.": None,
    "": None,
    "A or B": UNCLEAR,
    "A, B and C": UNCLEAR,
    "A. Paris\nB. Rome": UNCLEAR,
    "A is too small, and C fits.": UNCLEAR,
    "The answer is A or B.": UNCLEAR,
    "It is not C.": UNCLEAR,
    "It can't be C.": UNCLEAR,
    "C is wrong.": UNCLEAR,
    "The answer is not C.": UNCLEAR,
    "B looks good. The answer is hard to tell.": UNCLEAR,
}
YES_AND_NO = {
    "Yes, it is.": "yes",
    "True": "yes",
    "No doubt true": "yes",
    "Yes, there is no fee.": "yes",
    "No, not yes.": "no",
    "No it is not.": "no",
    "No, that is not true.": "no",
    "It is false.": "no",
    "Some say yes. The answer is no.": "no",
    "Maybe": None,
    "There is no way to tell.": None,
    "Yes and no.": UNCLEAR,
    "It is not true.": UNCLEAR,
}
REASONING = [
    "<think>{}</think>{}",
    "{}</think>\n\n{}",  # The prompt has opened it.
    "<thought>{}</thought>{}",
    "<seed:think>{}</seed:think>{}",
    "[THINK]{}[/THINK]{}",
    "◁think▷{}◁/think▷{}",
    "<|channel>thought\n{}<channel|>{}",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
    "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>{}<|END_RESPONSE|>",
    "<|begin_of_thought|>{}<|end_of_thought|><|begin_of_solution|>{}<|end_of_solution|>",
    "Here is my thought process: {} Here is my response: {}",
    "<|ponder|>{}<|reply|>{}",
]


@pytest.mark.parametrize(("grader", "cases"), [("words", WORDS), ("math", MATH)])
def test_words_and_numbers_get_a_reader_s_grades(grader, cases):
    expected = {pair: wanted for wanted, pairs in cases.items() for pair in pairs}
    responses, references = zip(*expected, strict=True)
    aliases = [["Atlantis" if grader == "words" else "777", each] for each in references]
    assert dict(zip(expected, grade(responses, aliases, grader=grader), strict=True)) == expected


@pytest.mark.parametrize(
    ("options", "cases"),
    [
        ({letter: letter for letter in "ABCD"}, LETTERS),
        ({letter.lower(): letter for letter in "ABCD"}, LETTERS),
        ({"yes": "yes", "no": "no"}, YES_AND_NO),
        ({"True": "yes", "False": "no"}, YES_AND_NO),
        (
            {name: name for name in ("toxic", "not toxic", "no idea")},
            {"Not toxic.": "not toxic", "It is toxic": "toxic", "No idea": "no idea"},
        ),
    ],
)
def test_of_a_few_options_the_stated_or_the_only_named_one_counts(options, cases):
    found = {response: grade([response] * len(options), list(options)) for response in cases}
    assert found == {
        response: [None if chosen == UNCLEAR else chosen == each for each in options.values()]
        for response, chosen in cases.items()
    }


@pytest.mark.parametrize("form", ["\n{}. {}", " ({}) {}"])
def test_an_option_s_text_stands_for_its_letter_where_the_prompt_lists_it(form):
    options = ["bank", "public library", "mall"]
    prompt = "Where are books?" + "".join(map(form.format, "ABC", options))
    said = "A bank has none. The answer is the public library."
    assert grade([said] * 3, list("ABC"), prompts=[prompt] * 3) == [False, True, False]


@pytest.mark.parametrize("form", REASONING)
def test_only_what_follows_the_reasoning_is_graded(form):
    for grader, right, wrong in [
        ("words", "Paris", "Rome"),
        ("math", "7", "9"),
        ("options", *"AB"),
    ]:
        thoughts = [f"The answer is {each}." for each in (wrong, right)]
        responses = list(map(form.format, thoughts, [right, wrong]))
        assert grade(responses, [right, right], grader=grader) == [True, False]


@pytest.mark.parametrize("form", [each for each in REASONING[:-1] if each[0] != "{"])
def test_reasoning_that_never_ends_is_wrong(form):
    assert grade([form.partition("{}")[0] + "Paris"], ["Paris"], grader="words") == [False]


def test_a_response_that_repeats_its_question_is_graded_by_what_follows():
    prompt = "Q: Oslo is colder than Rome. Which is warmer?\nSan Luis Potosi\nA:"
    cases = {
        ("You say that Oslo is colder than Rome. I pick Oslo.", "Rome"): False,
        ("Oslo is colder than Rome, so Oslo.", "Rome"): False,
        ("Oslo is colder than Rome, so Rome.", "Rome"): True,
        ("Oslo is colder than Rome.", "Rome"): True,
        ("Oslo is colder than Rome in May", "colder than Rome in May"): True,
        ("San Luis Potosi is warmer.", "San Luis Potosí"): True,
    }
    responses, references = zip(*cases, strict=True)
    found = grade(responses, references, prompts=[prompt] * len(cases), grader="words")
    assert found == list(cases.values())


def test_a_reference_that_turns_up_in_some_step_makes_no_solution_right():
    draw = random.Random(0)
    endings = ["\nA: {}", "\n#### {}", " So the answer is ${}.", r" Thus \boxed{{{}}}", " It is {}"]
    solutions = []
    for _ in range(60):
        steps = draw.sample(range(2, 3000), 4)
        work = " ".join(f"Then {each - 1} + 1 = {each:,} boxes." for each in steps)
        solutions.append((work + draw.choice(endings).format(steps[-1]), steps))
    references = [draw.choice(steps) for _, steps in solutions]
    expected = [steps[-1] == each for (_, steps), each in zip(solutions, references, strict=True)]
    assert grade([text for text, _ in solutions], references) == expected


@pytest.mark.parametrize(
    ("references", "name"),
    [
        (["1", "2", "3"] * 5, "math"),
        ([f"Add them.\n#### {at}" for at in range(20)], "math"),
        ([rf"\frac{{{at}}}{{2xy}}" for at in range(18)] + ["Evelyn", "even"], "math"),
        ([*map(str, range(17)), "Evelyn", "even", "odd"], "words"),
        ([f"{at} BC" for at in range(20)], "words"),
        ([f"{at} July 1969" for at in range(20)], "words"),
        ([f"{at}年" for at in range(20)], "words"),
        (list("ABCDEFGHIJKL"), "options"),
        (["yes", "Yes.", "NO"], "options"),
        (list("ABCDEFGHIJKLM"), "words"),
    ],
)
def test_the_references_choose_the_grader(references, name):
    assert Grader([[each] for each in references]).name == name


def test_grade_takes_a_notebook_s_columns_and_gives_none_for_a_missing_reference():
    assert grade(pd.Series(["5", "6", None, "8"]), np.array([5, 5, 7, np.nan])) == [
        *(True, False, False, None)
    ]
    assert grade(["Rome"], ["Roma; Rome"], reference_separator=";") == [True]
    assert grade([], []) == []


def test_formulas_are_graded_in_a_thread_too():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(grade, ["0.5", "2"], ["1/2", "1/2"]).result() == [True, False]


@pytest.mark.parametrize(
    ("responses", "references", "options", "message"),
    [
        ("Rome", "Rome", {}, "Pass a list"),
        (["a"], ["a", "b"], {}, "differ in length"),
        (["a"], ["a"], {"grader": "exact"}, "auto, math, options, words"),
        (["a"], ["a; b"], {}, "reference_separator"),
        (["a"] * 200, list(range(200)), {"grader": "options"}, "there are over 100"),
    ],
)
def test_what_cannot_be_graded_is_refused(responses, references, options, message):
    with pytest.raises(InputError, match=message):
        grade(responses, references, **options)
