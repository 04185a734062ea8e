"""The `bench` command."""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from moe_mx.cli.bench import breakdown, report
from moe_mx.cli.bench.measure import Setup, WrongResult, measure_layer, measure_op
from moe_mx.cli.bench.shapes import LAYERS, OPS, LayerShape, OpShape
from moe_mx.cli.bench.timing import Clock
from moe_mx.config import BACKENDS, Config
from moe_mx.errors import UsageError
from moe_mx.kernels.registry import KernelUnavailable
from moe_mx.nn.baseline import bf16_experts

SWEPT_LAYERS = ("dsv3", "qwen3-30b")
SWEPT_LOADS = tuple(2**power for power in range(5, 15))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="?", default="op", choices=(*report.TITLES, "all"), help="what to time (default: op)")
    add(
        "--shape",
        nargs="+",
        help=f"for op, M,K,N,E or one of {', '.join(OPS)}; "
        f"for layer and sweep, TOKENS,HIDDEN,INTERMEDIATE,E,K or one of {', '.join(LAYERS)}",
    )
    add("--loads", nargs="+", type=int, default=SWEPT_LOADS, help="the tokens an expert to sweep (32 to 16384)")
    add("--skew", type=float, default=0.0, help="the share of tokens whose first choice is one expert")
    add("--scales", default="auto", choices=("auto", "strict", "shared"))
    add("--backend", default="auto", choices=BACKENDS)
    add(
        "--kernels",
        default="step",
        choices=("step", "alone", "off"),
        help="time each kernel within the step (default), also by itself, or not at all",
    )
    add("--no-peers", action="store_true", help="leave out torchao and DeepGEMM")
    add("--seconds", type=float, default=0.6, help="how long to warm up, and then to time, each side (default: 0.6)")
    add("--graphs", action="store_true", help="replay every side as a CUDA graph, which leaves the host's speed out")
    add("--device", default="cuda", choices=("cuda", "cpu"))
    add("--out", type=Path, help="a folder for bench.json and bench.png")


def _shape(text: str, suite: str) -> Any:
    named, kind = (OPS, OpShape) if suite == "op" else (LAYERS, LayerShape)
    if text in named:
        return named[text]
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != len(kind._fields) or not all(part.isdecimal() and int(part) for part in parts):
        raise UsageError(f"--shape is {text!r}, but for {suite} must be {','.join(kind._fields)} or {', '.join(named)}")
    shape = kind(*map(int, parts))
    if shape[1] % 8 or shape[2] % 8:
        raise UsageError(f"--shape is {text!r}, but the bf16 baseline needs both widths to be multiples of 8")
    if isinstance(shape, LayerShape) and shape.top_k > shape.experts:
        raise UsageError(f"--shape is {text!r}, which picks more experts than there are")
    return shape


def _check(args: argparse.Namespace) -> None:
    if not 0 <= args.skew <= 1:
        raise UsageError(f"--skew is {args.skew}, but must be between 0 and 1")
    if not 0 < args.seconds <= 3600:
        raise UsageError(f"--seconds is {args.seconds}, but must be above 0 and at most 3600")
    if min(args.loads) < 1:
        raise UsageError(f"--loads holds {min(args.loads)}, but each must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("torch finds no GPU. To try the command without one, pass --device cpu and a small --shape")
    if args.graphs and args.device != "cuda":
        raise UsageError("--graphs needs a GPU")
    if args.out:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder --out {args.out}: {error.strerror}") from error


def _measure(suite: str, shape: Any, setup: Setup, loads: list[int]) -> Iterator[dict[str, Any]]:
    if suite == "op":
        yield {"shape": shape._asdict()} | measure_op(shape, setup)
        return
    torch.compiler.reset()
    # The layer suite compiles for its one size, and a sweep for any number of tokens.
    compiled = torch.compile(bf16_experts, dynamic=None if suite == "sweep" else False)
    if suite == "layer":
        yield {"shape": shape._asdict()} | measure_layer(shape, setup, compiled)
        return
    for load in loads:
        loaded = shape._replace(tokens=max(1, load * shape.experts // shape.top_k))
        result = measure_layer(loaded, dataclasses.replace(setup, kernels=None), compiled)
        best = min(result["bf16_ms"], result["bf16_eager_ms"])
        yield {"shape": loaded._asdict(), "tokens_an_expert": load} | result | {"speedup": best / result["ms"]}


def _run_suite(suite: str, shapes: dict[str, Any], setup: Setup, loads: list[int], run: dict[str, Any]) -> None:
    print(f"\n{report.TITLES[suite]}")
    results = []
    for name, shape in shapes.items():
        try:
            for measured in _measure(suite, shape, setup, loads):
                results.append({"suite": suite, "name": name} | measured)
                run["results"].append(results[-1])
                print(report.describe(results[-1], run["ceilings"]), flush=True)
        except torch.OutOfMemoryError:
            print(f"{name}: skipped, as it does not fit this GPU's memory")
        except WrongResult as error:
            raise WrongResult(f"{name}: {error}") from None
    if len(results) > 1 and suite != "sweep":
        print(report.summary(suite, results))


def run(args: argparse.Namespace) -> int:
    defaults: dict[str, Collection[str]] = {"op": OPS, "layer": LAYERS, "sweep": SWEPT_LAYERS}
    suites = defaults if args.suite == "all" else [args.suite]
    plan = {suite: {text: _shape(text, suite) for text in args.shape or defaults[suite]} for suite in suites}
    _check(args)
    clock = Clock(torch.device(args.device), args.seconds, args.graphs)
    config = Config(scales=args.scales, backend=args.backend)
    setup = Setup(clock, config, args.skew, None if args.kernels == "off" else args.kernels, not args.no_peers)
    run: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if args.device == "cuda" else "CPU",
        "torch": torch.__version__,
        "config": dataclasses.asdict(config),
        "skew": args.skew,
        "seconds": args.seconds,
        "graphs": args.graphs,
        "ceilings": breakdown.ceilings(clock) if setup.kernels else {},
        "results": [],
    }
    print(f"{run['device']}, torch {run['torch']}, {config}")
    for unit, rate in run["ceilings"].items():
        print(f"ceiling: {'copy' if unit == 'TB/s' else 'dense FP8 GEMM'}, {rate:.2f} {unit}")
    try:
        for suite, shapes in plan.items():
            _run_suite(suite, shapes, setup, args.loads, run)
    except KernelUnavailable as error:
        raise UsageError(str(error)) from error
    except WrongResult as error:
        print(f"moe-mx bench: {error}", file=sys.stderr)
        return 1
    finally:
        if args.out and run["results"]:
            _save(args.out, run)
    return 0


def _save(folder: Path, run: dict[str, Any]) -> None:
    report.write_json(folder / "bench.json", run)
    if importlib.util.find_spec("matplotlib"):
        report.write_chart(folder / "bench.png", run)
        print(f"\nwrote bench.json and bench.png to {folder}")
    else:
        print(f"\nwrote bench.json to {folder}; the chart needs matplotlib, which the recipes extra installs")
