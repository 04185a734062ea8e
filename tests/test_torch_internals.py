"""Each private name of torch does what moe_mx relies on."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from moe_mx import torch_internals as internals
from tests.test_layers import modules


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_only_plain_memory_is_plain():
    assert internals.is_plain(torch.ones(2)) and internals.is_plain(torch.nn.Parameter(torch.ones(2)))
    assert not internals.is_plain(torch.ones(2, device="meta"))
    assert not internals.is_plain(torch.ones(2, dtype=torch.complex64).conj().imag)  # negated without a copy
    x = torch.ones(2, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)  # which have no memory
    assert not internals.is_plain(zeros) and not internals.is_plain(torch.ones(2).to_sparse())
    assert not internals.is_plain(torch._subclasses.FakeTensorMode().from_tensor(x))
    assert torch.func.vmap(lambda x: x + int(internals.is_plain(x)))(torch.ones(2, 2)).eq(1).all()


def test_a_dispatch_mode_is_seen_and_sees_allocations_and_views():
    seen = []

    class Mode(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op.overloadpacket.__name__, op.is_view))
            return op(*args, **(kwargs or {}))

    with Mode():
        torch.empty(2, 3).new_empty(4)[1:].add(1)
    assert seen == [("empty", False), ("new_empty", False), ("slice", True), ("add", False)]
    with FlopCounterMode(display=False):
        assert internals.has_dispatch_mode()
    assert not internals.has_dispatch_mode()


def test_changes_are_counted_through_views_of_any_dtype():
    x = torch.zeros(2, 4, dtype=torch.uint8)
    view = x.view(torch.float8_e8m0fnu).mT
    before = internals.times_changed(view)
    x[0].add_(1)
    assert internals.times_changed(view) == before + 1


def test_trees():
    tree = {"a": [torch.ones(1), 2]}
    assert internals.tree_leaves(internals.tree_map_only(torch.Tensor, len, tree)) == [1, 2]


def test_a_wrapper_subclass_keeps_its_type_through_a_view():
    class Wrapper(torch.Tensor):
        __torch_function__ = internals.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            made = internals.make_wrapper_subclass(cls, args[0].shape[::-1], args[0].stride()[::-1])
            return internals.return_and_correct_aliasing(op, args, kwargs or {}, made)

    view = internals.make_wrapper_subclass(Wrapper, (2, 3)).t()
    assert (type(view), view.shape, view.stride()) == (Wrapper, (3, 2), (1, 3))


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda y, a: y.backward(), (True, "runs", "runs")),
        (lambda y, a: y.backward(inputs=[a]), (False, "runs", "skips")),
        (lambda y, a: torch.autograd.grad(y, a), (False, "returns", "skips")),
    ],
)
def test_the_engine_tells_what_a_pass_asks_for(run, expected):
    a, b = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    y, seen = a * b, []
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(lambda _: seen.append((internals.runs_every_node(), *map(internals.fate_of, nodes))))
    run(y, a)
    assert seen == [expected]


def test_a_compiled_backward_finds_its_node():
    seen = []

    @torch.library.custom_op("moe_mx_tests::look", mutates_args=())
    def look(x: torch.Tensor) -> torch.Tensor:
        seen.append((node := internals.compiled_node()) and node.next_functions[0][0])
        return x.clone()

    look.register_fake(torch.empty_like)
    look.register_autograd(lambda ctx, gradient: look(gradient))
    x = torch.ones((), requires_grad=True)
    look(x).backward()
    torch.compile(look, backend="aot_eager")(x).backward()
    assert seen[:3] == [None] * 3 and seen[3].variable is x


def test_the_carveout_is_read():
    assert internals.sm_carveout() == 0
    torch._C._set_sm_carveout_experimental(8)
    try:
        assert internals.sm_carveout() == 8
    finally:
        torch._C._set_sm_carveout_experimental(None)


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert internals.raw_stream(0) == stream.cuda_stream


def test_the_scaled_products_take_our_arguments():
    a, one = torch.full((16, 16), 2.0).to(torch.float8_e4m3fn), torch.ones(())
    assert internals.scaled_mm(a, a.T, one, one / 2, out_dtype=torch.float32).eq(32).all()
    names = [argument.name for argument in torch.ops.aten._scaled_grouped_mm.default._schema.arguments]
    assert names[2:5] == ["scale_a", "scale_b", "offs"] and "out_dtype" in names


def test_a_collective_finds_its_group_by_name(one_rank):
    assert internals.group_named(one_rank.group_name) is one_rank
    arriving = internals.start_all_to_all(torch.arange(3), [3], [3], one_rank.group_name)
    assert internals.wait_for(arriving).tolist() == [0, 1, 2]


def test_a_dtensor_shows_its_own_shard(one_rank):
    from torch.distributed.tensor import DTensor

    x = torch.ones(2)
    shard = internals.local_part(DTensor.from_local(x, dist.init_device_mesh("cpu", (1,))))
    assert type(shard) is torch.Tensor and shard.data_ptr() == x.data_ptr() and internals.local_part(x) is x


def test_fsdp_lists_its_shards(one_rank):
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(torch.nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (1,)))
    shards = internals.fsdp_shards(layer)
    assert [id(shard.sharded_param) for shard in shards] == [id(layer.weight), id(layer.bias)]
    assert internals.whole_shape(shards[0]) == (2, 2) and not internals.was_gathered(shards[0])

    def after(gathered, *_, out=None):
        return (2 * gathered[0], ()) if out is None else None

    local = internals.local_part(layer.weight).detach()
    internals.extend_all_gather(shards[0], lambda mesh: ((local,), None), after)
    layer.unshard()
    assert torch.equal(layer.weight, 2 * local) and internals.was_gathered(shards[0])


def test_fsdp_takes_integer_parameters(one_rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    internals.allow_integer_parameters()
    layer = torch.nn.Linear(2, 2)
    layer.codes = torch.nn.Parameter(torch.arange(4, dtype=torch.uint8), requires_grad=False)
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (1,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    layer(torch.ones(2))
    layer.unshard()
    assert (layer.codes.dtype, layer.codes.tolist(), layer.weight.dtype) == (torch.uint8, [0, 1, 2, 3], torch.bfloat16)


def test_a_mesh_is_flattened(one_rank):
    assert internals.flattened(dist.init_device_mesh("cpu", (1, 1), mesh_dim_names=("a", "b"))).shape == (1,)


def test_a_result_is_reshaped_without_becoming_a_view():
    x = torch.ones(4, requires_grad=True) * 2
    y = internals.reshaped_apart(x, torch.Size((2, 2)))
    assert y.data_ptr() == x.data_ptr() and y.shape == (2, 2) and y.requires_grad and y._base is None


def test_a_list_is_copied_with_its_casts():
    targets = [torch.zeros(2, dtype=torch.bfloat16)]
    internals.copy_each(targets, [torch.tensor([1.0, 2.0])])
    assert targets[0].tolist() == [1, 2]


def test_a_module_has_the_tables_that_any_subclass_may_use():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    module.register_buffer("passing", torch.ones(1), persistent=False)
    assert (list(module._modules), list(module[0]._parameters)) == (["0"], ["weight", "bias"])
    assert set(module._buffers) == module._non_persistent_buffers_set == {"passing"}


def test_a_varying_dimension_is_compiled_once():
    graphs = []
    compiled = torch.compile(lambda x: x.sum(1), dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    internals.mark_varying(first := torch.ones(5, 3), 0)
    assert [len(compiled(x)) for x in (first, torch.ones(7, 3))] == [5, 7] and len(graphs) == 1


def test_a_callback_follows_the_whole_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: seen.append(internals.in_backward()))
    y.register_hook(lambda _: internals.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [True, 2] and not internals.in_backward()


def test_a_schema_names_what_an_operator_writes():
    a, b, aten = torch.ones(1), torch.zeros(2), torch.ops.aten
    assert internals.writes_to(aten.add.Tensor, (a, b), {}) == []
    assert [*map(id, internals.writes_to(aten.add.out, (a, a), {"out": b}))] == [id(b)]
    assert [*map(id, internals.writes_to(aten._foreach_mul_.Scalar, ([a, b], 2), {}))] == [id(a), id(b)]


def test_hooks_outlast_a_swap_once_they_are_rearmed():
    parameter, calls = torch.nn.Parameter(torch.ones(1)), []
    parameter.register_post_accumulate_grad_hook(calls.append)
    torch.utils.swap_tensors(parameter, torch.nn.Parameter(torch.ones(1)))
    for _ in range(2):
        internals.rearm_hooks(parameter)
    parameter.sum().backward()
    assert len(calls) == 1


def test_grad_scaler_hands_over_its_scale_and_its_verdict():
    class Recording(internals.TakesLossScale, torch.optim.SGD):
        def step(self):
            return self.unscaling()

    parameter, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", 4.0)
    optimizer, factors = Recording([parameter]), []
    for loss in (parameter.sum(), parameter.sum() * torch.inf):
        scaler.scale(loss).backward()
        factors.append(scaler.step(optimizer))
        scaler.update()
    assert factors[0] == 0.25 and factors[1].isnan() and optimizer.step() is None


def test_a_list_of_tensors_is_measured_in_float32_and_scaled_in_place():
    tensors = [torch.full((4,), 3.0).bfloat16(), torch.ones(9)]
    internals.multiply_each(tensors, torch.tensor(2.0))
    assert [(norm.item(), norm.dtype) for norm in internals.norm_of_each(tensors)] == [
        (12, torch.float32),
        (6, torch.float32),
    ]


PRIVATE = re.compile(
    r"\b(torch|dist|Tensor)(\.\w+)*\._[a-zA-Z]|from torch(\.\w+)* import .*\b_[a-z]|\b_(parameters|modules|buffers)\b"
)


def test_no_other_module_names_anything_private_of_torch():
    found = [
        f"{module}: {line.strip()}"
        for module, source in modules()
        for line in source.splitlines()
        if PRIVATE.search(line) and module != "moe_mx.torch_internals"
    ]
    assert found == []


def test_a_module_shows_its_own_state_and_children_and_what_it_wraps():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = torch.nn.Linear(2, 2, bias=False)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("passing", torch.ones(1), persistent=False)
    assert internals.own_state(layer).keys() == layer.state_dict().keys() == {"weight", "kept"}
    assert internals.children_of(torch.nn.Sequential(layer, layer)) == {"0": layer, "1": layer}
    internals.parameters_in(layer)["weight"] = torch.ones(2, 2)
    assert layer(torch.ones(2)).tolist() == [2, 2]
    wrappers = layer, torch.compile(layer), checkpoint_wrapper(layer)
    assert list(map(internals.module_under_wrapper, wrappers)) == [None, layer, layer]


def test_hooks_are_seen_and_removed():
    def fail(*_):
        raise AssertionError

    module = torch.nn.ReLU()
    for register in (module.register_forward_pre_hook, module.register_forward_hook):
        register(fail)
        assert internals.has_forward_hooks(module)
        module.register_load_state_dict_pre_hook(fail)
        internals.remove_hooks(module, fail)
        assert not internals.has_forward_hooks(module)
        assert module(torch.ones(())) == 1 and not module.load_state_dict({}).missing_keys


def test_the_compiler_calls_a_constant_function_in_place_of_tracing_it():
    @internals.constant_when_compiled
    def is_traced(_):
        return torch.compiler.is_dynamo_compiling()

    assert torch.compile(lambda x: x + is_traced(None), fullgraph=True, backend="eager")(torch.zeros(())) == 0


def test_a_module_sees_its_casts_and_the_uses_of_its_state():
    class Seeing(internals.SeesCastsAndState):
        def convert(self, fn, apply):
            apply(lambda x: fn(x) + 1)

        def before_state(self, assigned):
            seen.append(len(assigned))

    seen, module = [], Seeing()
    module.register_buffer("x", torch.zeros(()))
    assert torch.nn.Sequential(module).double()[0].x == 1
    for assign in (False, True):
        module.load_state_dict(module.state_dict(), assign=assign)
    assert seen == [0, 0, 0, 1]


def test_a_callback_follows_each_load_of_dcp(one_rank, monkeypatch, tmp_path):
    import torch.distributed.checkpoint as dcp

    monkeypatch.setattr(dcp.state_dict_loader, "_load_state_dict", dcp.state_dict_loader._load_state_dict)
    seen = []
    internals.after_dcp_loads(lambda state: seen.append(state["x"].item()))
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path)
    dcp.load({"x": torch.zeros(1)}, checkpoint_id=tmp_path)
    assert seen == [1]


def test_wrappers_and_shards_are_read(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    layer = torch.nn.Linear(2, 2)
    assert getattr(torch.compile(layer), internals.COMPILED_CHILD) is layer
    setattr(layer, internals.DDP_IGNORES, ["bias"])
    assert torch.nn.parallel.DistributedDataParallel(layer).parameters_to_ignore == {"bias"}
    sharded = distribute_tensor(torch.ones(2, 3), dist.init_device_mesh("cpu", (1,)), [Shard(0)])
    assert internals.local_offsets(sharded) == (0, 0)
