"""Launch plans. Without a GPU, a stand-in for the driver reads each launch's arguments as the driver would."""

import contextlib
import ctypes
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import moe_mx
from moe_mx import Config
from moe_mx.cli.bench.timing import captured
from moe_mx.kernels import ops, plans, registry
from moe_mx.kernels.cuda import layer as cuda_layer
from moe_mx.kernels.cuda.runtime import arguments, driver
from moe_mx.kernels.operands import Counted
from tests.helpers import assert_same, dirty, layer_problem, problem, run, run_layer

SHARED = Config("shared")

MAP = struct.Struct("Qq112x")  # an address, and a hash of the rest


def encode(tensor):
    return MAP.pack(tensor.address, hash(tensor[1:]))


def load(entry, template, index):
    return driver.instance_name(entry, template), arguments.layout_of(entry.file, entry.function)


class Driver:
    def __init__(self):
        self.launches = []  # of each, its constants and its addresses

    def CUtensorMap(self, _ptr):
        return ctypes.c_uint64.from_address(_ptr)

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        assert ctypes.addressof(tensor_map) % 64 == address % 16 == 0
        tensor_map.value = address
        return (0,)

    def cuLaunchKernel(self, function, *rest):
        (name, layout), (*shape, _, parameters, _) = function, rest
        packed = ctypes.string_at(ctypes.c_uint64.from_address(parameters).value, layout.packer.size)
        constants, addresses = [name, *shape], []
        for leaf, value in zip(layout.leaves, layout.packer.unpack(packed), strict=True):
            if leaf.code == arguments.MAP:
                address, value = MAP.unpack(value)
                addresses.append(address)
            (addresses if leaf.code == arguments.POINTER else constants).append(value)
        self.launches.append((constants, addresses))
        return (0,)

    def cuCtxGetCurrent(self):
        return 0, -1  # the index of a tensor on the CPU


@pytest.fixture
def fake(monkeypatch):
    stand_in = Driver()
    for name, value in {"api": lambda: stand_in, "encode": encode, "load": load, "_context": int}.items():
        monkeypatch.setattr(driver, name, value)
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 2)
    monkeypatch.setattr(ops, "arch_of", lambda device: "sm_90")
    monkeypatch.setattr(plans, "_can_replay", lambda x: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    plans._known.cache_clear()
    yield stand_in
    plans._known.cache_clear()


def allocations(step):
    """By the profiler, as a dispatch mode would send the step another way."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return sum(event.name in ("aten::empty", "aten::empty_strided") for event in profile.events())


def launches_of(fake, step, inputs):
    """Each launch's constants, and its addresses: as a place in an input or a result, or else as "scratch"."""
    fake.launches.clear()
    tensors = [*inputs, *step()]

    def place(address):
        inside = (i for i, x in enumerate(tensors) if 0 <= address - x.data_ptr() < x.nbytes)
        return next(((i, address - tensors[i].data_ptr()) for i in inside), "scratch" if address else None)

    return [(constants, list(map(place, addresses))) for constants, addresses in fake.launches], len(inputs)


@pytest.mark.parametrize("options", [{}, {"activation": "gpt_oss", "bias": True}])
def test_a_replay_launches_what_the_pass_would(fake, options):
    def launches():
        layer, *inputs = layer_problem(300, 136, 72, 4, 2, "cpu", SHARED, **options)
        found, count = launches_of(fake, lambda: run_layer(layer, *inputs), [*inputs, *layer.parameters()])
        # A freed buffer's memory may become a result's, so only the inputs can be told apart for sure.
        return [
            (constants, [p if p is None or (p != "scratch" and p[0] < count) else "own" for p in places])
            for constants, places in found
        ]

    first, _, replayed = (launches() for _ in range(3))
    assert replayed == first and len(first) > 15


@pytest.mark.parametrize(("tokens", "first"), [(30, "cuda.activated_gemm"), (1200, "cuda.swiglu_gemm")])
def test_a_layer_reports_only_cuda_kernels_whether_it_fuses_swiglu_or_not(fake, tokens, first):
    inputs = layer_problem(tokens, 2048, 128, 2, 2, "cpu", SHARED)
    for _ in range(3):  # the last replays a plan
        moe_mx.kernels_used(reset=True)
        run_layer(*inputs)
        used = moe_mx.kernels_used()
        assert [choice.kernel.name for choice in used if choice.request.op == "activated_gemm"] == [first]
        assert {choice.kernel.backend for choice in used} == {"cuda"}


def test_a_step_makes_few_launches_and_allocations(fake, monkeypatch):
    monkeypatch.setattr(moe_mx.checks, "check_expert_ids", lambda *args: None)  # which runs only on the CPU
    inputs = layer_problem(300, 128, 128, 4, 2, "cpu", SHARED)
    operands = problem([100, 60], 128, 128, "cpu")
    for step, most_launches, most_allocations in [
        (lambda: run_layer(*inputs), 17, 12),
        (lambda: run(*operands, SHARED), 7, 7),
    ]:
        step(), step()
        fake.launches.clear()
        assert 0 < allocations(step) <= most_allocations and 0 < len(fake.launches) <= most_launches


def test_a_trace_launches_nothing_and_its_program_scales_what_is_counted(fake):
    x, recorded = torch.ones(64), []
    with registry.tracing(registry.Trace([], recorded.append)):
        fields = dict(x=x, strides=(Counted(16), 16), out=None, count=Counted(3 << 32), width=Counted(64))
        driver.launch(cuda_layer.CAST, (x.dtype, x.dtype), x, 5, **fields)
    assert not fake.launches and recorded[0].addresses == [x.data_ptr(), 0]
    program = recorded[0].link(recorded, [(1, 48), None])
    program((0, 1 << 40), 3, 8), program((0, 4096), 8, 8)
    kernel = ["cast<float, float>", 5, 1, 1, 256, 1, 1, 0]
    assert fake.launches == [
        ([*kernel, 6, 16, 9 << 29, 24], [(1 << 40) + 48, 0]),
        ([*kernel, 16, 16, 3 << 32, 64], [4144, 0]),
    ]


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x, index, weights: (x.half(), index, weights), TypeError, "but hidden has torch.float16"),
        (lambda x, index, weights: (x, index.float(), weights), TypeError, "top_k_index has dtype"),
        (lambda x, index, weights: (x, index, weights[:-1]), ValueError, "top_k_weights has shape"),
        (lambda x, index, weights: (x, index, None), TypeError, "top_k_weights is a NoneType"),
        (lambda x, index, weights: (None, index, weights), TypeError, "hidden is a NoneType"),
        (lambda x, index, weights: (x, index.tolist(), weights), TypeError, "top_k_index is a list"),
        (lambda x, index, weights: (x.to("meta"), index, weights), ValueError, "hidden is on meta"),
    ],
)
def test_a_layer_that_replays_still_refuses_bad_input(fake, spoil, error, message):
    layer, *inputs, _ = layer_problem(30, 64, 32, 4, 2, "cpu", SHARED)
    for _ in range(3):
        layer(*inputs)
    for _ in range(3):
        with pytest.raises(error, match=message):
            layer(*spoil(*inputs))


