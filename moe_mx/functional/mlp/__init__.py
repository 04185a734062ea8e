"""The expert MLP, under every layer and integration. A call goes through api, autograd, operators and passes."""

from moe_mx.functional.mlp.api import MLP, check_mlp, check_routing, expert_mlp, fused, sorted_expert_mlp, why_unfused

__all__ = ["MLP", "check_mlp", "check_routing", "expert_mlp", "fused", "sorted_expert_mlp", "why_unfused"]
