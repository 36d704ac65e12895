"""A checkpoint that is damaged, or contradicts its config, raises at load and names the tensor or field."""

import json
import pickle

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from support import models
from support.packing import FIXTURES, edited, pack
from transformers import AutoModel, AutoModelForCausalLM

from hf_quant_plugin import CheckpointError, HfQuantConfig, HfQuantError, UnsupportedError
from hf_quant_plugin.formats.presets import PRESETS

pytestmark = pytest.mark.slow

Q = "model.layers.1.self_attn.q_proj"
TEQ, TEQ_HF = "teq_asym_g128_lm_head", "teq_sym_folded_hf"


def drop(prefix):
    return lambda state: [state.pop(key) for key in list(state) if key.startswith(prefix)]


def put(key, change):
    return lambda state: state.update({key: change(state.get(key)).contiguous()})


def poke(key, value):
    def change(tensor):
        wide = tensor.double()
        wide.view(-1)[-1] = value
        return wide.to(tensor.dtype)

    return put(key, change)


def add(key, *shape, dtype=torch.float32):
    return put(key, lambda _: torch.ones(shape, dtype=dtype))


def case(source, damage, *arguments, **options):
    return pytest.param(
        source, damage(*arguments, **options), arguments[0], id=f"{source}-{damage.__name__}-{arguments[0]}"
    )


TENSOR_DAMAGE = [
    *(
        case("int4", drop, f"{Q}.{leaf}")
        for leaf in ("weight_scale", "weight_packed", "weight_zero_point", "weight_shape", "bias", "")
    ),
    case("int4", drop, "model.norm.weight"),
    case("int4", drop, "lm_head.weight"),
    case("int4", add, f"{Q}.weight_g_idx", 32, dtype=torch.int32),
    case("int4", add, f"{Q}.input_scale", 1),
    case("int4", add, f"{Q}.weight", 32, 32),
    case("int4", add, "lm_head.weight_scale", 96, 2),
    case("int4", add, "model.norm.weight_scale", 1),
    case("int4", add, "model.embed_tokens.weight_scale", 96, 1),
    case("int4", add, "model.layers.7.mlp.up_proj.weight_scale", 1),
    case("int4", add, "model.layers.0.self_attn.k_scale", 1),
    case("int4", add, "model.layers.0.mlp.up_proj.bias", 64),
    case("int4", put, f"{Q}.weight_scale", lambda t: t[:, :1]),
    case("int4", put, f"{Q}.weight_scale", lambda t: t.int()),
    case("int4", put, f"{Q}.weight_packed", lambda t: t[1:]),
    case("int4", put, f"{Q}.weight_packed", lambda t: t.float()),
    case("int4", put, f"{Q}.weight_zero_point", lambda t: t.T),
    case("int4", put, f"{Q}.bias", lambda t: t[1:]),
    case("int4", put, "model.norm.weight", lambda t: t[1:]),
    case("int4", poke, f"{Q}.weight_scale", torch.nan),
    case("int4", poke, f"{Q}.weight_scale", torch.inf),
    case("int4", poke, f"{Q}.weight_shape", 2**40),
    case("w4a16_actorder_group", poke, f"{Q}.weight_g_idx", -1),
    case("w4a16_actorder_group", poke, f"{Q}.weight_g_idx", 4),
    case("w4a16_actorder_group", drop, f"{Q}.weight_g_idx"),
    case("nvfp4", poke, f"{Q}.weight_scale", torch.nan),
    case("nvfp4", poke, f"{Q}.weight_global_scale", 0),
    case("nvfp4", poke, f"{Q}.input_global_scale", torch.inf),
    case("nvfp4", drop, f"{Q}.input_global_scale"),
    case("kv_cache_fp8", poke, f"{Q}.weight", torch.nan),
    case("kv_cache_fp8", drop, f"{Q}.weight_scale"),
    case("kv_cache_fp8", drop, "model.layers.1.self_attn.v_scale"),
    case("kv_cache_fp8", poke, "model.layers.1.self_attn.k_scale", 0),
    case("qwen3_moe_w4a16", drop, "model.layers.0.mlp.experts.2.up_proj.weight_scale"),
    case("qwen3_moe_w4a16", drop, "model.layers.0.mlp.experts.3."),
    case("qwen3_moe_w4a16", drop, "model.layers.0.mlp.experts."),
    case("qwen3_moe_w4a16", add, "model.layers.0.mlp.experts.4.up_proj.weight_packed", 1, 1, dtype=torch.int32),
    case(TEQ, drop, f"{Q}.input_scale"),
    case(TEQ, drop, f"{Q}.linear.qzeros"),
    case(TEQ, drop, f"{Q}."),
    case(TEQ, poke, f"{Q}.linear.scales", torch.inf),
    case(TEQ, poke, f"{Q}.input_scale", torch.nan),
    case(TEQ, put, f"{Q}.linear.qweight", lambda t: t[1:]),
    case(TEQ_HF, drop, f"{Q}.scales"),
    case(TEQ_HF, drop, f"{Q}."),
]


