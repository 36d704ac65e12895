"""GPTQ, AWQ, auto-round, FP8, ModelOpt and MXFP4 checkpoints, against their makers' logits or stock transformers'."""

import copy
import json
import warnings
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import models
from support.models import distance
from support.other_formats import (
    AWQ,
    FP8,
    GPTQ,
    MADE,
    MODELOPT,
    assert_reads_as,
    error,
    settings,
    weight_only,
    write_fp8,
    write_mxfp4,
)
from support.packing import edited, packed_layers
from support.runs import NEAREST, run, tensors_in
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from hf_quant_plugin import CheckpointError, FallbackWarning, UnsupportedError, load, quantize
from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.loading.streaming import open_dense

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The codes and scales were saved as they are")]

#: The format and the number of packed layers.
SAMPLES = {
    "gptqmodel_mixed": ("gptq", 7),
    "auto_round_awq_moe": ("awq", 16),
    "autoawq_falcon": ("awq", 4),
    "modelopt_mixed_moe": ("modelopt", 17),
    "modelopt_integers_and_fp4": ("modelopt", 7),
    "modelopt_llama4": ("modelopt", 19),
    "gptq_sym_g128": ("gptq", 14),
    "gptq_int8_g32": ("gptq", 14),
    "awq_asym_g128": ("awq", 14),
    "auto_round_sym_g32": ("auto-round", 14),
    "fp8_block": ("fp8", 14),
    "modelopt_fp8": ("modelopt", 14),
    "modelopt_nvfp4": ("modelopt", 14),
}
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"


@pytest.fixture(scope="module", params=SAMPLES)
def folder(request):
    own = MADE / request.param
    return own if own.is_dir() else request.getfixturevalue("shared") / "other_formats" / request.param


@pytest.fixture(scope="module")
def loaded(folder):
    """The sample as it loads by default. Tests must not change it."""
    return load(folder)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    return write_fp8(tmp_path_factory.mktemp("fp8"))


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return write_mxfp4(tmp_path_factory.mktemp("mxfp4"))


def stock_logits(folder, config=FineGrainedFP8Config):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config(dequantize=True)
    )
    assert not packed_layers(model)
    return models.logits(model.float())


def test_logits_are_the_makers_and_converting_changes_nothing(folder, loaded, tmp_path):
    model = weight_only(folder)
    info = inspect_checkpoint(CheckpointSource.of(folder))
    assert (info.dialect, len(packed_layers(model))) == SAMPLES[folder.name]
    assert info.parameters == model.num_parameters()
    assert error(model, folder) < 2e-3
    assert sum(tensor.nbytes for tensor in loaded.state_dict().values()) <= 1.05 * info.file_bytes
    model.save_pretrained(tmp_path)
    assert inspect_checkpoint(CheckpointSource.of(tmp_path)).dialect == "compressed-tensors"
    assert error(weight_only(tmp_path), folder) == error(model, folder)
    assert error(model.dequantize(), folder) < 2e-3


def test_rounded_activations_cost_about_what_the_weights_do(folder, loaded):
    """A scale that multiplied where it should divide would cost far more."""
    expected = load_file(folder / "expected.safetensors")
    assert error(loaded, folder) < 0.01 + 2 * distance(expected["logits_weight_only"], expected["logits_unquantized"])


def test_a_source_for_quantize_has_the_dequantized_weights(folder, loaded):
    read = open_dense(CheckpointSource.of(folder)).stored_state()
    state = copy.deepcopy(loaded).dequantize().state_dict()
    for key, tensor in state.items():
        assert torch.equal(read(key).to(tensor.dtype), tensor), key


def test_fp8_blocks_and_experts(fp8, tmp_path):
    assert len(packed_layers(load(fp8))) == 32
    assert_reads_as(fp8, stock_logits(fp8), tmp_path / "saved")


def test_mxfp4_experts(mxfp4, tmp_path):
    assert [name.split(".")[4] for name in packed_layers(load(mxfp4))] == ["experts"] * 24
    assert_reads_as(mxfp4, stock_logits(mxfp4, Mxfp4Config), tmp_path / "saved")


@pytest.mark.parametrize(("kind", "block"), [("llama4", (16, 16)), ("llama4", None), ("gpt_oss", (16, 16))])
def test_stacked_fp8_experts_are_split_or_else_expanded(kind, block, tmp_path):
    folder = write_fp8(tmp_path / "model", kind, block)
    state, dense = load_file(folder / "model.safetensors"), models.tiny(kind)
    for key in [key.removesuffix("_scale_inv") for key in state if key.endswith("_scale_inv")]:
        scales = state[f"{key}_scale_inv"]
        scales = scales.repeat_interleave(16, -1).repeat_interleave(16, -2) if block else scales
        dense.get_parameter(key).data = state[key].float() * scales
    with pytest.warns(FallbackWarning, match="expanded") if kind == "gpt_oss" else nullcontext():
        assert any(".experts." in name for name in packed_layers(load(folder))) == (kind == "llama4")
        assert_reads_as(folder, models.logits(dense), tmp_path / "saved", requantize=kind == "gpt_oss")


