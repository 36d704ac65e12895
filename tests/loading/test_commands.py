"""`load`, `inspect_checkpoint` and `convert`, on folders and on Hub ids."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import models
from support.hub import hub  # noqa: F401
from support.models import distance
from support.packing import FIXTURES, edited, packed_layers
from support.runs import tensors_in
from transformers import AutoModelForCausalLM

from hf_quant_plugin import CheckpointError, FallbackWarning, HfQuantError, load
from hf_quant_plugin.checkpoint import inspection
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.write.saving import conversion

TEQ = FIXTURES / "teq_asym_g128_lm_head"


def inspect_checkpoint(name, **options):
    return inspection.inspect_checkpoint(CheckpointSource.of(name, **options))


def convert(name, output, dense=None, overwrite=False, dtype="auto", **options):
    return conversion.convert(CheckpointSource.of(name, **options), output, dense, overwrite, dtype=dtype)


def error(model, folder):
    expected = load_file(folder / "expected.safetensors")
    return distance(models.logits(model, expected["input_ids"]), expected["logits"])


@pytest.fixture
def bare_and_base(tmp_path):
    """A folder as Neural Compressor leaves it, and its base model's."""
    bare, base = edited(TEQ, tmp_path / "bare"), tmp_path / "base"
    base.mkdir()
    (bare / "config.json").rename(base / "config.json")
    (base / "generation_config.json").write_text('{"max_new_tokens": 3}')
    (base / "tokenizer.json").write_text("{}")
    return bare, base


def test_base_model_supplies_the_config(bare_and_base):
    bare, base = bare_and_base
    with pytest.raises(CheckpointError, match="base_model"):
        load(bare)
    model = load(bare, base_model=base)
    assert error(model, TEQ) < 5e-4
    assert model.generation_config.max_new_tokens == 3


def test_paths_that_hold_no_checkpoint(tmp_path):
    for source, message in [(tmp_path / "absent", "no folder"), (TEQ / "qconfig.json", "is a file")]:
        with pytest.raises(CheckpointError, match=message):
            load(source)
    with pytest.raises(CheckpointError, match=r"no weights \(model\.safetensors"):
        inspect_checkpoint(tmp_path)


def test_inspect_counts_scales_and_zero_points(int4_folder):
    info = inspect_checkpoint(int4_folder)
    (group,) = info.groups
    assert (info.dialect, info.skipped, len(group.layers)) == ("compressed-tensors", ["lm_head"], 14)
    assert group.bits_per_weight == 4 + (32 + 4) / 16
    assert info.parameters == models.tiny("llama", models.NARROW, attention_bias=True).num_parameters()
    assert json.loads(json.dumps(info.to_dict()))["groups"][0]["scheme"] == "int4 group 16 asymmetric"


def test_inspect_other_dialects(bare_and_base, tmp_path):
    teq = inspect_checkpoint(bare_and_base[0])
    assert (teq.dialect, teq.skipped, len(teq.layers)) == ("neural-compressor", [], 15)
    assert inspect_checkpoint(FIXTURES / "kv_cache_fp8").kv_cache == "fp8 tensor"
    assert inspect_checkpoint(FIXTURES / "nvfp4").groups[0].bits_per_weight == pytest.approx(4.5, abs=0.01)
    models.tiny("llama", models.NARROW).save_pretrained(tmp_path / "dense", max_shard_size="10KB")
    dense = inspect_checkpoint(tmp_path / "dense")
    assert (dense.dialect, dense.bits_per_weight, len(dense.skipped)) == ("dense", 32, 15)


def test_convert_neural_compressor(bare_and_base, tmp_path):
    unfolded = convert(bare_and_base[0], tmp_path / "unfolded", base_model=bare_and_base[1])
    assert (unfolded.format, unfolded.portable) == ("input-scaled-pack-quantized", False)
    assert error(load(unfolded.output), TEQ) < 5e-4
    assert (unfolded.output / "tokenizer.json").is_file()
    folded = convert(FIXTURES / "teq_sym_folded_hf", tmp_path / "folded")
    assert (folded.format, folded.portable) == ("pack-quantized", True)
    assert error(load(folded.output), FIXTURES / "teq_sym_folded_hf") < 5e-4


def test_convert_to_dense_and_what_it_refuses(tmp_path):
    source = edited(FIXTURES / "w4a16_actorder_group", tmp_path / "source")
    model = load(convert(source, tmp_path / "dense", dtype=torch.float32).output)
    assert not packed_layers(model)
    assert error(model, source) < 1e-5
    for arguments, message in [
        ((source, source), "source"),
        ((source, tmp_path / "dense"), "overwrite"),
        ((tmp_path / "dense", tmp_path / "again"), "not quantized"),
    ]:
        with pytest.raises(HfQuantError, match=message):
            convert(*arguments)
    assert convert(source, tmp_path / "dense", dense=False, overwrite=True).format == "pack-quantized"
    assert {path.name for path in tmp_path.iterdir()} == {"source", "dense"}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_hub_ids(hub, bare_and_base, int4_folder, tmp_path):  # noqa: F811
    for name, folder in {"teq": TEQ, "bare": bare_and_base[0], "base": bare_and_base[1], "int4": int4_folder}.items():
        hub.add(f"team/{name}", files(folder))
    cache = {"cache_dir": tmp_path / "cache"}
    assert inspect_checkpoint("team/int4", **cache).groups == inspect_checkpoint(int4_folder).groups
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    assert error(AutoModelForCausalLM.from_pretrained("team/teq", **cache), TEQ) < 5e-4
    assert error(load("team/bare", base_model="team/base", **cache), TEQ) < 5e-4
    assert (convert("team/bare", tmp_path / "out", base_model="team/base", **cache).output / "tokenizer.json").is_file()


@pytest.mark.parametrize("dense", [True, False])
def test_convert_keeps_tensors_that_transformers_does_not_load(int4_folder, tmp_path, dense):
    extra = {"mtp.fc.weight": torch.arange(12.0).reshape(3, 4)}
    convert(edited(int4_folder, tmp_path / "source", lambda state: state.update(extra)), tmp_path / "out", dense)
    assert torch.equal(tensors_in(tmp_path / "out")["mtp.fc.weight"], extra["mtp.fc.weight"])


def test_convert_reports_such_tensors_if_it_cannot_expand_them(int4_folder, tmp_path):
    def add(state):
        layer = "model.layers.0.mlp.up_proj."
        state.update({k.replace(layer, "mtp.fc."): v.clone() for k, v in state.items() if k.startswith(layer)})

    with pytest.warns(FallbackWarning, match="lacks 4 tensors"):
        convert(edited(int4_folder, tmp_path / "source", add), tmp_path / "out")
    assert not any(name.startswith("mtp") for name in tensors_in(tmp_path / "out"))
