"""A job of two torchrun agents, as on two nodes."""

import os
import socket
import subprocess
import sys

from tests.recipes.runs import ROOT, arguments, rows_of

# In the second save of the first attempt, rank 1 dies and rank 0 hangs, as it would under NCCL. So only one agent sees
# a failure and counts a restart.
LOSES_A_RANK = """
import itertools, os, pathlib, signal, sys, time
from moe_mx.cli import main
from moe_mx.parallel.checkpoint import saving

saves, write, mark = itertools.count(1), saving.write_pieces, pathlib.Path(__file__).with_suffix(".died")
first_attempt = not mark.exists()

def write_and_stop(*args):
    if next(saves) == 2 and first_attempt:
        if os.environ["RANK"] == "0":
            time.sleep(600)
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return write(*args)

saving.write_pieces = write_and_stop
print("restarts:", os.environ["TORCHELASTIC_RESTART_COUNT"], "first:", first_attempt, flush=True)
sys.exit(main())
"""


def test_two_agents_resume_after_one_loses_a_rank(tmp_path):
    (script := tmp_path / "job.py").write_text(LOSES_A_RANK)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint={endpoint}", "--rdzv-id=job", "--local-addr=127.0.0.1", script]
    command += arguments(tmp_path, "--ep", 2, "--steps", 3, "--checkpoint-every", 1)
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with (tmp_path / "log").open("a") as log:
        agents = [subprocess.Popen(command, env=env, stdout=log, stderr=log) for _ in range(2)]
        try:
            codes = [agent.wait(400) for agent in agents]
        finally:
            for agent in agents:
                agent.terminate()
    output = (tmp_path / "log").read_text()
    assert codes == [0, 0], output
    assert "restarts: 0 first: False" in output and "restarts: 1 first: False" in output
    assert "resuming after step 1" in output
    assert [row["step"] for row in rows_of(tmp_path / "run")] == [1, 2, 3]
