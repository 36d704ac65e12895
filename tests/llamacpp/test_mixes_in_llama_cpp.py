"""The named mixes against llama.cpp's own quantizer, and the files that are made for them in llama.cpp itself."""

import numpy as np
import pytest
import torch
from support import exports, models
from support.llama_cpp_files import ROUNDING_LIMIT, open_file, quantized

import hf_quant_plugin as hq
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.write.runtimes.llamacpp.gguf_writer import open_for_gguf
from hf_quant_plugin.write.runtimes.llamacpp.mixes import MIXES, in_mix

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
#: Models for every rule: many blocks, grouped heads, rows that fall back, eight experts and a fused projection.
SHAPES = {
    "deep": ("llama3", WIDE | {"num_hidden_layers": 17, "num_key_value_heads": 1, "intermediate_size": 32}),
    "untied": ("llama", WIDE | {"num_hidden_layers": 9, "head_dim": 64}),
    "narrow": ("llama3", {"intermediate_size": 48}),
    "eight_experts": ("mixtral", WIDE | {"num_local_experts": 8, "head_dim": 64}),
    "gpt2": ("gpt2", {"hidden_size": 256}),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_tensor_has_the_type_that_llama_cpp_gives_it(shape, tmp_path):
    family, changes = SHAPES[shape]
    folder = exports.saved(tmp_path / "dense", exports.tiny(family, **changes), exports.tokenizer("gpt-2"))
    dense, repacker = exports.export(folder).path, open_for_gguf(CheckpointSource.of(folder))
    for mix in MIXES:
        ours = {entry.name: entry.kind for entry in in_mix(mix, repacker.header, repacker.entries)}
        assert ours == exports.read(quantized(dense, mix))[1], mix


@pytest.mark.parametrize(
    ("family", "changes", "mix"),
    [
        *(("llama", WIDE | {"head_dim": 64}, mix) for mix in ("Q2_K", "Q4_K_M", "Q6_K", "Q8_0")),
        ("llama3", {}, "Q5_K_M"),
        ("mixtral", WIDE | {"num_local_experts": 4}, "IQ4_XS"),
        ("qwen3_5", {"hidden_size": 256, "linear_value_head_dim": 64}, "Q3_K_M"),
    ],
)
def test_a_file_is_no_larger_than_llama_cpps_and_runs_there(family, changes, mix, tmp_path):
    model, tokenizer = exports.tiny(family, **changes), exports.tokenizer("gpt-2")
    dense = exports.export(exports.saved(tmp_path / "dense", model, tokenizer)).path
    ids = models.tokens(1, 24)
    hq.quantize(model, mix, dataset=list(models.tokens(2)), tokenizer=tokenizer, progress=False)
    file = exports.export(exports.saved(tmp_path / "ours", model, tokenizer))
    assert file.label == mix
    theirs = quantized(dense, mix).stat().st_size
    assert 0.96 * theirs < file.file_bytes <= theirs
    runner = open_file(file.path)
    runner.eval(ids[0].tolist())
    logits = torch.from_numpy(np.array(runner.scores[: ids.numel()]))
    assert models.distance(logits, models.logits(model, ids)[0]) < 2 * ROUNDING_LIMIT