def test_a_dequantized_model_is_credited_to_its_quantized_source(fp8):
    for changed in (False, True):
        model = load(fp8).dequantize()
        model.lm_head.weight.data += changed
        report = quantize(model, NEAREST, group_size=16, progress=False)
        assert report.weights_changed == changed
        assert any("The source was already quantized" in note for note in report.notes) != changed


def test_fp8_with_exponents_for_scales_and_fp4_experts(fp8, tmp_path):
    def change(state):
        for key in [key for key in state if key.endswith("_scale_inv")]:
            module, shape = key.removesuffix(".weight_scale_inv"), state.pop(key).shape
            if "experts" in key:
                rows, columns = state[f"{module}.weight"].shape
                state[f"{module}.weight"] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
                shape = rows, columns // 32
            low = 120 if "experts" in key else 116
            state[f"{module}.scale"] = torch.randint(low, low + 3, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)

    folder = edited(fp8, tmp_path / "model", change, settings(scale_fmt="ue8m0", expert_dtype="fp4"))
    assert_reads_as(folder, stock_logits(folder), tmp_path / "saved", requantize=False)


@pytest.mark.parametrize("cache", [["kv_scale"], ["k_proj.output_scale", "v_proj.output_scale"]])
def test_fp8_per_tensor_under_both_spellings(cache, tmp_path):
    def as_for_vllm(state):
        for key in [key for key in state if key.endswith("_scale_inv")]:
            state[key.removesuffix("_inv")] = state.pop(key)
            state[key.replace("weight_scale_inv", "input_scale")] = torch.tensor(0.02)
        state |= {f"model.layers.{i}.self_attn.{leaf}": torch.tensor(0.5) for i in range(2) for leaf in cache}

    folder = write_fp8(tmp_path / "dynamic", "llama", block=None)
    static = edited(folder, tmp_path / "static", as_for_vllm, settings(activation_scheme="static"))
    expected = stock_logits(folder)
    assert distance(models.logits(weight_only(folder)), expected) < 1e-3
    assert_reads_as(static, expected, tmp_path / "saved", requantize=cache == ["kv_scale"])
    attention = load(static).model.layers[1].self_attn
    assert (attention.q_proj.input_scale, attention.k_scale, attention.v_scale) == (0.02, 0.5, 0.5)


def test_layers_that_transformers_drops_are_saved_dense(fp8, tmp_path):
    def add_prediction_layer(state):
        state |= {"mtp.fc.weight": torch.full((32, 16), 3.0).to(FP8), "mtp.fc.weight_scale_inv": torch.ones(2, 1) / 2}

    folder = edited(fp8, tmp_path / "model", add_prediction_layer)
    load(folder).save_pretrained(tmp_path / "saved")
    run(folder, tmp_path / "again", NEAREST, group_size=16)
    for output in (tmp_path / "saved", tmp_path / "again"):
        extra = {key: tensor.tolist() for key, tensor in tensors_in(output).items() if key.startswith("mtp")}
        assert extra == {"mtp.fc.weight": [[1.5] * 16] * 32}
        assert "mtp.fc" in json.loads((output / "config.json").read_text())["quantization_config"]["ignore"]


def test_shards_and_biases_of_zeros(tmp_path):
    folder = edited(AWQ, tmp_path / "model")
    state = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    state |= {k.replace("scales", "bias"): torch.zeros(t.shape[1]) for k, t in state.items() if k.endswith("scales")}
    places = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(state)}
    (folder / "model.safetensors").unlink()
    for name in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == name}, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert error(weight_only(folder), AWQ) < 2e-3
    assert not open_dense(CheckpointSource.of(folder)).unused


