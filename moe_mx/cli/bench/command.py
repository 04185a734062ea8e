"""The `bench` command."""

import argparse
import dataclasses
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from moe_mx import checks
from moe_mx.cli.bench import breakdown, model, report, shapes, suites
from moe_mx.cli.bench.layer import MODES
from moe_mx.cli.bench.measure import Setup, WrongResult
from moe_mx.cli.bench.shapes import LAYERS, LINEARS, OPS, LayerShape, LinearShape, OpShape
from moe_mx.cli.bench.suites import Case
from moe_mx.cli.bench.timing import SECONDS, Clock
from moe_mx.config import BACKENDS, Config
from moe_mx.errors import UsageError

SUITES = ("op", "layer", "sweep", "others", "changing", "host", "linear", "parallel")
ALL = ("op", "layer", "sweep")
DEFAULT_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suite", nargs="*", help=f"any of {', '.join(SUITES)}; all is the first three (default: op)")
    add("--model", metavar="NAME_OR_FOLDER", help="time the expert layer of this transformers model, from its config")
    add("--tokens", nargs="+", type=int, help=f"with --model, the tokens in a micro-batch (default: {DEFAULT_TOKENS})")
    add(
        "--shape",
        nargs="+",
        help=f"for op, M,K,N,E or one of {', '.join(OPS)}; for linear, TOKENS,IN,OUT; "
        f"for layer, sweep and changing, TOKENS,HIDDEN,INTERMEDIATE,E,K or one of {', '.join(LAYERS)}",
    )
    add("--loads", nargs="+", type=int, default=shapes.SWEPT_LOADS, help="the tokens per expert to sweep (16 to 1024)")
    add("--skew", type=float, default=0.0, help="the share of tokens whose first choice is one expert")
    add(
        "--modes",
        nargs="*",
        choices=MODES,
        help="also time a layer in a CUDA graph, or with Config(saved='mxfp8') "
        "(default: saved for layer, graph for sweep, both for --model)",
    )
    add("--scales", default="auto", choices=("auto", "strict", "shared"))
    add("--backend", default="auto", choices=BACKENDS)
    add(
        "--kernels",
        default="step",
        choices=("step", "alone", "off"),
        help="time each kernel within the step (default), also by itself, or not at all",
    )
    add("--no-peers", action="store_true", help="leave out torchao, DeepGEMM and SonicMoE")
    add("--seconds", type=float, default=SECONDS, help="how long to warm up, and then to time, each side (%(default)s)")
    add("--graphs", action="store_true", help="replay every side as a CUDA graph, which leaves the host's speed out")
    add("--compile-only", action="store_true", help="compile the baselines in parallel, so that a later run need not")
    add("--device", default="cuda", choices=("cuda", "cpu"))
    add("--out", type=Path, help="a folder for bench.json and bench.png")


def _check_shape(shape: Any, given: str) -> None:
    if shape[1] % 8 or shape[2] % 8:
        raise UsageError(f"{given}, but the bf16 baseline needs both widths to be multiples of 8")
    if isinstance(shape, LayerShape) and shape.top_k > shape.experts:
        raise UsageError(f"{given}, which picks more experts than there are")
    if shape[0] * getattr(shape, "top_k", 1) > checks.MAX_ROWS:
        raise UsageError(f"{given}, and {shape[0]} tokens make more than the {checks.MAX_ROWS} rows allowed")


def _shape(text: str, suite: str) -> Any:
    kinds: dict[str, Any] = {"op": (OPS, OpShape), "linear": (LINEARS, LinearShape)}
    named, kind = kinds.get(suite, (LAYERS, LayerShape))
    if text in named:
        return named[text]
    parts = [part.strip() for part in text.split(",")]
    fields = [field for field in kind._fields if field not in kind._field_defaults]
    if len(parts) != len(fields) or not all(part.isdecimal() and int(part) for part in parts):
        raise UsageError(f"--shape is {text!r}, but for {suite} must be {','.join(fields)} or {', '.join(named)}")
    shape = kind(*map(int, parts))
    _check_shape(shape, f"--shape is {text!r}")
    return shape


def _modes(suite: str, args: argparse.Namespace) -> Sequence[str]:
    if args.modes is not None:
        return args.modes
    useless = args.graphs or args.device != "cuda"
    return [mode for mode in suites.DEFAULT_MODES.get(suite, ()) if not (mode == "graph" and useless)]


def _cases(args: argparse.Namespace) -> Iterator[Case]:
    if args.model is not None:
        tokens = args.tokens or [DEFAULT_TOKENS]
        shape = model.layer_of(args.model, max(tokens))
        _check_shape(shape, f"--model is {args.model!r}")
        yield Case("model", args.model, shape, [(count, args.skew) for count in tokens], _modes("model", args))
        return
    for suite in dict.fromkeys(one for name in args.suite or ["op"] for one in (ALL if name == "all" else [name])):
        if suite == "host":
            yield Case(suite, suite)
            continue
        for name in dict.fromkeys(args.shape or suites.DEFAULT_SHAPES[suite]):
            shape, loads = _shape(name, suite), []
            if suite == "sweep":
                loads = [(load, args.skew) for load in args.loads]
            elif suite == "changing":
                loads = [(load, args.skew) for load in shapes.CHANGING_LOADS.get(name, [round(shape.load)])]
            elif suite == "others":
                if name not in shapes.OTHER_POINTS:
                    raise UsageError(f"--shape is {name!r}, but for others must be {', '.join(shapes.OTHER_POINTS)}")
                loads = shapes.OTHER_POINTS[name]
            points = [(shape.at_load(load).tokens, skew) for load, skew in loads]
            yield Case(suite, name, shape, points, _modes(suite, args))


