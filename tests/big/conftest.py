import pytest
from big.helpers import Child, run
from big.small_models import saved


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
