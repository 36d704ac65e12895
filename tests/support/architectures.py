"""Tiny random models of architectures that store or tie their weights in different ways."""

import transformers as tf
from support.packing import TEXT, build

_MOE = {**TEXT, "num_local_experts": 4, "num_experts_per_tok": 2}
_ENCODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = {**_ENCODER, "image_size": 8, "patch_size": 4}
_SEQ2SEQ = {
    "vocab_size": 96,
    "d_model": 32,
    **{
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in (("layers", 1), ("ffn_dim", 64), ("attention_heads", 2))
    },
}

_CONFIGS = {
    "MixtralForCausalLM": lambda: tf.MixtralConfig(**_MOE),
    "Qwen3MoeForCausalLM": lambda: tf.Qwen3MoeConfig(**_MOE, moe_intermediate_size=32),
    "GptOssForCausalLM": lambda: tf.GptOssConfig(**_MOE),
    "GraniteMoeForCausalLM": lambda: tf.GraniteMoeConfig(**_MOE),
    "Llama4ForCausalLM": lambda: tf.Llama4TextConfig(**_MOE, intermediate_size_mlp=64),
    "Phi3ForCausalLM": lambda: tf.Phi3Config(**TEXT),
    "GPT2LMHeadModel": lambda: tf.GPT2Config(
        vocab_size=96, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2
    ),
    "BertForMaskedLM": lambda: tf.BertConfig(vocab_size=96, **_ENCODER),
    "NomicBertModel": lambda: tf.NomicBertConfig(vocab_size=96, **_ENCODER),
    "T5ForConditionalGeneration": lambda: tf.T5Config(
        vocab_size=96, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2
    ),
    "BartForConditionalGeneration": lambda: tf.BartConfig(**_SEQ2SEQ),
    "LlavaForConditionalGeneration": lambda: tf.LlavaConfig(
        text_config={"model_type": "llama", **TEXT},
        vision_config={"model_type": "clip_vision_model", **_VISION},
        image_token_index=95,
    ),
}
ARCHITECTURES = tuple(_CONFIGS)


def make(name):
    return build(getattr(tf, name), _CONFIGS[name]())
