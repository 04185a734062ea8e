import pytest


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr("moe_mx.recipes.loop.plot_losses", lambda groups, path: True)