def test_a_replay_reads_the_weights_that_are_kept_now(fake):
    layer, *inputs = layer_problem(30, 64, 32, 4, 2, "cpu", SHARED)

    def launched():
        fake.launches.clear()
        run_layer(layer, *inputs)
        return [constants[0].partition("<")[0] for constants, _ in fake.launches]

    outside = [launched() for _ in range(3)]
    with moe_mx.reuse_weights():
        first, *inside = (launched() for _ in range(4))
        with torch.no_grad():
            layer.down_proj.add_(1)
        changed = launched()
    assert [names.count("quantize_matrices") for names in (first, inside[-1], changed)] == [4, 0, 2]
    assert "converting_gemm" not in inside[-1] and launched() == outside[0] == outside[2]


def test_a_main_grad_without_memory_is_not_taken_for_a_null_argument(fake):
    layer, *inputs, _ = layer_problem(30, 64, 32, 4, 2, "cpu", SHARED, use_main_grad=True)
    layer.gate_up_proj.requires_grad_(False)
    main_grad = layer.down_proj.main_grad = torch.zeros(layer.down_proj.shape)
    main_grad.untyped_storage().resize_(0)  # as a trainer does that offloads its gradients
    for _ in range(2):
        layer(*inputs)
    main_grad.untyped_storage().resize_(main_grad.nbytes)
    launches, _ = launches_of(fake, lambda: [layer(*inputs)], [main_grad])
    places = [place for _, of_launch in launches for place in of_launch]
    assert None in places and (0, 0) not in places


IN_TURN = [plans._Buffer(0, *life) for life in [(5000, 0, 1), (3000, 1, 2), (4000, 2, 3), (100, 0, 3), (5000, 3, 3)]]


def test_buffers_whose_lives_do_not_meet_share_scratch():
    (offsets,) = plans._pack(IN_TURN, [])
    assert max(offsets[each] + each.size for each in offsets) < sum(each.size for each in IN_TURN)


BUFFERS = st.builds(
    lambda size, first, launches: plans._Buffer(0, size, first, first + launches),
    *(st.integers(1, 9000), st.integers(0, 6), st.integers(0, 2)),
)


@example(buffers=IN_TURN, results=[])
@given(buffers=st.lists(BUFFERS, max_size=12), results=st.lists(BUFFERS, max_size=3))
def test_no_launch_overwrites_a_buffer_in_use_or_a_result_that_is_begun(buffers, results):
    rooms = plans._pack(buffers, results)
    assert sorted(id(each) for room in rooms for each in room) == sorted(map(id, buffers))
    for room, result in zip(rooms, (*results, None), strict=True):
        for each, offset in room.items():
            assert offset % plans.ALIGNMENT == 0
            assert result is None or (each.last < result.first and offset + each.size <= result.size)
        for a, b in itertools.combinations(room, 2):
            apart = room[a] + a.size <= room[b] or room[b] + b.size <= room[a]
            assert apart or a.last < b.first or b.last < a.first


