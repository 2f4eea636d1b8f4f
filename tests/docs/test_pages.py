"""The manual's links, generated tables and command lines are current. Nothing here starts a job."""

import re
import shlex
from dataclasses import fields
from itertools import pairwise

import pytest
import typer

from testkit.servers import ROOT
from zsvc import Settings
from zsvc.cli.main import app
from zsvc.settings.reference import update_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS_WITH_OTHER_SETTINGS = ("train", "features", "splits")


def list_commands(group, parent_names=()):
    """Each leaf command, with the names that select it."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, (*parent_names, name))
        else:
            yield (*parent_names, name), command


COMMANDS = dict(list_commands(typer.main.get_command(app)))


def check_command_line(line):
    words = shlex.split(line, comments=True)[1:]
    (names,) = [names for names in COMMANDS if tuple(words[: len(names)]) == names]
    COMMANDS[names].make_context(" ".join(names), words[len(names) :])
    if names[0] not in COMMANDS_WITH_OTHER_SETTINGS:
        keys = {value.partition("=")[0] for option, value in pairwise(words) if option == "--set"}
        assert keys <= {field.name for field in fields(Settings)}, line


@pytest.mark.parametrize("names", COMMANDS, ids=" ".join)
def test_the_example_in_the_help_parses(names):
    check_command_line(re.search(r"Example: (zsvc .*)", COMMANDS[names].help)[1])


def test_commands_in_shell_blocks_parse():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    shell_text = "\n".join(re.findall(r"```(?:bash|sh)\n(.*?)```", text, re.S))
    lines = re.findall(r"^(?:\w+=\S* )*(?:uv run |.venv/bin/)?(zsvc [a-z].*)", shell_text, re.M)
    assert lines
    for line in lines:
        check_command_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_have_targets(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        assert path.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], link


def test_the_settings_reference_is_current():
    page = (ROOT / "docs/settings.md").read_text()
    assert page == update_page(page), "Run `python -m zsvc.settings.reference docs/settings.md`."
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.M)) == {field.name for field in fields(Settings)} - {"preset"}
