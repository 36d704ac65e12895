"""Other makers' checkpoints: those that they wrote, and FP8 and MXFP4 ones, which stock transformers can decode."""

import json

import torch
from safetensors.torch import load_file, save_file
from support import models
from support.packing import FIXTURES
from support.runs import NEAREST, run
from transformers import AutoModelForCausalLM

from hf_quant_plugin import HfQuantConfig

MADE = FIXTURES / "other_formats"
GPTQ, AWQ, MODELOPT = MADE / "gptqmodel_mixed", MADE / "auto_round_awq_moe", MADE / "modelopt_mixed_moe"
FP8 = torch.float8_e4m3fn


def weight_only(folder):
    options = HfQuantConfig(quantize_activations=False)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=options)


def error(model, folder):
    """The distance from the logits of the weights that the folder's maker rounded."""
    expected = load_file(folder / "expected.safetensors")
    return models.distance(models.logits(model, expected["input_ids"]), expected["logits_weight_only"])


def assert_reads_as(folder, expected, saved, requantize=True):
    """Check a checkpoint's logits packed, saved, dequantized, and with `requantize`, as a source for `quantize`."""
    model = weight_only(folder)
    assert models.distance(models.logits(model), expected) < 1e-3
    model.save_pretrained(saved)
    assert torch.equal(models.logits(weight_only(saved)), models.logits(model))
    assert models.distance(models.logits(model.dequantize()), expected) < 1e-4
    if requantize:
        run(folder, saved.with_name("again"), NEAREST, group_size=16)
        assert 0 < models.distance(models.logits(weight_only(saved.with_name("again"))), expected) < 0.03


def settings(**changes):
    return lambda config: config["quantization_config"].update(changes)


def _write(folder, model, encode, quantization_config):
    """`encode` gives the tensors that stand for a stored one, or None to keep it."""
    model.save_pretrained(folder)
    state = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    state = {k: t.contiguous() for key, old in state.items() for k, t in (encode(key, old) or {key: old}).items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_fp8(folder, kind="qwen3_moe", block=(16, 16), **config):
    """Random codes and scales for every projection. `block` None gives one scale for each."""
    torch.manual_seed(0)

    def encode(key, tensor):
        if not key.endswith(("_proj.weight", "_proj")):
            return None
        *experts, rows, columns = tensor.shape
        shape = (
            (*experts, -(-rows // block[0]), -(-columns // block[1])) if block else (*experts, 1, 1) if experts else ()
        )
        return {key: (50 * torch.randn(tensor.shape)).to(FP8), f"{key}_scale_inv": (1 + torch.rand(shape)) / 1000}

    return _write(folder, models.tiny(kind), encode, {"quant_method": "fp8", "weight_block_size": block, **config})


def write_mxfp4(folder):
    torch.manual_seed(0)

    def encode(key, tensor):
        if not key.endswith("_proj"):
            return None
        experts, columns, rows = tensor.shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        return {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)}

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _write(folder, models.tiny("gpt_oss"), encode, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
