"""Lets the FSDP2 of older torch shard integer parameters, as that of torch 2.14 does.

It asks for a gradient of every shard that it makes, and casts every parameter to the `param_dtype` of its policy.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _IntegersStayFrozen(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))


@functools.cache
def allow_integer_parameters() -> None:
    """Floating parameters take the same path as before."""
    if torch.__version__ >= "2.14" or not torch.distributed.is_available():
        return
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    shard, choose_dtypes = FSDPParam._init_sharded_param, FSDPParam.init_dtype_attrs

    def _init_sharded_param(self: Any, param: nn.Parameter, *args: Any, **kwargs: Any) -> None:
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
