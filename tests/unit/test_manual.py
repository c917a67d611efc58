"""The manual's links, commands, settings and tables are those of the product."""

import re
import shlex

import click
import pytest

from hawser.cli.main import main
from hawser.core.conflicts.states import TRANSITIONS
from hawser.settings import ShipSettings, ShoreSettings
from ship_agent.commands import main as ship_main
from tests import ROOT

PAGES = {page: page.read_text("utf-8") for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")))}
IDS = {"FR": [*range(1, 17)], "NFR": [*range(1, 6), *range(101, 118)], "AC": [*range(1, 21)], "POC": [*range(1, 14)]}


def page(name):
    return PAGES[ROOT / "docs" / name]


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = {"", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)}
            broken += [] if target.exists() and anchor in anchors else [(path.name, file, anchor)]
    assert broken == []


def refusal(line):
    """Why the program would not take these verbs and options."""
    program, *words = shlex.split(line, comments=True)
    command = main if program == "hawser" else ship_main
    while words and isinstance(command, click.Group):
        if not (command := command.get_command(click.Context(command), words.pop(0))):
            return f"no such verb: {line}"
    known = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    unknown = set(re.findall(r"(?<!\S)\[?(--[a-z-]+)", " ".join(words))) - known
    return f"no {unknown}: {line}" if unknown else None


def test_each_command_has_verbs_and_options_that_exist():
    found = [
        line
        for text in PAGES.values()
        for line in re.findall(r"(?:^|`|dev |api )(hawser(?:-ship)? [a-z][^`|>\n]*)", text, re.MULTILINE)
    ]
    assert len(found) > 100
    assert list(filter(None, map(refusal, found))) == []
    assert refusal("hawser rules aply") and refusal("hawser wait --nodes x")


@pytest.mark.parametrize("settings", [ShipSettings, ShoreSettings])
def test_each_setting_is_described(settings):
    assert [name for name in settings.model_fields if f"`{name}`" not in page("settings.md")] == []


def test_the_state_diagram_is_the_codes_table():
    arrows = "".join(
        f"  {state} --> {following}\n" for state, all_next in TRANSITIONS.items() for following in all_next
    )
    assert f"stateDiagram-v2\n{arrows}```" in page("architecture.md")


def test_each_requirement_has_one_row_whose_tests_exist():
    text = page("requirements.md")
    assert sorted(re.findall(r"\b[A-Z]+-\d{3}", text)) == sorted(f"{kind}-{n:03}" for kind in IDS for n in IDS[kind])
    named = re.findall(r"`(tests/[\w/.]+|\w+/test_\w+\.py)`", text)
    assert [it for it in named if not (ROOT / it).exists() and not (ROOT / "tests/integration" / it).exists()] == []
