"""`moe-mx fidelity`: what MXFP8 does to the loss, from runs that branch off one bf16 run."""

import argparse
import contextlib
import copy
import dataclasses
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from moe_mx.errors import UsageError
from moe_mx.recipes.data.sources import prepare
from moe_mx.recipes.data.tokens import Bytes
from moe_mx.recipes.paired import gaps
from moe_mx.recipes.paired.branches import Branch, Study, free_memory
from moe_mx.recipes.paired.plot import plot_gaps
from moe_mx.recipes.run import folder
from moe_mx.recipes.run.options import add_settings
from moe_mx.recipes.run.plot import NO_MATPLOTLIB, check_plot_path
from moe_mx.recipes.run.ranks import Ranks, start_ranks
from moe_mx.recipes.run.recipe import device_name, flat_settings, plain_messages
from moe_mx.recipes.scratch.preset import Preset
from moe_mx.recipes.scratch.sizing import count_parameters
from moe_mx.recipes.scratch.train import add_preset_arguments, load_preset

PLOT = "gaps.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_preset_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/fidelity"), metavar="DIR", help="default: runs/fidelity")
    add("--trunk", type=float, default=0.65, metavar="SHARE", help="of the steps, before the branches (default: 0.65)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N", help="a bf16 and an MXFP8 branch for each")
    add("--variant", action="append", default=[], metavar="KEY=VALUE", help="one more branch, such as scales=strict")
    add("--jobs", type=int, default=1, metavar="N", help="branches to run at once on the device (default: 1)")
    add("--tolerance", type=float, default=0.001, metavar="GAP", help="exit with 1 above this gap (default: 0.001)")
    add("--plot", type=Path, metavar="FILE", help="default: gaps.png in --out")
    add("--report", action="store_true", help="train nothing, and report on what --out holds")
    add_settings(parser)


def run(args: argparse.Namespace) -> int:
    plot = args.plot or args.out / PLOT
    check_plot_path(plot, "--plot")
    with plain_messages():
        if not args.report:
            with start_ranks(args.device) as ranks:
                _train(args, ranks)
        results = gaps.read(args.out / gaps.FILE)
        print(results.table())
        plot.parent.mkdir(parents=True, exist_ok=True)
        print(f"plot: {plot}" if plot_gaps(results, plot) else NO_MATPLOTLIB)
    passed, verdict = results.verdict(args.tolerance)
    print(verdict)
    return int(not passed)


def _train(args: argparse.Namespace, ranks: Ranks) -> None:
    preset = load_preset(args, ranks)
    training, log = preset.training, args.out / gaps.FILE
    if ranks.control is not None or training.ep > 1:
        raise UsageError("fidelity runs on one device; launch it without torchrun, and with --ep 1")
    if not (0 < args.trunk < 1 and 0 < (trunk := round(args.trunk * training.steps)) < training.steps):
        raise UsageError(f"--trunk is {args.trunk}, but must be a share of the {training.steps} steps that leaves some")
    if len(args.seeds) < 2 or len(set(args.seeds)) < len(args.seeds) or not all(0 <= n < 2**32 for n in args.seeds):
        raise UsageError(f"--seeds is {args.seeds}, but the noise floor needs two or more that differ, from 0 up")
    if args.jobs < 1:
        raise UsageError(f"--jobs is {args.jobs}, but must be 1 or more")
    if log.exists():
        raise UsageError(f"{log} holds an earlier comparison; add --report to see it, or choose another --out")
    folder.refuse_foreign(args.out, [PLOT])
    branches = _branches(args, preset, ranks)
    args.out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moe-mx-")))
        if (jobs := min(args.jobs, len(branches))) > 1:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            for _ in range(jobs):
                pool.submit(Study.get_ready, ranks)  # while the trunk trains
        sources = prepare(args.data, args.eval_data, Bytes(preset.model.vocab_size), args.out, scratch)
        study = Study(preset, sources, trunk, scratch / "trunk", log, ranks)
        about = {"device": device_name(ranks.device), "parameters": count_parameters(preset.model)[0], "trunk": trunk}
        about |= {"data": sources[0].digest, "tokens": study.corpus().data.tokens}
        study.grow_trunk()
        free_memory()
        gaps.start(log, about | {"settings": flat_settings(**dataclasses.asdict(preset))})
        try:
            for message in (pool.map if jobs > 1 else map)(study.grow, branches):
                print(message, flush=True)
        except BrokenProcessPool:
            raise UsageError("a branch's process was killed, perhaps for want of memory; lower --jobs") from None


def _branches(args: argparse.Namespace, preset: Preset, ranks: Ranks) -> list[Branch]:
    branches = [Branch(gaps.BASELINE, seed, None) for seed in args.seeds]
    branches += [Branch(gaps.SUBJECT, seed, preset.mxfp8) for seed in args.seeds]
    for variant in dict.fromkeys(args.variant):
        changed = copy.copy(args)
        changed.set = [*args.set, f"mxfp8.{variant}"]
        branches.append(Branch(f"{gaps.SUBJECT}, {variant}", args.seeds[0], load_preset(changed, ranks).mxfp8))
    return [*branches, Branch(gaps.CONTROL, args.seeds[0], None)]
