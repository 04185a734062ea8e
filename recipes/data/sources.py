"""From the paths of --data and --eval-data to a corpus. Rank 0 prepares it, and every rank opens it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_mx.errors import UsageError
from moe_mx.recipes.data import shards
from moe_mx.recipes.data.first_reading import FirstReading
from moe_mx.recipes.data.records import reader_of
from moe_mx.recipes.data.shards import Shard
from moe_mx.recipes.data.text import find_files, standard_library
from moe_mx.recipes.data.tokenizer import Answers
from moe_mx.recipes.data.tokens import READING, Encoder, kept_tokens, remembered, tokenize


@dataclass(frozen=True)
class Source:
    shards: list[Shard]
    digest: str
    notes: Sequence[str] = ()
    stops: Sequence[int] = ()  # the tokens that end its answers
    reread: bool = False  # It has records, which the run that began on it may have read in another way.


def prepare(
    data: Sequence[Path] | None,
    eval_data: Sequence[Path] | None,
    encoder: Encoder,
    out: Path,
    cache: Path,
    reading: int = READING,
) -> list[Source]:
    """The tokens of `data`, and then those of `eval_data` if it is given. Its files are never trained on.

    reading: the one that the run began with. It keeps the tokens that it made, for as long as they are in `cache`.
    """
    encoder = FirstReading(encoder) if reading == 1 else encoder
    eval_files = find_files(eval_data or [], out, "--eval-data")
    held_out = {file.resolve() for file in eval_files}
    files = [file for file in (find_files(data, out) if data else standard_library()) if file.resolve() not in held_out]
    if not files:
        raise UsageError("--eval-data names every file of --data, which leaves none to train on")
    sources = [_source(files, encoder, cache / "tokens.bin", reading)]
    if eval_files:
        sources.append(_source(eval_files, encoder, cache / "eval-tokens.bin", reading))
        if (sources[0].shards[0].path.parent == cache) != (sources[1].shards[0].path.parent == cache):
            raise UsageError("--data and --eval-data must both be token shards, or neither")
    for source, where in zip(sources, ("", "in --eval-data, "), strict=False):
        for note in source.notes:
            print(f"note: {where}{note}", flush=True)
    return sources


def _source(files: Sequence[Path], encoder: Encoder, path: Path, reading: int) -> Source:
    tokens = [file for file in files if file.suffix.lower() in shards.SUFFIXES]
    if not tokens or reading == 1:
        if reading < READING and (known := kept_tokens(files, encoder.name, path)):
            return Source([shards.whole_file(path, encoder.dtype)], known["sha256"][:16])
        if reading == 2:  # Nothing could make its own tokens again, so they stay.
            path = path.with_stem(f"reread-{path.stem}")
        known, reread = tokenize(files, encoder, path), reading == 2 and any(map(reader_of, files))
        made = [shards.whole_file(path, encoder.dtype)]
        return Source(made, known["sha256"][:16], known["notes"], known["stops"], reread)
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
