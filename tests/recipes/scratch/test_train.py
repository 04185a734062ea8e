import json
import socket
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moe_mx.cli import main
from moe_mx.config import Config
from moe_mx.nn.baseline import Bf16Experts
from moe_mx.recipes.data.corpus import Corpus, Stream
from moe_mx.recipes.data.shards import whole_file
from moe_mx.recipes.data.tokens import Bytes, tokenize
from moe_mx.recipes.run import folder
from moe_mx.recipes.run.learner import Learner, learning_rate
from moe_mx.recipes.run.masters import MasterWeights
from moe_mx.recipes.run.ranks import Ranks
from moe_mx.recipes.run.settings import Training, override, parse
from moe_mx.recipes.scratch.model import LanguageModel
from moe_mx.recipes.scratch.preset import Preset, Shape, read_preset
from moe_mx.recipes.scratch.sizing import flops_per_token
from moe_mx.recipes.scratch.train import build
from tests.helpers import devices
from tests.recipes.runs import TEXT, arguments, losses, python, refusal, rows_of, train

SHAPE = Shape(2, 32, 2, 1, 4, 2, 32, shared_intermediate_size=32)


@devices
def test_tiny_learns_the_standard_library_without_wandb_or_a_network(tmp_path, capsys, monkeypatch, device):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the run opened a connection"))
    assert main(["train", "--preset", "tiny", "--out", str(tmp_path), "--device", device]) == 0
    rows, output = rows_of(tmp_path), capsys.readouterr()
    assert [row["step"] for row in rows] == list(range(1, 21))
    assert rows[-1]["loss"] < 0.9 * rows[0]["loss"]
    assert rows[-1]["held_out_loss"] < 0.9 * rows[0]["initial_held_out_loss"]
    for row in rows:
        assert row["tokens_per_second"] > 0 and row["peak_memory_bytes"] > 0
        assert len(row["expert_load"]) == 4 and sum(row["expert_load"]) == pytest.approx(1, abs=1e-4)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    kernels = json.loads((tmp_path / "run.json").read_text())["kernels"]
    prefix = "cuda." if device == "cuda" else "torch."
    assert any(name.startswith(prefix) and "gemm" in name for name in kernels)
    assert f"kernels: {', '.join(kernels)}" in output.out and "20/20" in output.err


def test_both_precisions_start_from_the_same_weights():
    models = []
    for config in (Config(), None):
        torch.manual_seed(1)
        models.append(LanguageModel(SHAPE, config))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert [sum(isinstance(m, Bf16Experts) for m in model.modules()) for model in models] == [0, 4]


def test_the_model_never_sees_the_token_it_predicts():
    model, tokens = LanguageModel(SHAPE, Config()), torch.randint(255, (2, 12))
    changed = tokens.clone()
    changed[:, 7] += 1
    before, after = model(tokens), model(changed)
    assert torch.equal(before[:, :7], after[:, :7]) and not torch.equal(before[:, 8:], after[:, 8:])


def test_bf16_follows_mxfp8_closely_and_quantizes_nothing(tmp_path, no_plot):
    ours, baseline = train(tmp_path), train(tmp_path, "--precision", "bf16", out="bf16")
    for a, b in zip(ours, baseline, strict=True):
        assert a["loss"] != b["loss"] and a["loss"] == pytest.approx(b["loss"], rel=5e-3)
    assert folder.read_run(tmp_path / "bf16")["kernels"] == []


def test_the_seed_fixes_the_run(tmp_path, no_plot):
    first, again, other = (losses(train(tmp_path, "--seed", seed, out=str(n))) for n, seed in enumerate([3, 3, 4]))
    assert first == again != other


@pytest.mark.parametrize("options", [["--micro-batch-size", 2], ["--set", "training.recompute=true"]])
def test_saving_memory_leaves_the_step_as_it_is(tmp_path, no_plot, options):
    plain, saving = train(tmp_path), train(tmp_path, *options, out="saving")
    assert saving[0]["loss"] == pytest.approx(plain[0]["loss"], rel=1e-5)
    assert saving[0]["grad_norm"] == pytest.approx(plain[0]["grad_norm"], rel=5e-3)
    assert saving[0]["expert_load"] == plain[0]["expert_load"]
    assert saving[-1]["held_out_loss"] == pytest.approx(plain[-1]["held_out_loss"], rel=2e-3)


