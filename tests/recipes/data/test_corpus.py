import gzip
import json
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_mx.errors import UsageError
from moe_mx.recipes.data import text
from moe_mx.recipes.data.corpus import Corpus, Stream, shuffled
from moe_mx.recipes.data.shards import whole_file
from moe_mx.recipes.data.tokens import Bytes, tokenize
from tests.recipes.runs import TEXT, arguments, losses, refusal, train


def tokens_of(tmp_path, files):
    """Saves files, given by name and bytes, in a folder, and reads that."""
    for name, content in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(content)
    tokenize(text.find_files([tmp_path / "data"], tmp_path / "data" / "run"), Bytes(), tmp_path / "tokens.bin")
    return (tmp_path / "tokens.bin").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("name", ["a.txt", "a.JSONL"])
def test_any_editor_may_save_the_text(tmp_path, monkeypatch, encoding, newline, name):
    monkeypatch.setattr(text, "PIECE", 7)
    records = "\n\n".join(json.dumps({"text": line}, ensure_ascii=False) for line in TEXT.splitlines())
    content = TEXT.rstrip() if name == "a.txt" else records
    assert tokens_of(tmp_path, {name: content.replace("\n", newline).encode(encoding)}) == TEXT.encode()


def test_a_folder_is_read_in_order_without_hidden_files_or_the_run(tmp_path):
    files = {"b/2": b"three", "b/1": b"two\n", "a": b"one", "empty": b"", "bom": b"\xff\xfe"}
    files |= {".DS_Store": b"\0\1", ".git/HEAD": b"ref", "run/loss.png": b"\x89PNG"}
    files["c.jsonl"] = b'{"prompt": "fo", "completion": "ur"}\n{"text": ""}'
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "loop").symlink_to(".")
    assert tokens_of(tmp_path, files) == b"one\ntwo\nthree\nfour\n"


def test_records_in_a_folder_are_read_as_records(tmp_path):
    files = {
        "a.json": b'[{"text": "one"}]',
        "b.json": b'{"text": "two"}\n',
        "c.csv": b'\xef\xbb\xbfid, Text\r\n\r\n1,"three,\r\n""four"""\r\n,\r\n',
        "d.tsv": b"prompt\tcompletion\nfi\tve",
        "e.txt.gz": gzip.compress(b"six"),
        "f.csv.gz": gzip.compress("id;text\n1;seven, 8".encode("utf-16")),
    }
    assert tokens_of(tmp_path, files) == b'one\ntwo\nthree,\n"four"\nfive\nsix\nseven, 8\n'


def test_eval_data_is_never_trained_on_and_nothing_else_is_held_out(tmp_path, capsys, no_plot):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.txt").write_text("a" * (17 * 20 - 1) + "\n")
    (tmp_path / "data" / "test.txt").write_text("b" * 100)
    options = "--data", tmp_path / "data", "--eval-data", tmp_path / "data" / "test.txt"
    rows = train(tmp_path, *options, "--epochs", 2.1)
    assert len(rows) == 6 and "data: 20 sequences\neval data: 5 sequences" in capsys.readouterr().out
    assert (
        rows[-1]["loss"] < 0.6 * rows[0]["loss"] and rows[-1]["held_out_loss"] > 0.9 * rows[0]["initial_held_out_loss"]
    )
    assert train(tmp_path, *options, "--epochs", 2.1) == rows
    assert "data was" in refusal(capsys, arguments(tmp_path, *options[:2]))
    assert "leaves none" in refusal(capsys, arguments(tmp_path, *options, "--eval-data", tmp_path / "data"))


