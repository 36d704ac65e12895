"""Models that are split over two devices, offloaded, replicated, or made under a default device."""

from unittest.mock import patch

import peft
import pytest
import torch
from support import models
from support.accelerator import load
from support.runs import NEAREST
from support.simulated_backend import watching
from torch.nn.parallel import replicate

from hf_quant_plugin import UnsupportedError, evaluate, quantize
from hf_quant_plugin.make.calibration.passes.self_written import generate_rows

ROWS = models.token_rows(2)
pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")


def logits(model):
    return models.logits(model, models.IDS.to(model.device)).cpu()


def split(second):
    """The places that `device_map="auto"` gives a model whose head is tied."""
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"], "sim:0")
    return first | dict.fromkeys(["model.layers.1", "model.norm"], second)


def test_a_packed_head_on_another_gpu_than_the_last_block_runs(folders):
    model, expected = load(folders / "dense", device_map=split("sim:1")), logits(load(folders / "dense"))
    quantize(model, "W8A16", method="rtn", embedding_bits=8, progress=False)
    assert models.distance(logits(model), expected) < 0.05
    assert models.distance(logits(model.dequantize()), expected) < 0.05


def test_a_partly_offloaded_model_refuses_to_dequantize_and_still_runs(folders):
    model = load(folders / "W8A16", device_map=split("cpu"))
    with pytest.raises(UnsupportedError, match='device_map="cpu"'):
        model.dequantize()
    assert models.distance(logits(model), logits(load(folders / "W8A16"))) < 1e-3


def test_a_new_adapter_trains_on_a_partly_offloaded_model(folders):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load(folders / "W8A16", device_map=split("cpu")), config)
    model(input_ids=models.IDS.to("sim")).logits.square().mean().backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert [bool(parameter.grad.any()) for parameter in trained] == [True] * 4


@pytest.mark.filterwarnings("error:The model was dequantized")
def test_an_offloaded_layer_with_a_bias_trains_whole_and_its_merge_is_refused(tmp_path):
    packed = models.tiny(attention_bias=True)
    packed.model.layers[1].self_attn.v_proj.bias.data.fill_(0.5)
    quantize(packed, "W8A16", method="rtn", progress=False)
    packed.save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["v_proj"])
    model = peft.get_peft_model(load(tmp_path, device_map=split("cpu")), config)
    with pytest.raises(UnsupportedError, match='device_map="cpu"'):
        model.merge_and_unload()
    output = model(input_ids=models.IDS.to("sim")).logits
    output.square().mean().backward()
    assert models.distance(output.detach().cpu(), logits(packed)) < 1e-3
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_biases_and_experts_run_under_data_parallel(name):
    """`Trainer` takes this way when it sees two GPUs and no launcher."""

    def copies(tensors, devices, detach=False):
        return [[tensor.detach().to(f"sim:{index}") for tensor in tensors] for index in devices]

    model = models.tiny(name, attention_bias=True, num_hidden_layers=1)
    quantize(model, NEAREST, group_size=32, progress=False)
    expected = logits(model.to("sim"))
    with patch.dict(replicate.__globals__, _broadcast_coalesced_reshape=copies):
        replica = replicate(model, [0, 1])[1]
    assert torch.equal(models.logits(replica, models.IDS.to("sim:1")).cpu(), expected)


def test_writing_text_does_not_gather_a_split_model_on_one_gpu(tmp_path):
    model = models.tiny(num_hidden_layers=12, hidden_size=128, intermediate_size=256, vocab_size=64)
    model.save_pretrained(tmp_path)
    on_two = load(tmp_path, device_map=split("sim:1") | {f"model.layers.{index}": "sim:1" for index in range(1, 12)})
    with watching() as seen:
        before = seen.peak[0]
        generate_rows(on_two, 1, 3, 0, "sim:0")
    # An 8-bit copy of this float32 model takes a quarter of its size.
    assert seen.peak[0] - before < 0.2 * model.get_memory_footprint()


def test_a_model_that_fills_its_gpu_still_answers_its_rows():
    model = models.tiny("t5", models.NARROW, num_layers=1).to("sim")
    with patch("support.simulated._Simulated.free_memory", lambda _: model.get_memory_footprint() // 2):
        report = quantize(model, "W8A16", method="gptq", dataset=ROWS[:1], max_length=8, progress=False)
    assert not [line for line in report.fallbacks if "could not answer" in line]


def test_a_default_device_does_not_stop_quantizing(folders, tmp_path):
    with torch.device("sim"):  # This is what `torch.set_default_device` does.
        model = load(folders / "dense")
        quantize(model, "W8A16", dataset=ROWS, progress=False)
        model.save_pretrained(tmp_path / "out")
        assert evaluate(tmp_path / "out", folders / "dense", dataset=ROWS, progress=False).kl < 0.01
