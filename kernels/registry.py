"""Which kernel serves an operation, and why."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from moe_mx.torch_internals import tree_leaves

F = TypeVar("F", bound=Callable[..., Any])
Places = Sequence[tuple[int, int] | None]  # for each address of some launches: a buffer's index and an offset, or null
Program = Callable[[tuple[int, ...], int, int], None]  # takes the buffers' addresses, a token count and its capacity

# Importing one of these registers its kernels. None of them needs a GPU or a compiler to be imported.
BACKEND_MODULES = tuple(f"moe_mx.kernels.{name}" for name in ("reference", "triton", "aten", "dense_mx", "cuda"))

SHARED = "shared scales"  # a trait: A has one scale a row and B one a tile, for every 128 of depth
MXFP4 = "weights in MXFP4"  # a trait that only glue, and a kernel that needs it, can be trusted to read
GLUE = "glue"  # a tag: it only moves data or calls other operations, so torch's serves a forced back end too
DRY_RUN = "dry run"


class KernelUnavailable(RuntimeError):
    """A kernel cannot run here. A kernel raises it before it writes anything, so that another can take over."""


class NotReplayable(Exception):
    """A pass that is being recorded cannot have a launch plan."""


class DryRun(Exception):
    """An operation called with `backend=DRY_RUN` runs nothing, and raises this with its request."""


class Request(NamedTuple):
    """All that the choice of a kernel depends on."""

    op: str
    arch: str
    backend: str = "auto"  # or one kernel's name
    formats: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()

    def __str__(self) -> str:
        details = ", ".join(self.formats + self.traits)
        return f"{self.op}({details}) on {self.arch}"


@dataclass(frozen=True)
class Kernel:
    """One implementation of an operation in `ops`. Of those that fit a request, the highest priority runs."""

    name: str
    op: str
    backend: str
    run: Callable[..., Any]
    priority: int
    archs: Collection[str] | None = None  # None: any
    formats: Collection[str] | None = None  # None: any
    needs: Collection[str] = ()  # traits that the request must have
    tags: Collection[str] = ("deterministic",)
    missing: Callable[[], str | None] | None = None  # names what the machine lacks, if anything
    proven: Collection[str] | None = None  # the archs it has run on; on others it is checked at first use. None: all
    samples: Collection[Callable[[], Any]] = ()  # what its first-use check runs beside its operation's own samples
    replayable: bool = False  # it reports each of its launches to `current_trace`, so a launch plan may replace it
    fuses: Collection[str] = ()  # operations that it does without calling them, and so without a user's kernels

    def misfit(self, request: Request) -> str | None:
        """Why this kernel is not meant for the request, or None if it is."""
        glue = GLUE in self.tags and self.backend == "torch" and request.backend not in _kernels
        if request.backend not in ("auto", self.backend, self.name) and not glue:
            return f"backend={request.backend!r} was asked for"
        if self.archs is not None and request.arch not in self.archs:
            others = f"; only on {', '.join(self.archs)}" if len(self.archs) <= 5 else ""
            return f"does not run on {request.arch}{others}"
        if self.formats is not None and not set(request.formats) <= set(self.formats):
            return f"takes {', '.join(self.formats)}, not {', '.join(request.formats)}"
        if lacking := [trait for trait in self.needs if trait not in request.traits]:
            return f"needs {' and '.join(lacking)}"
        if MXFP4 in request.traits and MXFP4 not in self.needs and GLUE not in self.tags:
            return f"does not take {MXFP4}"
        users = (kernel for kernel in list(_kernels.values()) if kernel.op in self.fuses and kernel.backend == "user")
        if request.backend == "auto" and (bypassed := next(users, None)):
            return f"would bypass {bypassed.name}"
        return None

    def obstacle(self, request: Request) -> str | None:
        """Why this kernel cannot serve the request on this machine, or None if it can."""
        reason = self.misfit(request) or _failures.get((self.name, request.arch))
        return reason or (self.missing() if self.missing else None)


@dataclass(frozen=True)
class Choice:
    """The kernel picked for a request, and the reason each other one was passed over."""

    request: Request
    kernel: Kernel
    passed_over: dict[str, str]

    def __str__(self) -> str:
        reasons = "".join(f"\n    not {name}: {reason}" for name, reason in self.passed_over.items())
        return f"{self.request}: {self.kernel.name}{reasons}"


class Launch(NamedTuple):
    """One launch of a kernel, which its back end can repeat with other addresses."""

    call: Any
    addresses: Sequence[int]
    link: Callable[[Sequence["Launch"], Places], Program]
    sweeps: bool  # it reads tokens past the rows of their groups, and has no `Counted` argument to stop it


class Trace(NamedTuple):
    """What a thread's kernels do while it records a launch plan. A replayable kernel then runs nothing."""

    choices: list[Choice]
    launched: Callable[[Launch], None]


class _PerThread(threading.local):
    trace: Trace | None = None
    depth = 0  # of dispatches within dispatches, while they are watched


Watcher = Callable[[Request, tuple[Any, ...], Any], None]

_thread = _PerThread()
_watchers: list[Watcher] = []
_kernels: dict[str, Kernel] = {}
_failures: dict[tuple[str, str], str] = {}
_choices: dict[Request, Choice] = {}
_used: dict[Request, Choice] = {}
_checked: set[tuple[str, str]] = set()
_warned: set[str] = set()
_lock = threading.RLock()


