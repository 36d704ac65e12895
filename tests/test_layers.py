"""Each job imports only the layers that it needs."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
import hf_quant_plugin

def layers():
    return sorted({name.split(".")[1] for name in sys.modules if name.startswith("hf_quant_plugin.")})

model = hf_quant_plugin.load(sys.argv[1])
model.generate(model.dummy_inputs["input_ids"][:1], max_new_tokens=2)
after_running = layers()
model.save_pretrained(sys.argv[2])
print(json.dumps([after_running, layers()]))
"""


def test_running_needs_no_other_layer_and_saving_needs_only_write(int4_folder, tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, int4_folder, tmp_path], capture_output=True, check=True)
    after_running, after_saving = json.loads(done.stdout)
    assert {"cli", "make", "write"} & set(after_running) == set()
    assert {"cli", "make", "write"} & set(after_saving) == {"write"}
