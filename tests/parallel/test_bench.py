"""`moe-mx bench parallel`."""

import contextlib
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_mx.cli import main
from moe_mx.cli.bench import parallel as bench
from moe_mx.parallel.exchange import wire
from moe_mx.recipes.run.ranks import Ranks
from tests.parallel.ranks import on_ranks
from tests.recipes.runs import refusal, torchrun

SMALL = ["bench", "parallel", "--shape", "32,64,32,4,2", "--seconds", "0.001"]


def rows_of(folder):
    lines = (folder / "parallel.md").read_text(encoding="utf-8").splitlines()
    return [line.strip("| ").split(" | ") for line in lines if re.match(r"\| (bf16|MXFP8|the same)", line)]


def test_it_checks_times_and_reports_under_torchrun(tmp_path):
    done = torchrun(2, "-m", "moe_mx", *SMALL, "--device", "cpu", "--scales", "shared", "--out", tmp_path)
    report = (tmp_path / "parallel.md").read_text(encoding="utf-8")
    assert report in done.stdout and "- ranks: 2 on 1 node(s), through gloo" in report and "Kernels: " in report
    names = [re.sub(r"=[\d.]{3,}", "", row[0]) for row in rows_of(tmp_path)]
    assert names == ["bf16", "MXFP8", "MXFP8, chunks=2", "MXFP8, capacity", "bf16", "MXFP8", 'MXFP8, gather="mxfp8"']
    assert all(float(ms) > 0 and 0 < float(error[:-1]) < 1 for _, ms, _, error in rows_of(tmp_path))


@on_ranks
def test_a_wrong_result_on_one_rank_is_marked_and_fails_the_command(tmp_path):
    ranks, collect = Ranks(torch.device("cpu"), dist.get_rank(), 2, dist.group.WORLD), wire.collect
    with (
        mock.patch.object(bench, "start_ranks", lambda device: contextlib.nullcontext(ranks)),
        mock.patch.object(wire, "collect", lambda *args: collect(*args) * (1 + 0.05 * ranks.rank)),
    ):
        assert main([*SMALL, "--device", "cpu", "--out", str(tmp_path)]) == 1
    dist.barrier()
    rows = rows_of(tmp_path)
    assert ["**wrong**" in row[-1] for row in rows] == [True] * 4 + [False] * 3
    assert "not run: cannot gather gate_up_proj in MXFP8: its scales are strict" in rows[-1][1]


@pytest.mark.parametrize(
    ("more", "message"),
    [([], "start it as torchrun"), (["--shape", "gpt-oss-real"], "must be SwiGLU"), (["--graphs"], "runs alone")],
)
def test_mistakes(capsys, more, message):
    assert message in refusal(capsys, [*SMALL, "--device", "cpu", *more])
    assert "parallel runs alone" in refusal(capsys, ["bench", "op", "parallel", "--device", "cpu"])
