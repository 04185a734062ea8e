"""Small runs that the recipes' tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

from moe_mx.cli import main

ROOT = Path(__file__).parents[2]
TEXT = "".join(f"Line {n}: the naïve café sells {n * n % 97} crêpes for {n % 13} €.\n" for n in range(120))
PRESET = """\
[model]
layers = 1
hidden_size = 32
heads = 2
kv_heads = 1
num_experts = 4
top_k = 2
intermediate_size = 32

[training]
steps = 4
sequence_length = 16
batch_size = 8
learning_rate = 1e-2
eval_every = 2
eval_sequences = 5
checkpoint_every = 2
"""


def arguments(folder, *more, out="run"):
    """Those of a run that takes a blink. Later ones win, and `--data` replaces the text."""
    for name, content in (("micro.toml", PRESET), ("text.txt", TEXT)):
        if not (folder / name).exists():
            (folder / name).write_text(content, encoding="utf-8")
    data = [] if "--data" in more else ["--data", folder / "text.txt"]
    fixed = ["train", "--preset", folder / "micro.toml", "--device", "cpu", "--out", folder / out]
    return [str(argument) for argument in (*fixed, *data, *more)]


def train(folder, *more, out="run"):
    assert main(arguments(folder, *more, out=out)) == 0
    return rows_of(folder / out)


def refusal(capsys, argv):
    """The message of a command that must fail cleanly."""
    capsys.readouterr()
    assert main([str(argument) for argument in argv]) == 2
    return capsys.readouterr().err


def rows_of(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def losses(rows):
    return [(row["step"], row["loss"], row.get("held_out_loss")) for row in rows]


def python(*argv, cwd=ROOT, path=ROOT, check=True, **variables):
    env = os.environ | {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, *map(str, argv)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def torchrun(ranks, *argv, check=True):
    launch = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    return python("-m", "torch.distributed.run", *launch, "--nproc-per-node", ranks, *argv, check=check)


def contents(out):
    """Every file of a run but its cache."""
    files = (path for path in out.rglob("*") if path.is_file() and ".cache" not in path.relative_to(out).parts)
    return {path.relative_to(out).as_posix(): path.read_bytes() for path in files}
