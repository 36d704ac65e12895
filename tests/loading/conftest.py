import pytest
import transformers
from loading import tiny


@pytest.fixture(autouse=True, scope="package")
def _quiet():
    transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def int4_folder(tmp_path_factory):
    """A two-layer Llama with asymmetric int4 weights and attention biases. Do not change it."""
    folder = tmp_path_factory.mktemp("int4") / "model"
    tiny.pack(tiny.llama(attention_bias=True), tiny.int_scheme(symmetric=False)).save_pretrained(folder)
    return folder
