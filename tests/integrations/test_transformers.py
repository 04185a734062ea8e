import copy

import pytest
import torch
import transformers

import moe_mx
import moe_mx.integrations.transformers
from tests.helpers import assert_close, assert_same, devices, error, gpu
from tests.integrations import families as sweep
from tests.integrations.models import EXPERTS, batch, gradients, logits, model_of, ops_run, quantized_layers

FUSED = ["mixtral", "qwen3_moe", "deepseek_v3", "olmoe", "granitemoe", "llama4"]
# Transposed, biased and interleaved; ungated; a clamped gate; GELU.
FUSED += ["gpt_oss", "nemotron_h", "deepseek_v4", "gemma4"]
# Soft caps on gate and up.
UNFUSED = ["inkling2"]
POST_NORM = ["ergo", "muse_spark"]
layouts = pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4"])


def skip_if_missing(family):
    if family in UNFUSED + POST_NORM and family not in sweep.families():
        pytest.skip(f"transformers {transformers.__version__} has no {family}")


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32), gpu("cuda", torch.bfloat16)])
@pytest.mark.parametrize("family", FUSED + UNFUSED + POST_NORM)
def test_gradients_are_close_to_eager_but_not_equal_and_the_loss_falls(family, device, dtype):
    skip_if_missing(family)
    ops = ops_run(lambda: sweep.check(family, device, dtype))
    assert {"grouped_gemm", "weights_gemm"} & ops and "grouped_wgrad" in ops
    assert family in POST_NORM or ("activate_backward" in ops) == (family in FUSED)


def test_the_sweep_fails_a_model_that_is_not_quantized(monkeypatch):
    convert = moe_mx.convert
    monkeypatch.setattr(moe_mx, "convert", lambda model: convert(copy.deepcopy(model)))
    with pytest.raises(AssertionError, match=r"differs from eager's by 0\.00%"):
        sweep.check("mixtral")


def expert_pair(family):
    """A family's experts module, converted and eager."""
    eager = next(module for module in sweep.tiny_model(family).modules() if hasattr(module, "has_gate"))
    converted = copy.deepcopy(eager)
    moe_mx.convert(converted)
    return converted, eager


