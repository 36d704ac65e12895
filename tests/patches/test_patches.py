"""The patches are applied all or not at all."""

import subprocess
import sys

import pytest
from support import models
from support.packing import FIXTURES
from transformers import AutoModelForCausalLM

from hf_quant_plugin import quantize
from hf_quant_plugin.patches import wrapping

SCRIPT = """
import sys, pytest, transformers as tf, transformers.modeling_utils as utils, peft
from peft.utils import transformers_weight_conversion as conversion

dense, packed, neural_compressor = sys.argv[1:]
stock = utils._get_resolved_checkpoint_files
utils._get_resolved_checkpoint_files = lambda **renamed: stock(**renamed)
del conversion.get_model_conversion_mapping
before = utils.get_hf_quantizer, utils.PreTrainedModel.save_pretrained

import hf_quant_plugin as hq

assert (utils.get_hf_quantizer, utils.PreTrainedModel.save_pretrained) == before
load = tf.AutoModelForCausalLM.from_pretrained
model = load(dense)
for refused in (
    lambda: load(packed),
    lambda: hq.load(neural_compressor),
    lambda: load(dense, quantization_config=hq.HfQuantConfig(recipe="W4A16")),
    lambda: hq.quantize(model),
    lambda: hq.evaluate(packed, dense),
):
    with pytest.raises(hq.UnsupportedError, match=r"transformers 5.*_get_resolved_checkpoint_files changed"):
        refused()
model.add_module("experts", type("SplitExperts", (utils.nn.Module,), {})())
with pytest.raises(hq.UnsupportedError, match="PEFT has moved"):
    peft.PeftModel.load_adapter(model, "adapter", "default")
"""


def test_if_a_private_name_has_moved_only_quantized_models_are_refused(tmp_path, int4_folder):
    models.tiny("llama", models.NARROW).save_pretrained(tmp_path)
    folders = [tmp_path, int4_folder, FIXTURES / "teq_asym_g128_lm_head"]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *folders], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "parameters", "moved"),
    [
        ("json:dumps", "obj indent", False),
        ("json:dumps", "indent obj", True),
        ("json:dumps", "obj width", True),
        ("json:JSONDecoder.parse", "", True),
        ("json.gone:dumps", "", True),
    ],
)
def test_names_and_signatures_are_checked(name, parameters, moved):
    assert wrapping.has_moved(name, parameters) == moved


def test_the_switch_leaves_no_mark_on_a_dense_model(source, monkeypatch):
    monkeypatch.setenv("HF_QUANT_DISABLE", "1")
    model = AutoModelForCausalLM.from_pretrained(source)
    assert [name for name in vars(model) if name.startswith("_hf_quant")] == []


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("exclude_embeddings", [False, True])
def test_a_packed_embedding_counts_as_the_dense_one_did(tied, exclude_embeddings):
    model = models.tiny("llama", models.NARROW, tie_word_embeddings=tied)
    expected = model.num_parameters(exclude_embeddings=exclude_embeddings)
    quantize(model, "W8A16", method="rtn", embedding_bits=8, progress=False)
    assert model.num_parameters(exclude_embeddings=exclude_embeddings) == expected
