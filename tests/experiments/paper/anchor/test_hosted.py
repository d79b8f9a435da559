import json
import logging
import sys
import threading
import time
from pathlib import Path

import pytest

from cd_lightning.cli import main
from cd_lightning.experiments.paper.anchor import hosted
from tests.run_folders import rows_of, table

KEY = "sk-made-up-0123456789"
JSON = {"Content-Type": "application/json"}
AT_ONCE = {"Retry-After-Ms": "1"}


def completion(text, end="stop"):
    choice = {
        "index": 0,
        "finish_reason": end,
        "message": {"role": "assistant", "content": text},
    }
    return 200, JSON, json.dumps({"choices": [choice]}).encode()


def failure(status, headers=AT_ONCE, **error):
    return status, JSON | headers, json.dumps({"error": error}).encode()


@pytest.fixture
def chat(server, monkeypatch):
    """A chat server that first sends the responses in `first`, and then the right answers.

    A None in `first` stands for a right answer. `asked` records every request.
    """
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    truth = {row.text: row.label for row in rows_of("geography")}

    def respond(path, headers, body):
        request = json.loads(body)
        server.asked.append((path, headers["Authorization"], request, time.monotonic()))
        response = server.first.pop(0) if server.first else None
        if response:
            return response
        text = request["messages"][0]["content"].split("False. ")[1].splitlines()[0]
        return completion(str(bool(truth[text])))

    server.asked = []
    server.first = []
    server.respond = respond
    return server


def anchor(chat, *flags):
    usual = [
        "--endpoint",
        f"{chat.url}/v1",
        "--data.llm",
        "mini",
        "--data.limit",
        20,
        "--workers",
        1,
    ]
    main(["anchor", *map(str, [*usual, *flags])])
    folder = max(Path("lightning_logs").iterdir())
    return json.loads((folder / "anchor.json").read_text()), folder


def everything_written():
    return b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file()).decode()


def test_answers_are_scored_and_a_rerun_pays_nothing(chat):
    found, _ = anchor(chat, "--workers", 4)
    assert (found["accuracy"], found["n_asked"], found["answer_counts"]) == (1, 20, [10, 10])
    assert found["interval"] == pytest.approx([20 / (20 + 1.96**2), 1], abs=1e-4)
    path, key, request, _ = chat.asked[0]
    assert (path, key) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert (request["model"], request["temperature"]) == ("mini", 0)
    assert anchor(chat)[0] == found | {"n_asked": 0}
    assert len(chat.asked) == 20
    assert anchor(chat, "--data.llm", "other")[0]["n_asked"] == 20
    assert anchor(chat, "--request", '{"seed": 1}')[0]["n_asked"] == 20
    assert chat.asked[-1][2].keys() == {"model", "messages", "seed"}


def test_unreadable_replies_are_counted_and_never_right(chat):
    replies = ["True or false, who knows", None, "=1+1"]
    chat.first = [*map(completion, replies), failure(400, code="content_filter")]
    found, folder = anchor(chat)
    assert (found["n_unreadable"], found["accuracy"]) == (4, 16 / 20)
    assert [each["code"] for each in found["warnings"]] == ["unreadable"]
    rows = table(folder / "answers.csv")
    assert [(row["answer"], row["reply"]) for row in rows[1:3]] == [("", ""), ("", "'=1+1")]


def test_a_rate_limit_is_waited_out_and_errors_are_retried(chat):
    chat.first = [failure(429, {"Retry-After": "1"}), failure(500), failure(503)]
    assert anchor(chat)[0]["accuracy"] == 1
    assert len(chat.asked) == 23
    assert chat.asked[1][3] - chat.asked[0][3] >= 1


