"""Files that llama.cpp's own quantizer wrote, loaded packed, against llama.cpp itself. Run by `make test-gguf`."""

import pytest
import transformers as tf
from support import exports, models
from support.gguf_files import BLOCK_SIZES, as_floats, contents, rewritten, written
from support.llama_cpp_files import FLOAT_LIMIT, ROUNDING_LIMIT, assert_same_tokens, distances, open_file, quantized

from hf_quant_plugin import load
from hf_quant_plugin.checkpoint.gguf.splitters import SPLITTERS
from hf_quant_plugin.formats.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore:.*lattice types")

IDS = models.tokens(1, 48)
#: The name under which the quantizer writes each type, where that is not the type's own.
MIXES = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S", "IQ2_S": "IQ2_M"}
TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q6_K", "IQ4_NL", "IQ4_XS", "F16", "BF16", *MIXES)
TYPES += ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ3_S")
#: Wider weights than this would magnify llama.cpp's rounding of the inputs.
SIZES = {"initializer_range": 0.03, **BLOCK_SIZES}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return written(tmp_path_factory.mktemp("llama"), "llama3", **SIZES)


def assert_same_logits(path):
    """llama.cpp rounds the inputs of a quantized layer. With the same weights as floats, it must agree closely."""
    model = load(path, dtype="float32")
    # Rounding sends a few tokens to other experts, which a recurrent layer passes on to the tokens after them.
    assert distances(path, model, IDS).quantile(0.2) < ROUNDING_LIMIT
    decoded = rewritten(path, path.with_name("decoded.gguf"), tensors=as_floats)
    assert distances(decoded, load(path, dtype="float32", backend="reference"), IDS).max() < FLOAT_LIMIT


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_gives_the_same_logits(kind, floats):
    path = quantized(floats, MIXES.get(kind, kind), pure=True)
    assert contents(path)[1]["blk.0.attn_q.weight"][1].name == kind
    assert_same_logits(path)


@pytest.mark.parametrize("family", exports.FAMILIES)
def test_each_family_gives_the_same_logits_in_q4_k_m(family, tmp_path):
    # Some families' factors for RoPE depend on the width of a head, and some have heads of the usual width only.
    sizes = SIZES | {"head_dim": 16, "num_attention_heads": 16, "num_key_value_heads": 4}
    if family.startswith("qwen3_5"):
        sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    assert_same_logits(quantized(written(tmp_path, family, **sizes), "Q4_K_M"))


def test_experts_in_mxfp4_give_the_same_logits(tmp_path):
    path = quantized(written(tmp_path, "gpt_oss"), "MXFP4_MOE")
    assert contents(path)[1]["blk.0.ffn_up_exps.weight"][1].name == "MXFP4"
    assert_same_logits(path)


@pytest.mark.parametrize("family", ["llama", "gemma4_moe"])
def test_nvfp4_with_its_global_scales_gives_the_same_logits(family, tmp_path):
    model = exports.pack(exports.tiny(family), PRESETS["NVFP4A16"])
    folder = exports.saved(tmp_path / "model", model, exports.tokenizer("gpt-2"))
    loaded = load(path := exports.export(folder).path, backend="reference")
    assert distances(path, loaded, IDS).median() < ROUNDING_LIMIT
    assert models.distance(models.logits(loaded, IDS), models.logits(model, IDS)) < 1e-4


@pytest.mark.parametrize("splitter", SPLITTERS, ids=lambda splitter: splitter.name)
def test_each_name_of_a_splitter_gives_the_same_tokens(splitter, tmp_path):
    path = written(tmp_path, "llama", splitter.name)
    texts = [text.replace("\u3000", " ") if splitter.note else text for text in exports.AWKWARD]
    for name in (splitter.name, *splitter.aliases):
        values = {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
        changed = rewritten(path, tmp_path / f"{name}.gguf", values)
        assert_same_tokens(open_file(changed, vocab_only=True), tf.AutoTokenizer.from_pretrained(changed), texts)
