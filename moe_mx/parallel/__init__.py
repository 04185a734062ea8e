"""Training on many ranks: expert parallelism, its composition with FSDP2 and DDP, and checkpoints."""

import sys

from moe_mx.parallel import checkpoint
from moe_mx.parallel.agreement import check_same
from moe_mx.parallel.balance import pool_balance
from moe_mx.parallel.clip import clip_grad_norm_
from moe_mx.parallel.exchange import schedule
from moe_mx.parallel.gather import gather_mxfp8
from moe_mx.parallel.layout import Layout
from moe_mx.parallel.sharding import capacity_needed, expert_parallel

__all__ = [
    "Layout",
    "capacity_needed",
    "check_same",
    "checkpoint",
    "clip_grad_norm_",
    "expert_parallel",
    "gather_mxfp8",
    "pool_balance",
]

# Stored pickles of sharded experts name `Placement` there. In `released.MOVED`, it would load this package early.
sys.modules["moe_mx.parallel.plan"] = schedule
