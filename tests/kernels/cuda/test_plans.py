"""Launch plans. Without a GPU, a stand-in for the driver reads each launch's arguments as the driver would."""

import ctypes
import functools
import itertools
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import moe_mx
from moe_mx import Config
from moe_mx.cli.bench.timing import captured
from moe_mx.functional.mlp import fused, sorted_expert_mlp
from moe_mx.functional.mlp.exchange import Local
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
    plans._entry.cache_clear()
    yield stand_in
    plans._entry.cache_clear()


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
        layer, *inputs = layer_problem(304, 136, 72, 4, 2, "cpu", SHARED, **options)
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
        fields = dict(x=x, slot_rows=None, out=None, tokens=Counted(3 << 32), top_k=16, width=Counted(64))
        driver.launch(cuda_layer.COMBINE, (), x, 5, **fields)
    assert not fake.launches and recorded[0].addresses == [x.data_ptr(), 0, 0]
    program = recorded[0].link(recorded, [(1, 48), None, None])
    program((0, 1 << 40), 3, 8), program((0, 4096), 8, 8)
    kernel = ["combine", 5, 1, 1, 256, 1, 1, 0]
    assert fake.launches == [
        ([*kernel, 9 << 29, 16, 24], [(1 << 40) + 48, 0, 0]),
        ([*kernel, 3 << 32, 16, 64], [4144, 0, 0]),
    ]


