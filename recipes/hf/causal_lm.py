"""Running a transformers model on a batch: its loss, conversations that share a sequence, and its experts' loads."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from moe_mx.errors import UsageError
from moe_mx.recipes.data.corpus import Batch
from moe_mx.recipes.run.loss import logits_loss

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# The tokens of the sequence that tries a model out, and of its first conversation. A short one would miss attention to
# compressed blocks, such as DeepSeek-V4's, which starts only once a conversation is as long as a block.
PROBE, FIRST = 256, 3


class BatchLoss:
    """The loss of a batch, summed over its targets. Make it from the plain model, and call it with what wraps that."""

    def __init__(self, model: Any) -> None:
        self.packing: str | None = None  # from `packing_method`, unless a sequence holds one conversation at most
        self.counter = LoadCounter(model)
        self.config, self.balancing_loss = model.config.get_text_config(), _balancing_loss_of(model)
        self.top_k = getattr(model, "num_experts_per_tok", None) or getattr(self.config, "num_experts_per_tok", None)

    def __call__(self, model: Any, batch: Batch) -> Tensor:
        inputs: dict[str, Any] = {}
        self.counter.real = real = None if batch.positions is None else (batch.positions >= 0).long()
        if batch.positions is not None:
            packing, positions = self.packing, batch.positions.clamp(min=0)
            inputs = _packed_inputs(model, positions, packing) if packing else {"attention_mask": real}
        outputs = model(input_ids=batch.inputs, use_cache=False, **inputs)
        loss, balancing = logits_loss(outputs.logits, batch.targets), getattr(outputs, "aux_loss", None)
        if not isinstance(balancing, Tensor):
            return loss
        if self.packing:  # A model that is given a mask of the padding no longer keeps conversations apart.
            experts = outputs.router_logits[0].shape[-1]
            balancing = self.balancing_loss(outputs.router_logits, experts, self.top_k, real)
        # Zero, with the gradient of the balancing loss. The logged loss stays pure.
        zero = balancing.float() - balancing.float().detach()
        return loss + batch.count() * getattr(self.config, "router_aux_loss_coef", 0.0) * zero


def _balancing_loss_of(model: Any) -> Any:
    """The function by which the model's family computes its auxiliary loss."""
    kinds = (kind for module in model.modules() for kind in type(module).__mro__)  # FSDP2 and PEFT put theirs first
    family = next(kind.__module__ for kind in kinds if kind.__module__.startswith("transformers.models."))
    return getattr(sys.modules[family], "load_balancing_loss_func", None)


def decoder_parts(model: Any) -> tuple[str, str]:
    """The names of the decoder and of its head. All else is a tower for other input than text."""
    paths = {module: path for path, module in model.named_modules()}
    return paths[model.get_input_embeddings()].rpartition(".")[0], paths[model.get_output_embeddings()]


def packing_method(model: Any, length: int) -> str:
    """How to tell this model where conversations begin. Each way is tried on it, since a model may ignore either."""
    config = model.config.get_text_config()
    if _has_aux_loss(config) and not _balancing_loss_of(model):
        raise UsageError(f"in {config.model_type}, padding would count towards the balancing loss; add --no-packing")
    if length > (chunk := getattr(config, "attention_chunk_size", None) or length):
        raise UsageError(
            f"{config.model_type} counts its chunks of attention from a sequence's start, so a conversation would not "
            f"see all of itself; add --no-packing, or lower --sequence-length to {chunk}"
        )
    methods = ["positions"]
    # The auxiliary loss cannot take masks that are made beforehand.
    if set(getattr(config, "layer_types", None) or [""]) <= ATTENTION_LAYERS and not _has_aux_loss(config):
        methods.append("masks")
    for method in methods:
        if _keeps_apart(model, method, length):
            return method
    raise UsageError(
        f"in {config.model_type}, a conversation would see the one before it in a sequence; "
        "add --no-packing, and raise --batch-size to make up for it"
    )


def _has_aux_loss(config: Any) -> bool:
    return getattr(config, "output_router_logits", False)


def _packed_inputs(model: Any, positions: Tensor, method: str) -> dict[str, Any]:
    if method == "positions":
        return {"position_ids": positions}
    from transformers.masking_utils import create_masks_for_generate

    embeddings = positions.new_empty(*positions.shape, 0, dtype=model.dtype)  # for its shape and type
    masks = create_masks_for_generate(model.config, embeddings, None, None, position_ids=positions)
    return {"position_ids": positions, "attention_mask": masks}


def _keeps_apart(model: Any, method: str, length: int) -> bool:
    """Whether the logits of a second conversation have a gradient of exactly zero in the first."""
    length = min(max(length, 2 * FIRST), PROBE)
    positions = torch.tensor([[*range(FIRST), *range(length - FIRST)]], device=model.device)
    embedded = []

    def watch(module: nn.Module, args: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[0].clone()

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        tokens = (positions % 32 + 2) % model.config.get_text_config().vocab_size
        logits = model(input_ids=tokens, use_cache=False, **_packed_inputs(model, positions, method)).logits
        (gradient,) = torch.autograd.grad(logits[0, FIRST:].float().square().sum(), embedded[0])
    return not gradient[0, :FIRST].any()


class LoadCounter:
    """Counts the tokens that each layer's experts take in training, where the model passes them expert ids."""

    def __init__(self, model: nn.Module) -> None:
        self.counts: dict[nn.Module, Tensor] = {}
        self.real: Tensor | None = None  # 1 for each token of the batch, and 0 for padding
        for module in model.modules():
            if "has_gate" in vars(module):
                module.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = args[1] if len(args) > 1 else kwargs.get("top_k_index")
        if module.training and ids is not None:
            ones = torch.ones_like(ids, dtype=torch.long)
            if self.real is not None and self.real.numel() == len(ids):
                ones = self.real.view(-1, 1).expand_as(ids)
            ids = ids.flatten().long()
            # One more, for the id of an unused slot.
            counts = self.counts.setdefault(module, ids.new_zeros(module.num_experts + 1))
            counts.scatter_add_(0, ids, ones.flatten())

    def take(self) -> list[Tensor]:
        counts, self.counts = self.counts, {}
        return [layer[:-1] for layer in counts.values()]
