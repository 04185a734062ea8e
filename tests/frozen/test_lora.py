"""PEFT's LoRA as a low-rank path beside the experts' weights."""

import copy
from functools import partial

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from peft.tuners.lora import ParamWrapper
from torch.utils.flop_counter import FlopCounterMode

import moe_mx
from moe_mx.kernels import registry
from tests.frozen import oracle
from tests.helpers import (
    LAYER_TOLERANCE,
    assert_close,
    assert_same,
    backends,
    devices,
    error,
    layer_problem,
    scale_modes,
)
from tests.integrations.checkpoints.published import model_of, publish_fp8
from tests.integrations.models import EXPERTS, batch, gradients, logits, ops_run, quantized_layers

NAMES = ("gate_up_proj", "down_proj")


def lora(rank=4, names=NAMES, modules=(), **options):
    parameters = [f"experts.{name}" for name in names]
    return LoraConfig(r=rank, lora_alpha=3, target_modules=list(modules), target_parameters=parameters, **options)


def randomized(model, std=0.1):
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=std)
    return model


class Holder(torch.nn.Module):
    """PEFT cannot adapt the parameters of the outermost module."""

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *args):
        return self.experts(*args)


def run(model, x, index, weights, dy, forward=None):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    y = (model if forward is None else forward)(x, index, weights)
    return y.detach(), *torch.autograd.grad(y, [x, weights, *(p for p in model.parameters() if p.requires_grad)], dy)


def assert_matches_oracle(model, values, scales, dtype=torch.float32, tolerance=LAYER_TOLERANCE, **options):
    """The update is PEFT's own `get_delta_weight`, so the factors are read as PEFT means them."""
    wrappers = {m.parameter_name: m for m in model.modules() if isinstance(m, ParamWrapper)}
    device = next(model.parameters()).device
    _, x, index, weights, dy = layer_problem(300, values[0].shape[2], 1, 3, 2, device, dtype=dtype)
    index = index.masked_fill(index == 1, 3).index_fill(0, torch.tensor([5], device=device), 4)  # expert 1 is idle

    def reference(x, index, weights):
        updates = [
            sum(wrappers[name].get_delta_weight(a).cpu() for a in model.active_adapters) if name in wrappers else 0
            for name in NAMES
        ]
        up, down = (w + update for w, update in zip(values, updates, strict=True))
        return oracle.experts(x.cpu(), index.cpu(), weights.cpu(), up, down, scales, **options).to(x)

    results, expected = run(model, x, index, weights, dy), run(model, x, index, weights, dy, reference)
    assert len(results) == 3 + 2 * len(wrappers) * len(model.active_adapters)
    for position, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_close(actual, wanted, tolerance, f"result {position}")


def adapted(format, config, device="cpu", dtype=torch.float32, **options):
    layer = moe_mx.Experts(4, 160, 96, config=config, device=device, dtype=dtype)
    values = [oracle.ROUNDED[format or "e4m3"](w) for w in layer.parameters()]
    if format:
        moe_mx.quantize_experts(layer, format)
    return randomized(get_peft_model(Holder(layer), lora(**options))), values


@backends
@scale_modes
@pytest.mark.parametrize(("format", "rank"), [("e4m3", 3), ("e2m1", 72)])
def test_outputs_and_gradients_match_the_oracle(device, backend, scales, format, rank):
    model, values = adapted(format, moe_mx.Config(scales, backend=backend), device, rank=rank, use_rslora=True)
    assert_matches_oracle(model, values, scales)


@devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_adapters_beside_short_floats(device, dtype):
    """The oracle rounds no intermediate, so more of the codes that follow differ by a step."""
    model, values = adapted("e4m3", moe_mx.Config("shared"), device, dtype, rank=16)
    assert_matches_oracle(model, values, "shared", dtype, 2.5e-2)


@pytest.mark.parametrize("names", [NAMES, NAMES[:1], NAMES[1:]])
def test_frozen_floats_and_single_projections(names):
    assert_matches_oracle(*adapted(None, moe_mx.Config("shared"), names=names), "shared")


