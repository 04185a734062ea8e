"""Records which experts the routers of a transformers model choose, and replays such choices.

A router runs its own code throughout. Only the `topk` in which it picks the experts is watched or answered for it, so
the routing weights and their gradients are the family's own.
"""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_mx import torch_internals
from moe_mx.integrations.conversion import check_model

# Each picks its experts by one `topk` over all of them, and can weigh any expert. That leaves out DeepSeek-V2's, which
# gives the weight 0 to those outside its chosen groups.
ROUTERS = {
    *(f"{family}TopKRouter" for family in ("Qwen2Moe", "Qwen3Moe", "Qwen3Next", "Qwen3VLMoeText", "Qwen3_5Moe")),
    *(f"{family}TopKRouter" for family in ("Mixtral", "Olmoe", "GptOss", "MiniMaxM2", "Ernie4_5_Moe")),
    *(f"{family}TopKRouter" for family in ("GraniteMoe", "GraniteMoeShared", "GraniteMoeHybrid")),
    *(f"{family}TopkRouter" for family in ("DeepseekV3", "DeepseekV32", "NemotronH")),
    *(f"{family}TopkRouter" for family in ("Glm4Moe", "Glm4MoeLite", "Glm4vMoeText", "GlmMoeDsa")),
}
FREE = -1  # in place of a token's ids: its router chooses


class _Layer(NamedTuple):
    name: str
    routers: list[Any]  # PEFT may hold a copy beside the original, and runs one of them


def _is_a(module: nn.Module, names: set[str]) -> bool:
    return any(cls.__name__ in names for cls in type(module).__mro__)


def _find(model: nn.Module) -> tuple[Any, list[_Layer]]:
    """The innermost transformers model that holds every MoE layer, and those layers."""
    check_model(model)
    modules, layers = dict(model.named_modules()), []
    for name, block in modules.items():
        if "experts" in dict(block.named_children()):
            layers.append(_Layer(name, [module for module in block.modules() if _is_a(module, ROUTERS)]))
            if not layers[-1].routers:
                raise ValueError(
                    f"the routing of {type(block).__name__} ({name}) cannot be recorded or replayed. "
                    f"Its router must be one of {', '.join(sorted(ROUTERS))}"
                )
    holders = [
        module
        for name, module in modules.items()
        if _is_a(module, {"PreTrainedModel"}) and all(not name or layer.name.startswith(f"{name}.") for layer in layers)
    ]
    if not layers or not holders:
        raise ValueError(f"model is a {type(model).__name__}, but must be or hold a transformers model with experts")
    return holders[-1], layers


@dataclass(eq=False)
class _Turn:
    """One call of a layer's router."""

    wanted: Tensor | None  # None only watches
    in_backward: bool = False
    chosen: Tensor | None = None
    refused: bool = False


class _Choosing(TorchFunctionMode):
    def __init__(self, experts: int, turns: list[_Turn]) -> None:
        self.experts, self.turns = experts, turns

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self.experts,):
            return result
        for wanted in (turn.wanted.to(args[0].device) for turn in self.turns if turn.wanted is not None):
            ids = torch.where(wanted == FREE, result.indices, wanted)
            result = type(result)((args[0].gather(1, ids), ids))
        for turn in self.turns:
            turn.chosen = result.indices
        return result


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> Callable[[], object]:
    """Returns what undoes it. Code that was compiled earlier would pass over a new hook, but notices this."""
    own = vars(module).get("forward")
    module.forward = forward
    return lambda: setattr(module, "forward", own) if own else delattr(module, "forward")


def _refuse_checkpoints(most: int, what: str) -> None:
    """Backward gives each router one more turn. It could not tell a third call from that of another pass."""
    if sum(frame.f_code.co_name == "checkpoint" for frame, _ in traceback.walk_stack(None)) > most:
        raise RuntimeError(f"replay_routing cannot follow {what}: checkpoint each layer once, and nothing around it")


