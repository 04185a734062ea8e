import os

import pytest
import torch


@pytest.mark.skipif("PYTEST_XDIST_WORKER" not in os.environ, reason="runs only with -n")
def test_a_worker_does_not_start_a_thread_for_every_core():
    assert torch.get_num_threads() <= int(os.environ["OMP_NUM_THREADS"])
