"""Launch plans. Without a GPU, a stand-in for the driver reads each launch's arguments as the driver would."""

import contextlib
import ctypes
import functools
import gc
import itertools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import moe_mx
from moe_mx import Config
from moe_mx.cli.bench.timing import captured
from moe_mx.kernels import ops, plans, registry
from moe_mx.kernels.cuda import driver, graphs
from tests.helpers import assert_same, dirty, layer_problem, problem, run, run_layer

SHARED = Config("shared")


class Map:
    """A tensor map whose first word is its address."""

    def __init__(self, _ptr=None):
        self.words = (ctypes.c_uint64 * 16).from_address(_ptr) if _ptr else (ctypes.c_uint64 * 16)()

    def getPtr(self):
        return ctypes.addressof(self.words)


def read_launch(function, shape, arguments):
    """Its constants and its addresses."""
    name, kinds = function
    if isinstance(arguments, int):
        places = zip((ctypes.c_uint64 * len(kinds)).from_address(arguments), kinds, strict=True)
        values = [kind.from_address(place).value or 0 if kind else Map(place) for place, kind in places]
    else:
        values = [kind(value).value or 0 if kind else value for value, kind in zip(*arguments, strict=True)]
    constants, addresses = [name, *shape], []
    for value, kind in zip(values, kinds, strict=True):
        (addresses if kind in (None, ctypes.c_void_p) else constants).append(value if kind else value.words[0])
        constants += [] if kind else [value.words[1]]
    return constants, addresses


class Driver:
    CUtensorMap, CUDA_KERNEL_NODE_PARAMS = Map, types.SimpleNamespace
    CUresult = types.SimpleNamespace(CUDA_ERROR_OUT_OF_MEMORY=2)
    CUstreamCaptureMode = types.SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2)

    def __init__(self):
        self.launches, self.graphs, self.capturing = [], [], False

    def encode(self, tensor):
        self.latest = Map()
        self.latest.words[:2] = tensor.address, hash(tensor[1:]) % 2**64
        return self.latest

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        assert tensor_map.getPtr() % 64 == address % 16 == 0
        tensor_map.words[0] = address
        return (0,)

    def cuLaunchKernel(self, function, *rest):
        *shape, _, arguments, _ = rest
        self.launches.append(read_launch(function, shape, arguments))
        return (0,)

    def cuStreamIsCapturing(self, stream):
        return 0, self.capturing

    def cuGraphCreate(self, flags):
        return 0, []

    def cuGraphAddKernelNode(self, graph, before, count, node):
        assert before == graph[-1:] and count == len(before)
        grid, block = (node.gridDimX, node.gridDimY, node.gridDimZ), (node.blockDimX, node.blockDimY, node.blockDimZ)
        graph.append(read_launch(node.func, (*grid, *block, node.sharedMemBytes), node.kernelParams))
        return 0, graph[-1]

    def cuGraphInstantiate(self, graph, flags):
        self.graphs.append(built := types.SimpleNamespace(launches=graph, launched=0, destroyed=False))
        return 0, built

    def cuGraphLaunch(self, built, stream):
        assert not built.destroyed and not self.capturing
        built.launched += 1
        self.launches += built.launches
        return (0,)

    def cuGraphExecDestroy(self, built):
        assert not self.capturing
        built.destroyed = True

    def __getattr__(self, name):
        return lambda *args: (0, 0)


