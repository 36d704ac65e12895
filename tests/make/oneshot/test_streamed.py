"""Going from folder to folder must write what `quantize` and `save_pretrained` write."""

import json
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from support import models
from support.models import saved, token_rows
from support.runs import NEAREST, assert_same_checkpoint, edit_json, prepare, recipe, rewrite, run, smoothed, tensors_in

from hf_quant_plugin import CheckpointError, FallbackWarning, HfQuantError, load, quantize
from hf_quant_plugin.checkpoint import shards
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.kernels.devices import Device
from hf_quant_plugin.make.sequential.lazy_weights import LazyWeights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")]


def assert_as_in_memory(source, chosen, **options):
    options = {"dataset": token_rows(2), **options}
    streamed, whole = source.with_name("streamed"), source.with_name("whole")
    report = run(source, streamed, chosen, **options)
    model = load(source)
    expected = quantize(model, chosen, progress=False, **options)
    model.save_pretrained(whole)
    assert_same_checkpoint(streamed, whole)
    assert (report.layers, report.folds, report.data) == (expected.layers, expected.folds, expected.data)
    return streamed


def shallow(twin):
    """The twin's first blocks, among which each kind occurs."""
    return models.tiny(twin, depth={"diffusion_gemma": 6, "qwen3_5_27b": 4, "qwen3_5_4b": 4}.get(twin, 2))


