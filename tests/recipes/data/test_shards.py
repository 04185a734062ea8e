import io
import math

import numpy as np
import pytest

from tests.recipes.runs import TEXT, arguments, losses, refusal, train

pytestmark = pytest.mark.usefixtures("no_plot")

TOKENS = np.frombuffer(TEXT.encode(), np.uint8).astype(np.int64)


def with_header(tokens, dtype="<u2", start=(20240520, 1)):
    return np.array([*start, len(tokens)] + [0] * 253, "<i4").tobytes() + tokens.astype(dtype).tobytes()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def save(tmp_path, files):
    (tmp_path / "data").mkdir(exist_ok=True)
    for name, content in files.items():
        (tmp_path / "data" / name).write_bytes(content)
    return "--data", tmp_path / "data"


def test_shards_of_any_layout_give_the_run_of_their_tokens(tmp_path):
    parts = np.split(TOKENS, [5, 1001, 1001, 2001, 3001, 4000])
    files = {
        "0.npy": npy(parts[0]),
        "1.bin": parts[1].astype("<u2").tobytes(),
        "2.bin": with_header(parts[2]),
        "3.BIN": with_header(parts[3]),
        "4.npy": npy(parts[4].astype(">u2").reshape(10, 100)),
        "5.bin": with_header(parts[5], "<u4", (20240801, 7)),
        "6.npy": npy(parts[6].astype(np.uint8)),
    }
    assert losses(train(tmp_path, *save(tmp_path, files), out="shards")) == losses(train(tmp_path))
    assert not (tmp_path / "shards" / ".cache" / "tokens.bin").exists()


def test_a_real_vocabulary_is_learned_and_changed_shards_are_refused(tmp_path, capsys):
    options = *save(tmp_path, {"a.bin": with_header(TOKENS * 200)}), "--set", "model.vocab_size=50257"
    rows = train(tmp_path, *options, "--stop-after", 3)
    assert rows[0]["loss"] == pytest.approx(math.log(50257), rel=0.05) and rows[2]["loss"] < rows[0]["loss"] - 0.5
    save(tmp_path, {"a.bin": with_header(TOKENS[1:] * 200)})
    assert "data was" in refusal(capsys, arguments(tmp_path, *options))
    train(tmp_path, "--set", "model.vocab_size=300", "--steps", 1, out="text")
    assert "uses 256 of the 300 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "vocabulary", "message"),
    [
        ({"a.bin": with_header(TOKENS + 100)}, 256, "a.bin holds the token 326, but the model's vocab_size is 256"),
        ({"a.npy": npy(TOKENS - 110)}, 256, "holds the token -100"),
        ({"a.bin": with_header(TOKENS)[:-2]}, 256, "but its header's"),
        ({"a.bin": TOKENS.astype("<u4").tobytes()}, 256, "has no header, so it must hold uint16"),
        ({"a.bin": TOKENS.astype("<i8").tobytes()}, 256, "has no header"),
        ({"a.bin": TOKENS.astype("<u2").tobytes()}, 100_000, "save the tokens as .npy"),
        ({"a.npy": npy(TOKENS.astype(np.float32))}, 256, "must hold integers"),
        ({"a.npy": npy(TOKENS[:1000].reshape(10, 100).T)}, 256, "Fortran order"),
        ({"a.npy": npy(np.array([[1], None], object))}, 256, "not an array that numpy saved"),
        ({"a.npy": npy(TOKENS)[:-8]}, 256, "not an array that numpy saved"),
        ({"a.npy": b""}, 256, "not an array that numpy saved"),
        ({"a.bin": b""}, 256, "are empty"),
        ({"a.npy": npy(TOKENS), "README": b"About"}, 256, "README is not; name files of one kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_shard_is_named(tmp_path, capsys, files, vocabulary, message):
    options = *save(tmp_path, files), "--set", f"model.vocab_size={vocabulary}"
    assert message in refusal(capsys, arguments(tmp_path, *options))
