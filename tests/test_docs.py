"""What the manual can be checked for."""

import re

import pytest
from support import ROOT

from buildtools import op_table


def test_the_list_of_ops_is_current():
    assert op_table.PAGE.read_text() == op_table.page(), "run `make docs`"


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower().replace("`", "")
