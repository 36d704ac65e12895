"""Tiny models and tokenizers of each kind that is written as GGUF."""

import copy
import json
import warnings
from functools import cache
from pathlib import Path

import gguf
import torch
import transformers as tf
from support import models, packing
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors, trainers
from tokenizers.models import BPE
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

import hf_quant_plugin
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.nn.embedding import packed_like
from hf_quant_plugin.write.runtimes.llamacpp.runtime import Gguf

Q4_0 = packing.int_scheme(4, 32)
_SIZE = models.WIDE | {"vocab_size": 1024, "initializer_range": 0.08, "max_position_embeddings": 512}
_SIZE |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "rms_norm_eps": 1e-3}
_MOE = {"num_local_experts": 11, "num_experts_per_tok": 3}
_GRANITE = {"attention_multiplier": 0.4, "embedding_multiplier": 3, "residual_multiplier": 0.5, "logits_scaling": 6}
_GEMMA = {"num_hidden_layers": 7, "sliding_window": 8, "head_dim": 32, "query_pre_attn_scalar": 64}
_GEMMA["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}


def rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **more}}


def _stretched(kind, **more):
    return rope(kind, factor=4.0, original_max_position_embeddings=128, **more)


def _longrope(original):
    factors = {"short_factor": [1.0, 1.2, 1.5, 2.0, 3.0, 4.0], "long_factor": [1.5, 2.0, 4.0, 6.0, 9.0, 20.0]}
    lengths = {"original_max_position_embeddings": original, "max_position_embeddings": 4096}
    return rope("longrope", partial_rotary_factor=0.75, **factors) | lengths


def _whole_head_longrope(original):
    factors = {"short_factor": [1 + i / 2 for i in range(8)], "long_factor": [1.5 + i**2 for i in range(8)]}
    return rope("longrope", factor=512 / original, original_max_position_embeddings=original, **factors)


