"""Imports run one way, and only the registry knows a back end. CONTRIBUTING.md has the picture."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from moe_mx.kernels.registry import BACKEND_MODULES

ROOT = Path(__file__).parents[1]
# From the bottom up. A part may import its own layer and those before it.
LAYERS = [
    {"kernels", "checks", "config", "errors", "files", "library", "torch_internals"},
    {"formats"},
    {"functional"},
    {"nn", "optim"},
    {"parallel"},
    {"integrations", "__init__", "epilogue", "registration", "released"},  # an integration may use the public API
    {"auto", "cli", "recipes", "__main__"},
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
# It publishes a Triton device function for users' own kernels.
MAY_NAME_A_BACK_END = {"kernels", "epilogue"}


def imported(source, package):
    """Every name that a module imports from moe_mx, inside functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    return [name for name in names if name.partition(".")[0] == "moe_mx"]


def faults(module, source):
    part = module.split(".")[1]
    for name in imported(source, module.rpartition(".")[0]):
        target = f"{name}.".split(".")[1]
        if HEIGHT.get(target, HEIGHT["__init__"]) > HEIGHT[part]:
            yield f"{module} imports {name}, which is above it"
        if part not in MAY_NAME_A_BACK_END and f"{name}.".startswith(tuple(f"{back}." for back in BACKEND_MODULES)):
            yield f"{module} imports {name}, which belongs to a back end"


def modules():
    for folder, package in (("moe_mx", "moe_mx"), ("kernels", "moe_mx.kernels"), ("recipes", "moe_mx.recipes")):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            yield ".".join((package, *parts)), path.read_text(encoding="utf-8")


def test_imports_run_one_way_and_name_no_back_end():
    sources = dict(modules())
    assert {module.split(".")[1] for module in sources} == HEIGHT.keys(), "give each new part its layer"
    assert [fault for module, source in sources.items() for fault in faults(module, source)] == []


@pytest.mark.parametrize(
    "source",
    [
        "def late():\n    from moe_mx.integrations import conversion",
        "from ..integrations.conversion import convert",
        "from moe_mx import convert",
        "import moe_mx",
        "from moe_mx.kernels import cuda",
        "import moe_mx.kernels.reference.layer",
    ],
)
def test_each_way_to_break_the_rule_is_seen(source):
    assert len(list(faults("moe_mx.parallel.forward", source))) == 1


def test_importing_changes_nothing_else_in_the_process():
    script = """
import csv, os, warnings, torch
def state():
    hooks = {name: len(x) for name, x in vars(torch.nn.modules.module).items() if name.endswith("_hooks")}
    return hooks, list(warnings.filters), csv.field_size_limit(), dict(os.environ), torch.get_rng_state().tolist()
before = state()
import moe_mx
assert state() == before and len(before[0]) > 3
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
