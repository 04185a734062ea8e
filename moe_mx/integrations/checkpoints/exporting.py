"""Writes a model as a checkpoint in block FP8 or MXFP4."""

import copy
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from moe_mx import files
from moe_mx.formats.codes import Codes
from moe_mx.integrations import conversion, quantizing
from moe_mx.integrations.checkpoints import unwrapping
from moe_mx.integrations.checkpoints.layouts import FP8_SCALES, MXFP4_CODES, MXFP4_SCALES, SCHEMES
from moe_mx.integrations.checkpoints.rounding import Survival, rounded
from moe_mx.integrations.checkpoints.shards import write_shards
from moe_mx.integrations.converter import runs_in_mxfp8
from moe_mx.kernels.operands import BLOCK, TILE, ceil_div
from moe_mx.nn.frozen import frozen_of, projections

# The tensors of a file that hold one projection: for each, its expert (None for all) and its part (None for all).
Names = dict[str, tuple[int | None, int | None]]
STACKED = (
    "this family stacks its experts in one tensor. transformers applies their scales only with its FP8 kernels, on a "
    "GPU: where it would dequantize, read the folder with moe_mx.load_pretrained"
)


@dataclass(repr=False)
class ExportReport:
    """What `export_pretrained` wrote."""

    folder: Path
    format: str
    experts: list[str]  # the modules that are in codes
    survival: dict[str, Survival] = field(default_factory=dict)  # for each projection with a merged adapter
    notes: list[str] = field(default_factory=list)

    @property
    def survived(self) -> float | None:
        """The share of the experts' update that the codes hold, or None if none was merged."""
        return sum(self.survival.values(), Survival()).share if self.survival else None

    def __repr__(self) -> str:
        layout = "block FP8" if self.format == "e4m3" else "MXFP4"
        lines = [f"moe_mx: wrote {self.folder}, with the experts of {len(self.experts)} layers in {layout}"]
        if self.survival:
            total = sum(self.survival.values(), Survival())
            name, least = min(self.survival.items(), key=lambda item: item[1].share)
            lines.append(
                f"{total.share:.0%} of the adapters' update to the experts survives rounding (the least is "
                f"{least.share:.0%}, in {name}), beside noise of {total.noise:.0%} of its size"
            )
        return "\n  ".join(lines + self.notes)


