"""Variants of other makers' formats, written here by their formulas, load packed and give the formulas' logits."""

import warnings

import pytest
import torch
from safetensors.torch import load_file
from support import models
from support.models import distance
from support.other_formats import FP8, MODELOPT, assert_reads_as, settings, weight_only, write_fp8
from support.packing import edited, packed_layers
from transformers import AutoModelForCausalLM

from hf_quant_plugin import CheckpointError, FallbackWarning, UnsupportedError, load
from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.nn.embedding import PackedEmbedding

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The codes and scales were saved as they are")]

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
NVFP4_EXPERTS = {f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for index in range(2)}

# Each of these gives random tensors for a layer of that shape, and the weight that they stand for.


def fp4_codes(rows, columns):
    codes = torch.randint(16, (rows, columns))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), FP4_VALUES[codes]


def nvfp4(rows, columns):
    (codes, values), scales = fp4_codes(rows, columns), (1 + torch.rand(rows, columns // 16)).to(FP8)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(2**-6)}
    return tensors, values * scales.float().repeat_interleave(16, 1) / 64


def nvfp4_with_inputs(rows, columns):
    tensors, weight = nvfp4(rows, columns)
    return tensors | {"input_scale": torch.tensor(2**-8)}, weight


def compressed_nvfp4(rows, columns):
    tensors, weight = nvfp4(rows, columns)
    divisors = {"weight_global_scale": torch.tensor([64.0]), "input_global_scale": torch.tensor(256.0)}
    return {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"], **divisors}, weight


def mxfp4(rows, columns):
    (codes, values), exponents = fp4_codes(rows, columns), torch.randint(120, 123, (rows, columns // 32))
    tensors = {"weight": codes.view(torch.int8), "scale": exponents.to(torch.uint8).view(torch.float8_e8m0fnu)}
    return tensors, values * 2.0 ** (exponents - 127).repeat_interleave(32, 1)


def fp8_blocks(rows, columns, height=32, name="scale"):
    codes = (50 * torch.randn(rows, columns)).to(FP8)
    exponents = torch.randint(116, 119, (-(-rows // height), -(-columns // 32)))
    scales = 2.0 ** (exponents - 127).repeat_interleave(height, 0).repeat_interleave(32, 1)[:rows, :columns]
    return {"weight": codes, name: exponents.to(torch.uint8)}, codes.float() * scales


def mxfp8(rows, columns):
    return fp8_blocks(rows, columns, 1, "weight_scale_inv")


def fp8_tensor(rows, columns):
    codes = (50 * torch.randn(rows, columns)).to(FP8)
    return {"weight": codes, "weight_scale": torch.tensor(2**-10)}, codes.float() / 1024


def smoothed_int8(rows, columns):
    codes, scales, factors = (
        torch.randint(-128, 128, (rows, columns)),
        torch.rand(rows) / 800,
        0.5 + torch.rand(columns),
    )
    tensors = {"weight": codes.to(torch.int8), "weight_scale": scales, "pre_quant_scale": factors}
    return tensors | {"input_scale": torch.tensor(0.05)}, codes * scales[:, None] * factors


def gptq_table(bits, group_size, symmetric=True, shuffled=False):
    def words(fields):
        """Each row as whole fields in int32 words."""
        fields = torch.nn.functional.pad(fields, (0, -fields.shape[1] % (32 // bits)))
        return (fields.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).to(torch.int32)

    def encode(tokens, width):
        group = (torch.randperm(tokens) if shuffled else torch.arange(tokens)) // group_size
        codes, zeros = torch.randint(2**bits, (tokens, width)), torch.randint(2**bits, (int(group.max()) + 1, width))
        zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
        scales = ((1 + torch.rand(zeros.shape)) / 2 ** (bits + 3)).half()
        tensors = {"qweight": words(codes.T).T, "qzeros": words(zeros), "scales": scales, "g_idx": group.int()}
        return tensors, (codes - zeros[group]) * scales[group].float()

    return encode


def written(tmp_path, model, encoders, quantization_config, **config):
    """A checkpoint whose layers are encoded by the first part of their names in `encoders`, and its right logits."""
    torch.manual_seed(0)
    model.save_pretrained(tmp_path / "start")
    stored, decoded = {}, load_file(tmp_path / "start/model.safetensors")
    for key, weight in list(decoded.items()):
        encode = next((encode for part, encode in encoders.items() if part in key and weight.dim() == 2), None)
        if encode is None:
            stored[key] = weight.clone()
        else:
            tensors, decoded[key] = encode(*weight.shape)
            stored |= {f"{key.removesuffix('.weight')}.{leaf}": part.contiguous() for leaf, part in tensors.items()}

    def store(state):
        state.clear()
        state.update(stored)

    dense = edited(tmp_path / "start", tmp_path / "dense", lambda state: state.update(decoded))
    config["quantization_config"] = quantization_config
    folder = edited(tmp_path / "start", tmp_path / "model", store, lambda content: content.update(config))
    return folder, models.logits(AutoModelForCausalLM.from_pretrained(dense))


def schemes(model, part):
    return {str(model.get_submodule(name).scheme) for name in packed_layers(model) if part in name}


@pytest.mark.parametrize(
    ("encode", "config"),
    [
        (nvfp4, {"quant_algo": "NVFP4", "config_groups": {"all": {"input_activations": None}}}),
        (fp8_tensor, {"quant_algo": "FP8", "with_input_scale": False}),
        (fp8_tensor, {"quant_algo": "FP8_PB_WO", "group_size": 512}),
    ],
)
def test_modelopt_that_declares_no_input_scales(encode, config, tmp_path):
    folder, expected = written(tmp_path, models.tiny(), {"_proj": encode}, {"quant_method": "modelopt", **config})
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        assert distance(models.logits(load(folder)), expected) < 1e-3


def test_modelopt_without_any_input_scale_says_that_activations_are_not_rounded(tmp_path):
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    folder, expected = written(tmp_path, models.tiny(), {"_proj": nvfp4}, config)
    with pytest.warns(FallbackWarning, match="activations are not rounded"):
        assert distance(models.logits(load(folder)), expected) < 1e-3


def test_modelopts_pre_quant_scale_multiplies_the_input(tmp_path):
    config = {"quant_method": "modelopt", "quant_algo": "W8A8_SQ_PER_CHANNEL"}
    folder, expected = written(tmp_path, models.tiny(), {"_proj": smoothed_int8}, config)
    with pytest.warns(FallbackWarning, match="pre_quant_scale"):
        assert_reads_as(folder, expected, tmp_path / "saved")


def test_modelopt_relabelled_fp8_keeps_its_input_scales(tmp_path):
    def encode(rows, columns):
        tensors, weight = fp8_tensor(rows, columns)
        return tensors | {"input_scale": torch.tensor(0.003)}, weight

    folder, _ = written(tmp_path, models.tiny(), {"_proj": encode}, {"quant_method": "modelopt", "quant_algo": "FP8"})
    relabelled = edited(folder, tmp_path / "fp8", config=settings(quant_method="fp8"))
    assert torch.equal(models.logits(load(relabelled)), models.logits(load(folder)))
    with pytest.warns(FallbackWarning, match="input scales .* are left out"):
        load(edited(relabelled, tmp_path / "dynamic", config=settings(activation_scheme="dynamic")))


def test_modelopts_mixture_relabelled_fp8_is_read_as_before(tmp_path):
    relabelled = edited(MODELOPT, tmp_path / "fp8", config=settings(quant_method="fp8"))
    ids = load_file(MODELOPT / "expected.safetensors")["input_ids"]
    assert torch.equal(models.logits(load(relabelled), ids), models.logits(load(MODELOPT), ids))


def deepseek_v4(root, expert, config):
    encoders = {".experts.": expert, "attn.w": fp8_blocks, "shared_experts": fp8_blocks}
    return written(root, models.tiny("deepseek_v4"), encoders, BLOCK_FP8 | config, expert_dtype="fp4")


@pytest.fixture(scope="module")
def with_mxfp4_experts(tmp_path_factory):
    return deepseek_v4(tmp_path_factory.mktemp("mxfp4"), mxfp4, {})


@pytest.fixture(scope="module")
def with_nvfp4_experts(tmp_path_factory):
    return deepseek_v4(tmp_path_factory.mktemp("nvfp4"), nvfp4_with_inputs, {"moe_quant_algo": "NVFP4"})


@pytest.mark.filterwarnings("ignore:.*expanded to floats")
@pytest.mark.parametrize("method", ["fp8", "modelopt"])
def test_deepseek_v4_that_lists_its_nvfp4_layers(method, with_nvfp4_experts, tmp_path):
    def list_layers(content):
        listed = {"quant_method": method, "quant_algo": "MIXED_PRECISION", "quantized_layers": NVFP4_EXPERTS}
        content["quantization_config"] = BLOCK_FP8 | listed

    folder, expected = with_nvfp4_experts
    model = weight_only(edited(folder, tmp_path / "listed", config=list_layers))
    assert schemes(model, ".experts.") == {"nvfp4, inputs nvfp4"}
    assert schemes(model, "shared_experts") == {"fp8 block 32x32, inputs fp8 group 32 dynamic"}
    assert distance(models.logits(model), expected) < 1e-3


@pytest.mark.filterwarnings("ignore:.*expanded to floats")
@pytest.mark.parametrize(
    ("checkpoint", "scheme"),
    [("with_mxfp4_experts", "mxfp4, inputs fp8 group 128 dynamic"), ("with_nvfp4_experts", "nvfp4, inputs nvfp4")],
)
def test_deepseek_v4_with_4_bit_experts(checkpoint, scheme, request, tmp_path):
    folder, expected = request.getfixturevalue(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert schemes(model, ".experts.") == {scheme}
    assert schemes(model, "shared_experts") == {"fp8 block 32x32, inputs fp8 group 32 dynamic"}
    assert scheme in {group.scheme for group in inspect_checkpoint(CheckpointSource.of(folder)).groups}
    assert_reads_as(folder, expected, tmp_path / "saved", requantize=checkpoint == "with_mxfp4_experts")


@pytest.mark.parametrize("nvfp4_experts", [False, True])
def test_mxfp8(nvfp4_experts, tmp_path):
    config = {"quant_method": "mxfp8"}
    if nvfp4_experts:
        config |= {"moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized", "group_size": 16}
    encoders = {".experts.": compressed_nvfp4 if nvfp4_experts else mxfp8, "_proj": mxfp8}
    folder, expected = written(tmp_path, models.tiny("qwen3_moe"), encoders, config)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert schemes(model, "self_attn") == {"mxfp8, inputs mxfp8"}
    assert schemes(model, ".experts.") == {"nvfp4, inputs nvfp4" if nvfp4_experts else "mxfp8, inputs mxfp8"}
    assert_reads_as(folder, expected, tmp_path / "saved", requantize=nvfp4_experts)


def test_an_fp8_checkpoint_that_lacks_the_nvfp4_layers_it_declares_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="moe_quant_algo"):
        load(write_fp8(tmp_path, moe_quant_algo="NVFP4"))


def test_a_damaged_nvfp4_expert_in_an_fp8_checkpoint_is_named(tmp_path):
    encoders, name = {".experts.": nvfp4_with_inputs, "_proj": fp8_blocks}, "model.layers.1.mlp.experts.2.up_proj"
    folder, _ = written(tmp_path, models.tiny("qwen3_moe"), encoders, BLOCK_FP8 | {"moe_quant_algo": "NVFP4"})
    with pytest.raises(CheckpointError, match=f"{name}.weight_scale_2 is missing"):
        load(edited(folder, tmp_path / "damaged", lambda state: state.pop(f"{name}.weight_scale_2")))


@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric", "tokens", "tied"),
    [(8, 32, True, 256, False), (4, 64, False, 253, False), (2, -1, False, 256, False), (4, 32, True, 256, True)],
)
def test_gptqmodels_embedding(bits, group_size, symmetric, tokens, tied, tmp_path):
    config = {"quant_method": "gptq", "format": "gptq_v2", "bits": bits, "group_size": group_size, "sym": symmetric}
    encode = gptq_table(bits, group_size if group_size > 0 else tokens, symmetric)
    dense = models.tiny(vocab_size=tokens, tie_word_embeddings=tied)
    folder, expected = written(tmp_path, dense, {"embed_tokens": encode}, config)
    model = weight_only(folder)
    assert isinstance(model.get_input_embeddings(), PackedEmbedding)
    assert inspect_checkpoint(CheckpointSource.of(folder)).parameters == model.num_parameters()
    assert_reads_as(folder, expected, tmp_path / "saved", requantize=tied)


def test_a_square_gptq_embedding_is_not_read_transposed(tmp_path):
    config = {"quant_method": "gptq", "format": "gptq_v2", "bits": 8, "group_size": 32}
    dense = models.tiny(vocab_size=256, hidden_size=256)
    folder, expected = written(tmp_path, dense, {"embed_tokens": gptq_table(8, 32)}, config)
    assert distance(models.logits(load(folder)), expected) < 1e-3


def test_a_gptq_embedding_whose_tokens_are_shuffled_is_expanded(tmp_path):
    config = {"quant_method": "gptq", "format": "gptq_v2", "bits": 8, "group_size": 32, "desc_act": True}
    folder, expected = written(tmp_path, models.tiny(), {"embed_tokens": gptq_table(8, 32, shuffled=True)}, config)
    with pytest.warns(FallbackWarning, match="embed_tokens.*expanded"):
        assert distance(models.logits(load(folder)), expected) < 1e-3