def _check(args: argparse.Namespace) -> None:
    if unknown := [name for name in args.suite if name not in (*SUITES, "all")]:
        raise UsageError(f"the suite is {unknown[0]!r}, but must be one of {', '.join(SUITES)}, all")
    if args.model is not None and (args.suite or args.shape or args.compile_only):
        raise UsageError("--model chooses what to time, so it takes no suite, --shape or --compile-only")
    if "parallel" in args.suite and (args.suite[1:] or args.compile_only or args.graphs or args.modes):
        raise UsageError("parallel runs alone: it takes no other suite, --compile-only, --graphs or --modes")
    if args.tokens and args.model is None:
        raise UsageError("--tokens goes with --model. Without one, give the tokens in --shape, or --loads for sweep")
    if not 0 <= args.skew <= 1:
        raise UsageError(f"--skew is {args.skew}, but must be between 0 and 1")
    if not 0 < args.seconds <= 3600:
        raise UsageError(f"--seconds is {args.seconds}, but must be above 0 and at most 3600")
    for flag, counts in (("--loads", args.loads), ("--tokens", args.tokens or [1])):
        if min(counts) < 1:
            raise UsageError(f"{flag} holds {min(counts)}, but each must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("torch finds no GPU. To try the command without one, pass --device cpu and a small --shape")
    if args.device != "cuda" and (args.graphs or "graph" in (args.modes or ())):
        raise UsageError(f"{'--graphs' if args.graphs else '--modes graph'} needs a GPU")
    if args.graphs and ("graph" in (args.modes or ()) or {"changing", "host"} & set(args.suite)):
        raise UsageError(
            "--graphs captures every side, which leaves nothing for --modes graph, changing or host to show"
        )
    if args.out:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder --out {args.out}: {error.strerror}") from error


def _run_suite(suite: str, cases: Iterator[Case], setup: Setup, run: dict[str, Any]) -> None:
    print(f"\n{report.TITLES[suite]}")
    results, right = [], True
    for case in cases:
        try:
            for measured in suites.measure(case, setup):
                results.append({"suite": suite, "name": case.name} | measured)
                run["results"].append(results[-1])
                print(report.describe(results[-1], run["ceilings"]), flush=True)
        except torch.OutOfMemoryError:
            print(f"{case.name}: skipped, as it does not fit this GPU's memory")
        except WrongResult as error:
            print(f"moe-mx bench: {case.name}: {error}", file=sys.stderr)
            run["wrong"].append({"suite": suite, "name": case.name, "fault": str(error)})
            right = False
    if results and right:
        for line in report.summary(suite, results):
            print(line, flush=True)


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.suite == ["parallel"]:
        from moe_mx.cli.bench import parallel  # torch.distributed takes seconds to import

        return parallel.run(args, {name: _shape(name, "parallel") for name in args.shape or ["qwen3-30b"]})
    cases = list(_cases(args))
    clock = Clock(torch.device(args.device), args.seconds, args.graphs)
    config = Config(scales=args.scales, backend=args.backend)
    setup = Setup(clock, config, args.skew, None if args.kernels == "off" else args.kernels, not args.no_peers)
    if not args.compile_only:
        return _time(cases, setup, args.out)
    for line in suites.compile_in_parallel(cases, setup):
        print(line, flush=True)
    return 0


def _time(cases: list[Case], setup: Setup, out: Path | None) -> int:
    by_kernel = setup.kernels and any(case.shape and not case.points for case in cases)
    run: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if setup.clock.device.type == "cuda" else "CPU",
        "torch": torch.__version__,
        "config": dataclasses.asdict(setup.config),
        "skew": setup.skew,
        "seconds": setup.clock.seconds,
        "graphs": setup.clock.graphs,
        "ceilings": breakdown.ceilings(setup.clock) if by_kernel else {},
        "results": [],
        "wrong": [],
    }
    print(f"{run['device']}, torch {run['torch']}, {setup.config}")
    for unit, rate in run["ceilings"].items():
        print(f"ceiling: {'copy' if unit == 'TB/s' else 'dense FP8 GEMM'}, {rate:.2f} {unit}")
    try:
        for suite, of_suite in groupby(cases, lambda case: case.suite):
            _run_suite(suite, of_suite, setup, run)
    finally:
        if out and run["results"]:
            _save(out, run)
    return 1 if run["wrong"] else 0


def _save(folder: Path, run: dict[str, Any]) -> None:
    report.write_json(folder / "bench.json", run)
    if importlib.util.find_spec("matplotlib"):
        report.write_chart(folder / "bench.png", run["device"], run["results"])
        print(f"\nwrote bench.json and bench.png to {folder}")
    else:
        print(f"\nwrote bench.json to {folder}; the chart needs matplotlib, which the recipes extra installs")
