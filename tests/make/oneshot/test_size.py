"""Size targets, from the option to the files."""

import json
import re
from functools import partial

import pytest
import torch
from support import models, stock
from support.runs import KILLED, Child, assert_same_checkpoint, on_ranks, prepare, run, signal_at, tensors_in

import hf_quant_plugin as hq
from hf_quant_plugin.errors import FallbackWarning, HfQuantError, RecipeError
from hf_quant_plugin.make.calibration.passes import sensitivity
from hf_quant_plugin.make.recipes.allocation import Allocation
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.write.runtimes.vllm.verdict import check_serving

pytestmark = pytest.mark.slow

DATA = list(models.tokens(8))
#: Most models are cut to one block. These are cut in another way, or need both blocks to reach half their size.
SHALLOW = {"t5": {"num_layers": 1, "num_decoder_layers": 1}, "gemma4": {}, "llava": {}, "gpt2": {}, "vit": {}}


def file_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def widths(model):
    return {n: m.scheme.weights.num_bits for n, m in model.named_modules() if isinstance(m, PackedModule)}


def kl(model, expected, ids):
    found = models.logits(model, ids).log_softmax(-1)
    return torch.nn.functional.kl_div(found, expected.log_softmax(-1), log_target=True, reduction="none").sum(-1).mean()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma4", "gpt2", "t5", "llava", "bert", "vit"])
def test_the_files_fill_the_size_and_never_exceed_it(kind, tmp_path):
    model = models.tiny(kind, dtype=torch.bfloat16, **SHALLOW.get(kind, {"num_hidden_layers": 1}))
    size = int(sum(parameter.nbytes for parameter in model.parameters()) * (0.6 if kind == "vit" else 0.5))
    hq.quantize(model, size=size, dataset=[models.inputs(kind)], progress=False)
    model.save_pretrained(tmp_path)
    assert 0.95 * size < file_bytes(tmp_path) <= size
    assert torch.equal(models.logits(hq.load(tmp_path), models.inputs(kind)), models.logits(model, models.inputs(kind)))


def test_the_saved_recipe_reproduces_the_choice(source, tmp_path):
    report = run(source, tmp_path / "chosen", bits=9, max_shard_size=8000)
    assert file_bytes(tmp_path / "chosen") <= 9 * hq.load(source).num_parameters() / 8
    assert report.preset is None
    assert "Without the plugin it cannot, and vLLM cannot" in " ".join(report.notes)
    run(source, tmp_path / "again", tmp_path / "chosen" / "recipe.yaml")
    assert_same_checkpoint(tmp_path / "again", tmp_path / "chosen")


def test_a_size_out_of_reach_names_the_smallest_that_works(source, tmp_path):
    with pytest.raises(RecipeError, match=r"cannot fit in 1\.00kB") as refusal:
        prepare(source, tmp_path / "out", size="1kB")
    size, bits = re.search(r"--size (\S+) \(--bits (\S+)\)", str(refusal.value)).groups()
    prepare(source, None, bits=float(bits))
    run(source, tmp_path / "out", size=size)
    least = float(size.removesuffix("kB")) * 1000
    assert 0.97 * least < file_bytes(tmp_path / "out") <= least
    with pytest.raises(RecipeError, match="cannot fit"):
        prepare(source, None, size=int(0.98 * least))


def uneven():
    """A Llama whose second block hardly matters."""
    model = models.tiny("llama", initializer_range=0.08)
    for layer in (model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj):
        layer.weight.data *= 0.02
    return model


def test_bits_go_where_they_matter():
    ids, chosen, uniform = models.tokens(seed=5), uneven(), uneven()
    expected = models.logits(chosen, ids)
    report = hq.quantize(uniform, dataset=DATA, embedding_bits=4, progress=False)
    hq.quantize(chosen, size=report.bytes_after + 6000, dataset=DATA, progress=False)  # with the header
    found = widths(chosen)
    assert found["model.layers.0.mlp.down_proj"] >= found["model.layers.1.mlp.down_proj"] + 2
    assert kl(chosen, expected, ids) < 0.7 * kl(uniform, expected, ids)


@pytest.mark.parametrize("kind", ["llama", "gemma3"])
def test_the_predicted_kl_is_the_measured_one(kind, monkeypatch):
    """Rounding to nearest, whose errors are as independent as the prediction assumes."""
    predicted, choose = {}, Allocation.choose
    monkeypatch.setattr(
        Allocation, "choose", lambda self, found=None: predicted.update(found or {}) or choose(self, found)
    )
    monkeypatch.setattr(sensitivity, "sensitivity_tokens", lambda total: total)
    model, ids = models.tiny(kind, initializer_range=0.05, tie_word_embeddings=False), models.tokens(16)
    expected = models.logits(model, ids)
    hq.quantize(model, bits=6.5, method="rtn", dataset=list(ids), progress=False)
    total = sum(losses[model.get_submodule(fused.names[0]).scheme.weights] for fused, losses in predicted.items())
    assert 0.4 < total / ids.numel() / kl(model, expected, ids) < 2


def test_without_gradients_the_size_still_holds_and_it_is_reported(tmp_path):
    model = models.tiny("llama")

    def refuse(_):
        raise RuntimeError("no derivative")

    def watch(module, args, output):
        if output.requires_grad:
            output.register_hook(refuse)

    model.model.norm.register_forward_hook(watch)
    with pytest.warns(FallbackWarning, match=r"typical sensitivity.*No gradient passes \(no derivative\)"):
        hq.quantize(model, size="100kB", dataset=DATA, progress=False)
    model.save_pretrained(tmp_path)
    assert 97_000 < file_bytes(tmp_path) <= 100_000


