"""Saving a tuned model into its run's folder, in which it may replace only what the run itself wrote."""

import glob
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.files import sync
from moe_mx.recipes.hf.pretrained import MODEL_FILES, TOKENIZER_FILES, Pretrained, few
from moe_mx.recipes.run import folder

DRAFT, GENERATION = ".model.partial", "generation_config.json"
MARKERS = ("config.json", "adapter_config.json")  # Without these, a folder does not load.
# transformers would load these in place of the run's model or together with it, even if the save left them alone.
IN_THE_WAY = (*MODEL_FILES, *TOKENIZER_FILES, "additional_chat_templates", "adapter_config.json", "adapter_model.*")
NOT_WORTH_A_NOTE = (*MODEL_FILES, *TOKENIZER_FILES, ".*", "pytorch_model*")


def check_names(out: Path, patterns: Iterable[str] = IN_THE_WAY) -> None:
    folder.refuse_foreign(out, patterns, folder.earlier_run(out).get("model_files", ()))


def check_space(out: Path, size: int) -> None:
    if (free := shutil.disk_usage(out).free) < size:
        raise UsageError(f"the model will take {size / 1e9:.2f} GB, but the disk of {out} has {free / 1e9:.2f} GB free")


def left_behind(base: Pretrained) -> list[str]:
    """A note on the files of the base model that the result will lack."""
    others = [path.name for path in set(base.files(["*"])) - set(base.files(NOT_WORTH_A_NOTE))]
    return [f"these files beside --model are not copied to the result: {few(others)}"] if others else []


def write_model(model: Any, base: Pretrained, draft: Path) -> None:
    """transformers loads some generation configs that it refuses to save, so the base model's is copied."""
    generation, model.generation_config = model.generation_config, type(model.generation_config)()
    model.save_pretrained(draft)
    model.generation_config = generation
    if (base.folder / GENERATION).is_file():
        shutil.copyfile(base.folder / GENERATION, draft / GENERATION)
    else:
        generation.to_json_file(draft / GENERATION)


def save(write: Callable[[Path], object], base: Pretrained, out: Path) -> None:
    """`write` fills a new folder. The config arrives last, so that nothing loads a model which a kill cut short."""
    draft = out / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    try:
        write(draft)
        base.tokenizer.save_pretrained(draft)
        for path in draft.iterdir():
            sync(path)
    except Exception as error:  # On a full disk, safetensors raises its own error, and tokenizers a bare Exception.
        shutil.rmtree(draft, ignore_errors=True)
        raise UsageError(
            f"cannot save the model in {out}: {error}. The same command goes on from the last checkpoint"
        ) from None
    names = [path.name for path in draft.iterdir()]
    try:
        check_names(out, (*IN_THE_WAY, *map(glob.escape, names)))
    except UsageError as error:
        raise UsageError(f"{error}. For now, the tuned model is in {draft}") from None
    ours = folder.earlier_run(out).get("model_files", [])
    folder.update_run(out, model_files=sorted({*ours, *names}))
    # A stale shard or index would be loaded with the new ones.
    stale = {path.name for pattern in MODEL_FILES for path in out.glob(pattern)} | set(names)
    for name in sorted(stale, key=lambda name: name not in MARKERS):
        shutil.rmtree(out / name) if (out / name).is_dir() else (out / name).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name in MARKERS):
        (draft / name).rename(out / name)
    folder.update_run(out, model_files=sorted(names))
    draft.rmdir()
    sync(out)
