"""Every private name of torch that moe_mx uses. tests/test_torch_internals.py fails when torch changes one."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Tensor subclasses.

make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl


def local_part(x: Tensor) -> Tensor:
    """A DTensor's own shard, without autograd. Any other tensor is its own."""
    return getattr(x, "_local_tensor", x)


def local_offsets(x: Any) -> torch.Size:
    """Where a DTensor's own shard starts in the whole."""
    return torch.Size(x.__create_chunk_list__()[0].offsets)


def reshaped_apart(x: Tensor, shape: torch.Size) -> Tensor:
    """`x.view(shape)` that autograd does not take for a view, for an x that nobody else holds."""
    return torch.ops.aten._unsafe_view.default(x, shape)


def writes_to(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What an operator's schema says that it changes, of the arguments that `__torch_dispatch__` got."""
    declared = op._schema.arguments
    given = {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs
    return tree_leaves([given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])


def times_changed(x: Tensor) -> int:
    """Counts the operations that have changed it in place, through any of its views."""
    return x._version


def rearm_hooks(parameter: Tensor) -> None:
    """`Module.to` swaps the insides of a tensor subclass, and autograd then forgets its hooks after accumulation."""
    if hooks := parameter._post_accumulate_grad_hooks:
        parameter._post_accumulate_grad_hooks = hooks


# Optimizers.


class TakesLossScale:
    """`GradScaler` leaves unscaling and skipping to such an optimizer, and so does not wait for the GPU."""

    _step_supports_amp_scaling = True

    def unscaling(self) -> Tensor | None:
        """Within `GradScaler.step`, the gradients' factor, or NaN if the step is to be skipped."""
        if not hasattr(self, "found_inf"):
            return None
        found, scale = torch.as_tensor(self.found_inf), getattr(self, "grad_scale", None)
        return torch.where(found > 0, torch.nan, 1.0 if scale is None else 1 / scale)


# Lists of tensors, in one launch.

norm_of_each = functools.partial(torch._foreach_norm, dtype=torch.float32)
multiply_each = torch._foreach_mul_
copy_each = torch._foreach_copy_


# The dispatcher.


def is_plain(x: Tensor) -> bool:
    """Whether it is plain memory, unlike a meta, fake, batched or distributed tensor."""
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ or x.is_meta or x.is_neg() or x._is_zerotensor():
        return False
    try:
        x.data_ptr()
    except RuntimeError:  # it has no storage
        return False
    return True


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


# Autograd's engine. These are for a backward pass that is running.


def runs_every_node() -> bool:
    """True in a plain `backward()`, and false in a pass that names its inputs."""
    return torch.autograd._is_checkpoint_valid()


def fate_of(node: Any) -> Literal["runs", "skips", "returns"]:
    """What the pass does with a node. It "returns" the gradient of a leaf that `autograd.grad` names."""
    try:
        return "runs" if torch._C._will_engine_execute_node(node) else "skips"
    except RuntimeError:
        return "returns"


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], object]) -> None:
    """Calls it when the pass has ended, unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


def compiled_node() -> Any:
    """The node that is running, if it is the backward of a compiled graph, and else None."""
    node = torch._C._current_autograd_node()
    return node if type(node).__name__ == "CompiledFunctionBackward" else None


# Modules.

DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"  # an attribute of the module that it wraps
COMPILED_CHILD = "_orig_mod"  # under which `torch.compile` holds a module, also in the names of its state


class SeesCastsAndState(torch.nn.Module):
    """A module whose `convert` runs each cast or move of its own tensors, and that is told before its state is used."""

    def convert(self, fn: Callable[[Tensor], Tensor], apply: Callable[[Callable[[Tensor], Tensor]], object]) -> None:
        apply(fn)

    def before_state(self, assigned: list[Tensor]) -> None:
        """assigned: the tensors that `load_state_dict(assign=True)` is about to give it and its children."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for child in self.children() if recurse else ():
            child._apply(fn)
        self.convert(fn, functools.partial(super()._apply, recurse=False))
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.before_state([])
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, facts = args[:3]
        given = [value for key, value in state.items() if key.startswith(prefix) and isinstance(value, Tensor)]
        self.before_state(given if facts.get("assign_to_params_buffers") else [])
        super()._load_from_state_dict(*args, **kwargs)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks) or bool(module._forward_pre_hooks)


