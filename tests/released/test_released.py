"""Programs written for release 0.1.0 keep working, and what it stored opens whole. `make.py` made the files."""

import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moe_mx
from moe_mx.cli import main
from moe_mx.parallel import checkpoint
from tests.helpers import LAYER_TOLERANCE, assert_close
from tests.recipes.runs import python, rows_of
from tests.released import uses

STORED = Path(__file__).parent / "stored"
CALLS, FLAGS = (json.loads((STORED / f"{name}.json").read_text()) for name in ("calls", "flags"))


def expected(name):
    stored = load_file(STORED / "expected.safetensors")
    return {key.partition("/")[2]: value for key, value in stored.items() if key.startswith(f"{name}/")}


def unpickle(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


def assert_as_released(name, results, tolerance=LAYER_TOLERANCE):
    assert results.keys() == expected(name).keys()
    for key, value in expected(name).items():
        assert_close(results[key], value, tolerance, key)


def test_the_documented_calls_run(tmp_path):
    for package in ("transformers", "megatron.core"):
        pytest.importorskip(package)
    program, old = (STORED / "documented_calls.py").read_text(), "layer(torch.randn(4, 32, 256)).square().mean()"
    (tmp_path / "upgraded.py").write_text(program.replace(old, f"moe_mx.add_router_losses({old}, layer)"))
    done = python(tmp_path / "upgraded.py", cwd=tmp_path, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    assert "3 converted, 0 skipped" in done.stdout and (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("name", [name for name in CALLS if not name.startswith("moe_mx.baseline")])  # in no docs
def test_a_name_keeps_its_arguments_and_their_defaults(name):
    then, now = CALLS[name], uses.arguments_of(pkgutil.resolve_name(name))
    positional = [argument for argument in then if argument[1].startswith("POSITIONAL")]
    assert [argument[:2] for argument in now[: len(positional)]] == [argument[:2] for argument in positional]
    defaults = {argument: default for argument, kind, default in now if not kind.startswith("VAR")}
    for argument, kind, default in then:
        assert kind.startswith("VAR") or default in (defaults.pop(argument), None), argument
    assert None not in defaults.values(), f"a new argument needs a default: {defaults}"


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_their_choices(command):
    now = uses.flags_of(command)
    assert FLAGS[command].keys() <= now.keys()
    for flag, choices in FLAGS[command].items():
        assert not now[flag] or (choices and set(choices) <= set(now[flag])), flag


@pytest.mark.parametrize("name", ["moe_bias", "moe_loss", "experts", "bf16_experts", "linear"])
def test_a_pickled_layer_gives_its_results_and_can_be_stored_again(name):
    layer = unpickle(name)
    again = pickle.loads(pickle.dumps(layer))
    again.load_state_dict(layer.state_dict())
    assert repr(again) == repr(layer)
    for module in (layer, again):
        if name == "moe_loss":
            moe_mx.set_router_loss_factor(module, 1)
        assert_as_released(name, uses.run_module(module, name.endswith("experts")))
        assert not name.startswith("moe") or module.update_balance().sum() == 48 * 2


def test_a_pickled_layers_state_loads_into_a_new_one():
    layer = moe_mx.MoE(32, 16, 4, 2, score="sigmoid", shared_intermediate_size=16, balance="bias")
    layer.load_state_dict(unpickle("moe_bias").state_dict())
    assert_as_released("moe_bias", uses.run_module(layer))


def test_a_pickled_converted_model_runs_in_mxfp8_and_can_be_unconverted():
    pytest.importorskip("transformers")
    model = unpickle("mixtral")
    assert_as_released("mixtral", uses.run_model(model), 5e-3)
    assert moe_mx.unconvert(model) == ["model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"]
    with pytest.raises(AssertionError, match="relative error"):
        assert_as_released("mixtral", uses.run_model(model), 5e-3)


def test_a_pickled_converted_model_opens_in_a_process_that_has_imported_nothing():
    pytest.importorskip("transformers")
    program = (
        "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)(torch.arange(5)[None]).logits.shape)"
    )
    assert "[1, 5, 32]" in python("-c", program, STORED / "mixtral.pt").stdout


# The release ran gpt-oss unfused, which rounds at other points. Quantization alone moves its results by 6%.
@pytest.mark.parametrize(("name", "tolerance"), [("llama4_block", LAYER_TOLERANCE), ("gpt_oss_block", 0.06)])
def test_a_pickled_converted_block_gives_its_results(name, tolerance):
    pytest.importorskip("transformers")
    assert_as_released(name, uses.run_module(unpickle(name)), tolerance)


def test_stored_mx_tensors_open_with_their_values():
    for format in ("e4m3", "e2m1"):
        tensor = moe_mx.MXTensor.load(STORED / f"{format}.safetensors")
        assert tensor.format == format and torch.equal(tensor.dequantize(), expected(format)["values"])
    assert torch.equal(unpickle("e2m1").dequantize(), expected("e2m1")["values"])


def test_a_checkpoint_loads_exports_and_continues(tmp_path):
    folder = shutil.copytree(STORED / "checkpoint", tmp_path / "checkpoint")
    model, optimizer = uses.trainable()
    assert checkpoint.load(folder, model, optimizer) == checkpoint.read_extra(folder) == {"step": 1}
    checkpoint.export(folder, tmp_path / "model.safetensors")
    for state in (model.state_dict(), load_file(tmp_path / "model.safetensors")):
        torch.testing.assert_close(dict(state), expected("saved"), rtol=0, atol=0)
    uses.take_step(model, optimizer)  # without the stored moments, this step would be 5% off
    assert_as_released("stepped", model.state_dict(), 2e-3)


@pytest.mark.parametrize("resumed", [True, False], ids=["a run folder", "a preset"])
def test_a_run_has_the_released_losses(tmp_path, capsys, resumed):
    if resumed:
        shutil.copytree(STORED / "run", tmp_path / "run")
    assert uses.train(STORED, tmp_path / "run") == 0
    assert ("resuming after step 2" in capsys.readouterr().out) == resumed
    losses = [row["loss"] for row in rows_of(tmp_path / "run")]
    assert losses == pytest.approx(expected("run")["losses"].tolist(), rel=1e-3)


def test_a_run_folder_can_be_compared_with_a_new_run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "run", "old")
    assert uses.train(STORED, "new", "--stop-after", 2, "--precision", "bf16") == 0
    capsys.readouterr()
    assert main(["compare", "new", "old"]) == 0
    assert "loss" in capsys.readouterr().out
