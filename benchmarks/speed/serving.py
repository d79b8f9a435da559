"""A contender's process: takes arguments on its input, and answers with seconds and a result."""

import importlib
import os
import pickle
import sys
import time
import warnings


def serve(kind: str, name: str, device: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not mix with the answers.
    warnings.simplefilter("ignore")
    run = importlib.import_module(f"benchmarks.speed.{kind}").CONTENDERS[name](device)
    answer: object = None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        try:
            arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        started = time.perf_counter()
        result = run(*arguments)  # On the CPU, so a GPU has finished.
        answer = time.perf_counter() - started, result


if __name__ == "__main__":
    serve(*sys.argv[1:])
