"""Saving a tuned model into its run's folder, in which it may replace only what the run itself wrote."""

import glob
import json
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from moe_mx.errors import UsageError
from moe_mx.files import sync
from moe_mx.recipes.hf.pretrained import GENERATION, MODEL_FILES, TOKENIZER_FILES, Pretrained, few
from moe_mx.recipes.run import folder
from moe_mx.recipes.run.ranks import Ranks

DRAFT = ".model.partial"
MARKERS = ("config.json", "adapter_config.json")  # Without these, a folder does not load.
# transformers would load these in place of the run's model or together with it, even if the save left them alone.
IN_THE_WAY = (
    *(*MODEL_FILES, *TOKENIZER_FILES),
    *("additional_chat_templates", "*processor_config.json", "adapter_config.json", "adapter_model.*"),
)
TERMS = ("LICENSE", "NOTICE", "USE_POLICY")  # The user's own files of these names stay.


def check_names(out: Path, patterns: Iterable[str] = IN_THE_WAY) -> None:
    folder.refuse_foreign(out, patterns, folder.earlier_run(out).get("model_files", ()))


def name_what_is_left_behind(base: Pretrained) -> None:
    from moe_mx.integrations.checkpoints.writing.companions import ALL

    kept = base.files((*MODEL_FILES, *ALL, ".*", "pytorch_model*", "*.safetensors"))
    if others := [path.name for path in set(base.files(["*"])) - set(kept)]:
        print(f"note: these files beside --model are not copied to the result: {few(others)}", flush=True)


def model_bytes(model: Any, as_codes: bool, ranks: Ranks) -> int:
    """What `write_model` takes on the disk. Every rank calls this."""
    from moe_mx.integrations.checkpoints.writing.stream import Stream

    stream = Stream(model, None if as_codes else "bf16", None, to_files=True, dtype=ranks.dtype)
    codes = 0 if stream.format == "bf16" else sum(math.prod(projection.shape) for projection in stream.quantized)
    floats = sum(parameter.numel() for parameter in model.parameters()) - codes
    return codes + floats * ranks.dtype.itemsize + ranks.first(lambda: sum(x.nbytes for _, x in stream.carried()))


def write_model(model: Any, draft: Path, as_codes: bool, ranks: Ranks) -> None:
    """With the towers, tensors and files that the base model has beside it."""
    from moe_mx.integrations.checkpoints.writing.folder import export

    report = export(model, draft, None if as_codes else "bf16", None, None, ranks.dtype)
    for note in report.notes:
        ranks.say(f"note: {note}")


def _write_generation_config(base: Pretrained, stops: Sequence[int], draft: Path) -> None:
    """The base model's, which ends at the tokens that ended the answers too. transformers refuses to save some."""
    is_adapter = (draft / "adapter_config.json").exists()
    if added := [token for token in stops if token not in base.stops]:
        settings = json.loads(base.generation) | {"eos_token_id": [*base.stops, *added]}
        (draft / GENERATION).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        note = f"note: generation now also stops at {', '.join(base.tokenizer.convert_ids_to_tokens(added))}"
        how = f". moe-mx export keeps that; with PEFT alone, pass eos_token_id={settings['eos_token_id']} to generate"
        print(note + how * is_adapter)
    elif not is_adapter:
        (draft / GENERATION).write_bytes(base.generation)


def save(write: Callable[[Path], object], base: Pretrained, stops: Sequence[int], out: Path, ranks: Ranks) -> None:
    """Every rank calls `write`, to fill a new folder."""
    draft = out / DRAFT

    def complete() -> None:
        _write_generation_config(base, stops, draft)
        for path in draft.iterdir():
            sync(path)

    ranks.first(lambda: shutil.rmtree(draft, ignore_errors=True))
    try:
        write(draft)
        ranks.first(complete)
    except Exception as error:  # On a full disk, safetensors raises its own error, and tokenizers a bare Exception.
        shutil.rmtree(draft, ignore_errors=True)
        raise UsageError(
            f"cannot save the model in {out}: {error}. The same command goes on from the last checkpoint"
        ) from None
    ranks.first(lambda: _install(draft, out))


def _install(draft: Path, out: Path) -> None:
    """The config arrives last, so that nothing loads a model which a kill cut short."""
    ours = folder.earlier_run(out).get("model_files", [])
    for path in list(draft.iterdir()):
        if path.name.startswith(TERMS) and path.name not in ours and (out / path.name).exists():
            path.unlink()
    names = [path.name for path in draft.iterdir()]
    try:
        check_names(out, (*IN_THE_WAY, *map(glob.escape, names)))
    except UsageError as error:
        raise UsageError(f"{error}. For now, the tuned model is in {draft}") from None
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
