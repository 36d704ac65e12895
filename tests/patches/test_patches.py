"""The patches are applied all or not at all, and leave alone what is not ours."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from support import models
from support.packing import FIXTURES, edited
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_plugin import CheckpointError, quantize
from hf_quant_plugin.patches import wrapping

SCRIPT = """
import sys, pytest, transformers as tf, transformers.modeling_utils as utils, peft
from peft.utils import transformers_weight_conversion as conversion

dense, packed, neural_compressor = sys.argv[1:]
stock = utils._get_resolved_checkpoint_files
utils._get_resolved_checkpoint_files = lambda **renamed: stock(**renamed)
del conversion.get_model_conversion_mapping
peft.set_peft_model_state_dict = lambda model, renamed: None
before = utils.get_hf_quantizer, utils.PreTrainedModel.save_pretrained

with pytest.warns(UserWarning, match="cannot patch set_peft_model_state_dict, get_model_conversion_mapping in PEFT"):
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


@pytest.mark.slow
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
    assert b"hf_quant" not in pickle.dumps(AutoModelForCausalLM.from_pretrained(source))


class WithoutThePlugin(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("hf_quant_plugin"):
            raise ModuleNotFoundError(module)
        return super().find_class(module, name)


def test_a_dense_model_unpickles_without_the_plugin_and_without_its_token(source):
    model = copy.deepcopy(AutoModelForCausalLM.from_pretrained(source, token="hf_secret"))
    pickled = pickle.dumps(model)
    assert b"hf_secret" not in pickled
    assert torch.equal(models.logits(WithoutThePlugin(io.BytesIO(pickled)).load()), models.logits(model))


def test_the_limits_on_a_config_apply_only_to_the_formats_that_we_load(int4_folder, tmp_path):
    def too_deep(method):
        def change(config):
            config["num_hidden_layers"] = 5000
            config["quantization_config"]["quant_method"] = method

        return edited(int4_folder, tmp_path / method, config=change)

    assert AutoConfig.from_pretrained(too_deep("bitsandbytes")).num_hidden_layers == 5000
    with pytest.raises(CheckpointError, match="num_hidden_layers"):
        AutoConfig.from_pretrained(too_deep("compressed-tensors"))


@pytest.mark.parametrize(("asked", "expected"), [("auto", torch.bfloat16), (torch.float16, torch.float16)])
def test_a_config_without_a_dtype_takes_that_of_the_weights_and_not_of_the_scales(
    int4_folder, tmp_path, asked, expected
):
    def narrow_all_but_the_scales(state):
        dense = [key for key in state if key.endswith(("weight", "bias"))]
        state.update({key: state[key].bfloat16() for key in dense})

    folder = edited(int4_folder, tmp_path / "model", narrow_all_but_the_scales, lambda config: config.pop("dtype"))
    assert AutoModelForCausalLM.from_pretrained(folder, dtype=asked).dtype == expected


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("exclude_embeddings", [False, True])
def test_a_packed_embedding_counts_as_the_dense_one_did(tied, exclude_embeddings):
    model = models.tiny("llama", models.NARROW, tie_word_embeddings=tied)
    expected = model.num_parameters(exclude_embeddings=exclude_embeddings)
    quantize(model, "W8A16", method="rtn", embedding_bits=8, progress=False)
    assert model.num_parameters(exclude_embeddings=exclude_embeddings) == expected