@pytest.mark.parametrize(
    ("twin", "chosen"),
    [
        ("diffusion_gemma", recipe(scheme="NVFP4", ignore=["lm_head", "re:.*vision.*"])),
        ("glm4_5_air", smoothed(recipe("GPTQModifier", "W8A8"))),
        ("qwen3_5_27b", "W4A16"),
        ("qwen3_5_4b", recipe(scheme="FP8_DYNAMIC", ignore=[])),
        ("llama_3_2_1b", recipe("TEQModifier", "W4A16", ignore=[], steps=2, folding=False)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_twins(tmp_path, twin, chosen):
    shallow(twin).bfloat16().save_pretrained(tmp_path / "source")
    assert_as_in_memory(tmp_path / "source", chosen)


SMOOTH = smoothed()
SMOOTH_THEN_ATTENTION = smoothed(recipe(targets=["re:.*self_attn.*"]))
CASES = {
    "smoothing alone, of dense experts": ("mixtral", SMOOTH),
    "smoothed experts stay dense and fused": ("gpt_oss", SMOOTH_THEN_ATTENTION),
    "one expert stays dense": ("mixtral", recipe(ignore=["lm_head", r"re:.*experts\.1\..*"])),
    "fused experts are packed": ("gpt_oss", NEAREST),
    "experts with a class of their own": ("llama4", SMOOTH_THEN_ATTENTION),
    "Conv1D": ("gpt2", "W4A16"),
    "a rounded cache": ("llama", recipe(kv_cache_scheme={"num_bits": 8, "type": "float"})),
}


@pytest.mark.parametrize("case", CASES)
def test_ways_of_storing(tmp_path, case):
    kind, chosen = CASES[case]
    assert_as_in_memory(saved(tmp_path / "source", kind), chosen)


@pytest.mark.parametrize("name", ["t5", "whisper", "llava"])
def test_encoders_and_towers(tmp_path, name):
    models.tiny(name).save_pretrained(tmp_path / "source")
    chosen = recipe("GPTQModifier", ignore=["lm_head", "proj_out"])
    assert_as_in_memory(
        tmp_path / "source", chosen, dataset=[{key: tensor[:1] for key, tensor in models.inputs(name).items()}]
    )


def test_shards_hold_tied_embeddings_once_and_load(source, tmp_path):
    run(source, tmp_path / "one", NEAREST)
    job = prepare(source, tmp_path / "many", NEAREST, max_shard_size="10KB")
    assert list(tmp_path.iterdir()) == [tmp_path / "one"]
    run(source, tmp_path / "many", NEAREST, max_shard_size="10KB")
    assert_same_checkpoint(tmp_path / "many", tmp_path / "one")
    tensors, index = tensors_in(tmp_path / "many"), json.loads((tmp_path / "many" / shards.INDEX).read_text())
    assert "lm_head.weight" not in tensors
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values()) == job.estimate.output_bytes
    sizes = [sum(t.nbytes for t in open_files([p]).values()) for p in (tmp_path / "many").glob("*.safetensors")]
    assert len(sizes) > 3
    assert max(sizes) <= 10_000
    assert job.config.to_dict() == json.loads((tmp_path / "many" / "config.json").read_text())["quantization_config"]
    model = load(tmp_path / "many")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_no_more_than_a_block_is_in_memory(tmp_path, monkeypatch):
    read = LazyWeights.load

    def peak_weights(depth):
        alive, counts = weakref.WeakValueDictionary(), []

        def counting(lazy_weights, slot):
            tensor = read(lazy_weights, slot)
            alive[id(tensor)] = tensor
            counts.append(sum(tensor.numel() for tensor in alive.values()))
            return tensor

        monkeypatch.setattr(LazyWeights, "load", counting)
        run(saved(tmp_path / f"source{depth}", num_hidden_layers=depth), tmp_path / f"out{depth}")
        return max(counts)

    assert peak_weights(4) <= peak_weights(2)


EXTRA = {
    "model.layers.2.eh_proj.weight": torch.rand(32, 64).bfloat16(),
    "model.layers.2.enorm.weight": torch.rand(32),
    "mtp.layers.0.mlp.experts.down_proj": torch.rand(2, 4, 8).bfloat16(),
}


def assert_has_extra(folder):
    tensors, config = tensors_in(folder), json.loads((folder / "config.json").read_text())
    torch.testing.assert_close({name: tensors[name] for name in EXTRA}, EXTRA, rtol=0, atol=0)
    assert not any("inv_freq" in name for name in tensors)
    assert config["quantization_config"]["ignore"][-2:] == [
        "model.layers.2.eh_proj",
        r"re:mtp\.layers\.0\.mlp\.experts\..*",
    ]
    return load(folder)


def test_tensors_that_transformers_drops_are_copied_and_ignored(tmp_path):
    source, stale = saved(tmp_path / "source"), {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    rewrite(source, lambda tensors: tensors | EXTRA | stale)
    assert any("Copied 3 tensors" in note for note in run(source, tmp_path / "out", NEAREST).notes)
    reloaded = assert_has_extra(tmp_path / "out")
    quantize(in_memory := load(source), NEAREST, progress=False)
    for name, model in {"reloaded": reloaded, "in memory": in_memory}.items():
        model.save_pretrained(tmp_path / name, max_shard_size="10KB")
        assert_has_extra(tmp_path / name)


def _flip(name):
    return lambda folder: rewrite(folder, lambda all: all[name].view(torch.uint8).flatten()[0].bitwise_xor_(1) is None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_flip("model.layers.1.mlp.up_proj.weight_packed"), "differs in model.layers.1.mlp.up_proj"),
        (_flip("model.norm.weight"), "differs in model.norm.weight"),
        (lambda folder: edit_json(folder / "config.json", tie_word_embeddings=False), "lm_head.weight"),
    ],
)
def test_the_reload_check_finds_a_wrong_bit_or_config(source, tmp_path, damage, message):
    with pytest.raises(CheckpointError, match=message):
        run(source, tmp_path / "out", NEAREST, finish=lambda folder, _: damage(folder))
    assert not (tmp_path / "out").exists()


def test_a_pickle_is_loaded_whole_and_that_is_reported(source, tmp_path):
    pickled = shutil.copytree(source, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load(source).state_dict(), pickled / "pytorch_model.bin")
    run(source, tmp_path / "expected", NEAREST)
    with pytest.warns(FallbackWarning, match="loaded whole"):
        assert "loaded whole" in run(pickled, tmp_path / "out", NEAREST).fallbacks[-1]
    assert_same_checkpoint(tmp_path / "out", tmp_path / "expected")


def test_a_generation_config_that_transformers_would_not_save_is_kept(source, tmp_path):
    odd = shutil.copytree(source, tmp_path / "odd")
    edit_json(odd / "generation_config.json", temperature=0.3, do_sample=False)
    run(odd, tmp_path / "out", NEAREST)
    assert tf.GenerationConfig.from_pretrained(tmp_path / "out").temperature == 0.3


def test_too_little_disk_is_refused_at_the_start(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    monkeypatch.setattr("hf_quant_plugin.checkpoint.tensors.as_bytes", lambda *_: pytest.fail("a tensor was read"))
    with pytest.raises(HfQuantError, match=r"needs .* on the disk of .* free"):
        run(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_what_needs_the_whole_model_says_so_and_names_the_alternative(source, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "free_memory", lambda _: 50_000)
    with pytest.raises(HfQuantError, match=r"Self-written text needs the whole model.*--dataset"):
        run(source, tmp_path / "out", dataset=None)
    with pytest.raises(HfQuantError, match=r"TEQ needs the whole model.*--method realign"):
        run(source, tmp_path / "out", recipe("TEQModifier"))
    assert not list(tmp_path.iterdir())
    prepare(source, tmp_path / "out").check_room()
    prepare(source, tmp_path / "out", NEAREST, dataset=None).check_room()


@pytest.mark.parametrize("size", [0, -5, "", "big", "5 parsecs", "-1GB", "infGB", 1.5])
def test_a_bad_shard_size_is_refused(source, size):
    with pytest.raises(HfQuantError, match="is not a size"):
        prepare(source, None, max_shard_size=size)


@pytest.mark.parametrize(("key", "value"), [("vocab_size", "512"), ("hidden_act", "SILU")])
def test_a_bad_value_in_the_config_is_named(source, tmp_path, key, value):
    config = shutil.copytree(source, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    with pytest.raises(CheckpointError, match=f"(?s)config.*{value}"):
        prepare(config.parent, None)