@pytest.mark.parametrize(("source", "damage", "name"), TENSOR_DAMAGE)
def test_damaged_tensor(source, damage, name, int4_folder, tmp_path):
    folder = edited(int4_folder if source == "int4" else FIXTURES / source, tmp_path / "model", tensors=damage)
    with pytest.raises(CheckpointError) as error:
        AutoModelForCausalLM.from_pretrained(folder)
    assert name in str(error.value)


def weights(**changes):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)


def group(**changes):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"].update(changes)


def top(**changes):
    return lambda config: config["quantization_config"].update(changes)


CONTRADICTIONS = {
    "num_bits 8": weights(num_bits=8),
    "num_bits is invalid": weights(num_bits=0),
    "group_size 32": weights(group_size=32),
    "symmetric True": weights(symmetric=True),
    "weight_g_idx": weights(actorder="group"),
    "int-quantized": group(format="int-quantized"),
    "input_scale": group(input_activations={"num_bits": 8}),
    "targets": group(targets=["re:.*mlp.*"]),
    f"{Q}.*ignore": top(ignore=["lm_head", Q]),
    "lm_head.weight_packed": top(ignore=[]),
    "k_scale": top(kv_cache_scheme={"type": "float"}),
    "quantization_status": top(quantization_status="done"),
    "config_groups": top(config_groups="W4A16"),
    "not a valid pattern": top(ignore=["re:("]),
    "too long": top(ignore=["lm_head", r"re:(.|..|.)*(.|..|.)*(.|.)*\1\2\3\d\d\d"]),
    "model.layers.1": lambda config: config.update(num_hidden_layers=1),
    "model.layers.2": lambda config: config.update(num_hidden_layers=3),
    "mlp": lambda config: config.update(intermediate_size=128),
}


@pytest.mark.parametrize("message", CONTRADICTIONS)
def test_config_that_contradicts_the_tensors(message, int4_folder, tmp_path):
    folder = edited(int4_folder, tmp_path / "model", config=CONTRADICTIONS[message])
    with pytest.raises(HfQuantError, match=message):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("keep", [0, 5, 300, -1])
@pytest.mark.parametrize(("source", "name"), [("nvfp4", "model.safetensors"), (TEQ, "quantized_weight.pt")])
def test_file_that_is_cut_off(source, name, keep, tmp_path):
    folder = edited(FIXTURES / source, tmp_path / "model")
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=name):
        AutoModelForCausalLM.from_pretrained(folder)


class _MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_run_no_code(tmp_path):
    folder = edited(FIXTURES / TEQ, tmp_path / "model")
    torch.save({"weight": _MakesAFile(tmp_path / "ran")}, folder / "quantized_weight.pt", pickle_module=pickle)
    with pytest.raises(CheckpointError, match="weights_only"):
        AutoModelForCausalLM.from_pretrained(folder, weights_only=False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"bits": 8}, CheckpointError, "bits 8"),
        ({"bits": 3}, CheckpointError, "corrupt"),
        ({"group_size": 32}, CheckpointError, "group_size 32"),
        ({"dtype": "fp32"}, CheckpointError, "unexpected"),
        ({"dtype": "nf4"}, UnsupportedError, "nf4"),
        ({"group_dim": 0}, UnsupportedError, "group_dim"),
        ({"bits": "many"}, CheckpointError, "bits is invalid"),
    ],
)
def test_qconfig_that_contradicts_the_tensors(changes, kind, message, tmp_path):
    path = edited(FIXTURES / TEQ, tmp_path / "model") / "qconfig.json"
    entries = json.loads(path.read_text())
    next(iter(entries.values()))["teq"].update(changes)
    path.write_text(json.dumps(entries))
    with pytest.raises(kind, match=message):
        AutoModelForCausalLM.from_pretrained(path.parent)


