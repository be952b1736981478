"""The manual's list of ops is current, and its links lead somewhere."""

import re

import pytest
import torch
from support import ROOT

from buildtools import op_table
from torch_singa import _passes


def test_the_list_of_ops_is_current():
    assert op_table.PAGE.read_text() == op_table.page(), "run `make docs`"


def test_the_worked_example_is_current():
    x, w, b = (torch.ones(sizes).to("singa") for sizes in [(4, 8), (8, 16), (16,)])
    text = _passes.show(lambda: torch.relu(x @ w + b))
    assert f"```text\n{text}```" in (ROOT / "docs" / "architecture.md").read_text()


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower().replace("`", "").replace(".", "")