def _names_in_file(model: Any, key: str, experts: int) -> Names | None:
    """Has transformers rearrange a stand-in whose values are their own positions. None if it cannot be followed.

    Experts that a family stacks in its files keep the model's name, as only there does transformers find their scales.
    """
    probe = torch.arange(experts * 8).view(experts, 4, 2)
    names: Names = {}
    for name, x in revert_weight_conversion(model, {key: probe}).items():
        if x.ndim == 3:
            return {key: (None, None)} if name != key or torch.equal(x, probe) else None
        expert, part = divmod(int(x.flatten()[0]) // 4, 2)
        if not torch.equal(x, probe[expert]) and not torch.equal(x, probe[expert, 2 * part : 2 * part + 2]):
            return None
        names[name] = expert, None if len(x) == 4 else part
    return names


def _obstacle(model: Any, path: str, module: Any, format: str) -> str | None:
    if reason := quantizing.obstacle(module, format):
        return reason
    if format == "e2m1":
        if model.config.model_type != "gpt_oss":
            return "only gpt-oss has a layout for MXFP4. format='e4m3' holds the same values, in block FP8"
        return None
    if getattr(module, "has_bias", False):
        return "block FP8 has no place for the experts' biases" + (
            "; use format='e2m1'" if model.config.model_type == "gpt_oss" else ""
        )
    frozen = frozen_of(module) or quantizing.describe_floats(module, format)
    if frozen.transposed:
        return "its weights are [experts, in, out], and readers of block FP8 take them as [out, in]"
    for name, (experts, rows, _) in frozen.shapes.items():
        if (names := _names_in_file(model, f"{path}.{name}", experts)) is None:
            return f"its checkpoints rearrange the values of {name}, which tiles of codes cannot follow"
        apart = any(part is not None for _, part in names.values())
        if apart and not frozen.padded and rows > TILE and rows // 2 % TILE:
            return (
                f"its intermediate size, {rows // 2}, is no multiple of {TILE}, so a tile holds rows of both gate and "
                "up under one scale, and the layout scales those apart"
            )
    return None


def _fp8_tensors(codes: Codes, names: Names, shape: tuple[int, ...]) -> Iterator[tuple[str, Tensor]]:
    """shape: of the projection's floats, without the padding that its codes may have."""
    values, scales = codes.codes.view(torch.float8_e4m3fn), codes.float_scales()
    for name, (expert, part) in names.items():
        which = slice(None) if expert is None else expert
        rows, top = (shape[1], 0) if part is None else (shape[1] // 2, part * codes.shape[1] // 2)
        yield name, values[which, top : top + rows, : shape[2]]
        yield name + FP8_SCALES, scales[which, top // TILE : top // TILE + ceil_div(rows, TILE)]


@dataclass
class Export:
    model: Any
    format: str
    merge: bool | str
    report: ExportReport
    unquantized: set[str] = field(default_factory=set)  # modules with a matrix in floats
    untied: bool = False

    def _projection(self, path: str, module: nn.Module, name: str, wrappers: list[Any]) -> Iterator[tuple[str, Tensor]]:
        key, update = f"{path}.{name}", None
        for wrapper in (w for w in wrappers if self.merge and w.parameter_name == name):
            from moe_mx.integrations.peft import lora

            if adapters := lora.active_adapters(wrapper):
                update = lora.factors(wrapper, adapters, torch.float32)
        seed = zlib.crc32(key.encode()) if self.merge == "stochastic" else None
        shape = (frozen_of(module) or quantizing.describe_floats(module, self.format)).shapes[name]
        names = _names_in_file(self.model, key, shape[0]) if self.format == "e4m3" else {}
        assert names is not None
        runs, survival = [], Survival()
        for codes, of_run in rounded(module, name, self.format, update, seed):
            runs.append(codes.to(torch.device("cpu")))
            survival += of_run
        if update is not None:
            self.report.survival[key] = survival
        codes = Codes(torch.cat([run.codes for run in runs]), torch.cat([run.scales for run in runs]), self.format)
        del runs
        if key in names and STACKED not in self.report.notes:
            self.report.notes.append(STACKED)
        if self.format == "e4m3":
            yield from _fp8_tensors(codes, names, shape)
        else:
            yield key + MXFP4_CODES, codes.codes.unflatten(2, (-1, BLOCK // 2))
            yield key + MXFP4_SCALES, codes.scales

    def _floats(self, module: nn.Module, wrappers: list[Any], quantized: bool) -> dict[str, Tensor]:
        own = unwrapping.own_tensors(module)
        if not quantized:
            return own
        own = {name: x for name, x in own.items() if name.removesuffix("_scales") not in projections(module)}
        for wrapper in (w for w in wrappers if self.merge and w.parameter_name in own):
            from moe_mx.integrations.peft import lora

            for adapter in lora.active_adapters(wrapper):
                own[wrapper.parameter_name] = own[wrapper.parameter_name] + wrapper.get_delta_weight(adapter)
        return own

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        state: dict[str, Tensor] = {}
        for path, module, wrappers in unwrapping.layers(self.model, merge=bool(self.merge), apart=self.report.experts):
            quantized = path in self.report.experts
            for name in projections(module) if quantized else ():
                yield from self._projection(path, module, name, wrappers)
            floats = self._floats(module, wrappers, quantized)
            state |= {f"{path}.{name}" if path else name: x for name, x in floats.items()}
            if not quantized and any(x.ndim > 1 for x in floats.values()):
                self.unquantized.add(path)
        for key, original in self.model.all_tied_weights_keys.items():
            if key in state and original in state:
                self.untied |= not torch.equal(state[key], state[original])
        if not self.untied:
            state = {key: x for key, x in state.items() if key not in self.model.all_tied_weights_keys}
        for key, x in revert_weight_conversion(self.model, state).items():
            if x.ndim > 1 and key.endswith(".weight"):
                self.unquantized.add(key.removesuffix(".weight"))
            yield key, x

    def write(self, folder: Path, tokenizer: Any) -> None:
        write_shards(folder, self.tensors())
        config, skipped = copy.deepcopy(self.model.config), sorted(self.unquantized)
        config.quantization_config = SCHEMES[self.format] | {"modules_to_not_convert": skipped}
        if self.format == "e4m3":
            config.quantization_config["ignored_layers"] = skipped  # the name that older vLLM reads
        config.architectures = [type(self.model).__name__]
        config.dtype = self.model.dtype
        if self.untied:
            config.tie_word_embeddings = False
        config.save_pretrained(folder)
        if self.model.can_generate():
            # Its `save_pretrained` refuses some settings that published models have.
            self.model.generation_config.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)


def check_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{folder} exists, and an export overwrites nothing: name a new or empty folder")
    return path


def _plain_model(model: nn.Module) -> Any:
    plain = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if plain is None:
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a transformers model, or PEFT's wrapper of one"
        )
    for name, x in plain.named_parameters():
        if x.is_meta or hasattr(x, "device_mesh"):
            raise ValueError(
                f"cannot export {name}: it is sharded, offloaded or on meta. Export a whole copy of the model"
            )
    return plain


@torch.no_grad()
def export(model: nn.Module, folder: Any, format: str, merge: bool | str, tokenizer: Any) -> ExportReport:
    conversion.check_model(model)
    plain, target = _plain_model(model), check_folder(folder)
    if merge and "prompt_encoder" in model._modules:
        raise ValueError("a tuned prompt or prefix is no update of the weights, so it cannot be merged")
    modules = list(unwrapping.layers(plain))
    experts = {path: module for path, module, _ in modules if runs_in_mxfp8(module)}
    experts = experts or {path: module for path, module, _ in modules if "has_gate" in vars(module)}
    if not experts:
        raise ValueError(f"{type(plain).__name__} has no experts that moe_mx knows, so there is nothing to quantize")
    for path, module in experts.items():
        if reason := _obstacle(plain, path, module, format):
            raise ValueError(f"cannot export {path} as {format}: {reason}")

    report = ExportReport(Path(folder), format, list(experts))
    if not merge and any(not getattr(w, "merged", False) for _, _, wrappers in modules for w in wrappers):
        report.notes.append("the adapters are left out: pass merge=True, or serve their own files beside this")
    if format == "e2m1" and any(getattr(frozen_of(module), "format", None) == "e4m3" for module in experts.values()):
        report.notes.append("the experts' e4m3 codes were rounded a second time")
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    draft.mkdir(parents=True)
    try:
        Export(plain, format, merge, report).write(draft, tokenizer)
        for file in (*draft.rglob("*"), draft):
            files.sync(file)
        draft.rename(target)  # which fails if anything has appeared there since
        files.sync(target.parent)
    except SafetensorError as error:
        raise OSError(f"cannot write {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if merge is True and report.survived is not None and report.survived < 0.9:
        report.notes.append("merge='stochastic' keeps the whole update on average")
    return report
