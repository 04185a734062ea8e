"""From the paths of --data and --eval-data to a corpus. Rank 0 prepares it, and every rank opens it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_mx.errors import UsageError
from moe_mx.recipes.data import shards
from moe_mx.recipes.data.first_reading import FirstReading
from moe_mx.recipes.data.shards import Shard
from moe_mx.recipes.data.text import find_files, standard_library
from moe_mx.recipes.data.tokenizer import Answers
from moe_mx.recipes.data.tokens import Encoder, remembered, tokenize


@dataclass(frozen=True)
class Source:
    shards: list[Shard]
    digest: str


def prepare(
    data: Sequence[Path] | None, eval_data: Sequence[Path] | None, encoder: Encoder, out: Path, cache: Path
) -> list[Source]:
    """The tokens of `data`, and then those of `eval_data` if it is given. Its files are never trained on."""
    eval_files = find_files(eval_data or [], out, "--eval-data")
    held_out = {file.resolve() for file in eval_files}
    files = [file for file in (find_files(data, out) if data else standard_library()) if file.resolve() not in held_out]
    if not files:
        raise UsageError("--eval-data names every file of --data, which leaves none to train on")
    sources = [_source(files, encoder, cache / "tokens.bin")]
    if eval_files:
        sources.append(_source(eval_files, encoder, cache / "eval-tokens.bin"))
        if (sources[0].shards[0].path.parent == cache) != (sources[1].shards[0].path.parent == cache):
            raise UsageError("--data and --eval-data must both be token shards, or neither")
    for note in encoder.notes():
        print(f"note: {note}", flush=True)
    return sources


def _source(files: Sequence[Path], encoder: Encoder, path: Path) -> Source:
    tokens = [file for file in files if file.suffix.lower() in shards.SUFFIXES]
    if not tokens or isinstance(encoder, FirstReading):
        digest = tokenize(files, encoder, path)
        return Source([shards.whole_file(path, encoder.dtype)], digest[:16])
    if isinstance(encoder, Answers):
        raise UsageError(f"{tokens[0]} holds bare tokens, in which --loss-on answers finds no answers")
    if other := next((file for file in files if file.suffix.lower() not in shards.SUFFIXES), None):
        raise UsageError(f"{tokens[0]} is a token shard and {other} is not; name files of one kind, as with '*.bin'")
    opened = [shards.open_shard(file, encoder.vocabulary) for file in files]
    known = remembered(
        path.with_suffix(".shards.json"),
        f"shards of {encoder.vocabulary}",
        files,
        lambda: {"sha256": shards.scan(opened, encoder.vocabulary)},
    )
    return Source(opened, known["sha256"][:16])