def test_lora_trains():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(weight_only(GPTQ), peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(models.IDS, labels=models.IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.05


def test_saving_says_what_vllm_would_not_read(mxfp4, tmp_path):
    def unshare(state):
        state[f"{MLP}.experts.1.up_proj.weight_scale_2"] *= 2

    unshared = edited(MODELOPT, tmp_path / "unshared", unshare)
    for folder, why in {
        GPTQ: "g_idx",
        mxfp4: "experts of gpt-oss",
        unshared: r"global scale for \S*experts\.1",
    }.items():
        with pytest.warns(FallbackWarning, match=f"vLLM.*{why}"):
            load(folder).save_pretrained(tmp_path / "saved" / folder.name)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        load(AWQ).save_pretrained(tmp_path / "awq")
        load(MODELOPT).save_pretrained(tmp_path / "modelopt")


DAMAGE = {
    "missing": None,
    "short": lambda tensor: tensor[..., :-1].clone(),
    "floats": lambda tensor: tensor.half(),
    "nan": lambda tensor: torch.full(tensor.shape, torch.nan).to(tensor.dtype),
    "zero": torch.zeros_like,
    "large": lambda tensor: torch.full_like(tensor, 255),
    "extra": lambda _: torch.ones(64),
}


@pytest.mark.parametrize(
    ("source", "name", "kinds"),
    [
        (GPTQ, f"{ATTENTION}.q_proj.scales", "missing short nan"),
        (GPTQ, f"{MLP}.down_proj.qweight", "missing short floats"),
        (GPTQ, f"{MLP}.up_proj.qzeros", "missing short"),
        (GPTQ, f"{ATTENTION}.q_proj.g_idx", "missing short large zero"),
        (GPTQ, f"{ATTENTION}.q_proj.lora_A.weight", "extra"),
        (AWQ, f"{MLP}.experts.2.up_proj.scales", "missing short nan"),
        (MADE / "autoawq_falcon", "transformer.h.0.mlp.act.scales", "short zero"),
        (MODELOPT, f"{MLP}.experts.2.up_proj.weight_scale_2", "missing zero"),
        (MODELOPT, f"{MLP}.experts.2.up_proj.weight_scale", "missing short nan floats"),
        (MODELOPT, f"{ATTENTION}.q_proj.input_scale", "missing zero"),
        (MODELOPT, f"{ATTENTION}.v_proj.v_scale", "missing"),
        (MODELOPT, f"{ATTENTION}.q_proj.pre_quant_scale", "extra"),
        (MADE / "modelopt_llama4", "model.layers.0.feed_forward.experts.down_proj_weight_scale", "missing nan"),
        ("fp8", f"{ATTENTION}.q_proj.weight_scale_inv", "missing short nan"),
        ("fp8", f"{ATTENTION}.q_proj.weight", "missing floats nan"),
        ("mxfp4", f"{MLP}.experts.gate_up_proj_scales", "missing short large"),
        ("mxfp4", f"{MLP}.experts.down_proj_blocks", "missing short floats"),
    ],
)
def test_damage_is_refused_by_tensor_name(source, name, kinds, request, tmp_path):
    source = request.getfixturevalue(source) if isinstance(source, str) else source
    for kind in kinds.split():

        def damage(state, change=DAMAGE[kind]):
            tensor = state.pop(name, None)
            state |= {name: change(tensor)} if change else {}

        with pytest.raises(CheckpointError, match=f"tensor {name} "):
            load(edited(source, tmp_path / kind, damage))


@pytest.mark.parametrize(
    ("source", "change", "kind", "message"),
    [
        (GPTQ, settings(bits=8, dynamic=None), CheckpointError, r"\.qweight .*bits 8"),
        (AWQ, settings(bits=8), CheckpointError, r"\.qweight .*bits 8"),
        (AWQ, settings(group_size=16), CheckpointError, r"\.qzeros .*group 16"),
        (MODELOPT, settings(quant_algo="FP8"), CheckpointError, r"\.weight_scale_2 "),
        (GPTQ, settings(bits="many"), CheckpointError, "quantization_config.bits"),
        (GPTQ, settings(dynamic=["q_proj"]), CheckpointError, "quantization_config.dynamic"),
        (GPTQ, settings(checkpoint_format="marlin"), UnsupportedError, "marlin.*Install gptqmodel"),
        (GPTQ, settings(dynamic={"o_proj": {"format": "gptq_p"}}), UnsupportedError, "gptq_p"),
        (GPTQ, settings(rotation="hadamard"), UnsupportedError, "rotation"),
        (AWQ, settings(version="gemv_fast"), UnsupportedError, "gemv_fast"),
        (AWQ, settings(quant_method="auto-round", act_bits=8), UnsupportedError, "act_bits"),
        (AWQ, settings(quant_method="auto-round", packing_format="mlx"), UnsupportedError, "mlx"),
        (AWQ, settings(quant_method="auto-round", backend="auto_round:gptq:marlin"), UnsupportedError, "marlin"),
        (MODELOPT, settings(quant_algo="NVFP4_SVD"), UnsupportedError, "NVFP4_SVD"),
        (MODELOPT, settings(kv_cache_scheme="NVFP4"), UnsupportedError, "cache"),
        (MODELOPT, settings(quant_method="fp8", weight_scale_semantics="inverse"), UnsupportedError, "GPTQModel"),
    ],
)
def test_configs_that_are_wrong_or_not_understood(source, change, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        load(edited(source, tmp_path / "model", config=change))
