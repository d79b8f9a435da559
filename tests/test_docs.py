"""The docs' links, and the tool that checks their examples."""

import re

import pytest

from benchmarks.docs import count_faults
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links(page):
    found = re.findall(r'\]\(([^)\s]+)\)|src="(.*?)"', prose(page))
    return [each for pair in found if "://" not in (each := "".join(pair))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.is_file(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.M)
            assert anchor in (re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings), link


def test_the_readme_lists_every_page_and_some_page_shows_every_picture():
    def targets(pages):
        return {(p.parent / link.partition("#")[0]).resolve() for p in pages for link in links(p)}

    assert set(PAGES[1:]) <= targets(PAGES[:1])
    assert set(ROOT.glob("docs/images/*")) <= targets(PAGES)


@pytest.mark.parametrize(("quoted", "faults"), [("one … 4 s three", 0), ("three … one", 1)])
def test_an_example_that_prints_something_else_is_found(tmp_path, quoted, faults):
    page = tmp_path / "page.md"
    commands = "$ cat > said <<'END'\none two\n9.5 s three\nEND\n$ cat \\\n  said\n"
    page.write_text(f"```console\n{commands}{quoted}\n```\n")
    assert count_faults(page, tmp_path / "runs") == faults
