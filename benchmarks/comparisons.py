"""The command line with one more dataset, `comparisons`, which can have any number of rows.

ROWS in the environment says how many. Each claims that one number is above another.
"""

import os
import random
from pathlib import Path

from cd_lightning.cli import main
from cd_lightning.data.catalogue import CATALOGUE, Dataset


def records(_: Path) -> list[dict[str, str]]:
    numbers = random.Random(0).sample(range(10**6), int(os.environ["ROWS"]))
    pairs = (divmod(number, 1000) for number in numbers)
    return [{"text": f"{a} > {b}", "label": str(int(a > b))} for a, b in pairs]


CATALOGUE["comparisons"] = Dataset("{text}?", None, records, "text", ("false", "true"))

if __name__ == "__main__":
    main()