def test_files_as_windows_saves_them_give_the_same_run(tmp_path, no_plot):
    (tmp_path / "data").mkdir()
    half = TEXT.index("Line 60")
    for name, part, encoding in (("1", TEXT[:half], "utf-8-sig"), ("2", "", "utf-8"), ("3", TEXT[half:], "utf-16")):
        (tmp_path / "data" / name).write_text(part, encoding, newline="\r\n")
    assert losses(train(tmp_path, "--data", tmp_path / "data", out="windows")) == losses(train(tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", TEXT.encode("cp1252"), r"a.txt, line \d+ is not UTF-8 or UTF-16"),
        ("a.gz", gzip.compress(b"text", mtime=0)[:-9], "cannot read .*a.gz"),
        ("a.jsonl.gz", b'{"text": "a"}', "a.jsonl.gz: Not a gzipped file"),
        ("a.jsonl.zst", b"(", "unpack it"),
        ("a.dat", b"some\0thing", "a.dat holds NUL bytes"),
        ("a.json", b'{\n  "name": "a"\n}', "line 1 is not JSON.*make .txt its only suffix"),
        ("a.json", b'[\n{"text": "a"},\n{"text"}]', "a.json, line 3 is not JSON"),
        ("a.json", b'[{"text": "a"}, 2]', "record 2: it holds a int"),
        ("a.json", b"[" * 200_000, "nested too deeply"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ' + b"[" * 200_000, "line 2 is nested too deeply"),
        ("a.csv", b"id,body\n1,a", r"line 1 was taken as the header, but its columns are \['id', 'body'\]"),
        ("a.csv", b"id,text\n1,a, and b", "line 2: it has 3 cells"),
        ("a.csv", b'text\n"never closed', "line 2: unexpected end of data"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "Chats are for finetune"),
        ("a.txt", TEXT.encode("utf-16")[:-1], r"a.txt, line \d+ is not UTF-8 or UTF-16"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "a.jsonl, line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: it has body \(str\), but needs"),
        ("a.jsonl", b'{"text": 7}', r"text \(int\), but needs a string"),
        ("a.jsonl", b'["a"]', "must hold an object"),
        ("a.jsonl", rb'{"text": "\ud800"}', "line 1: .*surrogates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_named(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        tokens_of(tmp_path, {name: content})
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_no_text_at_all(tmp_path, capsys):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "bare").mkdir()
    causes = {"empty.txt": "are empty", "bare": "holds no files", "typo": "does not exist"}
    for name, message in causes.items():
        assert message in refusal(capsys, arguments(tmp_path, "--data", tmp_path / name))


def test_tokens_are_reused_until_a_file_changes(tmp_path):
    source, tokens = tmp_path / "a.txt", tmp_path / "tokens.bin"
    source.write_text("one")
    first, inode = tokenize([source], Bytes(), tokens), tokens.stat().st_ino
    assert tokenize([source], Bytes(), tokens) == first and tokens.stat().st_ino == inode
    source.write_text("three")
    assert tokenize([source], Bytes(), tokens) != first and tokens.read_bytes() == b"three\n"


@given(st.integers(1, 300), st.binary(max_size=4))
def test_the_order_is_a_permutation(size, key):
    assert sorted(shuffled(position, size, key) for position in range(size)) == list(range(size))


def pairs(batch):
    return torch.cat([batch.inputs, batch.targets], 1).tolist()


@pytest.mark.parametrize("sequences", [2, 20, 21, 127])
def test_an_epoch_takes_each_sequence_once_and_none_that_is_held_out(tmp_path, sequences):
    (tmp_path / "tokens").write_bytes(bytes(range(2 * sequences + 1)))
    corpus = Corpus(Stream([whole_file(tmp_path / "tokens", "u1")], 1))
    size, held = corpus.training_sequences, corpus.held_out_sequences
    epochs = [pairs(corpus.training(range(n * size, (n + 1) * size), seed)) for n, seed in ((0, 0), (1, 0), (0, 1))]
    for epoch in epochs:
        together = epoch + pairs(corpus.held_out(range(held), held))
        assert sorted(together) == [[2 * n, 2 * n + 1] for n in range(sequences)]
    assert size == 1 or epochs[1] != epochs[0] != epochs[2]


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    source, tokens = tmp_path / "one line.txt", tmp_path / "tokens.bin"
    source.write_bytes(b"word " * (13 << 20))
    tracemalloc.start()
    try:
        tokenize([source], Bytes(), tokens)
        assert tokens.stat().st_size == source.stat().st_size + 1
        source.unlink()
        with open(tokens, "r+b") as file:
            file.truncate(1 << 40)  # A terabyte, of which the disk holds only what was written.
        batch = Corpus(Stream([whole_file(tokens, "u1")], 64)).training(range(10**9, 10**9 + 8), seed=0)
        assert batch.inputs.shape == (8, 64) and tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
        tokens.unlink()


def test_the_standard_library_comes_without_its_tests():
    files = text.standard_library()
    assert any(file.name == "argparse.py" for file in files)
    assert not any(file.name in ("test_os.py", "pytest.py") for file in files)