def register(op: str, backend: str, priority: int, *, name: str | None = None, **fields: Any) -> Callable[[F], F]:
    """Decorates a kernel. `fields` are those of `Kernel`; the name is `backend.function` unless given."""

    def add(run: F) -> F:
        kernel = Kernel(name or f"{backend}.{run.__name__}", op, backend, run, priority, **fields)
        with _lock:
            if kernel.name in _kernels:
                raise ValueError(f"name {kernel.name!r} is already registered; give this kernel another")
            _kernels[kernel.name] = kernel
            _choices.clear()
        return run

    return add


def kernels(op: str | None = None) -> list[Kernel]:
    """The registered kernels, highest priority first."""
    for module in BACKEND_MODULES:
        importlib.import_module(module)
    return sorted((k for k in list(_kernels.values()) if op in (None, k.op)), key=lambda k: -k.priority)


@functools.cache
def arch_of(device: torch.device) -> str:
    """'cpu', 'sm_90', 'gfx950' and so on, for a tensor's device."""
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


def choose(request: Request) -> Choice:
    """Picks the kernel for a request, or raises with each candidate's obstacle."""
    candidates = kernels(request.op)
    obstacles = {kernel.name: kernel.obstacle(request) for kernel in candidates}
    best = next((kernel for kernel in candidates if obstacles[kernel.name] is None), None)
    if best is None:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in obstacles.items())
        raise KernelUnavailable(
            f"backend={request.backend!r} cannot run {request} ({reasons}). Use backend='auto' to take what can."
        )
    others = {name: reason or "lower priority" for name, reason in obstacles.items() if name != best.name}
    return Choice(request, best, others)


def warn_once(cause: str, message: str) -> None:
    with _lock:
        if cause in _warned:
            return
        _warned.add(cause)
    warnings.warn(f"moe_mx: {message}", RuntimeWarning, stacklevel=3)


def _strike_off(kernel: Kernel, arch: str, reason: str) -> None:
    with _lock:
        _failures[kernel.name, arch] = reason or "unavailable"
        _choices.clear()


def _check(kernel: Kernel, arch: str, device: torch.device) -> None:
    """Compares a kernel with the reference, and strikes it off if they differ."""
    from moe_mx.kernels.selfcheck import fault_of  # which imports this module

    with _lock:
        if (kernel.name, arch) not in _checked:
            used = dict(_used)
            try:
                fault = fault_of(kernel, device)
            finally:
                _used.clear()
                _used.update(used)
            _checked.add((kernel.name, arch))
            if fault:
                _strike_off(kernel, arch, fault)


def _needs_check(kernel: Kernel, request: Request) -> bool:
    if kernel.proven is None or request.arch in kernel.proven or request.backend == kernel.name:
        return False
    return (kernel.name, request.arch) not in _checked


def _first_choice(request: Request, args: tuple[Any, ...]) -> Choice:
    """`choose`, with the first-use check, and a warning if the machine is what keeps a better kernel from running."""
    if request.backend == DRY_RUN:
        raise DryRun(request)
    choice = choose(request)
    if _thread.trace and _needs_check(choice.kernel, request):
        raise NotReplayable
    while _needs_check(choice.kernel, request):
        device = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)).device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{choice.kernel.name} is checked at its first use on {request.arch}, which a CUDA graph cannot "
                "capture: run one step before capturing"
            )
        _check(choice.kernel, request.arch, device)
        choice = choose(request)
    for kernel in kernels(request.op):
        if kernel is choice.kernel:
            break
        if not kernel.misfit(request):
            reason = choice.passed_over[kernel.name]
            warn_once(reason, f"{kernel.name} cannot run, so {choice.kernel.name} does: {reason}")
    _choices[request] = choice
    return choice


def dispatch(request: Request, *args: Any) -> Any:
    """Runs the best kernel for a request. One that turns out to be unavailable is struck off for this process."""
    while True:
        choice = _choices.get(request) or _first_choice(request, args)
        if _thread.trace and not choice.kernel.replayable:
            raise NotReplayable
        try:
            result = _run_watched(choice, args) if _watchers else choice.kernel.run(*args)
        except KernelUnavailable as error:
            if GLUE in choice.kernel.tags:  # the failure is that of an operation it called
                raise
            _strike_off(choice.kernel, request.arch, str(error))
        else:
            if _thread.trace:
                _thread.trace.choices.append(choice)
            else:
                _used[request] = choice
            return result


def _run_watched(choice: Choice, args: tuple[Any, ...]) -> Any:
    _thread.depth += 1
    try:
        result = choice.kernel.run(*args)
    finally:
        _thread.depth -= 1
    for watcher in () if _thread.depth else list(_watchers):
        watcher(choice.request, args, result)
    return result


@contextlib.contextmanager
def watching(watcher: Watcher = lambda request, args, result: None) -> Iterator[None]:
    """Calls `watcher` after each kernel that no other called, on any thread. Meanwhile no launch plan replays."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def is_watched() -> bool:
    return bool(_watchers)


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    _thread.trace = trace
    try:
        yield
    finally:
        _thread.trace = None


def current_trace() -> Trace | None:
    return _thread.trace


def confirm(choices: dict[Request, Choice]) -> bool:
    """Whether these would still be chosen. If so, they count as used."""
    first = next(iter(choices.values()))  # choices are only ever dropped all at once
    if _choices.get(first.request) is not first:
        return False
    _used.update(choices)
    return True


def kernels_used(*, reset: bool = False) -> list[Choice]:
    """The kernels that have run in this process, or since the last reset. Print one to see why it was picked."""
    with _lock:
        used = list(_used.values())
        if reset:
            _used.clear()
    return used
