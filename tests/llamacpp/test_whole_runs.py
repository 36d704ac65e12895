"""`hf-quant quantize` and `convert` on the recent architectures, run in llama.cpp. Run by `make test-gguf`."""

import pytest
from support import exports, models, other_formats
from support.gguf_files import BLOCK_SIZES, contents
from support.hub import cli, data, hub, no_plot  # noqa: F401
from support.llama_cpp_files import ROUNDING_LIMIT, distances

from hf_quant_plugin import load

IDS = models.tokens(1, 48)
RECENT = ("qwen3_5_vision", "qwen3_5_moe", "gemma4_vision", "gemma4_moe", "gpt_oss", "ministral3_vision")
RECENT += ("granite4", "granite4_hybrid_moe")


@pytest.mark.parametrize("family", RECENT)
def test_a_calibrated_run_gives_a_file_that_follows_the_dense_model(family, cli, data, tmp_path):  # noqa: F811
    sizes = BLOCK_SIZES | {"initializer_range": 0.02, "shared_intermediate_size": 256}
    sizes |= {"num_local_experts": 4} if family in ("gpt_oss", "granite4_hybrid_moe") else {"num_experts": 4}
    if family.startswith("qwen3_5"):
        # As in the real models, a block of 256 columns spans two value heads, which the file holds apart.
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
    dense = exports.tiny(family, **sizes)
    folder, path = exports.saved(tmp_path / "dense", dense, exports.tokenizer("gpt-2")), tmp_path / "model.gguf"
    rows = ("-d", data, "--num-samples", 4, "--max-length", 64, "--no-general-text")
    result = cli("quantize", folder, "--recipe", "Q4_K_M", *rows, "-o", path)
    assert result.status == 0, result.err
    assert distances(path, load(path, dtype="float32"), IDS).quantile(0.2) < ROUNDING_LIMIT
    assert distances(path, dense, IDS).median() < 0.2


def test_the_mxfp4_experts_of_gpt_oss_are_copied(cli, tmp_path):  # noqa: F811
    other_formats.write_mxfp4(folder := tmp_path / "model")
    assert cli("convert", folder, "-o", path := tmp_path / "model.gguf").status == 0
    assert contents(path)[1]["blk.0.ffn_gate_exps.weight"][1].name == "MXFP4"
    # llama.cpp rounds the ends of YaRN's ramp.
    rope = load(folder).config.rope_parameters | {"truncate": True}
    expected = models.logits(load(folder, dtype="float32", rope_parameters=rope), IDS)
    assert models.distance(models.logits(load(path, dtype="float32"), IDS), expected) < 2e-3
