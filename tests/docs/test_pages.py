"""The docs are drawn from the code: the settings, a heading for each cause, and links that lead somewhere."""

import re

import pytest

from nemo_automodel_patch import settings
from nemo_automodel_patch.core import causes
from nemo_automodel_patch.errors import Cause
from tests.support import manual
from tests.support.manual import PAGES
from tests.support.processes import ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_page_with_an_example_has_a_test_that_runs_it():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    for page in PAGES:
        if len(manual.blocks(page)) > len(manual.blocks(page, "text")):
            assert re.search(rf'manual\.(run|blocks)\(\s*"{page}"', tests), page


def test_every_setting_is_listed():
    names = {value for value in vars(settings).values() if isinstance(value, str) and value.startswith("NEMO_")}
    assert set(re.findall(r"^\| `(NEMO_\w+)", (ROOT / "docs/activation.md").read_text(), re.MULTILINE)) == names


def test_every_cause_has_a_heading():
    codes = {value.code for value in vars(causes).values() if isinstance(value, Cause)}
    assert len(codes) > 20 and codes <= anchors(ROOT / "docs/errors.md")


def test_no_message_points_to_a_file_that_the_wheel_lacks():
    sources = (ROOT / "nemo_automodel_patch").rglob("*.py")
    assert [path.name for path in sources if re.search(r"docs/|scripts/|\.md\b", path.read_text())] == []


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
