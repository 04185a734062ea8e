import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("default", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("default")


def pytest_configure(config):
    # Each worker would start a thread for every core, and they would all wait for each other. Workers inherit this.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an sm_90 GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_given_back():
    """The workers and their ranks share one GPU, so none may keep a large test's memory in its cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 29:
        torch.cuda.empty_cache()
