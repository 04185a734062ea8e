"""`finetune --trainable-codes`, and the memory that a run needs."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import moe_mx
from moe_mx.parallel import checkpoint
from moe_mx.recipes.run.ranks import Ranks
from tests.helpers import devices
from tests.recipes.runs import losses, refusal, rows_of, torchrun
from tests.recipes.tuning import arguments, finetune, make_tokenizer, one_by_one, options, save_base, transformers

pytestmark = pytest.mark.usefixtures("no_plot")

# Each argument is a command, with its own arguments apart by tabs. They share the time that starting ranks takes.
SEVERAL = """
import sys
from moe_mx.cli import main
from moe_mx.recipes.run import recipe

recipe.plot_losses = lambda groups, path: True
sys.exit(max(main(command.split("\\t")) for command in sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    sizes = {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 128}
    return save_base(tmp_path_factory.mktemp("qwen"), "qwen3_moe", num_hidden_layers=1, **sizes)


def trained(run):
    checkpoint.export(run / "checkpoint", run / ".whole")
    return load_file(run / ".whole")


def saved(run):
    return {name: x for file in run.glob("model*.safetensors") for name, x in load_file(file).items()}


def assert_same(a, b):
    assert a.keys() == b.keys() and len(a) > 20 and all(torch.equal(a[name].float(), b[name].float()) for name in a)


def assert_holds_the_trained_codes(run):
    served, state = saved(run), trained(run)
    for name, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        rows = [served[f"model.layers.0.mlp.experts.{n}.{part}.weight"] for n in range(4) for part in parts]
        codes = state[f"model.layers.0.mlp.experts.{name}"]
        assert rows[0].dtype == torch.float8_e4m3fn and torch.equal(
            torch.cat(rows).view(torch.uint8), codes.flatten(0, 1)
        )
    assert torch.equal(served["lm_head.weight"], state["lm_head.weight"])


@devices
@pytest.mark.parametrize("more", [[], ["--micro-batch-size", 1, "--set", "training.recompute=true"]])
def test_it_learns_resumes_to_the_bit_and_saves_its_codes(qwen, tmp_path, device, more):
    given = options(tmp_path, "--trainable-codes", "--device", device, *more)
    rows = finetune(qwen, tmp_path / "whole", *given)
    assert rows[-1]["held_out_loss"] < 0.9 * rows[0]["initial_held_out_loss"]
    assert ("grad_norm" in rows[0]) == bool(more), "only summed gradients are kept"
    assert_holds_the_trained_codes(tmp_path / "whole")
    served = moe_mx.load_pretrained(tmp_path / "whole", dtype=torch.float32)
    assert one_by_one(served)[0].item() == pytest.approx(
        rows[-1]["held_out_loss"], rel=1e-5 if device == "cpu" else 1e-2
    )

    finetune(qwen, tmp_path / "cut", *given, "--stop-after", 2)
    begun = trained(tmp_path / "cut")
    resumed = finetune(qwen, tmp_path / "cut", *given)
    down = "model.layers.0.mlp.experts.down_proj"
    assert (begun[down] != trained(tmp_path / "cut")[down]).float().mean() > 0.5
    assert resumed[-1]["loss"] == pytest.approx(rows[-1]["loss"], rel=1e-2)
    if device == "cpu":
        assert losses(resumed) == losses(rows)
        assert_same(saved(tmp_path / "cut"), saved(tmp_path / "whole"))


def test_two_ranks_follow_one_and_resume_to_the_bit(qwen, tmp_path):
    given = options(tmp_path, "--trainable-codes", "--learning-rate", 2e-3)
    one = finetune(qwen, tmp_path / "one", *given)
    finetune(qwen, tmp_path / "moved", *given, "--stop-after", 2)
    runs = [("whole", "--ep", 2), ("cut", "--ep", 2, "--stop-after", 2), ("cut", "--ep", 2), ("moved",)]
    (script := tmp_path / "several.py").write_text(SEVERAL)
    torchrun(2, script, *("\t".join(arguments(qwen, tmp_path / out, *given, *more)) for out, *more in runs))
    assert losses(rows_of(tmp_path / "cut")) == losses(rows_of(tmp_path / "whole"))
    assert_same(saved(tmp_path / "cut"), saved(tmp_path / "whole"))
    gain = one[0]["initial_held_out_loss"] - one[-1]["held_out_loss"]
    for run in (tmp_path / "whole", tmp_path / "moved"):
        assert rows_of(run)[-1]["held_out_loss"] == pytest.approx(one[-1]["held_out_loss"], abs=gain / 50)
        assert_holds_the_trained_codes(run)


def test_a_published_checkpoint_starts_from_its_own_codes(qwen, tmp_path):
    moe_mx.export_pretrained(transformers.AutoModelForCausalLM.from_pretrained(qwen), tmp_path / "fp8", "e4m3")
    finetune(tmp_path / "fp8", tmp_path / "run", *options(tmp_path, "--trainable-codes", "--learning-rate", 0))
    assert_same(saved(tmp_path / "fp8"), saved(tmp_path / "run"))


@pytest.mark.parametrize("more", [["--lora", 4], ["--precision", "bf16"]])
def test_what_contradicts_it_is_refused(qwen, tmp_path, capsys, more):
    assert "give one of them" in refusal(capsys, arguments(qwen, tmp_path, "--trainable-codes", *more))


def test_a_run_that_cannot_fit_stops_before_any_weight_and_names_what_would(tmp_path, capsys, monkeypatch):
    """The folder has the config of Qwen3-30B-A3B and no weights. The device stands for an H100."""
    sizes = {"num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 4096}
    transformers.Qwen3MoeConfig(**sizes).save_pretrained(base := tmp_path / "base")
    make_tokenizer().save_pretrained(base)
    (base / "text.txt").write_text("some text " * 1000)
    monkeypatch.setattr(Ranks, "memory", lambda ranks: 79 * 2**30)
    monkeypatch.setattr(Ranks, "dtype", torch.bfloat16)
    command = arguments(base, tmp_path / "run", "--batch-size", 1, "--sequence-length", 4096)
    message = refusal(capsys, command)
    # 30.5 billion parameters of 18 bytes are 512 GiB.
    assert 512 < float(re.search(r"needs about ([\d.]+) GiB", message)[1]) < 540
    ways = dict(re.findall(r"\n  (.*): about ([\d.]+) GiB", message))
    assert [way.split(" --")[0] for way in ways] == [
        "--trainable-codes",
        "--lora 16",
        "torchrun on 8 such devices, with",
    ]
    for way, gib in list(ways.items())[:2]:
        shutil.rmtree(tmp_path / "run")
        assert moe_mx.cli.main([*command, *way.split()]) == 2
        output, error = capsys.readouterr()
        assert f"memory: about {gib} GiB of 79.0" in output and "cannot load the weights" in error
