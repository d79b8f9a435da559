"""The command line with one more dataset, `comparisons`, which can have any number of rows.

ROWS in the environment says how many. Each claims that one number is above another.
"""

import os
import random

from cd_lightning.cli import main
from cd_lightning.data.catalogue import CATALOGUE, Dataset
from cd_lightning.data.readers.records import from_records
from cd_lightning.data.table import Table


def table() -> Table:
    numbers = random.Random(0).sample(range(10**6), int(os.environ["ROWS"]))
    pairs = (divmod(number, 1000) for number in numbers)
    rows = [{"text": f"{a} > {b}", "label": int(a > b)} for a, b in pairs]
    return from_records(rows, "comparisons")


CATALOGUE["comparisons"] = Dataset("{text}?", table, "text", ("false", "true"))

if __name__ == "__main__":
    main()