def test_the_routers_options_reach_it_and_its_losses_are_logged_and_trained_on(tmp_path, no_plot):
    settings = {"groups": 2, "top_groups": 1, "routed_scale": 2.5, "sequence_loss_rate": 0.1, "z_loss_rate": 1.0}
    router = LanguageModel(Shape(1, 32, 2, 1, 4, 2, 32, router_bias=True, **settings), None).blocks[0].moe.router
    assert {key: getattr(router, key) for key in settings} == settings and router.logit_bias is not None
    options = [f"--set=model.{key}={value}" for key, value in settings.items()]
    whole, split = train(tmp_path, *options), train(tmp_path, *options, "--micro-batch-size", 2, out="split")
    weak = train(tmp_path, *options, "--set=model.z_loss_rate=1e-9", "--set=model.balance=loss", out="weak")
    assert whole[0]["loss"] == weak[0]["loss"] and whole[0]["grad_norm"] > 1.5 * weak[0]["grad_norm"]
    assert whole[-1]["router_loss/z"] < 0.9 * weak[-1]["router_loss/z"]
    assert "router_loss/balance" not in whole[0] and 1 <= weak[0]["router_loss/balance"] < 2
    for key in ("router_loss/z", "router_loss/sequence", "grad_norm"):
        assert split[0][key] == pytest.approx(whole[0][key], rel=5e-3)


def test_the_probe_is_logged_and_changes_no_loss(tmp_path, capsys, no_plot):
    plain = train(tmp_path, "--micro-batch-size", 4, out="plain")
    probed = train(tmp_path, "--micro-batch-size", 4, "--probe-every", 2)
    assert losses(probed) == losses(plain) and capsys.readouterr().out.count("SNR dB") == 2
    for product in ("forward", "dgrad", "wgrad"):
        key = f"numerics/blocks.0.moe.experts.down_proj/{product}/snr_db"
        assert [row["step"] for row in probed if key in row] == [2, 4] and 20 < probed[1][key] < 40


def test_master_weights_sum_gradients_in_float32_and_keep_small_updates():
    model = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.weight)
    model.bias.requires_grad_(False)
    masters = MasterWeights(model, torch.bfloat16)
    assert list(masters.parameters) == ["weight"] and model.bias.dtype == torch.bfloat16
    for x in (1.0, 2.0**-12):
        model(torch.tensor([x], dtype=torch.bfloat16)).backward()
    master = masters.parameters["weight"]
    assert master.grad.item() == 1 + 2.0**-12 and model.weight.grad is None
    for _ in range(64):
        master.data -= 2.0**-12
        masters.publish()
    assert model.weight.item() == 1 - 2.0**-6


def test_a_bf16_model_with_masters_trains_and_resumes(tmp_path, no_plot, monkeypatch):
    """What a GPU runs."""
    plain = train(tmp_path, out="float32")
    monkeypatch.setattr(Ranks, "dtype", torch.bfloat16)
    whole = train(tmp_path, out="whole")
    assert 0 < abs(whole[-1]["loss"] - plain[-1]["loss"]) < 0.02
    train(tmp_path, "--stop-after", 1)
    assert losses(train(tmp_path)) == losses(whole)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [4, 8, 6, 4, 2]),
        ({"schedule": "cosine"}, [4, 8, 4 + 8**0.5, 4, 4 - 8**0.5]),
        ({"schedule": "cosine", "min_learning_rate": 4}, [4, 8, 6 + 2**0.5, 6, 6 - 2**0.5]),
        ({"schedule": "wsd", "decay": 0.4, "min_learning_rate": 2}, [4, 8, 8, 6, 4]),
        ({"schedule": "wsd", "decay": 0}, [4, 8, 8, 8, 8]),
        ({"schedule": "wsd", "decay": 1}, [4, 8, 6, 4, 2]),
    ],
)
def test_the_schedules(options, expected):
    training = Training(steps=5, sequence_length=1, batch_size=1, learning_rate=8, warmup=0.4, **options)
    assert [learning_rate(training, step) for step in range(1, 6)] == pytest.approx(expected)


def test_the_model_flops_are_those_of_its_products():
    """Dense layers as wide as the chosen experts make the same products, which torch can count."""
    shape, length = Shape(2, 32, 2, 1, 4, 2, 48, vocab_size=300), 16
    model = LanguageModel(shape, None)
    for block in model.blocks:
        sizes = [(32, 4), (32, 2 * 2 * 48), (2 * 48, 32)]  # the router, and two experts
        block.moe = DenseProducts(sizes)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, length, dtype=torch.int64)).sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    attention = 2 * 3 * 2 * (2 * length * length * 32) / 2  # layers x passes x products x FLOPs, half masked
    assert flops_per_token(shape, length) * length == pytest.approx(products + attention, rel=0.01)


