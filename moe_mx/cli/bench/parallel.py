"""`bench parallel`: checks the sharded layer against one rank, and times it beside bf16, on the ranks of torchrun."""

import argparse
import contextlib
import copy
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from moe_mx import parallel
from moe_mx.cli.bench.shapes import LayerShape, choices
from moe_mx.cli.bench.timing import short_collections
from moe_mx.cli.doctor import environment
from moe_mx.config import Config
from moe_mx.errors import UsageError
from moe_mx.kernels.registry import kernels_used
from moe_mx.nn.baseline import Bf16Experts
from moe_mx.nn.experts import Experts
from moe_mx.recipes.run.ranks import Ranks, start_ranks

# Ranks round their partial sums. Dividing the output's gradient by anything but a power of two also changes its codes.
MOST_ERROR, MOST_ERROR_OF_OTHER_CODES = 0.02, 0.09
MARGIN = 1.05  # of the capacity over what the routing needs

Step = Callable[[], list[Tensor]]


class Problem:
    """One layer, the same on every rank, and this rank's tokens."""

    def __init__(self, shape: LayerShape, config: Config, skew: float, ranks: Ranks) -> None:
        torch.manual_seed(0)
        sizes, where = (shape.experts, shape.hidden, shape.intermediate), ranks.device
        self.layer = Experts(*sizes, config=config, device=where, dtype=torch.bfloat16)
        self.baseline = Bf16Experts(*sizes, device="meta")
        self.baseline.load_state_dict(self.layer.state_dict(), assign=True)
        torch.manual_seed(1 + ranks.rank)
        self.index = choices(shape, skew, where)
        self.x, self.dy = torch.randn(2, shape.tokens, shape.hidden, device=where, dtype=torch.bfloat16)
        self.weights = torch.rand(self.index.shape, device=where)

    def step(self, module: nn.Module) -> list[Tensor]:
        """Returns y, and the gradients of the tokens, the routing weights and the parameters."""
        module.zero_grad()
        x, weights = self.x.detach().requires_grad_(), self.weights.detach().requires_grad_()
        y = module(x, self.index, weights)
        y.backward(self.dy)
        gradients: list[Any] = [x.grad, weights.grad, *(parameter.grad for parameter in module.parameters())]
        return [y.detach(), *gradients]

    def on_one_rank(self, module: nn.Module, group: dist.ProcessGroup) -> list[Tensor]:
        """`step` of the whole layer, with its parameters' gradients averaged over the group."""
        results = self.step(module)
        module.zero_grad()
        for position in range(3, len(results)):
            results[position] = results[position].float() / group.size()
            dist.all_reduce(results[position], group=group)
        return results


def _largest(value: float, ranks: Ranks) -> float:
    """Over the ranks. NaN counts as infinite."""
    most = torch.tensor(math.inf if math.isnan(value) else value, dtype=torch.float64)
    dist.all_reduce(most, dist.ReduceOp.MAX, ranks.control)
    return most.item()


def _error(results: list[Tensor], expected: list[Tensor], ranks: Ranks) -> float:
    errors = []
    for ours, whole in zip(results, expected, strict=True):
        if isinstance(ours, DTensor):
            whole = distribute_tensor(whole, ours.device_mesh, ours.placements, src_data_rank=None).to_local()
            ours = ours.to_local()
        errors.append((ours.float() - whole).norm() / whole.float().norm().clamp(min=1e-30))
    return _largest(torch.stack(errors).max().item(), ranks)


@short_collections()
def _ms(step: Step, seconds: float, ranks: Ranks) -> float:
    """The slowest rank's mean, after a warm-up as long. All ranks must take equally many steps."""

    def mean(rounds: int) -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            step()
        if ranks.device.type == "cuda":
            torch.cuda.synchronize()
        return _largest(time.perf_counter() - start, ranks) / rounds

    rounds = math.ceil(seconds / min(mean(1) for _ in range(4)))  # the first calls compile and record
    mean(rounds)
    return 1e3 * mean(rounds)


@contextlib.contextmanager
def _as_graph(step: Step) -> Iterator[Step]:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    # NCCL's watchdog thread polls events, which a capture in the global mode would refuse.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        results = step()

    def replay() -> list[Tensor]:
        graph.replay()
        return results

    try:
        yield replay
    finally:
        torch.cuda.synchronize()
        graph.reset()  # NCCL cannot shut down while a graph holds its work


Case = tuple[str, nn.Module, Step | str]  # its name, the layer that it must match, and its step or why it has none


