import pytest


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr("moe_mx.recipes.run.recipe.plot_losses", lambda groups, path: True)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A folder with a small Mixtral that has dropout, an auxiliary loss and tied embeddings, with text.txt."""
    from tests.recipes.tuning import save_base

    return save_base(
        tmp_path_factory.mktemp("base"), attention_dropout=0.1, output_router_logits=True, tie_word_embeddings=True
    )


@pytest.fixture(scope="session")
def chat_base(tmp_path_factory):
    """One in which the loss of a conversation does not depend on its batch, with room for long ones."""
    from tests.recipes.tuning import save_base

    return save_base(tmp_path_factory.mktemp("chat"), max_position_embeddings=128)