class DenseProducts(torch.nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.router, self.up, self.down = (torch.nn.Linear(*size, bias=False) for size in sizes)

    def forward(self, x):
        return self.down(self.up(x).chunk(2, -1)[0]) * self.router(x).sum()


def test_utilization_is_logged_where_the_card_is_known(tmp_path, monkeypatch, no_plot):
    assert "mfu" not in train(tmp_path, "--steps", 1, out="unknown")[0]
    monkeypatch.setattr("moe_mx.recipes.run.loop.peak_flops", lambda device: 1e6)
    (row,) = train(tmp_path, "--steps", 1)
    flops = flops_per_token(Shape(1, 32, 2, 1, 4, 2, 32), 16) * row["tokens_per_second"]
    assert (row["model_flops_per_second"], row["mfu"]) == pytest.approx((flops, flops / 1e6), rel=1e-2)


def test_an_allocation_that_fails_gets_a_message(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda self, step: torch.empty(1 << 60, dtype=torch.uint8))
    assert "Lower --micro-batch-size" in refusal(capsys, arguments(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["mxfp8", "bf16"])
def test_a_step_never_waits_for_the_gpu(tmp_path, precision):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    tokenize([tmp_path / "text"], Bytes(), tmp_path / "tokens.bin")
    tables = read_preset("tiny")
    override(tables, ["training.micro_batch_size=4"])
    preset, ranks = parse(Preset, tables), Ranks(torch.device("cuda", 0))
    learner = Learner(
        build(preset, precision, ranks),
        Corpus(Stream([whole_file(tmp_path / "tokens.bin", "u1")], 64)),
        preset.training,
        ranks,
    )
    first = learner.step(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [learner.step(step) for step in range(2, 6)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert later[-1]["loss"] < first["loss"]


def test_wandb_gets_every_row(tmp_path):
    pytest.importorskip("wandb")
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    python(
        "-m",
        "moe_mx",
        *arguments(tmp_path, "--wandb", "--probe-every", 4),
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        **homes,
    )
    (log,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    logged = log.read_bytes()
    assert b"expert_load/3" in logged and b"tokens_per_second" in logged and b"wgrad/snr_db" in logged
    assert all(repr(row["loss"]).encode() in logged for row in rows_of(tmp_path / "run"))


def test_optional_packages_may_be_missing(tmp_path, capsys, monkeypatch):
    for package in ("wandb", "matplotlib"):
        monkeypatch.setitem(sys.modules, package, None)
    assert "pip install wandb" in refusal(capsys, arguments(tmp_path, "--wandb"))
    assert len(train(tmp_path)) == 4 and "pip install matplotlib" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", 0], "training.steps is 0, but must be a whole number that is 1 or more"),
        (["--learning-rate", "nan"], "training.learning_rate is nan"),
        (["--micro-batch-size", 3], "--micro-batch-size is 3, but must divide"),
        (["--ep", 2], "launch with torchrun"),
        (["--ep", 3], "must divide the model's 4 experts"),
        (["--stop-after", 0], "--stop-after is 0"),
        (["--sequence-length", 100_000], "lower --sequence-length"),
        (["--precision", "bf16", "--probe-every", 1], "--probe-every measures quantization"),
        (["--set", "mxfp8.backend=cuda"], "backend='cuda' cannot run"),
        (["--set", "model.num_experts=100_000_000"], "num_experts is 100000000"),
        (["--set", "model.layers=1_000_000_000"], "the preset is too large for"),
        (["--set", f"model.vocab_size={10**30}"], "the preset is too large for"),
        (["--set", f"model.hidden_size={10**30}"], "the model cannot be built"),
        (["--batch-size", 10**12], "the preset is too large for"),
        (["--set", "model.vocab_size=100"], "text is read as bytes, which take 256"),
        (["--set", "training.seed=" + "[" * 2000], "training.seed is '[[["),
        (["--set", "model.groups=3"], "the model cannot be built: groups is 3"),
        (["--epochs", 0], "--epochs is 0.0"),
        (["--epochs", 1, "--steps", 2], "give one of them"),
        (["--learning-rate", 1e30], "no checkpoint holds that step"),
    ],
)
def test_a_mistake_gets_a_message(tmp_path, capsys, options, message):
    assert message in refusal(capsys, arguments(tmp_path, *options))
