import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers and the processes they start would otherwise fight over the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared():
    """Third-party recipes, configs and checkpoints, which are not part of the repository."""
    folder = Path(os.environ.get("HF_QUANT_TEST_DATA", Path(__file__).resolve().parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("set HF_QUANT_TEST_DATA to run the tests on third-party files")
    return folder
