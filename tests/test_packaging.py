"""The package as users install it: from a wheel or a git URL, and run far from the checkout."""

import shutil
import subprocess
import zipfile

import pytest

from tests.recipes.runs import ROOT, python, rows_of

FOLDERS = ("moe_mx", "kernels", "csrc", "recipes")
INSTALL = ("-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--no-cache-dir", "--target")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what a build reads, so that nothing left by an earlier build can reach the wheel."""
    copy = tmp_path_factory.mktemp("source")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign", "--no-verify"]):
        subprocess.run(git + command, check=True)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", out, source, cwd=out, path=out)
    (built,) = out.glob("*.whl")
    return built


def test_the_wheel_is_pure_and_holds_every_file_inside_moe_mx(source, wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    expected = {
        ("" if name == "moe_mx" else "moe_mx/") + path.relative_to(source).as_posix()
        for name in FOLDERS
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert {"moe_mx/csrc/common/ptx.cuh", "moe_mx/recipes/presets/tiny.toml", "moe_mx/py.typed"} <= expected


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_train_runs_once_installed(source, wheel, tmp_path, route):
    site = tmp_path / "site"
    python(*INSTALL, site, wheel if route == "wheel" else f"git+{source.as_uri()}", cwd=tmp_path, path=site)
    presets = python(
        "-c", "import moe_mx.recipes.scratch.preset as p; print(p.BUILT_IN)", cwd=tmp_path, path=site
    ).stdout
    assert presets.startswith(str(site))
    python(site / "bin" / "moe-mx", "train", "--steps", 3, cwd=tmp_path, path=site)
    rows = rows_of(tmp_path / "runs" / "tiny-mxfp8")
    assert len(rows) == 3 and rows[-1]["loss"] < rows[0]["loss"]
