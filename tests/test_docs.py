"""Runs the Python samples of the README and the docs, so that none goes stale, and follows their links."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = ("liger_kernel", "megatron", "peft", "torchao", "torchtitan", "transformers", "trl")


def samples(page):
    """The page's Python blocks as one script. Every other line is left blank, so tracebacks give the page's lines."""
    script, language, indent = [], None, 0
    for line in page.splitlines():
        text = line.lstrip()
        fence = text.startswith("```")
        if fence and language is None:
            language, indent = text.removeprefix("```").strip().partition(" ")[0].lower(), len(line) - len(text)
        elif fence:
            language = None
        script.append(line[indent:] if language in ("python", "py") and not fence else "")
    assert language is None, "a code block is never closed"
    return "\n".join(script) + "\n"


def run_page(page, folder):
    """In a process of its own, as a reader would: samples register kernels, start process groups and write files."""
    script = folder / f"{page.stem}_md.py"
    script.write_text(samples(page.read_text(encoding="utf-8")), encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    return subprocess.run([sys.executable, script], cwd=folder, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page.read_text(encoding="utf-8")).strip()], ids=lambda page: page.name
)
def test_samples_run(page, tmp_path):
    script = samples(page.read_text(encoding="utf-8"))
    for name in OPTIONAL:
        if re.search(rf"^\s*(import|from) {name}\b", script, re.MULTILINE) and not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}, which the dev extra installs")
    result = run_page(page, tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_broken_sample_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n```sh\nnot python\n```\n- item\n  ```python\n  assert x == 2\n  ```\n")
    result = run_page(page, tmp_path)
    assert result.returncode == 1
    assert "line 9" in result.stderr and "AssertionError" in result.stderr


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