def remove_hooks(module: torch.nn.Module, *hooks: object) -> None:
    """Without their handles, which a copy of the module lacks. They run around forward, or before `load_state_dict`."""
    for registered in (module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, hook in registered.items() if getattr(hook, "hook", hook) in hooks]:
            del registered[key]


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table. Unlike `named_children`, it has a shared child under each of its names."""
    return module._modules


def parameters_in(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table, which is quick to search, and takes tensors that are no parameters."""
    return module._parameters


def own_state(module: torch.nn.Module) -> dict[str, Tensor]:
    """What a module adds to a `state_dict` itself."""
    buffers = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: x for name, x in (module._parameters | buffers).items() if x is not None}


def module_under_wrapper(module: torch.nn.Module) -> Any:
    """What `torch.compile` or `checkpoint_wrapper` made this module of, or None."""
    return module._modules.get(COMPILED_CHILD, module._modules.get("_checkpoint_wrapped_module"))


# The compiler.


def constant_when_compiled(function: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def mark_varying(x: Tensor, dim: int) -> None:
    """Has `torch.compile` make one graph for any size of this dimension, and keep the others fixed."""
    torch._dynamo.maybe_mark_dynamic(x, dim)


# CUDA.


def raw_stream(device_index: int) -> int:
    """`torch.cuda.current_stream(device_index).cuda_stream`, in a tenth of the time."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def sm_carveout() -> int:
    """The multiprocessors that the user keeps from GEMMs."""
    return max(0, torch._C._get_sm_carveout_experimental() or 0)


scaled_mm = torch._scaled_mm
scaled_grouped_mm = torch._scaled_grouped_mm

# Collectives that `torch.compile` can trace. They name their group.


def start_all_to_all(rows: Tensor, received: list[int], sent: list[int], group_name: str) -> Tensor:
    return torch.ops._c10d_functional.all_to_all_single(rows, received, sent, group_name)


def wait_for(arriving: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(arriving)


def flattened(mesh: Any) -> Any:
    """All the ranks of a `DeviceMesh`, in one dimension."""
    return mesh._flatten()


def group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


# Distributed checkpoints.


def after_dcp_loads(callback: Callable[[dict[str, Any]], object]) -> None:
    """From now on it gets each `state_dict` that `dcp.load` has filled on all ranks."""
    from torch.distributed.checkpoint import state_dict_loader as loader

    load = loader._load_state_dict

    def load_and_call(state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        load(state_dict, *args, **kwargs)
        callback(state_dict)

    vars(loader)["_load_state_dict"] = load_and_call


# FSDP2.


def fsdp_shards(module: Any) -> list[Any]:
    """FSDP2's record of each parameter that an `FSDPModule` manages."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [shard for group in groups if group for shard in group.fsdp_params]


def whole_shape(shard: Any) -> torch.Size:
    return shard._orig_size


def was_gathered(shard: Any) -> bool:
    return hasattr(shard, "_unsharded_param")


def extend_all_gather(shard: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """FSDP2 looks for these two functions on the local tensor, which stays a plain one."""
    vars(local_part(shard.sharded_param)).update(fsdp_pre_all_gather=before, fsdp_post_all_gather=after)
    shard._init_extensions()


class _IntegersStayFrozen(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


@functools.cache
def allow_integer_parameters() -> None:
    """Lets the FSDP2 of older torch shard integer parameters, as that of torch 2.14 does.

    It asks for a gradient of every shard that it makes, and casts every parameter to the `param_dtype` of its policy.
    Floating parameters take the same path as before.
    """
    if torch.__version__ >= "2.14" or not torch.distributed.is_available():
        return
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    shard, choose_dtypes = FSDPParam._init_sharded_param, FSDPParam.init_dtype_attrs

    def _init_sharded_param(self: Any, param: torch.nn.Parameter, *args: Any, **kwargs: Any) -> None:
        if param.is_floating_point() or param.is_complex():
            return shard(self, param, *args, **kwargs)
        with _IntegersStayFrozen():
            return shard(self, param, *args, **kwargs)

    def init_dtype_attrs(self: Any, *args: Any, **kwargs: Any) -> None:
        choose_dtypes(self, *args, **kwargs)
        if not (self.orig_dtype.is_floating_point or self.orig_dtype.is_complex):
            self.param_dtype = None

    for method in (_init_sharded_param, init_dtype_attrs):
        setattr(FSDPParam, method.__name__, method)
