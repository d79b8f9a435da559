"""Sets tables in a paper with two columns, and reads the size of their type from its PDF."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ACL_TEXT_HEIGHT = 700  # In points.
START = (
    r"\pdfcompresslevel=0\pdfobjcompresslevel=0\documentclass[twocolumn]{article}"
    r"\usepackage{booktabs,graphicx}\setlength\textwidth{16cm}\begin{document}"  # As ACL's.
)
_OPERATOR = re.compile(
    rb"(?P<text>\[(?:\((?:\\.|[^\\)])*\)|[^\](])*\]TJ)|(?P<size>[\d.]+) Tf"
    rb"|^(?P<scale>[\d.]+) 0 0 [\d.]+ \S+ \S+ cm|^(?P<save>q)\b|^(?P<restore>Q)\b",
    re.M,
)


def smallest_type(files):
    """The size of the smallest letters in points. Nothing may stick out of the page."""
    if shutil.which("pdflatex") is None and not os.environ.get("CI"):
        pytest.skip("needs pdflatex on the PATH")
    inputs = "".join(rf"Text.\input{{{file}}}\clearpage " for file in files)
    Path("paper.tex").write_text(START + inputs + r"\end{document}")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, input=b""
    )
    assert done.returncode == 0, done.stdout[-800:]
    assert not re.search(b"Overfull|Float too large", done.stdout)
    streams = re.findall(rb"stream\n(.*?)endstream", Path("paper.pdf").read_bytes(), re.S)
    return min(size for each in streams if b" Tf " in each for size in _sizes(each))


def float_height(text):
    """The height in points of a table's float, with its caption."""
    body = re.sub(r"\\begin{table\*}.*|\\end{table\*}", "", text)
    box = r"\makeatletter\def\@captype{table}\setbox0\vbox{\hsize16cm\linewidth16cm " + body + "}"
    Path("height.tex").write_text(START + box + r"\typeout{height=\the\ht0}\end{document}")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "height.tex"], capture_output=True, input=b""
    )
    return float(re.search(rb"height=([\d.]+)pt", done.stdout)[1])


def _sizes(page):
    """Each text's font size, times the scale of the boxes that it stands in."""
    scales = [1.0]
    for found in _OPERATOR.finditer(page):
        if found["save"]:
            scales.append(scales[-1])
        elif found["restore"]:
            scales.pop()
        elif found["scale"]:
            scales[-1] *= float(found["scale"])
        elif found["size"]:
            size = float(found["size"])
        elif found["text"] != b"[(2)]TJ":  # The exponent of R².
            yield size * scales[-1]