_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_LONG_WINDOW = {"sliding_window": 1024, "max_position_embeddings": 4096}
_QWEN3_5 = rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2]) | {"head_dim": 32, "rms_norm_eps": 1e-6}
_QWEN3_5 |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "layer_types": ["linear_attention", _GLOBAL]}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
_QWEN3_5_MOE = _QWEN3_5 | {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_QWEN3_5_MOE |= {"shared_expert_intermediate_size": 128}
_GEMMA4 = {"pad_token_id": 0, "sliding_window": 8, "global_head_dim": 32, "layer_types": [_LOCAL, _GLOBAL]}
_GEMMA4["rope_parameters"] = {
    _GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    _LOCAL: {"rope_type": "default", "rope_theta": 50.0},
}
_GEMMA4_DENSE = _GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_SHARING = _GEMMA4 | {"num_hidden_layers": 4, "layer_types": [_LOCAL, _GLOBAL] * 2, "num_kv_shared_layers": 2}
_GEMMA4_SHARING |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 1024, "use_double_wide_mlp": True}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 11, "top_k_experts": 3, "moe_intermediate_size": 64}
_MINISTRAL3 = rope("yarn", factor=32.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.3)
_MINISTRAL3["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 2.0, "beta_slow": 0.1}
_GRANITE4 = rope() | _GRANITE | {"shared_intermediate_size": 192, "num_local_experts": 0, "mamba_n_heads": 4}
_GRANITE4_PLAIN = _GRANITE4 | {"layer_types": [_GLOBAL] * 2, "position_embedding_type": "rope"}
_GRANITE4 |= {"layer_types": ["linear_attention", _GLOBAL], "mamba_n_groups": 2, "mamba_d_state": 16}
_GRANITE4 |= {"mamba_chunk_size": 16}
#: Each has settings far from the defaults, so that one which is lost shows in the logits.
FAMILIES = {
    "llama": ("Llama", rope() | {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": (
        "Llama",
        _stretched("llama3", low_freq_factor=1.0, high_freq_factor=4.0) | {"tie_word_embeddings": True},
    ),
    "llama_linear": ("Llama", rope("linear", factor=4.0)),
    "llama_longrope": ("Llama", _whole_head_longrope(16)),
    "mistral": ("Mistral", rope() | _LONG_WINDOW),
    "ministral": ("Ministral", rope() | _LONG_WINDOW | {"head_dim": 32, "layer_types": [_GLOBAL, _LOCAL]}),
    "mixtral": ("Mixtral", rope() | _MOE),
    "qwen2": ("Qwen2", _stretched("yarn")),
    "qwen3": ("Qwen3", _stretched("yarn", attention_factor=1.4) | {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", rope() | _MOE | {"moe_intermediate_size": 64, "norm_topk_prob": True}),
    "gemma3": ("Gemma3", _GEMMA),
    "gemma3_alternating": ("Gemma3", _GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2}),
    "gemma3_irregular": (
        "Gemma3",
        _GEMMA | {"num_hidden_layers": 3, "layer_types": [_GLOBAL, _LOCAL, _LOCAL], "final_logit_softcapping": 1.5},
    ),
    "gemma4": ("Gemma4", _GEMMA4_SHARING | {"final_logit_softcapping": 1.5}),
    "gemma4_moe": ("Gemma4", _GEMMA4_DENSE | _GEMMA4_MOE),
    "gemma4_unified": ("Gemma4Unified", _GEMMA4_DENSE),
    "phi3": ("Phi3", rope()),
    "phi3_short": ("Phi3", _longrope(1024)),
    "phi3_long": ("Phi3", _longrope(16)),
    "granite": ("Granite", rope() | _GRANITE | {"tie_word_embeddings": True}),
    "granite_longrope": ("Granite", _whole_head_longrope(256) | _GRANITE),
    "granite_moe": ("GraniteMoe", rope() | _GRANITE | _MOE),
    "granite4": ("GraniteMoeHybrid", _GRANITE4_PLAIN | {"tie_word_embeddings": True}),
    "granite4_moe": ("GraniteMoeHybrid", _GRANITE4_PLAIN | _MOE),
    "granite4_hybrid": ("GraniteMoeHybrid", _GRANITE4),
    "granite4_hybrid_moe": ("GraniteMoeHybrid", _GRANITE4 | _MOE | {"position_embedding_type": "rope"}),
    "ministral3": ("Ministral3", _MINISTRAL3),
    "qwen3_5": ("Qwen3_5", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN3_5_MOE),
    "gpt2": ("GPT2", {"layer_norm_epsilon": 1e-3}),
    "gpt_oss": ("GptOss", _stretched("yarn") | _MOE | {"sliding_window": 8}),
}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
_PATCHES = _TOWER | {"image_size": 16, "patch_size": 8}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
_GRANITE_PARTS = {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1]}
#: The models that also take images: the class, the family of the language model, and the rest of the config.
VISION_FORMS = {
    "gemma3_vision": ("Gemma3", "gemma3", {"vision_config": _PATCHES, "mm_tokens_per_image": 4}),
    "gemma4_vision": ("Gemma4", "gemma4", {"vision_config": _GEMMA4_TOWER}),
    "gemma4_unified_vision": ("Gemma4Unified", "gemma4_unified", {}),
    "granite4_vision": ("Granite4Vision", "granite", {"vision_config": _PATCHES, **_GRANITE_PARTS}),
    "mistral_vision": ("Mistral3", "mistral", {"vision_config": _PATCHES}),
    "ministral3_vision": ("Mistral3", "ministral3", {"vision_config": _PATCHES}),
    "qwen3_5_vision": ("Qwen3_5", "qwen3_5", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe_vision": ("Qwen3_5Moe", "qwen3_5_moe", {"vision_config": _QWEN_TOWER}),
}
ALL_FAMILIES = (*FAMILIES, *VISION_FORMS)


def _class_and_config(family, changes):
    if family in FAMILIES:
        name, settings = FAMILIES[family]
        cls = tf.GPT2LMHeadModel if name == "GPT2" else getattr(tf, f"{name}ForCausalLM")
        return cls, cls.config_class(**copy.deepcopy(_SIZE | settings | changes))
    name, language_model, others = VISION_FORMS[family]
    text = _class_and_config(language_model, changes)[1].to_dict()
    if name == "Granite4Vision":
        del text["model_type"]
    cls = getattr(tf, f"{name}ForConditionalGeneration")
    shared = {"tie_word_embeddings": text["tie_word_embeddings"], "initializer_range": text["initializer_range"]}
    return cls, cls.config_class(text_config=text, **shared, **copy.deepcopy(others))


def tiny(family, dtype=None, **changes):
    cls, config = _class_and_config(family, changes)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = cls._from_config(config, dtype=dtype).eval()
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 or name.endswith("_bias"):
                tensor.add_(torch.empty_like(tensor).uniform_(-0.3, 0.3))
            # Gemma 4 does not scale its attention scores. With gains near 1, any rounding changes a random one wholly.
            if family.startswith("gemma4") and name.endswith("q_norm.weight"):
                tensor.mul_(0.25)
    return model


def meta_model(family, **changes):
    with torch.device("meta"):
        return tiny(family, **changes)


def pack(model, scheme=Q4_0, table=None):
    """Pack the language model's blocks and, with a scheme for it, the embedding and a head that is tied to it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if table:
        tensors = packing.quantize_weight(embedding.weight, table)
        if head.weight is embedding.weight:
            model.set_output_embeddings(packed_like(head, table, tensors))
        model.set_input_embeddings(packed_like(embedding, table, tensors))
    return packing.pack(
        model, scheme, ignore=("lm_head", "re:.*(vision|visual|projector).*"), quantize_activations=False
    )


def export(folder, path=None):
    """Write a folder as a GGUF file, without the warnings."""
    with warnings.catch_warnings(action="ignore", category=hf_quant_plugin.FallbackWarning):
        return Gguf().write(CheckpointSource.of(folder), path or folder.with_suffix(".gguf"))


def read(path):
    """The file's metadata, and each tensor's type and values as the gguf package decodes them."""
    reader = gguf.GGUFReader(path)
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    values = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, types, values


AWKWARD = [
    *("", " ", "   ", "\t", "\n", "\n\n\n", " \n \t\n", "\r\n\r\n", "Hello world", " Hello  world ", "w048 7tuijk"),
    *("I've been told he's there, 'RE you sure? DON'T. We'Ll see", "camelCaseWords and HTTPServer's", "a/b/\n//c"),
    *("3 33 333 3333 33333 3.3 3..3 1,234,567.89", "  12  345\n6", "x\u00b2 \u00bd \u0663\u0664", "!!!!!! ...?? -->"),
    *(
        "caf\u00e9 na\u00efve \u00c4pfel",
        "\u043d\u0435\u0449\u043e \u043d\u0430",
        "\u6211\u60f3\u5728apple\u5de5\u4f5c",
    ),
    *(
        "\U0001f999.cpp \U0001f636\u200d\U0001f32b\ufe0f \u2705",
        "no\u00a0break\u3000wide",
        "\x01\x7f",
        "<0x41> [PAD1020]",
    ),
    "\u0939\u093f\u0928\u094d\u0926\u0940 e\u0301te\u0301 \u3067\u3059\u3002\ud55c\uae00\uff0c(a|b) $5+`x`",
    "def f(x):\n    if x:\n\t\treturn  {'a': [1, 2]}  # note\n\n",
]
CHAT = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+SUFFIX|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*SUFFIX|"
    r"NUMBER| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = {
    "llama-bpe": _WORDS.replace("NUMBER", r"\p{N}{1,3}"),
    "dbrx": _WORDS.replace("NUMBER", r"\p{N}{1,3}"),
    "qwen2": _WORDS.replace("NUMBER", r"\p{N}"),
    "tekken": _CASED.replace("NUMBER", r"\p{N}").replace("SUFFIX", ""),
    "gpt-4o": _CASED.replace("NUMBER", r"\p{N}{1,3}").replace("SUFFIX", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
}
_PATTERNS["granite-embed-multi-97m"] = _PATTERNS["gpt-4o"]
_PATTERNS["qwen35"] = PRETOKENIZE_REGEX
_PATTERNS["seed-coder"] = (
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}|"
    " ?[^\\s\\p{L}\\p{N}\r\n]+|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
_PATTERNS["bloom"] = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_EACH_DIGIT = pre_tokenizers.Digits(individual_digits=True)
_FALCON = [pre_tokenizers.Punctuation("contiguous"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
#: The pre-tokenizers of several steps. Text stands for a split by that pattern.
_PIPELINES = {
    "gpt-2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "smollm": [_EACH_DIGIT, pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "minicpm5": [r"\p{N}{1,3}", _WORDS.replace("NUMBER", r"\p{N}+")],
    "viking": [_PATTERNS["bloom"], _EACH_DIGIT],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _SCRIPTS, _EACH_DIGIT],
    "deepseek-llm": [
        "[\r\n]",
        # The real list has more scripts between these, in which the texts here have no letters.
        "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u03f7-\u0481\U0001e900-\U0001e943]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        _SCRIPTS,
        _EACH_DIGIT,
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
        " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
    ],
    "falcon": [*_FALCON, pre_tokenizers.Digits(individual_digits=False), "[0-9][0-9][0-9]"],
    "falcon:each-digit": [*_FALCON, _EACH_DIGIT],
}
#: Up to any colon, each is llama.cpp's name for its pre-tokenizer.
BYTE_LEVEL, SENTENCEPIECE = (*_PATTERNS, *_PIPELINES), ("llama2", "metaspace", "phi3", "gemma")
_SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|turn|>", "<|stop|>"]


@cache
def _trained(byte_level):
    """A vocabulary and its merges. These cross every boundary, so that a wrong split changes the tokens."""
    tokenizer = Tokenizer(BPE())
    split = pre_tokenizers.ByteLevel(False, use_regex=False) if byte_level else pre_tokenizers.Metaspace(split=False)
    tokenizer.pre_tokenizer = split
    passages = (Path(hf_quant_plugin.__file__).parent / "make/evaluation/passages.txt").read_text("utf-8")[:4000]
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    special = _SPECIAL + [f"<0x{byte:02X}>" for byte in range(256) if not byte_level]
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=special, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    texts = [text for text in AWKWARD if byte_level or (text.isascii() and "<" not in text)]
    tokenizer.train_from_iterator([*passages.splitlines(), *texts * 4], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"]
    if byte_level:
        return vocabulary, [tuple(pair) for pair in model["merges"]]
    # As in a converted SentencePiece model, any two tokens merge that spell a third.
    ordered = sorted(vocabulary.keys() - special, key=vocabulary.get)
    pairs = [(token[:cut], token[cut:]) for token in ordered for cut in range(1, len(token))]
    return vocabulary, [pair for pair in pairs if all(part in vocabulary for part in pair)]


def _byte_level_steps(kind):
    removes = kind in ("dbrx", "gpt-4o")
    steps = [
        pre_tokenizers.Split(Regex(step), "removed" if removes else "isolated", invert=removes)
        if isinstance(step, str)
        else step
        for step in _PIPELINES.get(kind) or [_PATTERNS[kind]]
    ]
    if not any(isinstance(step, pre_tokenizers.ByteLevel) for step in steps):
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    return pre_tokenizers.Sequence(steps)


def tokenizer(kind, change=lambda backend: None):
    """One of BYTE_LEVEL or SENTENCEPIECE, with the pipeline of the models that it is named for."""
    whole_words = kind in ("llama-bpe", "tekken", "minicpm5", "granite-embed-multi-97m")
    vocabulary, merges = _trained(kind in BYTE_LEVEL)
    if kind.startswith(("falcon", "deepseek-llm")):
        # llama.cpp lacks their last split, at digits. A vocabulary that was trained with it has no merge across it.
        # U+00D9 stands for the first byte of an Arabic digit.
        merges = [pair for pair in merges if not any(c.isnumeric() or c == "\xd9" for c in "".join(pair))]
    bpe = BPE(vocabulary, merges, ignore_merges=whole_words, byte_fallback=kind in SENTENCEPIECE)
    backend, mark = Tokenizer(bpe), normalizers.Replace(" ", "\u2581")
    if kind in BYTE_LEVEL:
        backend.pre_tokenizer, backend.decoder = _byte_level_steps(kind), decoders.ByteLevel()
    elif kind == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "gemma":
        backend.normalizer, backend.pre_tokenizer = mark, pre_tokenizers.Split(" ", "merged_with_previous")
        backend.add_tokens([AddedToken("\u2581\u2581", normalized=False)])
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), mark])
    stripping = {"</s>", "<|turn|>", "<|stop|>", "<think>"} if kind == "phi3" else ()
    backend.add_special_tokens([AddedToken(text, rstrip=text in stripping, normalized=False) for text in _SPECIAL])
    backend.add_tokens([AddedToken("<think>", rstrip="<think>" in stripping, normalized=False)])
    if kind in ("llama-bpe", "llama2", "metaspace", "gemma"):
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    change(backend)
    return tf.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT)


def saved(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def add_modules(folder, **configs):
    """Write the modules.json of a transformer that these modules of sentence-transformers follow, and their configs."""
    paths = {"Transformer": ""} | {kind: f"{index}_{kind}" for index, kind in enumerate(configs, 1)}
    types = {kind: f"sentence_transformers.models.{kind}" for kind in paths}
    types["LogitScore"] = "sentence_transformers.cross_encoder.modules.LogitScore"
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": types[kind]}
        for index, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    for kind, config in configs.items():
        write_json(folder / paths[kind] / "config.json", config)
    return folder


def ends_each_text(backend):
    """A `change` for `tokenizer`, after which it appends </s> as the tokenizer of Qwen3-Embedding does."""
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 2)])


def with_answers(backend):
    """A `change` for `tokenizer`, after which it has the two tokens that a reranker answers with."""
    backend.add_tokens(["yes", "no"])


#: A chat template for pairs, with the roles that sentence-transformers gives them.
PAIR_CHAT = CHAT + "{% if add_generation_prompt %}<|turn|>answer{% endif %}"


def save_reranker(folder, model, answers=("yes", "no")):
    """Save a language model as the CrossEncoder of sentence-transformers does, with a default instruction."""
    words = tokenizer("qwen2", with_answers)
    words.chat_template, words.pad_token = PAIR_CHAT, "<unk>"
    ids = dict(zip(("true_token_id", "false_token_id"), words.convert_tokens_to_ids(list(answers)), strict=False))
    add_modules(saved(folder, model, words), LogitScore=ids)
    method = {"method": "forward", "method_output_name": "logits"}
    settings = {
        "transformer_task": "text-generation",
        "modality_config": {"text": method, "message": method | {"format": "flat"}},
        "module_output_name": "causal_logits",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    write_json(folder / "sentence_bert_config.json", settings)
    prompts = {"model_type": "CrossEncoder", "prompts": {"judge": "Is it relevant?"}, "default_prompt_name": "judge"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    return folder
