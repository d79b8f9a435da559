"""The paper's ablation (appendix A.3): a meaningless word just before the text."""

import xxhash

from cd_lightning.data.examples import Example
from cd_lightning.data.template import TEXT, Template

NOISES = ("aaa ", "bbb ")


def with_noise(row: Example, template: Template, seed: int) -> tuple[str, ...]:
    """The row's texts, with `{text}` marked, or else the first field.

    The coin is a hash of the texts, so copies of a row stay copies, and the split stays the same.
    """
    noise = NOISES[xxhash.xxh3_64_intdigest(row.text.casefold().encode(), seed) % 2]
    marked = template.fields.index(TEXT) if TEXT in template.fields else 0
    return tuple(noise + text if at == marked else text for at, text in enumerate(row.texts))
