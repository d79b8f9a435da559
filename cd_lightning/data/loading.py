"""From a catalogue entry to its labelled rows."""

from collections import Counter
from pathlib import Path

from cd_lightning.base.errors import InputError
from cd_lightning.data import geography
from cd_lightning.data.catalogue import Dataset
from cd_lightning.data.download import obtain
from cd_lightning.data.examples import Example

_CURE = "Mend the file, or remove it to have it downloaded again."


def load_examples(dataset: Dataset, data_dir: Path, group_column: str | None) -> list[Example]:
    """The rows that the paper uses, in the file's order."""
    path = obtain(dataset.download, data_dir) if dataset.download else geography.TABLE
    examples = []
    counts: Counter[int] = Counter()
    for index, record in enumerate(dataset.read(path)):
        text, spelling = record.get(dataset.text_column), record.get(dataset.label_column)
        if dataset.dropped_label is not None and spelling == dataset.dropped_label:
            continue
        if not text or spelling not in dataset.label_values:
            raise InputError(
                f'Row {index + 1} of {path} needs a "{dataset.text_column}", and a '
                f'"{dataset.label_column}" of {" or ".join(dataset.label_values)}. {_CURE}'
            )
        if group_column is not None and group_column not in record:
            raise InputError(
                f'{path.name} has no column "{group_column}". It has: '
                f"{', '.join(filter(None, record))}. Pass one as --data.group_column, or none."
            )
        label = dataset.label_values.index(spelling)
        if counts[label] != dataset.per_label:
            counts[label] += 1
            group = None if group_column is None else record[group_column]
            examples.append(Example(index, text, label, group))
    if dataset.per_label and min(counts[0], counts[1]) < dataset.per_label:
        raise InputError(
            f"{path} has {counts[0]} and {counts[1]} rows of the two labels, where the paper uses "
            f"{dataset.per_label} of each. {_CURE}"
        )
    return examples
