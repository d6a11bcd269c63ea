"""The code in the README and the manual runs, and their links lead somewhere.

A Python block runs on two ranks, unless a comment `<!-- run: HOW -->` before it says otherwise.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(how, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (how, code) in enumerate(
        re.findall(r"(?:<!-- run: (\w+) -->\n)?```python\n(.*?)```", page.read_text(), re.S)
    )
]
RANKS = ["-m", "numbacoll", "run", "-n", "2"]
PROTOCOLS = {
    "": RANKS,
    "gpu": RANKS,
    "torch": RANKS,
    "deadlock": [*RANKS, "--as", "mpi4py"],
    "restarts": [*RANKS, "--max-restarts", "1"],
    "pytest": ["-m", "pytest"],
    "python": [],
    "cluster": [],
}


@pytest.mark.slow
@pytest.mark.parametrize(("how", "code"), BLOCKS)
def test_a_block_runs(request, tmp_path, how, code):
    (tmp_path / "block.py").write_text(code)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RAY_USAGE_STATS_ENABLED": "0"}
    if how == "gpu":
        env["PYTHONPATH"] = str(ROOT / "tests" / "doubles")
    prefix = request.getfixturevalue("make_hosts")(1).prefix(0) if how in ("cluster", "torch") else []
    line = [*prefix, sys.executable, *PROTOCOLS[how], "block.py"]
    result = subprocess.run(line, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert result.returncode == (how == "deadlock"), result.stdout + result.stderr
    if how == "deadlock":
        shown = re.findall(r"\) (waits for .*)", PAGES[0].read_text())
        assert len(shown) == 2 and all(line in result.stderr for line in shown), result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor
