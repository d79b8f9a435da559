"""Shortcuts past work that is the same in hundreds of tiny runs, and a large part of each."""

import io
from copy import deepcopy
from functools import cache

from matplotlib.image import imsave

from cd_lightning.cli.lightning_cli import ConceptDepthCLI

_PARSERS = {}
_set_up_parser = ConceptDepthCLI.setup_parser


def reuse_parsers(monkeypatch):
    """Builds each command's parser once. A run gets a copy, since it may change the defaults."""

    def setup_parser(cli, *options):
        key = repr(options)
        if key not in _PARSERS:
            _set_up_parser(cli, *options)
            _PARSERS[key] = cli.parser
        cli.parser = deepcopy(_PARSERS[key])

    monkeypatch.setattr(ConceptDepthCLI, "setup_parser", setup_parser)


def skip_drawing(monkeypatch):
    """Gives runs a blank figure. Tests marked `draws`, and the report's, draw the real ones."""
    monkeypatch.setattr(
        "cd_lightning.runs.pictures.pictures", lambda _: {"curve.png": _blank_png()}
    )


@cache
def _blank_png():
    blank = io.BytesIO()
    imsave(blank, [[0]], format="png")
    return blank.getvalue()