@pytest.mark.parametrize(
    "qconfig", [{"q_proj": {"teq": {}}}, {"('a', 'Linear')": {"teq": {}, "rtn": {}}}, {"('a', 'Linear')": {"teq": 4}}]
)
def test_malformed_qconfig(qconfig, tmp_path):
    folder = edited(FIXTURES / TEQ, tmp_path / "model")
    (folder / "qconfig.json").write_text(json.dumps(qconfig))
    with pytest.raises(CheckpointError, match="qconfig"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_missing_qconfig(tmp_path):
    (edited(FIXTURES / TEQ, tmp_path / "model") / "qconfig.json").unlink()
    with pytest.raises(CheckpointError, match=r"qconfig\.json"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model")


def unnamed(config):
    del config["architectures"]


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.norm.weight"])
@pytest.mark.parametrize(
    ("auto", "config"),
    [(AutoModel, None), (tf.AutoModelForSequenceClassification, None), (AutoModelForCausalLM, unnamed)],
)
def test_a_missing_embedding_or_norm_is_no_new_head(name, auto, config, int4_folder, tmp_path):
    folder = edited(int4_folder, tmp_path / "model", drop(name), config)
    with pytest.raises(CheckpointError, match=name):
        auto.from_pretrained(folder)


def test_a_missing_projector_is_no_new_head(tmp_path):
    pack(models.tiny("llava", models.NARROW), ignore=("lm_head", "re:.*projector")).save_pretrained(tmp_path / "whole")
    folder = edited(tmp_path / "whole", tmp_path / "model", drop("multi_modal_projector.linear_1"))
    with pytest.raises(CheckpointError, match="linear_1"):
        AutoModel.from_pretrained(folder)


@pytest.mark.parametrize(
    ("kind", "auto", "new", "config"),
    [
        ("llama", tf.AutoModelForSequenceClassification, "score.weight", None),
        ("bert", tf.AutoModelForSequenceClassification, "bert.pooler.dense.weight", unnamed),
        ("nomic_bert", tf.AutoModelForMaskedLM, "cls.predictions.transform.layer_norm.weight", None),
        ("t5", tf.AutoModelForQuestionAnswering, "qa_outputs.weight", unnamed),
    ],
)
def test_a_head_for_another_task_is_new(kind, auto, new, config, tmp_path):
    pack(models.tiny(kind, models.NARROW), ignore=("lm_head", "re:cls")).save_pretrained(tmp_path / "saved")
    _, info = auto.from_pretrained(
        edited(tmp_path / "saved", tmp_path / "model", config=config), output_loading_info=True
    )
    assert new in info["missing_keys"]


@pytest.mark.parametrize("blocks", [0, 1])
def test_a_config_with_too_few_blocks_is_refused_under_another_class(blocks, int4_folder, tmp_path):
    folder = edited(int4_folder, tmp_path / "model", config=lambda config: config.update(num_hidden_layers=blocks))
    with pytest.raises(CheckpointError, match="is unexpected"):
        AutoModel.from_pretrained(folder)


def undeclared(config):
    del config["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "preset", "ignore"),
    [
        ("llama", "NVFP4A16", "lm_head"),
        ("llava", "FP8_DYNAMIC", "lm_head"),  # stored under other names
        ("mixtral", "FP8_DYNAMIC", "re:(?!.*experts)"),
        ("gpt_oss", "MXFP4A16", "re:(?!.*experts)"),
    ],
)
def test_quantized_tensors_without_a_config(kind, preset, ignore, tmp_path):
    pack(models.tiny(kind, models.NARROW), PRESETS[preset], [ignore]).save_pretrained(tmp_path / "packed")
    with pytest.raises(UnsupportedError, match="no quantization_config"):
        AutoModel.from_pretrained(edited(tmp_path / "packed", tmp_path / "model", config=undeclared))


@pytest.fixture
def bare(int4_folder, tmp_path):
    return edited(int4_folder, tmp_path / "bare", config=undeclared)


def test_quantized_tensors_without_a_config_in_a_pickle(bare):
    torch.save(load_file(bare / "model.safetensors"), bare / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="no quantization_config"):
        AutoModelForCausalLM.from_pretrained(bare, use_safetensors=False)


def test_quantized_tensors_without_a_config_are_not_quantized_again(bare):
    with pytest.raises(UnsupportedError, match="no quantization_config"):
        AutoModelForCausalLM.from_pretrained(bare, quantization_config=HfQuantConfig(recipe="W8A16", method="rtn"))


def test_quantized_tensors_of_an_unknown_method(int4_folder, tmp_path):
    folder = edited(int4_folder, tmp_path / "model", config=top(quant_method="novel"))
    with pytest.raises(UnsupportedError, match="quant_method"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_the_switch_leaves_undeclared_tensors_to_transformers(bare, monkeypatch):
    monkeypatch.setenv("HF_QUANT_DISABLE", "1")
    _, info = AutoModelForCausalLM.from_pretrained(bare, output_loading_info=True)
    assert f"{Q}.weight" in info["missing_keys"]


def test_quantized_tensors_of_a_part_that_is_not_loaded_do_no_harm(source, tmp_path):
    folder = edited(source, tmp_path / "model", put("mtp.fc.weight_scale", lambda _: torch.ones(1)))
    logits = [models.logits(AutoModelForCausalLM.from_pretrained(path)) for path in (source, folder)]
    assert torch.equal(*logits)
