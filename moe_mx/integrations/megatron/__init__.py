"""Experts for the MoE layer of megatron-core, 0.16 to 0.21."""

from moe_mx.integrations.megatron.experts import Experts

__all__ = ["Experts"]
