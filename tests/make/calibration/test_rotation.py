"""Offline rotations leave a model's output as it is, and spread its outliers."""

import copy

import pytest
import torch
from support import models

from hf_quant_plugin import RecipeError, load, quantize
from hf_quant_plugin.cli import main
from hf_quant_plugin.make.algorithms.spinquant import SpinQuant

INT4 = {"weights": {"num_bits": 4, "strategy": "channel"}, "targets": ["Linear"]}
ROUND = {"QuantizationModifier": {"config_groups": {"a": INT4}, "ignore": ["lm_head"]}}


def trained(name, **settings):
    """Norms and biases of a new model are ones and zeros, which would hide a fault."""
    model, generator = models.tiny(name, **settings), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model


def error(model, expected):
    return ((models.logits(model) - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("kind", ["hadamard", "random-hadamard", "random-matrix"])
@pytest.mark.parametrize("size", [1, 2, 32, 48, 9])
def test_rotations_are_orthogonal_blocks(kind, size):
    matrix = SpinQuant(transform_type=kind).rotation(size, torch.Generator().manual_seed(0))(torch.eye(2 * size))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(2 * size), atol=1e-5, rtol=0)
    assert not matrix[:size, size:].any()


def test_the_hadamard_matrix_is_sylvesters():
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(32)] for row in range(32)]
    torch.testing.assert_close(
        SpinQuant().rotation(32, torch.Generator())(torch.eye(32)), torch.tensor(signs) / 32**0.5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "keys"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}, {}),
        ("qwen3", {}, {"transform_type": "random-hadamard", "transform_block_size": 16}),
        ("qwen3_moe", {}, {"transform_type": "random-matrix"}),
        ("phi3", {}, {"rotations": ["r1"]}),
        ("gemma3", {}, {"rotations": ["R2"]}),
    ],
)
def test_the_output_stays_and_the_weights_turn(tmp_path, name, settings, keys):
    model = trained(name, **settings)
    expected, before = models.logits(model), model.model.layers[0].self_attn.o_proj.weight.clone()
    quantize(model, {"SpinQuantModifier": keys}, progress=False)
    after = model.model.layers[0].self_attn.o_proj.weight
    assert (after - before).norm() > before.norm()
    assert error(model, expected) < 1e-4
    model.save_pretrained(tmp_path)
    assert error(type(model).from_pretrained(tmp_path), expected) < 1e-4


@pytest.mark.slow
def test_outliers_cost_less_and_both_routes_agree(tmp_path):
    model = trained("llama", tie_word_embeddings=True)
    for name, parameter in model.named_parameters():
        if name.endswith(("up_proj.weight", "gate_proj.weight", "v_proj.weight")):
            parameter.data[:, 0] *= 50
        elif name.endswith("layernorm.weight"):
            parameter.data[0] = 0.02
    model.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense")
    expected, plain = models.logits(model), copy.deepcopy(model)
    quantize(plain, ROUND, progress=False)
    quantize(model, {"SpinQuantModifier": {}, **ROUND}, progress=False)
    assert error(model, expected) < 0.6 * error(plain, expected)

    model.save_pretrained(tmp_path / "saved")
    recipe = tmp_path / "saved" / "recipe.yaml"
    assert main(["quantize", str(tmp_path / "dense"), "-r", str(recipe), "-o", str(tmp_path / "streamed")]) == 0
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "saved" / file).read_bytes() == (tmp_path / "streamed" / file).read_bytes()
    reloaded = load(tmp_path / "streamed")
    assert not reloaded.config.tie_word_embeddings
    assert error(reloaded, models.logits(model)) < 1e-5


@pytest.mark.slow
def test_calibrated_methods_see_the_rotated_model():
    model = trained("llama", tie_word_embeddings=True)
    expected = models.logits(model)
    recipe = {"SpinQuantModifier": {}, "SmoothQuantModifier": {}, "GPTQModifier": {"scheme": "W8A16"}}
    quantize(model, recipe, dataset=models.IDS.tolist() * 8, progress=False)
    assert error(model, expected) < 0.1


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("gemma3", {}, "would change the output of Gemma3ForCausalLM"),
        ("gpt2", {}, "laid out like Llama"),
        ("llava", {}, "vision_tower unrotated"),
        ("llama", {"transform_block_size": 48}, "must divide the model's width, 64"),
        ("llama", {"rotations": ["R1", "R4"]}, "R4 is a run-time rotation"),
        ("llama", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_what_cannot_be_rotated_is_refused_and_unchanged(name, keys, message):
    model = trained(name)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RecipeError, match=message):
        quantize(model, {"SpinQuantModifier": keys}, progress=False)
    assert all(torch.equal(tensor, before[key]) for key, tensor in model.state_dict().items())