def test_several_adapters_add_up():
    model, values = adapted("e4m3", moe_mx.Config("strict"))
    model.add_adapter("second", lora(rank=7))
    randomized(model).base_model.set_adapter(["default", "second"])
    assert_matches_oracle(model, values, "strict")


@devices
def test_the_generic_route_has_the_path_too(device):
    model, values = adapted("e4m3", moe_mx.Config("shared", wgrad="high"), device)
    # There the path reads unquantized rows, and the routing weight comes last.
    assert_matches_oracle(model, values, "shared", tolerance=7e-2, exact_wgrad=True)


def test_published_experts_with_padding(tmp_path):
    values = publish_fp8(tmp_path, hidden=160, intermediate=192)
    model = get_peft_model(Holder(moe_mx.load_pretrained(tmp_path).get_submodule(EXPERTS[0])), lora())
    assert_matches_oracle(randomized(model), [values[f"{EXPERTS[0]}.{name}"] for name in NAMES], "strict")


@pytest.mark.parametrize(
    ("prepare", "dtype", "size"),
    [(None, torch.float32, 0.005), ("e4m3", torch.bfloat16, 0.005), ("e2m1", torch.bfloat16, 0.001)],
)
def test_all_of_a_small_update_survives_on_mxfp4_values(prepare, dtype, size):
    """Base plus an update of 0.5% of it would round back to the base, and a product in bfloat16 would lose 0.1%."""
    layer, x, index, weights, _ = layer_problem(6000, 128, 128, 4, 2, "cpu", dtype=dtype)
    layer.load_state_dict({name: oracle.in_mxfp4(w) for name, w in layer.state_dict().items()})
    values = [w.detach().double() for w in layer.parameters()]
    if prepare:
        moe_mx.quantize_experts(layer, prepare)
    model = randomized(get_peft_model(Holder(layer), lora()))
    wrappers = {m.parameter_name: m for m in model.modules() if isinstance(m, ParamWrapper)}
    for name, w in zip(NAMES, values, strict=True):
        wrappers[name].scaling["default"] *= (
            size * w.norm() / wrappers[name].get_delta_weight("default").norm()
        ).item()

    def exact(up, down):
        shares = torch.zeros(len(x), 4, dtype=torch.float64).scatter(1, index, weights.double())
        return (oracle.swiglu(x.double() @ up.mT) @ down.mT * shares.T[..., None]).sum(0)

    with torch.no_grad():
        updated = [w + wrappers[name].get_delta_weight("default") for name, w in zip(NAMES, values, strict=True)]
        wanted, effect = exact(*updated) - exact(*values), model(x, index, weights).double()
        with model.disable_adapter():
            effect -= model(x, index, weights)
    assert (effect * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("quantize", [False, True])
def test_no_full_size_sum_and_no_full_wgrad(quantize):
    model = get_peft_model(model_of(hidden=256, intermediate=256), lora())
    (moe_mx.quantize_experts if quantize else moe_mx.convert)(model)
    own, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ops = ops_run(lambda: gradients(model))
    assert "rank_wgrad" in ops and not {"grouped_wgrad", "unquantized_wgrad"} & ops
    assert max(t.numel() for t in saved if t.untyped_storage().data_ptr() not in own) < 4 * 256 * 256


def test_flops_are_those_of_two_passes_and_three_low_rank_products():
    model, _ = adapted("e4m3", moe_mx.Config())
    _, x, index, weights, dy = layer_problem(10, 160, 1, 4, 2, "cpu", dtype=torch.float32)
    with FlopCounterMode(display=False) as counter:
        model(x.requires_grad_(), index, weights).backward(dy)
    assert counter.get_total_flops() == 2 * 20 * (2 * 3 * 160 * 96 + 3 * 4 * (160 + 192 + 96 + 160))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_adapters_go_to_and_from_plain_peft_in_any_order(family, tmp_path):
    plain = model_of(family, 64, 96)
    base = copy.deepcopy(plain)
    plain = randomized(get_peft_model(plain, lora()), 0.5)
    plain.save_pretrained(tmp_path / "theirs")

    before, after = copy.deepcopy(plain), copy.deepcopy(base)
    assert "LoRA on down_proj as a low-rank path" in str(moe_mx.quantize_experts(before))
    moe_mx.quantize_experts(after)
    untuned = logits(after)
    after = PeftModel.from_pretrained(after, tmp_path / "theirs", is_trainable=True)
    assert torch.equal(logits(after), logits(before))
    with after.disable_adapter():
        assert torch.equal(logits(after), untuned)

    seen = {}
    hook = plain.get_base_model().get_submodule("model.layers.0").register_forward_hook
    hook(lambda _, args, out: seen.update(plain=out))
    after.get_base_model().get_submodule("model.layers.0").register_forward_hook(
        lambda _, args, out: seen.update(ours=out)
    )
    logits(plain), logits(after)
    assert error(seen["ours"], seen["plain"]) < 0.08
    with plain.disable_adapter():
        logits(plain)
    assert error(seen["ours"], seen["plain"]) > 0.2

    after.save_pretrained(tmp_path / "ours")
    assert torch.equal(logits(PeftModel.from_pretrained(base, tmp_path / "ours")), logits(plain))


@devices
def test_checkpointing_and_compiling_change_no_gradient(device):
    model = model_of().to(device).train()
    moe_mx.quantize_experts(model, "e2m1")
    model = randomized(get_peft_model(model, lora()))
    expected = gradients(model)
    model.gradient_checkpointing_enable()
    for actual, wanted in zip(gradients(model).values(), expected.values(), strict=True):
        assert_close(actual, wanted, 1e-4)
    assert model.eval().generate(batch(device)[:, :4], max_new_tokens=2, min_new_tokens=2).shape == (2, 6)

    model, _ = adapted("e4m3", moe_mx.Config(), device)
    _, *inputs = layer_problem(40, 160, 1, 4, 2, device, dtype=torch.float32)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for actual, wanted in zip(run(model, *inputs, compiled), run(model, *inputs), strict=True):
        assert_close(actual, wanted, 1e-4)


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    model, _ = adapted("e2m1", moe_mx.Config(), "cuda", torch.bfloat16)
    _, *inputs = layer_problem(300, 160, 1, 4, 2, "cuda")
    expected = run(model, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [run(model, *inputs) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results[-1], expected)


def test_merging_gives_floats_and_unmerging_the_very_codes(tmp_path):
    model = model_of("gpt_oss", 64, 96)
    values = oracle.in_mxfp4(model.get_submodule(EXPERTS[0]).down_proj.mT).mT
    moe_mx.quantize_experts(model, "e2m1")
    model = randomized(get_peft_model(model, lora()))
    before = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(logits(model), before)

    wrapper = model.get_base_model().get_submodule(EXPERTS[0])
    assert wrapper.parameter_name == "down_proj"
    expected = values + wrapper.get_delta_weight("default")
    model.merge_and_unload().save_pretrained(tmp_path)
    plain = type(model.get_base_model()).from_pretrained(tmp_path)
    assert_close(plain.get_submodule(EXPERTS[0]).down_proj, expected, 1e-6)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
@pytest.mark.parametrize(("before", "after"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_codes_turn_into_the_dtype_that_the_model_was_cast_to(family, before, after):
    model = model_of(family, 64, 96).to(before)
    moe_mx.quantize_experts(model)
    trainable = copy.deepcopy(model).to(after)
    moe_mx.quantize_experts(trainable, trainable=True)
    merged = randomized(get_peft_model(model, lora())).to(after).merge_and_unload()
    assert {p.dtype for each in (merged, trainable) for p in each.parameters()} == {logits(merged).dtype} == {after}


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
def test_a_merge_follows_the_cast_that_prepares_a_model_for_kbit_training(family, merge):
    model = model_of(family, 64, 96).bfloat16()
    moe_mx.quantize_experts(model)
    model = randomized(get_peft_model(prepare_model_for_kbit_training(model), lora()))
    cast = copy.deepcopy(model).float()
    getattr(model, merge)(), getattr(cast, merge)()
    assert {p.dtype for p in model.parameters()} == {torch.float32} and torch.equal(logits(model), logits(cast))


@devices
@pytest.mark.parametrize("format", [None, "e2m1"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4"])
def test_no_pass_rounds_a_merged_update_away(device, family, format):
    """Floats lie on the codes too, if transformers has dequantized them from a checkpoint such as gpt-oss."""
    plain = model_of(family, 64, 96)
    for w in (parameter.data for name, parameter in plain.named_parameters() if name.endswith(NAMES)):
        w = w if family == "qwen3_moe" else w.mT
        w.copy_(oracle.in_mxfp4(w))
    model = copy.deepcopy(plain.to(device))
    moe_mx.quantize_experts(model, format) if format else moe_mx.convert(model)
    plain, model = randomized(get_peft_model(plain, lora()), 0.003), get_peft_model(model, lora())
    model.load_state_dict({name: x for name, x in plain.state_dict().items() if "lora_" in name}, strict=False)
    unmerged = logits(model)
    for _ in range(2):
        model.merge_adapter()
        assert_close(logits(model), logits(plain), 1e-4)
        model.unmerge_adapter()
        assert torch.equal(logits(model), unmerged)
    model = model.merge_and_unload()
    assert_close(logits(model), logits(plain), 1e-4)
    moe_mx.quantize_experts(model)
    assert quantized_layers(model) == [True, True]


@devices
def test_a_merged_layer_runs_unquantized_and_trains_another_adapter(device):
    layer = moe_mx.Experts(4, 160, 96, bias=True, device=device)
    for bias in (layer.gate_up_proj_bias, layer.down_proj_bias):
        torch.nn.init.normal_(bias)
    moe_mx.quantize_experts(layer)
    model = randomized(get_peft_model(randomized(get_peft_model(Holder(layer), lora())).merge_and_unload(), lora()))
    wrappers = {m.parameter_name: m for m in model.modules() if isinstance(m, ParamWrapper)}
    _, x, index, weights, dy = layer_problem(50, 160, 1, 4, 2, device, dtype=torch.float32)
    index = index.masked_fill(index == 1, 4)

    def exact(x, index, weights):
        up, down = ((getattr(layer, name) + wrappers[name].get_delta_weight("default")).double() for name in NAMES)
        shares = weights.new_zeros(len(x), 5).scatter_add(1, index, weights)[:, :4]
        y = oracle.swiglu(x.double() @ up.mT + layer.gate_up_proj_bias[:, None]) @ down.mT
        return ((y + layer.down_proj_bias[:, None]) * shares.T[..., None]).sum(0).float()

    for actual, wanted in zip(*(run(model, x, index, weights, dy, f) for f in (None, exact)), strict=True):
        assert_close(actual, wanted, 5e-3)


@pytest.mark.parametrize("kind", ["converted", "converted last", "ours"])
@pytest.mark.parametrize("tuner", [LoraConfig, partial(LoraConfig, use_dora=True), IA3Config])
def test_no_pass_rounds_away_what_is_merged_into_a_dense_layer(kind, tuner):
    plain, x = torch.nn.Sequential(torch.nn.Linear(256, 128)), torch.randn(64, 256)
    plain[0].weight.data.copy_(oracle.ROUNDED["e4m3"](plain[0].weight[None])[0])
    model = torch.nn.Sequential(moe_mx.Linear(256, 128)) if kind == "ours" else copy.deepcopy(plain)
    model.load_state_dict(plain.state_dict())
    if kind == "converted":
        moe_mx.convert(model, linears="*")
    options = {"feedforward_modules": []} if tuner is IA3Config else {}
    plain, model = (get_peft_model(each, tuner(target_modules=["0"], **options)) for each in (plain, model))
    if kind == "converted last":
        moe_mx.convert(model, linears="*")
    for parameter in (parameter for parameter in plain.parameters() if parameter.requires_grad):
        parameter.data += 1e-3 * torch.randn_like(parameter)
    model.load_state_dict(plain.state_dict())
    unmerged = model(x)
    for _ in range(2):
        model.merge_adapter()
        assert_close(model(x), plain(x), 1e-5)
        model.unmerge_adapter()
        assert error(model(x), unmerged) < 0.1 * error(unmerged, plain(x))
    assert_close(model.merge_and_unload()(x), plain(x), 1e-5)


@pytest.mark.parametrize("dense", [False, True])
def test_unmerging_a_second_adapter_keeps_the_first(dense):
    model = model_of("llama4", 64, 96)
    for w in (w.data for w in model.parameters() if w.ndim > 1):
        w.copy_((w * 256).to(torch.float8_e4m3fn).float() / 256)
    moe_mx.convert(model, linears="*.q_proj")
    config = LoraConfig(target_modules=["q_proj"]) if dense else lora()
    model = randomized(get_peft_model(model, copy.deepcopy(config)), 1e-4).merge_and_unload()
    expected, model = logits(model), get_peft_model(model, config)
    model.merge_adapter(), model.unmerge_adapter()
    assert torch.equal(logits(model.unload()), expected)


def test_floats_that_lie_between_codes_stay_in_mxfp8_when_merged():
    model = model_of().bfloat16()
    moe_mx.convert(model, linears="*.q_proj")
    merged = randomized(get_peft_model(model, lora(modules=["q_proj"]))).merge_and_unload()
    assert (
        quantized_layers(merged) == [True, True] and merged.model.layers[0].self_attn.q_proj.config == moe_mx.Config()
    )


def test_choosing_the_implementation_by_name_takes_over_the_adapters():
    model = randomized(get_peft_model(model_of(), lora()), 0.003)
    converted = copy.deepcopy(model)
    moe_mx.convert(converted)
    model.set_experts_implementation("moe_mx")
    assert torch.equal(logits(model), logits(converted))


def test_trainer_tunes_and_saves_an_adapter(tmp_path):
    model = model_of(hidden=64, intermediate=32)
    moe_mx.quantize_experts(model)
    model, tokens = get_peft_model(model, lora()), batch()
    options = {"max_steps": 3, "learning_rate": 0.03, "save_steps": 3, "logging_steps": 1, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens])
    trainer.train()
    first, _, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < first and (tmp_path / "checkpoint-3" / "adapter_model.safetensors").exists()


def test_what_is_no_low_rank_path_takes_pefts_route_and_is_reported():
    model = randomized(get_peft_model(model_of("gpt_oss", 64, 96), lora(names=["down_proj", "down_proj_bias"])))
    text = moe_mx.quantize_experts(model).converted[f"base_model.model.{EXPERTS[0]}.base_layer.base_layer"]
    assert "LoRA on down_proj as a low-rank path" in text and "LoRA on down_proj_bias by PEFT's own route" in text
    assert all(gradient.any() for gradient in gradients(model).values())


def test_a_foreign_wrapper_takes_its_own_route_on_floats_and_is_refused_on_codes(monkeypatch):
    monkeypatch.setattr(registry, "_warned", set())

    class Foreign(ParamWrapper):
        pass

    model = randomized(get_peft_model(model_of(), lora(names=["down_proj"])))
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            module.__class__ = Foreign
    assert "by PEFT's own route, since Foreign is a subclass" in str(moe_mx.convert(model))
    with pytest.warns(RuntimeWarning, match="PEFT adds its adapter to the whole of down_proj"):
        assert "grouped_wgrad" in ops_run(lambda: gradients(model))
    with pytest.raises(ValueError, match="Foreign is a subclass"):
        moe_mx.quantize_experts(model)
