"""The manual and the command's help agree with the code and with each other."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvmesh_cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert links
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page.name, link)
        assert not anchor or anchor in anchors(target), (page.name, link)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", prose(ROOT / "README.md"), re.MULTILINE))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_reference_of_options_is_current():
    fresh = runpy.run_path(ROOT / "scripts/generate_options.py")["page"]()
    assert (ROOT / "docs/options.md").read_text() == fresh, "run: uv run python scripts/generate_options.py"


@pytest.mark.parametrize("words", [["--help"], ["cache", "-h"], ["help", "cache"]])
def test_no_summary_of_a_command_is_cut_off(words):
    summaries = CliRunner().invoke(app, words).stdout.partition("Commands:")[2]
    assert summaries
    assert "..." not in summaries


def test_the_version_is_the_projects_and_has_its_entry_in_the_changelog():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"kvmesh {version}\n"
    assert version.replace(".", "") in anchors(ROOT / "CHANGELOG.md")
