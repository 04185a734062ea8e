import pytest

from moe_mx.kernels import registry


@pytest.fixture(autouse=True)
def sandbox(monkeypatch):
    """In a module that imports this, each test has a registry of its own, with no history."""
    registry.kernels()
    monkeypatch.setattr(registry, "_kernels", dict(registry._kernels))
    for name in ("_failures", "_choices", "_used", "_checked", "_warned"):
        monkeypatch.setattr(registry, name, type(getattr(registry, name))())