def test_the_memory_budget_does_not_change_the_choice(tmp_path):
    source = models.saved(tmp_path / "dense", hidden_size=64, num_hidden_layers=1)
    for name, budget in (("roomy", "1GB"), ("spilled", 0)):
        run(source, tmp_path / name, bits=8, dataset=models.token_rows(8, 64), memory_budget=budget)
    assert_same_checkpoint(tmp_path / "spilled", tmp_path / "roomy")


def test_a_killed_run_resumes_to_the_same_files(tmp_path):
    source = models.saved(tmp_path / "dense")
    assert Child(lambda: run(source, tmp_path / "whole", bits=9)).result().layers

    def attempt(step):
        signal_at(step, events=("os.rename",))
        return run(source, tmp_path / "out", bits=9)

    step = 2
    # Each attempt makes a few more commits than the one before.
    while (result := Child(partial(attempt, step)).result()) == KILLED:
        step += 2
    assert step > 4
    assert "Resumed" in " ".join(result.notes)
    assert_same_checkpoint(tmp_path / "out", tmp_path / "whole")


def test_ranks_agree_on_one_choice(tmp_path):
    source = models.saved(tmp_path / "dense", num_hidden_layers=1)
    data = models.token_rows(12, 64)
    alone = run(source, tmp_path / "alone", size="12kB", dataset=data)
    first, second = on_ranks(2, lambda _: run(source, tmp_path / "ranks", size="12kB", dataset=data))
    assert second is None
    assert file_bytes(tmp_path / "ranks") <= 12_000
    assert [layer.scheme for layer in first.layers] == [layer.scheme for layer in alone.layers]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma2"])
def test_for_vllm_the_choice_keeps_to_its_common_kernels(kind):
    model = models.tiny(kind, dtype=torch.bfloat16, tie_word_embeddings=True, num_hidden_layers=1)
    hq.quantize(model, bits=11, runtime="vllm", dataset=DATA, progress=False)
    verdict = check_serving(model, model.config.quantization_config.checkpoint)
    assert (verdict.problems, verdict.cautions) == ([], [])
    assert {bits for name, bits in widths(model).items() if "embed" not in name} <= {4, 8}


def test_a_runtime_that_cannot_read_the_result_is_refused_at_once(tmp_path):
    with pytest.raises(RecipeError, match="vLLM could not load"):
        prepare(models.saved(tmp_path / "gpt2", "gpt2"), None, runtime="vllm")
    with pytest.raises(RecipeError, match="--embedding-bits 6; use 2 or 4 or 8"):
        prepare(models.saved(tmp_path / "llama"), None, runtime="vllm", embedding_bits=6)


@pytest.fixture(scope="module")
def mixed_widths(tmp_path_factory):
    """The logits of checkpoints whose two blocks have different grids, by their folders."""
    expected = {}
    for kind in ("llama", "qwen3_moe"):
        for second in ({"num_bits": 5}, {"num_bits": 8}, {"symmetric": False}, {"group_size": 16}):
            grids = [{"num_bits": 4, "group_size": 32} | changes for changes in ({}, second)]
            groups = {f"g{i}": {"targets": rf"re:.*layers\.{i}\..*proj$", "weights": w} for i, w in enumerate(grids)}
            model, folder = models.tiny(kind), tmp_path_factory.mktemp(kind)
            hq.quantize(model, {"config_groups": groups}, progress=False)
            model.save_pretrained(folder)
            expected[folder] = models.logits(model)
    return expected


@pytest.mark.parametrize("dequantize", [False, True])
def test_stock_transformers_raises_on_mixed_widths_or_reads_them_right(mixed_widths, dequantize):
    found = stock.stock_logits(list(mixed_widths), models.IDS, dequantize=dequantize)
    pairs = zip(found, mixed_widths.values(), strict=True)
    errors = [models.distance(theirs, ours) for theirs, ours in pairs if torch.is_tensor(theirs)]
    assert max(errors, default=0) < 1e-3
    if not dequantize:
        assert len(errors) >= 4


def test_a_config_that_makes_stock_transformers_raise_still_serves_as_a_recipe(mixed_widths):
    assert hq.quantize(models.tiny("llama"), next(iter(mixed_widths)) / "config.json", progress=False).layers


def test_from_pretrained_takes_a_size_and_a_dtype(source, tmp_path):
    config = hq.HfQuantConfig(size="36kB", dtype="float16", ignore="layers.0", dataset=models.token_rows())
    model = hq.load(source).from_pretrained(source, quantization_config=config)
    model.save_pretrained(tmp_path)
    assert file_bytes(tmp_path) <= 36_000
    assert not any(".layers.0." in name for name in widths(model))
    assert {tensor.dtype for tensor in tensors_in(tmp_path).values() if tensor.is_floating_point()} == {torch.float16}
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1MB", "bits": 4}, "give one of them"),
        ({"size": "big"}, "is not a size"),
        ({"size": -5}, "is not a size"),
        ({"bits": float("nan")}, "such as 4.5"),
        ({"bits": 9, "recipe": "W8A8"}, "Leave out the recipe"),
        ({"bits": 9, "group_size": 48}, "cannot have the group size 48"),
        ({"bits": 9, "ignore": "*"}, "no layer left"),
        ({"runtime": "ollama"}, "use one of vllm, llama.cpp"),
    ],
)
def test_a_bad_target_is_refused(source, options, message):
    with pytest.raises(HfQuantError, match=message):
        prepare(source, None, **options)
