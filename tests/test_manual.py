"""The manual's commands and programs, run as they stand, and its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8", "cluster", "uncertainty"])
def test_a_walkthrough(name, request):
    if name == "cluster":
        request.getfixturevalue("cluster")
    script = "\n".join(blocks(f"walkthroughs/{name}.md", "bash"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(["bash", "-e", "-c", script], env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert list(Path().rglob("report.html"))


@pytest.mark.parametrize(
    ("page", "name"),
    [("replicas.md", "losses"), ("parity.md", "report"), ("ensembles.md", "losses"), ("verdict.md", "result")],
)
def test_a_program(page, name):
    (program,), names = blocks(page, "python"), {}
    exec(program, names)
    assert name in names


def test_the_programs_of_the_quantize_page():
    exec("\n".join(blocks("quantize.md", "python")), names := {})
    assert (names["found"].coverage, names["found"].left) == (0.875, {"layers.1.linear2": 0.125})
    assert names["found"].layers["layers.0.linear1"]["weight"]["snr_db"] == pytest.approx(20, abs=2)


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)}

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
