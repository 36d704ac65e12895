"""Models of a few thousand weights, one for each way in which transformers stores them."""

import torch
import transformers as tf
from support.packing import TEXT

VOCABULARY = TEXT["vocab_size"]
_EXPERTS = {**TEXT, "num_experts_per_tok": 2}

CONFIGS = {
    "llama": lambda **more: tf.LlamaConfig(**{**TEXT, "tie_word_embeddings": True, **more}),
    # Experts stored one by one, under other names.
    "mixtral": lambda: tf.MixtralConfig(**_EXPERTS, num_local_experts=11),
    # A stored buffer, kept in float32.
    "glm4_moe": lambda: tf.Glm4MoeConfig(**_EXPERTS, n_routed_experts=4, moe_intermediate_size=32),
    # Experts stored fused, transposed and interleaved, with biases.
    "gpt_oss": lambda: tf.GptOssConfig(**_EXPERTS, num_local_experts=3),
    "llama4": lambda: tf.Llama4TextConfig(**_EXPERTS, num_local_experts=3, intermediate_size_mlp=64),
    # Conv1D.
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2
    ),
    # A computed buffer beside the embedding.
    "gemma3": lambda: tf.Gemma3TextConfig(**TEXT),
}


def build(kind="llama", dtype=torch.bfloat16, seed=0, **more):
    config = CONFIGS[kind](**more) if isinstance(kind, str) else kind
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto.from_config(config, dtype=dtype).eval()
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(torch.randn(tensor.shape).mul(0.05).to(tensor.dtype))
    return model


def saved(folder, kind="llama", max_shard_size="50GB", **more):
    build(kind, **more).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def token_rows(count=4, length=24, seed=0, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, vocabulary, (length,), generator=generator) for _ in range(count)]
