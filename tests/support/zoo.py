"""Two-layer random models of common architectures, and data for them."""

import copy

import torch
import transformers as tf
from support.twins import VOCAB_SIZE, _build

_SIZES = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
_LLAMA = {**_SIZES, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = {**_LLAMA, "num_experts_per_tok": 2}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_WHISPER = {
    f"{half}_{key}": n
    for half in ("encoder", "decoder")
    for key, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}
_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
IMAGE_TOKEN = VOCAB_SIZE - 1

_MODELS = {
    "llama": ("LlamaForCausalLM", _LLAMA),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 32}),
    "mixtral": ("MixtralForCausalLM", {**_EXPERTS, "num_local_experts": 4}),
    "gemma3": ("Gemma3ForCausalLM", _LLAMA),
    "phi3": ("Phi3ForCausalLM", {**_LLAMA, **_IDS}),
    "opt": ("OPTForCausalLM", {**_SIZES, "ffn_dim": 128, "word_embed_proj_dim": 64}),
    "gpt2": ("GPT2LMHeadModel", {**_SIZES, **_IDS}),
    "bert": ("BertForMaskedLM", {**_SIZES, "intermediate_size": 128}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "vocab_size": VOCAB_SIZE,
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        {
            "vocab_size": VOCAB_SIZE,
            "d_model": 64,
            "num_mel_bins": 8,
            "max_source_positions": 16,
            "decoder_start_token_id": 1,
            **_WHISPER,
            **_IDS,
        },
    ),
    "vit": ("ViTForImageClassification", _TOWER),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": {"model_type": "llama", **_LLAMA},
            "vision_config": {"model_type": "clip_vision_model", **_TOWER},
            "image_token_index": IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
    ),
}
ARCHITECTURES = tuple(_MODELS)


def tiny(name="llama", **changes):
    class_name, settings = _MODELS[name]
    cls = getattr(tf, class_name)
    return _build(cls, cls.config_class(**copy.deepcopy({**settings, **changes})))


def tokens(rows=4, length=48, seed=0):
    return torch.randint(3, VOCAB_SIZE - 8, (rows, length), generator=torch.Generator().manual_seed(seed))


def inputs(name, seed=0):
    """One batch of everything that the model reads."""
    ids, noise = tokens(seed=seed), torch.Generator().manual_seed(seed)
    if name == "whisper":
        return {"input_features": torch.randn(4, 8, 32, generator=noise), "decoder_input_ids": ids}
    if name == "vit":
        return {"pixel_values": torch.randn(16, 3, 16, 16, generator=noise)}
    if name == "llava":
        ids[:, 2:6] = IMAGE_TOKEN
        return {"input_ids": ids, "pixel_values": torch.randn(4, 3, 16, 16, generator=noise)}
    return {"input_ids": ids, "decoder_input_ids": ids} if name == "t5" else {"input_ids": ids}


@torch.no_grad()
def logits(model, batch):
    return model(**batch).logits.float()


def distance(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()
