"""The quicker imports of `generate` and `chat` leave a process that works as any other."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc, importlib.util
from hf_quant_plugin.cli.startup import import_for_generating
import_for_generating()
import transformers
assert gc.isenabled()
assert transformers.utils.is_scipy_available() == bool(importlib.util.find_spec("scipy"))
print(len(transformers.__all__), len(transformers.models.__all__), transformers.models.llama.LlamaConfig.__name__)
"""


@pytest.mark.slow
def test_transformers_has_all_its_names_and_finds_scipy_afterwards_and_the_process_ends_quietly():
    import transformers

    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    expected = [str(len(transformers.__all__)), str(len(transformers.models.__all__)), "LlamaConfig"]
    assert done.stdout.split() == expected, done.stderr
    assert "leaked" not in done.stderr