class _Steering:
    """A router's forward, for as long as turns wait for it."""

    def __init__(self, router: Any) -> None:
        self.forward, self.experts = router.forward, router.weight.shape[0]
        self.turns: list[_Turn] = []
        self.undo = _replace_forward(router, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return torch.compiler.disable(self._run)(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not torch_internals.in_backward():
            self.drop([turn for turn in self.turns if turn.in_backward])  # those of a backward pass that failed
        due = [turn for turn in self.turns if turn.chosen is None]
        if any(turn.refused for turn in due):
            raise RuntimeError(
                "replay_routing cannot follow gradient checkpointing for a loss that leaves out the last hidden state: "
                "add 0 * logits.sum() to the loss, or turn checkpointing off"
            )
        replayed, watching = ([turn for turn in due if (turn.wanted is None) == watch] for watch in (False, True))
        if replayed and not replayed[0].in_backward:
            _refuse_checkpoints(1, "one checkpoint inside another")
        with _Choosing(self.experts, replayed[:1] + watching):
            return self.forward(*args, **kwargs)

    def drop(self, turns: list[_Turn]) -> None:
        self.turns = [turn for turn in self.turns if turn not in turns]
        if not self.turns:
            self.undo()


def _queue(layers: list[_Layer], turns: list[_Turn]) -> Callable[[], None]:
    """Gives each layer its turn. Returns what takes them back."""
    queued = []
    for layer, turn in zip(layers, turns, strict=True):
        for router in layer.routers:
            steering = router.forward if isinstance(router.forward, _Steering) else _Steering(router)
            steering.turns.append(turn)
            queued.append((steering, turn))

    def take_back() -> None:
        for steering, turn in queued:
            steering.drop([turn])

    return take_back


class _Pass(NamedTuple):
    """One call of the model."""

    real: Tensor  # bool [batch, length]: where there is no padding
    continues: bool  # whether it goes on from a cache
    run: Callable[[Sequence[Tensor | None]], tuple[Any, list[Any]]]  # each layer's wanted ids -> output, chosen ids


def _real(tokens: Tensor, masks: Any) -> Tensor:
    """For a static cache, `generate` makes a 4D mask for each kind of layer, in which padding attends to nothing."""
    real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        if isinstance(mask, Tensor) and mask.ndim == 2:
            real &= mask[:, -real.shape[1] :].to(real)
        elif isinstance(mask, Tensor) and mask.ndim == 4:
            real &= (mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask).any((1, 3)).to(real)
    return real


@contextlib.contextmanager
def _each_pass(decoder: nn.Module, layers: list[_Layer], handle: Callable[[_Pass], Any]) -> Iterator[None]:
    inner = decoder.forward

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        def run(wanted: Sequence[Tensor | None]) -> tuple[Any, list[Any]]:
            take_back = _queue(layers, turns := [_Turn(ids) for ids in wanted])
            try:
                output = inner(*args, **kwargs)
            finally:
                take_back()
            for layer, turn in zip(layers, turns, strict=True):
                if turn.chosen is None:
                    raise RuntimeError(
                        f"{layer.name} did not call its router: another library has replaced its forward"
                    )
            return output, [turn.chosen for turn in turns]

        given = inspect.signature(inner).bind_partial(*args).arguments | kwargs
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if tokens is None:
            return inner(*args, **kwargs)  # which says what is missing
        continues = any(value.get_seq_length() for value in given.values() if hasattr(value, "get_seq_length"))
        return handle(_Pass(_real(tokens, given.get("attention_mask")), continues, run))

    undo = _replace_forward(decoder, torch.compiler.disable(forward))
    try:
        yield
    finally:
        undo()


class Recorded:
    """What `record_routing` has seen."""

    def __init__(self) -> None:
        # For each batch, the ids [batch, length, layers, k] and the real tokens of each of its passes.
        self._batches: list[list[tuple[Tensor, Tensor]]] = []

    @property
    def ids(self) -> Tensor:
        """int64 [tokens, MoE layers, k], one sequence after another and without padding."""
        if not self._batches:
            raise RuntimeError("nothing is recorded: call the model inside `with record_routing(model)`")
        joined = ([torch.cat(parts, 1) for parts in zip(*passes, strict=True)] for passes in self._batches)
        return torch.cat([ids[real] for ids, real in joined])


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[Recorded]:
    """Records the experts that each token is sent to. What gradient checkpointing repeats is recorded once."""
    (decoder, layers), recorded = _find(model), Recorded()

    def record(call: _Pass) -> Any:
        output, chosen = call.run([None] * len(layers))
        ids = torch.stack([part.to(call.real.device) for part in chosen], 1).unflatten(0, call.real.shape)
        if not (call.continues and recorded._batches):
            recorded._batches.append([])
        recorded._batches[-1].append((ids, call.real))
        return output

    with _each_pass(decoder, layers, record):
        yield recorded


def _of_moe_layers(ids: Any, decoder: Any, layers: list[_Layer]) -> Tensor:
    if isinstance(ids, list | tuple) and any(isinstance(each, Tensor) for each in ids):
        raise TypeError("ids is a sequence of tensors, but must be one tensor: pass torch.cat(ids)")
    ids, k = ids if isinstance(ids, Tensor) else torch.tensor(ids), layers[0].routers[0].top_k
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids is {ids.dtype}, but must hold integers")
    depth = decoder.config.get_text_config().num_hidden_layers
    if ids.ndim not in (3, 4) or ids.shape[-1] != k or ids.shape[-2] not in (len(layers), depth):
        counts = " or ".join(map(str, sorted({len(layers), depth})))
        raise ValueError(f"ids has the shape {list(ids.shape)}, but must be [tokens, {counts} layers, {k} experts]")
    ids = ids.flatten(0, -3).long()
    if ids.shape[1] == len(layers):
        return ids
    # vLLM and SGLang have a row for each dense layer too.
    return ids[:, [int([part for part in layer.name.split(".") if part.isdecimal()][-1]) for layer in layers]]


def _of_each_position(ids: Tensor, real: Tensor, experts: int) -> Tensor:
    ids, real = ids.to(real.device), real.flatten()
    if len(ids) == len(real):
        ids = ids[real]
    if len(ids) != (count := int(real.sum())):
        raise ValueError(
            f"ids has {len(ids)} tokens, but this batch has {count}, or {len(real)} with its padding. For a token "
            f"that has no record, such as the last one generated, give a row of {FREE}"
        )
    ordered = ids.sort().values
    distinct = (ordered[..., 0] >= 0) & (ordered[..., -1] < experts) & (ordered.diff() > 0).all(-1)
    for token, layer in (~distinct & (ids != FREE).any(-1)).nonzero()[:1].tolist():
        raise ValueError(
            f"ids holds {ids[token, layer].tolist()} for token {token} in MoE layer {layer}, but must hold distinct "
            f"experts from 0 to {experts - 1}, or only {FREE} to leave the choice to the router"
        )
    return ids.new_full((len(real), *ids.shape[1:]), FREE).index_put_((real,), ids)


@contextlib.contextmanager
def replay_routing(model: nn.Module, ids: Any) -> Iterator[None]:
    """Sends the tokens of each forward pass to the experts in `ids`, with weights from the model's own routers.

    ids: an integer tensor or array [tokens, layers, k], with or without rows for padding and for dense layers.
    The backward pass may run after the scope has ended.
    """
    decoder, layers = _find(model)
    ids = _of_moe_layers(ids, decoder, layers)

    def replay(call: _Pass) -> Any:
        _refuse_checkpoints(0, "a checkpoint around the whole model")
        wanted = _of_each_position(ids, call.real, layers[0].routers[0].weight.shape[0]).unbind(1)
        output, _ = call.run(wanted)

        entered: list[bool] = []  # whether the running backward pass has come through the last hidden state

        def replay_again(gradient: Tensor) -> None:
            """Gradient checkpointing is about to call the routers of this pass once more."""
            entered.append(True)
            torch_internals.after_backward(entered.clear)
            torch_internals.after_backward(_queue(layers, [_Turn(part, in_backward=True) for part in wanted]))

        def refuse_again(gradient: Tensor) -> None:
            """Only some layers would take their turns, and another pass would get the rest."""
            if not entered:
                torch_internals.after_backward(_queue(layers, [_Turn(None, True, refused=True) for _ in wanted]))

        last, *others = torch_internals.tree_leaves(output[:])
        if last.requires_grad:
            last.register_hook(replay_again)
        for x in others:
            if isinstance(x, Tensor) and x.grad_fn is not None and x is not last:
                x.register_hook(refuse_again)
        return output

    with _each_pass(decoder, layers, replay):
        yield
