"""The manual's links lead somewhere, and its examples print what they show."""

import doctest
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[3]
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*DOCS, *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md"))]


def _blocks(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text())


def _anchors(page: Path) -> set[str]:
    """Name each heading as GitHub does."""
    blocks = _blocks(page)
    titles = (blocks[index + 1].content for index, block in enumerate(blocks) if block.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def _local_links(page: Path) -> list[str]:
    inline = (token for block in _blocks(page) for token in block.children or ())
    links = [token.attrs["href"] for token in inline if token.type == "link_open"]
    images = re.findall(r'<img src="(.*?)"', page.read_text())
    return [link for link in links + images if "://" not in link]


def _broken_links(page: Path) -> list[str]:
    broken = []
    for link in _local_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert _broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# SGLang's `top_k`\n\n[a](#sglangs-top_k) [b](page.md#gone)\n\n| x |\n|---|\n| [c](gone.md) |\n")
    assert _broken_links(page) == ["page.md#gone", "gone.md"]


def test_the_readme_leads_to_every_page():
    assert {f"docs/{page.name}" for page in DOCS} <= set(_local_links(ROOT / "README.md"))


@pytest.mark.parametrize("name", ["architecture.md", "python-api.md"])
def test_the_examples_print_what_they_show(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    failed, attempted = doctest.testfile(f"docs/{name}", module_relative=False)
    assert attempted
    assert not failed
