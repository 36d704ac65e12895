import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import settings
from support import models, packing
from support.models import saved
from support.runs import Child, run

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")
transformers.logging.disable_progress_bar()
# The imported libraries hold millions of objects, which the default threshold has the collector walk again and again.
gc.set_threshold(50_000)

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers and the processes they start would otherwise fight over the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep the notes that the plugin writes, in this process and in its children, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("assets"))
        patch.setenv("HF_ASSETS_CACHE", folder)
        patch.setattr(constants, "HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def default_to_the_cpu():
    """Hide the machine's GPUs from the device "auto", since most tests expect the CPU's very bits."""
    with mock.patch("hf_quant_plugin.kernels.devices.choice.accelerators", list):
        yield


@pytest.fixture(scope="session")
def shared():
    """Third-party recipes, configs and checkpoints, which are not part of the repository."""
    folder = Path(os.environ.get("HF_QUANT_TEST_DATA", Path(__file__).resolve().parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("set HF_QUANT_TEST_DATA to run the tests on third-party files")
    return folder


@pytest.fixture(scope="session")
def int4_folder(tmp_path_factory):
    """A two-layer Llama with asymmetric int4 weights and attention biases. Do not change it."""
    folder = tmp_path_factory.mktemp("int4") / "model"
    packing.pack(
        models.tiny("llama", models.NARROW, attention_bias=True), packing.int_scheme(symmetric=False)
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A dense model of three blocks. Tests must not change it."""
    return saved(tmp_path_factory.mktemp("source"), num_hidden_layers=3)


@pytest.fixture(scope="session")
def uninterrupted(source, tmp_path_factory):
    """What the default recipe makes of it on one thread."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    # Children then inherit everything that a run imports.
    run(source, folder / "warm")
    assert Child(lambda: run(source, folder / "model")).result().layers
    return folder / "model"