def test_a_failed_run_keeps_what_it_has_paid_for(chat):
    chat.first = [None] * 5 + [failure(429)] * (hosted.RETRIES + 1)
    with pytest.raises(SystemExit, match=r"limited the rate.* kept"):
        anchor(chat)
    assert len(chat.asked) == 5 + hosted.RETRIES + 1
    (kept,) = Path("cache/answers").rglob("*.jsonl")
    kept.write_bytes(kept.read_bytes()[:-9])  # As if it was killed while writing.
    found, _ = anchor(chat)
    assert (found["n_asked"], found["accuracy"]) == (16, 1)
    assert anchor(chat)[0]["n_asked"] == 0


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (failure(401, message=f"Wrong key {KEY}"), "refused the key"),
        (failure(404, message=f"No model mini for {KEY}"), "HTTP 404.*No model mini"),
        ((200, {"Content-Type": "text/html"}, KEY.encode()), "no chat completion"),
        ((200, JSON, b'{"choices": []}'), "no chat completion"),
        ((200, JSON, b"{"), "no chat completion"),
    ],
)
def test_a_refusal_is_worded_and_the_key_shows_nowhere(chat, response, message, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    chat.first = [completion(f"Your key is {KEY}"), response]
    with pytest.raises(SystemExit, match=message) as stopped:
        anchor(chat)
    anchor(chat)
    shown = "".join([str(stopped.value), caplog.text, *capsys.readouterr(), everything_written()])
    assert "Your key is [key]" in shown
    assert KEY not in shown


def test_a_server_that_hangs_up_is_named(chat, monkeypatch):
    monkeypatch.setattr(hosted, "RETRIES", 0)
    chat.respond = lambda *_: None
    with pytest.raises(SystemExit, match="cannot be reached"):
        anchor(chat)


def test_no_reply_that_quotes_hateeval_is_stored(chat, paper_data):
    chat.respond = lambda _, __, body: completion(f"Yes. Quoting: {body.decode()}")
    found, _ = anchor(chat, "--datasets", "hateeval", "--data.data_dir", paper_data)
    assert found["answer_counts"] == [0, 20]
    assert "one_answer" in [each["code"] for each in found["warnings"]]
    assert "Quoting" not in everything_written()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--endpoint", f"http://me:{KEY}@127.0.0.1/v1"], "plain address"),
        (["--endpoint", f"http://127.0.0.1/v1?key={KEY}"], "plain address"),
        (["--endpoint", KEY], "plain address"),
        (["--request", json.dumps({"api_key": KEY})], "cannot set api_key"),
        (["--workers", 0], "--workers is 0"),
        (["--data.dtype", "float16"], "no hold on a hosted"),
        (["--datasets", "geography", "citys"], "Did you mean cities"),
        (["--runs", "nowhere"], "no folder or file nowhere"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_paid_for(chat, flags, message):
    with pytest.raises(SystemExit, match=message) as stopped:
        anchor(chat, *flags)
    assert KEY not in str(stopped.value)
    assert not chat.asked


def test_without_the_client_the_error_names_the_extra(chat, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(SystemExit, match="pip install openai"):
        anchor(chat)


def test_a_model_that_refuses_max_tokens_gets_the_newer_name(chat):
    chat.first = [failure(400, param="max_tokens", code="unsupported_parameter")]
    assert anchor(chat)[0]["accuracy"] == 1
    limits = [[name for name in request if "tokens" in name] for _, _, request, _ in chat.asked]
    assert limits == [["max_tokens"]] + [["max_completion_tokens"]] * 20


def test_a_reply_that_was_cut_off_is_not_taken_or_kept_as_whole(chat):
    chat.first = [completion(text, "length") for text in ("True", "", "False, since the")]
    found, folder = anchor(chat)
    assert [row["answer"] for row in table(folder / "answers.csv")[:3]] == ["", "", "0"]
    assert [each["code"] for each in found["warnings"]] == ["cut_off", "unreadable"]
    again, _ = anchor(chat)
    assert (again["n_asked"], again["accuracy"]) == (3, 1)


def test_a_model_that_only_ever_thinks_is_not_paid_for_every_row(chat):
    chat.first = [completion("", "length")] * 20
    with pytest.raises(SystemExit, match=r"cut off 8 replies.*max_completion_tokens"):
        anchor(chat)
    assert len(chat.asked) == 8


def test_a_long_pause_is_sat_out_and_one_of_hours_ends_the_run(chat, monkeypatch):
    waits = []
    usual = threading.Event.wait

    def wait(event, seconds=None):
        if seconds != 300:
            return usual(event, seconds)
        waits.append(seconds)
        return False

    monkeypatch.setattr(threading.Event, "wait", wait)
    chat.first = [failure(429, {"Retry-After": each}) for each in ("300", "7200")]
    with pytest.raises(SystemExit, match=r"pause of 2.0 hours"):
        anchor(chat)
    assert (waits, len(chat.asked)) == ([300], 2)