def steps(device, hidden=128):
    """Each takes a token count, and returns a step on new inputs of that count."""
    layer = layer_problem(1, hidden, 128, 5, 2, device, SHARED)[0]
    biased = layer_problem(1, hidden, 72, 5, 2, device, SHARED, activation="gpt_oss", bias=True)[0]
    w = problem([0] * 3, hidden, 72, device)[1]

    def routed(layer, dtype, count):
        _, x, index, weights, dy = layer_problem(count, hidden, 1, 6, 2, device)  # the id 5 is an unused slot
        return functools.partial(run_layer, layer, x, index, weights.to(dtype), dy)

    def presorted(count):
        sizes = [count // 2, 0, 1, 0, count // 3]
        x, _, dy, offs = problem(sizes, hidden, hidden, device, spare_rows=count - sum(sizes))
        weights = torch.rand(count, device=device, dtype=torch.float16)

        def step():
            leaves = x.detach().requires_grad_(), weights.detach().requires_grad_()
            y = sorted_expert_mlp(leaves[0], offs, leaves[1], biased.mlp())
            return y.detach(), *torch.autograd.grad(y, (*leaves, *biased.parameters()), dy)

        return step

    def product(count):
        x, _, dy, offs = problem([count // 3, 0, count - count // 3], hidden, 72, device)
        return functools.partial(run, x, w, dy, offs, SHARED)

    return {
        "layer": functools.partial(routed, layer, torch.bfloat16),
        "biased": functools.partial(routed, biased, torch.float32),
        "sorted": presorted,
        "grouped_mm": product,
    }


kinds = pytest.mark.parametrize("kind", ["layer", "biased", "sorted", "grouped_mm"])


@kinds
def test_one_plan_serves_a_class_of_counts(fake, monkeypatch, kind):
    step_of = steps("cpu")[kind]
    with registry.watching():
        expected = [x.shape for x in step_of(523)()]
    step_of(513)(), step_of(530)()
    monkeypatch.setattr(ops, "dispatch", None)
    launches = []
    for count in (544, 523):
        fake.launches.clear()
        results = step_of(count)()
        launches.append([value for constants, _ in fake.launches for value in constants])
    assert [x.shape for x in results] == expected
    changed = {(top, true) for top, true in zip(*launches, strict=True) if top != true}
    assert changed == ({(544, 523)} if kind in ("sorted", "grouped_mm") else {(544, 523), (1088, 1046)})


@pytest.mark.parametrize("config", [Config("strict"), Config("shared", saved="mxfp8")])
def test_a_kernel_that_sweeps_its_input_is_replayed_only_on_a_plans_own_buffers(fake, config):
    inputs, operands = layer_problem(523, 128, 128, 4, 2, "cpu", config), problem([200, 323], 128, 128, "cpu")
    for step, has_plans in [(lambda: run_layer(*inputs), True), (lambda: run(*operands, Config("strict")), False)]:
        step(), step()
        gradient = step()[1]
        assert (gradient.untyped_storage().nbytes() > gradient.nbytes) == has_plans


@given(st.integers(0, 1 << 30))
def test_a_class_wastes_under_a_sixteenth(count):
    top = plans.top_of_class(count)
    assert count <= top <= count * 17 / 16 and plans.top_of_class(top) == top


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
    @plans.planned(lambda count, *_: ((count, count), (count,)))
    def step(tensors):
        x, rows = tensors
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            x = ops.combine(x, rows, dtype, "cuda")
        return [x]

    inputs = torch.ones(256, 8), torch.zeros(256, 1, dtype=torch.int32)
    step(inputs), step(inputs)
    launches, _ = launches_of(fake, lambda: step(inputs), inputs)
    assert [places[::2] for _, places in launches] == [[(0, 0), (2, 0)], [(2, 0), "scratch"], ["scratch", (2, 0)]]


@pytest.mark.parametrize("obstacle", [None, "torch", "a reference kernel", "one tensor twice"])
def test_a_pass_that_cannot_be_replayed_is_stopped_before_it_computes(fake, obstacle):
    finished = []

    @plans.planned(lambda count, *_: ((count,), ()))
    def step(tensors):
        backend = "torch" if obstacle == "a reference kernel" else "cuda"
        groups = ops.plan_groups(tensors[1] + 0 if obstacle == "torch" else tensors[1], 9, backend)
        finished.append(registry.current_trace() is None)
        return [groups.chunks]

    offs = torch.tensor([4, 9], dtype=torch.int32)
    for _ in range(4):
        step((torch.ones(9), offs, offs if obstacle == "one tensor twice" else None))
    assert finished == ([True] * 4 if obstacle else [True, False])


def test_plans_do_not_pile_up_and_hold_no_tensor(fake):
    x, w, _, offs = problem([1], 16, 16, "cpu")
    for rows in range(2, 513):
        moe_mx.grouped_mm(x.expand(rows, -1), w, offs=offs, config=SHARED)
    assert plans._entry.cache_info()[2:] == (plans.MOST_PLANS, 31 + 4 * 16)
    gone = [weakref.ref(t.untyped_storage()) for t in (x, w)]
    del x, w
    assert [ref() for ref in gone] == [None, None]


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
@kinds
@pytest.mark.parametrize(("hidden", "least"), [(264, 1), (264, 120), (264, 4090), (2048, 9000)])
def test_changing_counts_give_the_bits_of_the_pass_on_streams_and_threads(kind, hidden, least):
    step_of = steps("cuda", hidden)[kind]
    work = [step_of(count) for count in range(least, least + 36, 3)]
    with registry.watching():
        expected = [step() for step in work]
    torch.cuda.synchronize()

    def on_a_stream(step):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            dirty("cuda")
            results = step()
        stream.synchronize()
        return results

    with ThreadPoolExecutor(3) as pool:
        for results, right in zip(pool.map(on_a_stream, work * 3), expected * 3, strict=True):
            assert_same(results, right)
    with registry.watching():
        unplanned = allocations(work[-1])
    assert 0 < [allocations(work[-1]) for _ in range(3)][-1] < unplanned


@pytest.mark.gpu
@kinds
def test_plans_can_be_captured_at_each_count_of_their_class(kind):
    work = [steps("cuda")[kind](count) for count in (513, 530, 544, 523)]
    with registry.watching():
        expected = [step() for step in work]
    for replay, right in zip([captured(step) for step in work], expected, strict=True):
        assert_same(replay(), right)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer_takes_plans_at_changing_counts(backend):
    torch.compiler.reset()
    layer = layer_problem(1, 264, 192, 5, 2, "cuda", bias=True)[0]
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for count in (513, 530, 544, 523, 700, 690, 699):
        inputs = [x.clone() for x in layer_problem(count, 264, 1, 5, 2, "cuda")[1:]]
        with registry.watching():
            expected = run_layer(layer, *inputs)
        assert_same(run_layer(compiled, *inputs), expected)


@pytest.mark.gpu
def test_a_plan_still_answers_offsets_past_the_true_count_with_nan():
    x, w, dy, offs = problem([200, 323], 128, 128, "cuda")
    for _ in range(3):
        assert all(t.isfinite().all() for t in run(x, w, dy, offs))
    assert all(t.isnan().all() for t in run(x, w, dy, offs + 1))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("bias", [False, True])
def test_fewer_rows_than_slots_give_the_same_bits(backend, bias):
    """As between ranks, where most slots name another rank's expert."""

    class Cut(Local):
        def receive(self, *args):
            return super().receive(*args)._replace(rows=640)

    layer = layer_problem(1, 264, 192, 3, 2, "cuda", Config(backend=backend), bias=bias)[0]
    for count in (513, 530, 544, 523):
        _, x, index, weights, dy = layer_problem(count, 264, 1, 12, 4, "cuda")
        index = index.clamp(max=3)
        expected = run_layer(layer, x, index, weights, dy)
        leaves = x.requires_grad_(), weights.requires_grad_()
        dirty("cuda")
        y = fused(*leaves, layer.mlp(), x.dtype, Cut(), [(index, None)])
        assert_same([y, *torch.autograd.grad(y, (*leaves, *layer.parameters()), dy)], expected)
