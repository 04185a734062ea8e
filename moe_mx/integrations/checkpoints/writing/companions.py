"""The files that go with a model's weights: its tokenizer, templates, processor, code and licence."""

from collections.abc import Collection
from pathlib import Path

from moe_mx.integrations.checkpoints.shards import read_json

# A folder that has a file of one of the first two kinds replaces all of that kind, as they only work together.
TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json"),
)
TEMPLATES = ("chat_template*", "additional_chat_templates/*")
FOR_INPUTS = (*TOKENIZER, *TEMPLATES, "*processor*.json", "audio_tokenizer*", "spk_dict.pt")
ALL = (*FOR_INPUTS, "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*")


def files_in(folder: Path, patterns: Collection[str]) -> dict[Path, Path]:
    """By their paths within the folder."""
    return {path.relative_to(folder): path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def has_vocabulary(folder: Path | None) -> bool:
    return folder is not None and any(name != Path("tokenizer_config.json") for name in files_in(folder, TOKENIZER))


def companions(base: Path | None, given: Path | None, patterns: Collection[str] = ALL) -> dict[Path, Path]:
    """The files of `base`, and over them those of `given`."""
    files = files_in(base, patterns) if base else {}
    if base and given:
        settings = given / "tokenizer_config.json"
        template = files_in(given, TEMPLATES) or (settings.is_file() and read_json(settings).get("chat_template"))
        replaced = files_in(base, (*(TOKENIZER if has_vocabulary(given) else ()), *(TEMPLATES if template else ())))
        files = {name: path for name, path in files.items() if name not in replaced}
    return files | (files_in(given, patterns) if given else {})