@pytest.fixture
def fake(monkeypatch):
    stand_in = Driver()

    def load(entry, template, index):
        kinds = driver.parameter_types(entry)
        return (driver.instance_name(entry, template), kinds), kinds

    for name, value in {"api": lambda: stand_in, "encode": stand_in.encode, "load": load, "_context": int}.items():
        monkeypatch.setattr(driver, name, value)
    monkeypatch.setattr(driver, "multiprocessors", lambda device: 2)
    monkeypatch.setattr(ops, "arch_of", lambda device: "sm_90")
    monkeypatch.setattr(plans, "_can_replay", lambda x: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
    monkeypatch.setattr(graphs, "_dropped", [])
    monkeypatch.setattr(graphs, "graph_of", functools.lru_cache(4)(graphs.graph_of.__wrapped__))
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


def program_of_one_pass(fake, monkeypatch):
    programs, link = [], driver._link
    monkeypatch.setattr(driver, "_link", lambda *args: programs.append(link(*args)) or programs[-1])
    x, w, _, offs = problem([5, 7], 16, 16, "cpu")
    for _ in range(2):
        moe_mx.grouped_mm(x, w, offs=offs, config=SHARED)

    def launches(base):
        fake.launches.clear()
        programs[0](tuple(range(base << 30, (base << 30) + (5 << 20), 1 << 20)))
        return list(fake.launches)

    return launches


def test_addresses_that_repeat_get_a_graph_of_the_same_launches(fake, monkeypatch):
    launches = program_of_one_pass(fake, monkeypatch)
    first, second = launches(1), launches(2)
    assert first != second and len(first) == 3
    for _ in range(graphs.SIGHTINGS + 1):
        assert (launches(1), launches(2)) == (first, second)
    assert [graph.launched for graph in fake.graphs] == [2, 2]
    fake.capturing = True
    assert launches(1) == first and [launches(3) for _ in range(2 * graphs.SIGHTINGS)] and len(fake.graphs) == 2


def test_graphs_do_not_pile_up_with_addresses(fake, monkeypatch):
    launches = program_of_one_pass(fake, monkeypatch)
    for base in range(1, 21):
        for _ in range(graphs.SIGHTINGS):
            launches(base)
    assert [graph.destroyed for graph in fake.graphs] == [True] * 16 + [False] * 4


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
def test_replays_give_the_bits_of_the_pass_on_new_tensors_streams_and_threads(tokens, config, options, monkeypatch):
    monkeypatch.setattr(graphs, "SIGHTINGS", 2)
    problems = [layer_problem(tokens, 264, 192, 5, 2, "cuda", config, **options) for _ in range(4)]
    with registry.watching():
        expected = [run_layer(*inputs) for inputs in problems]
    torch.cuda.synchronize()

    def repeat(inputs):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [(dirty("cuda"), run_layer(*inputs))[1] for _ in range(4)]
            for _ in range(6):  # which get the same addresses, and so a graph
                last = [x.clone() for x in run_layer(*inputs)]
            results.append(last)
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
    for _ in range(2 * graphs.SIGHTINGS):
        assert_same(run_layer(*inputs), expected)
    assert max(each.size for room in lodgers[-1] for each in room) > 1 << 26


@pytest.mark.gpu
@pytest.mark.parametrize("scope", [contextlib.nullcontext, moe_mx.reuse_weights])
@pytest.mark.parametrize("options", [{}, {"activation": "gpt_oss", "bias": True}])
def test_a_plans_graph_follows_new_values_and_yields_to_a_capture(scope, options, monkeypatch):
    launched, launch = [], graphs.Graph.launch
    monkeypatch.setattr(graphs.Graph, "launch", lambda *args: launched.append(launch(*args)) or launched[-1])
    gc.collect()  # earlier tests' tensors, if freed within a round, would give the steps new addresses
    layer, *inputs = layer_problem(300, 264, 192, 5, 2, "cuda", Config(), **options)
    # Autograd's own thread may free a step's tensors after the next step has begun, which has the same effect.
    with scope(), torch.autograd.set_multithreading_enabled(False):
        for _ in range(3):
            other, *values = layer_problem(300, 264, 192, 5, 2, "cuda", Config(), **options)
            with registry.watching():
                expected = run_layer(other, *values)
            layer.load_state_dict(other.state_dict())
            for target, value in zip(inputs, values, strict=True):
                target.detach().copy_(value)
            for _ in range(5 * graphs.SIGHTINGS):
                assert_same(run_layer(layer, *inputs), expected)
            assert launched[-2:] == [True, True], "".join("G" if by_graph else "." for by_graph in launched)
        assert_same(captured(lambda: run_layer(layer, *inputs))(), expected)