def run(experts, x, index, weights, dy):
    """Returns y and the gradients of x, weights and the parameters."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = experts(x, index, weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights, *experts.parameters()), dy)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h", *POST_NORM])
def test_a_slot_of_another_rank_adds_nothing(family):
    skip_if_missing(family)
    converted, eager = expert_pair(family)
    (x, dy), (weights, index) = torch.randn(2, 120, 64), torch.rand(120, 4).topk(2)
    elsewhere = torch.rand(120, 2) < 0.5
    results = run(converted, x, index.masked_fill(elsewhere, 4), weights, dy)
    eager.register_forward_pre_hook(lambda _, args: (args[0], args[1], args[2].masked_fill(elsewhere, 0)))
    expected = run(eager, x, index, weights, dy)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, sweep.MOST_ERROR)
    assert not results[2][elsewhere].any()


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4_gives_its_input_and_router_their_gradients(top_k):
    eager = model_of("llama4", num_experts_per_tok=top_k).model.layers[0].feed_forward
    converted = copy.deepcopy(eager)
    moe_mx.convert(converted)
    x, dy = torch.randn(2, 60, 64, requires_grad=True), torch.randn(120, 64)
    results = []
    for block in (converted, eager):
        y, router_logits = block(x)
        results.append((y, router_logits, *torch.autograd.grad(y, (x, *block.parameters()), dy)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, sweep.MOST_ERROR)


def test_the_implementation_can_be_chosen_by_name(tmp_path):
    model = model_of()
    model.save_pretrained(tmp_path)
    named = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moe_mx")
    moe_mx.convert(model)
    assert quantized_layers(named) == [True, True]
    assert torch.equal(logits(named), logits(model))
    moe_mx.convert(named, filter=lambda name, _: name == EXPERTS[1])
    assert quantized_layers(named) == [False, True]
    moe_mx.unconvert(named)
    named.set_experts_implementation("eager")
    assert quantized_layers(named) == [False, False]


def test_a_feature_that_is_not_implemented_is_never_left_out():
    model = model_of()
    model.set_experts_implementation("moe_mx")
    model.get_submodule(EXPERTS[0]).has_second_gate = True
    with pytest.raises(NotImplementedError, match="sets has_second_gate"):
        logits(model)


@devices
@layouts
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(family, device, reentrant):
    model = model_of(family).to(device)
    moe_mx.convert(model)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name, gradient in gradients(model).items():
        assert_close(gradient, expected[name], 1e-5, name)


@devices
@layouts
def test_generate_runs_in_mxfp8_and_agrees_with_a_full_forward(family, device):
    model = model_of(family).to(device).eval()
    model.set_experts_implementation("grouped_mm" if family != "llama4" else "eager")
    moe_mx.convert(model)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(batch(device), do_sample=False, **options)
    with torch.no_grad():
        expected = model(output.sequences[:, :-1]).logits[:, -3:]
        moe_mx.unconvert(model)
        unquantized = model(output.sequences[:, :-1]).logits[:, -3:]
    for step, actual in enumerate(output.logits):
        assert error(actual, expected[:, step]) < error(actual, unquantized[:, step]) / 3


@layouts
def test_save_pretrained_writes_the_same_files_as_before(family, tmp_path):
    model = model_of(family)
    model.save_pretrained(tmp_path / "before")
    moe_mx.convert(model, linears="*.q_proj")
    model.save_pretrained(tmp_path / "after")
    before, after = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("before", "after"))
    assert "model.safetensors" in after and after == before


@devices
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_mixed_dtypes(family, device):
    converted, eager = (module.to(device) for module in expert_pair(family))
    (x, dy), (weights, index) = torch.randn(2, 120, 64, device=device), torch.rand(120, 4, device=device).topk(2)
    expected = run(eager, x, index, weights, dy)
    with torch.autocast(device, torch.bfloat16):
        under_autocast = run(converted, x, index, weights, dy)
    assert all(result.dtype == torch.float32 for result in under_autocast)
    for results in (under_autocast, run(converted.bfloat16(), x, index, weights, dy)):
        assert results[0].dtype == torch.float32
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted, sweep.MOST_ERROR)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_converted_experts_compile_as_one_graph(family):
    converted, _ = expert_pair(family)
    (x, dy), (weights, index) = torch.randn(2, 40, 64), torch.rand(40, 4).topk(2)
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    assert_same(run(compiled, x, index, weights, dy), run(converted, x, index, weights, dy))


@pytest.mark.parametrize("kind", ["converted", "Experts", "Linear"])
def test_layers_that_are_compiled_one_by_one_share_a_graph_only_if_their_configs_are_equal(kind):
    x, (weights, index), graphs = torch.randn(40, 64), torch.rand(40, 4).topk(2), []

    def block(layer):
        hidden = moe_mx.linear(x, torch.eye(64))  # which reads the default Config
        return layer(hidden) if kind == "Linear" else layer(hidden, index, weights)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for config in (None, None, moe_mx.Config(rounding="floor")):
        if kind == "converted":
            moe_mx.convert(layer := expert_pair("mixtral")[0], config)
        else:
            layer = (
                moe_mx.Linear(64, 64, config=config) if kind == "Linear" else moe_mx.Experts(4, 64, 64, config=config)
            )
        assert_same(compiled(layer), block(layer))
    assert len(graphs) == 2


FIRST = {}  # torch.compile does not check that an argument's attribute is still the object that a global has


@pytest.mark.parametrize("differs", ["activation", "config", "filter"])
def test_a_layer_keeps_its_own_settings_in_code_that_also_runs_a_global_layer(differs):
    x, (weights, index), floor = torch.randn(40, 64), torch.rand(40, 4).topk(2), moe_mx.Config(rounding="floor")
    if differs == "activation":
        layers = [moe_mx.Experts(4, 64, 64, activation=name) for name in ("swiglu", "swiglu", "geglu")]
    else:
        layers = torch.nn.ModuleList(expert_pair("mixtral")[0] for _ in range(3))
        moe_mx.convert(layers, **{differs: floor if differs == "config" else lambda *_: floor})
        moe_mx.convert(layers[2])
    FIRST["layer"] = layers[0]

    def block(layer):
        return layer(FIRST["layer"](x, index, weights), index, weights)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    for layer in layers[1:]:
        assert_same(compiled(layer), block(layer))


@devices
def test_trainer_trains_checkpoints_and_resumes(device, tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": row, "labels": row} for row in batch()]
    options = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "learning_rate": 3e-3, "report_to": "none"}
    options |= {"bf16": True, "gradient_checkpointing": True, "use_cpu": device == "cpu", "disable_tqdm": True}

    def train(**resume):
        torch.manual_seed(0)
        model = model_of("gpt_oss")  # Trainer cannot resume a family whose keys save_pretrained renames, as Mixtral's
        moe_mx.convert(model)
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data)
        assert "grouped_wgrad" in ops_run(lambda: trainer.train(**resume))
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    losses = train()
    assert losses[-1] < losses[0] - 0.3
    assert train(resume_from_checkpoint=str(tmp_path / "checkpoint-3")) == pytest.approx(losses, rel=1e-3)


@devices
@layouts
@pytest.mark.parametrize("convert_first", [True, False])
def test_lora_on_expert_weights(family, device, convert_first):
    peft = pytest.importorskip("peft")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    # One layer, so that both models route alike.
    base = sweep.tiny_model(family, num_hidden_layers=1).to(device)
    eager = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(lora))
    if convert_first:
        moe_mx.convert(base)
    model = peft.get_peft_model(base, lora)
    if not convert_first:
        moe_mx.convert(model)
    model.load_state_dict(eager.state_dict())

    actual, expected = gradients(model), gradients(eager)
    assert len(actual) == 4
    for name, gradient in actual.items():
        assert sweep.LEAST_ERROR < error(gradient, expected[name]) < sweep.MOST_ERROR, name
    merged, eager = model.merge_and_unload(), eager.merge_and_unload()
    moe_mx.convert(eager)
    assert quantized_layers(merged) == [True]
    assert torch.equal(logits(merged), logits(eager))


def test_the_name_is_refused_where_experts_would_ignore_it(tmp_path, monkeypatch):
    (model := model_of("llama4")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Llama4TextExperts ignores it.*moe_mx\.convert"):
        type(model).from_pretrained(tmp_path, experts_implementation="moe_mx")
    with pytest.raises(ValueError, match="Llama4TextExperts ignores it"):
        model.set_experts_implementation("moe_mx")

    class LigerExperts(torch.nn.Module):  # Liger puts its class in the place of the model's
        def __init__(self, config):
            super().__init__()

    (config := model_of().config)._experts_implementation = "moe_mx"
    monkeypatch.setattr(transformers.models.mixtral.modeling_mixtral, "MixtralExperts", LigerExperts)
    with pytest.raises(ValueError, match=r"LigerExperts ignores it.*swiglu=False"):
        transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize("when", ["loading", "later"])
def test_experts_that_were_chosen_by_name_are_watched(when, tmp_path):
    (model := model_of()).save_pretrained(tmp_path)
    if when == "loading":
        model = type(model).from_pretrained(tmp_path, experts_implementation="moe_mx")
    else:
        model.set_experts_implementation("moe_mx")
    model.get_submodule(EXPERTS[1]).forward = lambda hidden, *_: hidden
    with pytest.raises(RuntimeError, match="has replaced the forward"):
        logits(model)
    model.set_experts_implementation("eager")
    assert quantized_layers(model) == [False, False]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_trainer_resumes_with_all_the_weights(family, tmp_path):
    def train(**options):
        moe_mx.convert(model := copy.deepcopy(first))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.05, use_cpu=True, disable_tqdm=True
        )
        data = [{"input_ids": ids, "labels": ids} for ids in batch()]
        transformers.Trainer(model, arguments, None, data).train(**options)
        return model

    first = model_of(family)
    whole, resumed = train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    whole.save_pretrained(tmp_path / "shards", max_shard_size=40_000)  # which puts a layer's experts in several files
    moe_mx.convert(first)
    transformers.trainer_utils.load_sharded_checkpoint(first, tmp_path / "shards", strict=False)
    torch.testing.assert_close(first.state_dict(), whole.state_dict(), rtol=0, atol=0)