def _expert_parallel_cases(problem: Problem, mesh: DeviceMesh) -> Iterator[Case]:
    def sharded(module: nn.Module, **options: Any) -> tuple[nn.Module, Step]:
        made = parallel.expert_parallel(copy.deepcopy(module), mesh, **options)
        return made, lambda: problem.step(made)

    yield "bf16", problem.baseline, sharded(problem.baseline)[1]
    exact, step = sharded(problem.layer)
    yield "MXFP8", problem.layer, step
    capacity = round(MARGIN * parallel.capacity_needed(exact), 2)
    yield "MXFP8, chunks=2", problem.layer, sharded(problem.layer, chunks=2)[1]
    _, step = sharded(problem.layer, capacity=capacity)
    yield f"MXFP8, capacity={capacity}", problem.layer, step
    if dist.get_backend() == "nccl":
        with _as_graph(step) as replay:
            yield "the same in a CUDA graph", problem.layer, replay


def _fsdp_cases(problem: Problem, layout: parallel.Layout) -> Iterator[Case]:
    def sharded(module: nn.Module, **options: Any) -> Step | str:
        try:
            made = layout.fully_shard(copy.deepcopy(module), reshard_after_forward=True, **options)
        except ValueError as error:
            return str(error)
        return lambda: problem.step(made)

    yield "bf16", problem.baseline, sharded(problem.baseline)
    yield "MXFP8", problem.layer, sharded(problem.layer)
    yield 'MXFP8, gather="mxfp8"', problem.layer, sharded(problem.layer, gather="mxfp8")


class Page:
    """Markdown. Rank 0 prints each line and adds it to the file at once, so that a hang leaves what came before it."""

    def __init__(self, folder: Path | None, ranks: Ranks) -> None:
        self.ranks, self.right = ranks, True
        self.file = folder / "parallel.md" if folder and ranks.rank == 0 else None
        ranks.first(lambda: self.file and self.file.write_text("", encoding="utf-8"))

    def add(self, *lines: str) -> None:
        self.ranks.say("\n".join(lines))
        if self.file:
            with self.file.open("a", encoding="utf-8") as file:
                print(*lines, sep="\n", file=file)

    def table(
        self, title: str, cases: Iterator[Case], problem: Problem, group: dist.ProcessGroup, seconds: float
    ) -> None:
        self.add("", f"| {title} | ms | against bf16 | error against one rank |", "|---|---|---|---|")
        limit, times = MOST_ERROR if group.size().bit_count() == 1 else MOST_ERROR_OF_OTHER_CODES, []
        for name, whole, step in cases:
            if isinstance(step, str):
                self.add(f"| {name} | not run: {step} | | |")
                continue
            expected = problem.on_one_rank(whole, group)
            error = _error(step(), expected, self.ranks)
            del expected
            times.append(_ms(step, seconds, self.ranks))
            self.right &= error <= limit
            verdict = "" if error <= limit else f": **wrong**, as at most {limit:.0%} is rounding"
            self.add(f"| {name} | {times[-1]:.2f} | {times[0] / times[-1]:.2f}x | {error:.2%}{verdict} |")


def _facts(ranks: Ranks, config: Config, skew: float) -> dict[str, str]:
    facts = environment(ranks.device)
    facts["ranks"] = f"{ranks.size} on {os.environ.get('GROUP_WORLD_SIZE', 1)} node(s), through {dist.get_backend()}"
    if dist.get_backend() == "nccl":
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts | {"config": str(config), "skew": str(skew)}


def run(args: argparse.Namespace, shapes: Mapping[str, LayerShape]) -> int:
    """Returns 1 if any result is wrong."""
    for name, shape in shapes.items():
        if shape.activation != "swiglu" or shape.bias:
            raise UsageError(f"--shape is {name!r}, but for parallel must be SwiGLU without biases, as its baseline is")
    with start_ranks(args.device) as ranks:
        if ranks.control is None:
            raise UsageError("parallel needs ranks: start it as torchrun --nproc-per-node 8 -m moe_mx bench parallel")
        config, page = Config(scales=args.scales, backend=args.backend), Page(args.out, ranks)
        page.add("# moe-mx bench parallel", "", *(f"- {k}: {v}" for k, v in _facts(ranks, config, args.skew).items()))
        layout, kind = parallel.Layout(ranks.device.type), ranks.device.type
        for name, shape in shapes.items():
            page.add(
                "",
                f"## {name}: {shape.tokens} tokens a rank, hidden size {shape.hidden}, intermediate size "
                f"{shape.intermediate}, top {shape.top_k} of {shape.experts} experts, forward and backward",
            )
            problem, ep = Problem(shape, config, args.skew, ranks), math.gcd(ranks.size, shape.experts)
            mesh = init_device_mesh(kind, (ranks.size // ep, ep), mesh_dim_names=("copies", "expert"))["expert"]
            cases = _expert_parallel_cases(problem, mesh)
            page.table(f"expert parallelism, ep={ep}", cases, problem, mesh.get_group(), args.seconds)
            page.table("FSDP2", _fsdp_cases(problem, layout), problem, layout.world.get_group(), args.seconds)
        page.add("", "Kernels: " + ", ".join(sorted({choice.kernel.name for choice in kernels_used()})))
    return 0 if page.right else 1
