"""A checkpoint that is damaged, or contradicts its config, raises at load and names the tensor or field."""

import json
import pickle

import pytest
import torch
from support.packing import FIXTURES, edited
from transformers import AutoModelForCausalLM

from hf_quant_plugin import CheckpointError, HfQuantError, UnsupportedError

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
    ],
)
def test_qconfig_that_contradicts_the_tensors(changes, kind, message, tmp_path):
    path = edited(FIXTURES / TEQ, tmp_path / "model") / "qconfig.json"
    entries = json.loads(path.read_text())
    next(iter(entries.values()))["teq"].update(changes)
    path.write_text(json.dumps(entries))
    with pytest.raises(kind, match=message):
        AutoModelForCausalLM.from_pretrained(path.parent)


def test_missing_qconfig(tmp_path):
    (edited(FIXTURES / TEQ, tmp_path / "model") / "qconfig.json").unlink()
    with pytest.raises(CheckpointError, match=r"qconfig\.json"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model")
