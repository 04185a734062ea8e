import pytest
import torch

from moe_mx.cli import main
from moe_mx.errors import UsageError
from moe_mx.recipes.run.learner import split_batch
from moe_mx.recipes.run.settings import override, parse
from moe_mx.recipes.scratch.model import LanguageModel
from moe_mx.recipes.scratch.preset import Preset, built_in, read_preset
from moe_mx.recipes.scratch.sizing import count_parameters
from tests.recipes.runs import PRESET


def load(tmp_path, content, *assignments):
    path = tmp_path / "mine.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    tables = read_preset(str(path))
    override(tables, assignments)
    return parse(Preset, tables)


@pytest.mark.parametrize("name", built_in())
def test_a_copy_of_a_built_in_preset_is_that_preset_and_states_its_size(tmp_path, capsys, name):
    assert main(["train", "--preset", name, "--show-preset"]) == 0
    text = capsys.readouterr().out
    preset = load(tmp_path, text)
    assert preset == parse(Preset, read_preset(name))
    split_batch(preset.training, preset.training.ep)
    with torch.device("meta"):
        size = sum(p.numel() for p in LanguageModel(preset.model, preset.mxfp8).parameters())
    assert count_parameters(preset.model)[0] == size
    stated = text.split()[1]
    assert size == pytest.approx(float(stated[:-1]) * {"M": 1e6, "B": 1e9}[stated[-1]], rel=0.03)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_editor_may_save_it(tmp_path, encoding, newline):
    saved = ("# café\n" + PRESET).replace("\n", newline).encode(encoding)
    assert load(tmp_path, saved) == load(tmp_path, PRESET)


def test_set_reaches_every_table(tmp_path):
    preset = load(tmp_path, PRESET, "model.layers=3", "training.recompute=true", "mxfp8.scales=shared")
    assert (preset.model.layers, preset.training.recompute, preset.mxfp8.scales) == (3, True, "shared")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PRESET + "learning_rte = 1", "unknown key training.learning_rte; did you mean learning_rate?"),
        (PRESET + "[optimizer]\nbeta = 1", "unknown key optimizer; the keys here are model, training, mxfp8"),
        ("steps = 3\n" + PRESET, "unknown key steps"),
        (PRESET.replace("layers = 1\n", ""), "lacks the key model.layers"),
        (PRESET.replace("layers = 1", "layers = 1.5"), "model.layers is 1.5, but must be a whole number"),
        (PRESET.replace("layers = 1", "layers = true"), "model.layers is True"),
        (PRESET.replace("layers = 1", "layers = '1'"), "model.layers is '1'"),
        (PRESET.replace("heads = 2", "heads = 3"), "model.hidden_size is 32, but must be a multiple of 2 x heads"),
        (PRESET.replace("top_k = 2", "top_k = 5"), "model.top_k is 5"),
        (PRESET + "warmup = 100", "training.warmup is 100, but must be a number from 0 to 1"),
        (PRESET + "compile = 1", "must be true or false"),
        (PRESET + "[mxfp8]\nscales = 'loose'", "mxfp8.scales is 'loose', but must be one of auto, strict, shared"),
        ("mxfp8 = 1\n" + PRESET, "must be a table"),
        ("format = 2\n" + PRESET, "has format = 2"),
        (PRESET + "seed: 1", "is not valid TOML.*line 18"),
        ("", "is empty"),
        (PRESET + "min_learning_rate = 1", "min_learning_rate is 1, but must be at most learning_rate"),
        pytest.param(PRESET + "seed = " + "[" * 2000 + "]" * 2000, "nested too deeply", id="deep arrays"),
        pytest.param(PRESET + "seed" + ".a" * 2000 + " = 1", "training.seed is|nested too deeply", id="deep tables"),
        (b"# caf\xe9\n" + PRESET.encode(), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, content)


def test_a_name_that_is_no_preset(tmp_path):
    with pytest.raises(UsageError, match=r"'tinny', but must be a TOML file or one of .*tiny"):
        read_preset("tinny")
    with pytest.raises(UsageError, match="directory"):
        read_preset(str(tmp_path))
    with pytest.raises(UsageError, match=r"TABLE\.KEY=VALUE"):
        override({}, ["steps=3"])
