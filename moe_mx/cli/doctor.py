"""`moe-mx doctor`: the environment, the kernel chosen for each operation, and a self-check."""

import argparse
import os
import platform
import shutil
import textwrap
import warnings
from collections import defaultdict
from functools import partial
from importlib import metadata

import torch

from moe_mx.config import BACKENDS, Config, encode, resolve
from moe_mx.errors import UsageError
from moe_mx.functional.grouped import grouped_mm
from moe_mx.kernels import problems, registry, selfcheck
from moe_mx.kernels.operands import Region
from moe_mx.kernels.registry import Kernel, KernelUnavailable, Request

PACKAGES = ("moe-mx", "torch", "triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
# Rounding both operands to e4m3 costs a product about 3.8%.
MOST_ERROR = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: the first GPU, if there is one)")
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="examine this back end alone")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every choice of a kernel, and every check")
    parser.add_argument("--no-check", action="store_true", help="skip the self-check, which compiles kernels")


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.ones(1, device=device).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error


def environment(device: torch.device) -> dict[str, str]:
    facts = {"python": f"{platform.python_version()} on {platform.platform()}"}
    for package in PACKAGES:
        found = next(iter(metadata.distributions(name=package)), None)
        if found or not package.endswith("cu12"):
            facts[package] = found.version if found else "not installed"
    facts["torch built for"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    if not (torch.version.hip or torch.version.cuda):
        facts["torch built for"] = "the CPU"
    facts["C compiler"] = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "none found"
    facts["device"] = str(device)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["device"] += f", {card.name}, {registry.arch_of(device)}, {card.total_memory >> 30} GiB"
    facts['scales="auto"'] = "strict" if resolve(encode(Config()), device).row is Region.BLOCK else "shared"
    return facts


def _requests(device: torch.device, backend: str) -> list[Request]:
    arch = registry.arch_of(device)
    made = (selfcheck.request_for(op, sample(), arch) for op, samples in problems.SAMPLES.items() for sample in samples)
    return list(dict.fromkeys(request._replace(backend=backend) for request in made))


def _show_choices(requests: list[Request], verbose: bool) -> list[Kernel]:
    """Briefly: each back end's operations, the operations that have no kernel, and what the machine lacks."""
    chosen, ops, lacking = {}, defaultdict(set), set()
    for request in requests:
        candidates = registry.kernels(request.op)
        lacking |= {kernel.obstacle(request) for kernel in candidates if not kernel.misfit(request)}
        try:
            choice = registry.choose(request)
        except KernelUnavailable:
            ops["no kernel"].add(request.op)
            line = f"{request}: no kernel" + "".join(f"\n    not {k.name}: {k.obstacle(request)}" for k in candidates)
        else:
            ops[choice.kernel.backend].add(request.op)
            line, chosen[choice.kernel.name] = str(choice), choice.kernel
        if verbose:
            print(f"  {line}")
    for backend, names in ops.items():
        print(
            textwrap.fill(", ".join(sorted(names)), 100, initial_indent=f"  {backend:<24}", subsequent_indent=" " * 26)
        )
    for reason in sorted(filter(None, lacking)):
        print(f"  a faster kernel cannot run: {reason}")
    return list(chosen.values())


def _training_fault(device: torch.device, config: Config) -> str | None:
    """Compares forward and backward of `grouped_mm` with unquantized products."""
    x, w = problems.random(208, 160).to(device).requires_grad_(), problems.random(2, 160, 144).to(device)
    dy, offs = problems.random(208, 144).to(device), torch.tensor([150, 208], dtype=torch.int32, device=device)
    inputs = x, w.requires_grad_()
    try:
        y = grouped_mm(x, w, offs=offs, config=config)
        ours = y, *torch.autograd.grad(y, inputs, dy)
    except RuntimeError as error:
        return str(error)
    exact = torch.cat([x[:150].float() @ w[0].float(), x[150:].float() @ w[1].float()])
    right = exact, *torch.autograd.grad(exact, inputs, dy.float())
    for name, a, b in zip(("y", "dx", "dw"), ours, right, strict=True):
        if not (distance := ((a.float() - b).norm() / b.float().norm()).item()) < MOST_ERROR:
            return f"{name} has relative error {distance:.1%}"
    return None


def run(args: argparse.Namespace) -> int:
    device = _device(args.device)
    print("Environment")
    for name, fact in environment(device).items():
        print(f"  {name:<24}{fact}")
    print("\nKernels")
    chosen = _show_choices(_requests(device, args.backend), args.verbose)
    if args.no_check:
        return 0
    print("\nSelf-check", flush=True)
    # On the CPU, torch's kernels are what the others are compared with.
    checks = {
        k.name: partial(selfcheck.fault_of, k, device) for k in chosen if (k.backend, device.type) != ("torch", "cpu")
    }
    for config in (Config("strict", backend=args.backend), Config("shared", backend=args.backend)):
        checks[f"a training step with {config.scales} scales"] = partial(_training_fault, device, config)
    failures = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "moe_mx: ")  # the same causes are in the report
        for what, check in checks.items():
            failures += bool(fault := check())
            if fault or args.verbose:
                print(f"  FAIL  {what}: {fault}" if fault else f"  ok    {what}", flush=True)
    print(f"  {failures} of {len(checks)} failed." if failures else "  All checks passed.")
    if not args.verbose:
        print("\nWith --verbose, each choice of a kernel is shown with its reasons.")
    return 1 if failures else 0
