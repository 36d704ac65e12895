import pytest
from support import models
from support.accelerator import IS_SIMULATED
from support.hub import byte_tokenizer, cli, no_plot  # noqa: F401
from support.runs import recipe

from hf_quant_plugin import quantize

# These tests need `-p support.simulated`.
collect_ignore_glob = [] if IS_SIMULATED else ["test_*.py"]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A folder that holds a small Llama and its tokenizer, as `dense` and under the names of some presets."""
    root = tmp_path_factory.mktemp("folders")
    for name in ("dense", "W4A16", "W8A16", "W3A16", "NVFP4A16"):
        model, tokenizer = models.tiny("byte_llama", hidden_size=128, head_dim=32), byte_tokenizer()
        tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
        if name != "dense":
            quantize(model, recipe(scheme=name), progress=False)
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return root
