import pytest
import torch

import moe_mx
from moe_mx import Config, checks
from tests.helpers import assert_same, gpu_backends, layer_problem, problem, run, run_layer


def refuses(error, match, function, *args, **kwargs):
    moe_mx.kernels_used(reset=True)
    with pytest.raises(error, match=match):
        function(*args, **kwargs)
    assert not moe_mx.kernels_used()


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("mat_a", lambda x: x[0], ValueError),
        ("mat_a", lambda x: x.double(), TypeError),
        ("mat_a", lambda x: x.tolist(), TypeError),
        ("mat_a", lambda x: x.to_sparse(), TypeError),
        ("mat_b", lambda w: w[0], ValueError),
        ("mat_b", lambda w: w.mT, ValueError),
        ("mat_b", lambda w: w.float(), TypeError),
        ("mat_b", lambda w: w.to("meta"), ValueError),
        ("offs", lambda offs: offs.long(), TypeError),
        ("offs", lambda offs: offs[:1], ValueError),
        ("offs", lambda offs: None, TypeError),
        ("offs", lambda offs: offs.flip(0), ValueError),
        ("offs", lambda offs: offs + 1, ValueError),
        ("offs", lambda offs: offs - 9, ValueError),
        ("bias", lambda _: torch.zeros(24), ValueError),
        ("bias", lambda _: torch.zeros(2, 24, dtype=torch.int32), TypeError),
        ("out_dtype", lambda _: torch.int8, TypeError),
        ("config", lambda _: "shared", TypeError),
        ("main_grad", lambda _: torch.zeros(2, 16, 24).bfloat16(), TypeError),
        ("main_grad", lambda _: torch.zeros(2, 24, 16), ValueError),
        ("main_grad", lambda _: torch.zeros(24).expand(2, 16, 24), ValueError),
    ],
)
def test_grouped_mm_names_a_bad_argument(name, change, error):
    x, w, _, offs = problem([3, 5], 16, 24, "cpu")
    arguments = {"mat_a": x, "mat_b": w, "offs": offs}
    refuses(error, name, moe_mx.grouped_mm, **arguments | {name: change(arguments.get(name))})


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("hidden", lambda x: x[None], ValueError),
        ("hidden", lambda x: x[:, :8], ValueError),
        ("hidden", lambda x: x.float(), TypeError),
        ("hidden", lambda x: x.to("meta"), ValueError),
        ("top_k_index", lambda index: index.float(), TypeError),
        ("top_k_index", lambda index: index[1:], ValueError),
        ("top_k_index", lambda index: index + 4, ValueError),
        ("top_k_index", lambda index: index - 4, ValueError),
        ("top_k_weights", lambda weights: weights[:, :1], ValueError),
        ("top_k_weights", lambda weights: weights.long(), TypeError),
    ],
)
def test_experts_name_a_bad_argument(name, change, error):
    layer, x, index, weights, _ = layer_problem(10, 16, 8, 3, 2, "cpu")
    arguments = {"hidden": x, "top_k_index": index, "top_k_weights": weights}
    refuses(error, name, layer, **arguments | {name: change(arguments[name])})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("hidden_size", 0, ValueError),
        ("hidden_size", 16.0, TypeError),
        ("intermediate_size", 2**20, ValueError),
        ("num_experts", checks.MAX_EXPERTS + 1, ValueError),
        ("top_k", 5, ValueError),
        ("top_k", True, TypeError),
        ("score", "tanh", ValueError),
        ("balance", "aux", ValueError),
        ("balance_rate", -1, ValueError),
        ("shared_intermediate_size", -1, ValueError),
        ("dtype", torch.int8, TypeError),
        ("config", {}, TypeError),
    ],
)
def test_moe_names_a_bad_option(name, value, error):
    options = {"hidden_size": 16, "intermediate_size": 8, "num_experts": 4, "top_k": 2}
    refuses(error, name, moe_mx.MoE, **options | {name: value})


def test_moe_names_a_bad_input():
    layer = moe_mx.MoE(16, 8, 4, 2)
    refuses(ValueError, "hidden has shape", layer, torch.zeros(2, 32))
    refuses(TypeError, "hidden has", layer, torch.zeros(2, 16).bfloat16())


@pytest.mark.parametrize("name", ["scales", "rounding", "wgrad", "backend"])
def test_config_names_a_bad_option(name):
    refuses(ValueError, f"{name} is 'best'", Config, **{name: "best"})


@pytest.mark.parametrize(
    ("match", "m", "k", "experts"),
    [("rows in mat_a", 2**30 + 1, 8, 1), ("K of mat_b", 8, 2**20 + 1, 1), ("experts in mat_b", 8, 8, 2**16 + 1)],
)
def test_sizes_past_the_limits_are_refused(match, m, k, experts):
    offs = meta(experts, dtype=torch.int32)
    refuses(ValueError, match, moe_mx.grouped_mm, meta(m, k), meta(experts, k, 8), offs=offs)


def test_a_forced_back_end_says_why_it_cannot_run():
    inputs = problem([3, 5], 16, 24, "cpu")
    refuses(moe_mx.KernelUnavailable, "does not run on cpu; only on sm_90", run, *inputs, Config(backend="cuda"))


@gpu_backends
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
@pytest.mark.parametrize("ends", [[200, 100, 256], [100, 200, 257], [-1, 100, 256], [2**31 - 1, -(2**31), 256]])
def test_bad_offsets_on_a_gpu_make_every_result_nan(backend, wgrad, ends):
    x, w, dy, offs = problem([100, 100, 56], 160, 256, "cuda")
    config = Config(wgrad=wgrad, backend=backend)
    before = run(x, w, dy, offs, config)
    assert all(t.isnan().all() for t in run(x, w, dy, offs.new_tensor(ends), config))
    assert_same(run(x, w, dy, offs, config), before)


@gpu_backends
@pytest.mark.parametrize("wgrad", ["mxfp8", "high"])
@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1])
def test_a_bad_expert_id_on_a_gpu_makes_its_token_nan(backend, wgrad, bad):
    layer, x, index, weights, dy = layer_problem(100, 64, 32, 4, 2, "cuda", Config(wgrad=wgrad, backend=backend))
    before = run_layer(layer, x, index, weights, dy)
    index[0, 1] = bad
    y, dx, *_ = run_layer(layer, x, index, weights, dy)
    assert y[0].isnan().all() and dx[0].isnan().all()
    assert_same([y[1:], dx[1:]], [before[0][1:], before[1][1:]])
