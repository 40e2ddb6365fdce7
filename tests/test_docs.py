"""The manual's example, links and names. Its transcripts are run in agents/test_manual.py."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def links(page):
    """Pairs of a file and an anchor, which may be empty."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_python_example(daemon):
    page = (ROOT / "docs/reference/python.md").read_text()
    (example,) = re.findall(r"(?s)```python\n(.*?)```", page)
    subprocess.run(
        [sys.executable, "-c", example], env=daemon.env, cwd=daemon.workspace, check=True
    )
    assert daemon.events(event="grant.ended", grant="example")


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in links(page):
            assert file.exists(), (page.name, file)
            assert not anchor or anchor in anchors(file), (page.name, file.name, anchor)


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


def test_each_promise_names_a_test_that_exists():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", prose(ROOT / "docs/architecture.md"))
    assert len(named) > 20
    for file, test in named:
        assert f"def {test}(" in (ROOT / "tests" / file).read_text(), (file, test)


def test_the_source_files_that_are_named_exist():
    for page in PAGES:
        for path in re.findall(r"`((?:gateway|tests|scripts|conf)/[\w./-]+)[` ]", prose(page)):
            assert (ROOT / path).exists(), (page.name, path)