def test_a_replay_works_in_a_result_until_the_launch_that_writes_it(fake):
    @plans.planned
    def step(x):
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            x = ops.cast(x, dtype, "cuda")
        return [x]

    x = torch.ones(2000)
    step(x), step(x)
    launches, _ = launches_of(fake, lambda: step(x), [x])
    assert [places for _, places in launches] == [[(0, 0), (1, 0)], [(1, 0), "scratch"], ["scratch", (1, 0)]]


def test_a_pass_that_runs_torch_or_reads_one_tensor_twice_gets_no_plan(fake):
    runs = []

    @plans.planned
    def step(offs, other, use_torch):
        runs.append(1)
        return [ops.plan_groups(offs + 0 if use_torch else offs, 9, "cuda").chunks]

    offs = torch.tensor([4, 9], dtype=torch.int32)
    for args, expected in [((offs, None, False), 2), ((offs, None, True), 4), ((offs, offs, False), 4)]:
        runs.clear()
        for _ in range(4):
            step(*args)
        assert len(runs) == expected


def test_plans_do_not_pile_up_with_token_counts(fake):
    x, w, _, offs = problem([1], 16, 16, "cpu")
    for rows in range(1, plans.MOST_PLANS + 20):
        moe_mx.grouped_mm(x.expand(rows, -1), w, offs=offs, config=SHARED)
    assert plans._known.cache_info().currsize == plans.MOST_PLANS


def test_a_replay_reports_its_kernels_and_yields_to_a_new_one(fake, monkeypatch):
    x, w, _, offs = problem([5, 7], 16, 16, "cpu")
    used = []
    for _ in range(3):
        moe_mx.kernels_used(reset=True)
        moe_mx.grouped_mm(x, w, offs=offs, config=SHARED)
        used.append({choice.kernel.name for choice in moe_mx.kernels_used()})
    assert used[0] == used[2] and "cuda.plan_groups" in used[2]
    monkeypatch.setattr(registry, "_kernels", dict(registry._kernels))
    monkeypatch.setattr(registry, "_choices", dict(registry._choices))
    calls = []
    moe_mx.register_kernel("weights_gemm", "mine")(lambda *args: calls.append(1))
    for _ in range(4):
        moe_mx.grouped_mm(x, w, offs=offs, config=SHARED)
    assert len(calls) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [50, 6000])
@pytest.mark.parametrize(
    ("config", "options"),
    [(Config(), {}), (Config("strict"), {}), (Config(saved="mxfp8"), {"activation": "gpt_oss", "bias": True})],
)
def test_replays_give_the_bits_of_the_pass_on_new_tensors_streams_and_threads(tokens, config, options):
    problems = [layer_problem(tokens, 264, 192, 5, 2, "cuda", config, **options) for _ in range(4)]
    with registry.watching():
        expected = [run_layer(*inputs) for inputs in problems]
    torch.cuda.synchronize()

    def repeat(inputs):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [(dirty("cuda"), run_layer(*inputs))[1] for _ in range(4)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for results, right in zip(pool.map(repeat, problems), expected, strict=True):
            for result in results:
                assert_same(result, right)
    with registry.watching():
        unplanned = allocations(lambda: run_layer(*problems[0]))
    assert 0 < allocations(lambda: run_layer(*problems[0])) < unplanned / 2


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"activation": "gpt_oss", "bias": True}])
def test_gradients_whose_memory_served_as_scratch_have_the_bits_of_the_pass(options, monkeypatch):
    """Many experts with many rows: a GEMM discards lines of L2 in what then becomes a gradient. One expert has none."""
    lodgers, pack = [], plans._pack
    monkeypatch.setattr(plans, "_pack", lambda *args: lodgers.append((rooms := pack(*args))[:-1]) or rooms)
    layer, x, index, weights, dy = layer_problem(8192, 1024, 512, 96, 8, "cuda", Config(), **options)
    inputs = layer, x, index.clamp(min=1), weights, dy
    with registry.watching():
        expected = run_layer(*inputs)
    for _ in range(4):
        assert_same(run_layer(*inputs), expected)
    assert max(each.size for room in lodgers[-1] for each in room) > 1 << 26


@pytest.mark.gpu
@pytest.mark.parametrize("scope", [contextlib.nullcontext, moe_mx.reuse_weights])
@pytest.mark.parametrize("options", [{}, {"activation": "gpt_oss", "bias": True}])
def test_a_plan_follows_new_values_and_can_be_captured(scope, options):
    layer, *inputs = layer_problem(300, 264, 192, 5, 2, "cuda", Config(), **options)
    with scope():
        for _ in range(3):
            other, *values = layer_problem(300, 264, 192, 5, 2, "cuda", Config(), **options)
            with registry.watching():
                expected = run_layer(other, *values)
            layer.load_state_dict(other.state_dict())
            for target, value in zip(inputs, values, strict=True):
                target.detach().copy_(value)
            for _ in range(4):
                assert_same(run_layer(layer, *inputs), expected)
        assert_same(captured(lambda: run_layer(layer, *inputs))(), expected)
