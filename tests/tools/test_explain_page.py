"""The page of `explain`, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from support import randn
from torch import nn

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
HOSTILE = "<img src=x onerror=alert(1)></script>&amp;"

# It uses the page as a person would, and writes down what it then shows.
DRIVER = """<script>
const seen = { errors: [] }, find = (query) => [...document.querySelectorAll(query)];
const texts = (query) => find(query).map((element) => element.textContent);
window.onerror = (message) => seen.errors.push(message);
Object.assign(seen, { advice: texts("#advice li"), largest: texts("#largest li"), axis: texts("#memory text") });
seen.rows = texts("#graph .row:not(.head)");
byId("filter").value = "ONERROR", byId("filter").dispatchEvent(new Event("input"));
seen.found = texts(".row.chosen, #detail");
seen.faded = find(".row.faded").length;
byId("slowest").click();
seen.slowest = texts(".row.chosen");
const box = byId("memory").getBoundingClientRect();
byId("memory").dispatchEvent(new MouseEvent("click", { clientX: box.right - 0.015 * box.width }));
seen.last = texts(".row.chosen");
byId("flush").selectedIndex = 3, byId("flush").dispatchEvent(new Event("change"));
seen.other = texts("#graph .row:not(.head)");
seen.images = find("img").length;
add(document.body, "pre", { id: "seen" }, JSON.stringify(seen));
</script>"""


def use_in_browser(page, folder):
    page.write_text(page.read_text().replace("</html>", DRIVER + "</html>"))
    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", f"--user-data-dir={folder / 'browser'}"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run([BROWSER, *options, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=200)
    seen = re.search('<pre id="seen">(.*?)</pre>', done.stdout)
    assert seen, done.stderr
    return json.loads(html.unescape(seen[1]))


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_the_page_works_and_names_stay_text(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh())
    model.add_module(HOSTILE, nn.Linear(256, 512))
    model, x, untouched = model.to("singa"), randn(256, 256), randn(64 << 18)

    def step():
        model(x).softmax(1).square().sum().item()
        for _ in range(3):
            (x + 1).sum().item()

    torch.singa.explain(step, tmp_path / "page.html")
    seen = use_in_browser(tmp_path / "page.html", tmp_path)
    assert (seen["errors"], seen["images"]) == ([], 0)
    assert "flushes 3 times" in seen["advice"][0]
    assert any(HOSTILE in line for line in seen["largest"])
    assert 1 < float(seen["axis"][-1].split()[0]) < untouched.nbytes / 2**20 / 8
    assert all(f"{HOSTILE} (Linear)" in text for text in seen["found"]) and len(seen["found"]) == 2
    assert f"{__file__}:" in seen["found"][1] and "256×512" in seen["found"][1]  # noqa: RUF001
    assert seen["faded"] == len(seen["rows"]) - 1 and all(re.search(r"\d%", row) for row in seen["rows"])
    assert len(seen["slowest"]) == 1 and seen["last"] == seen["rows"][-1:]
    assert len(seen["other"]) == 1 and "reduce" in seen["other"][0]
