"""Tiny random models of real transformers classes, inputs for them, and the distance between their outputs."""

import copy

import torch
import transformers as tf

_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def _sizes(vocabulary, width, layers=2):
    heads = width // 16
    shape = {"vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": width, "head_dim": 16}
    return shape | {"intermediate_size": 2 * width, "num_attention_heads": heads, "num_key_value_heads": heads // 2}


#: WIDE is for tests of accuracy. NARROW, a few thousand weights, is for tests of files.
WIDE, NARROW = _sizes(512, 64), _sizes(96, 32) | _IDS
VOCAB_SIZE = WIDE["vocab_size"]
IMAGE_TOKEN = VOCAB_SIZE - 1
IDS = torch.randint(3, 60, (2, 9), generator=torch.Generator().manual_seed(0))

#: Architectures that calibration has to handle.
ARCHITECTURES = ("llama", "qwen3", "qwen3_moe", "mixtral", "gemma3", "phi3", "opt", "gpt2", "bert", "t5")
ARCHITECTURES += ("whisper", "vit", "llava")
#: Architectures that name, fuse or tie their weights in different ways.
LAYOUTS = ("mixtral", "qwen3_moe", "gpt_oss", "granite_moe", "llama4", "phi3", "gpt2", "bert", "nomic_bert", "t5")
LAYOUTS += ("bart", "llava")
#: Causal models, one for each way in which transformers stores them.
STORED = ("llama", "mixtral", "glm4_moe", "gpt_oss", "llama4", "gpt2", "gemma3")


def _qwen3_5(layers, vision_blocks, tied):
    text = _sizes(VOCAB_SIZE, 64, layers) | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "tie_word_embeddings": tied}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    vision = {"depth": vision_blocks, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16}
    kinds = ("vision_start", "vision_end", "image", "video")
    ids = {f"{kind}_token_id": token for token, kind in enumerate(kinds, VOCAB_SIZE - 4)}
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied, **ids}


def _diffusion_gemma():
    text = _sizes(VOCAB_SIZE, 64, 30) | {"hidden_size": 128, "intermediate_size": 192}
    text |= {"num_global_key_value_heads": 1, "global_head_dim": 32}
    text |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    vision |= {"patch_size": 4, "position_embedding_size": 16}
    ids = {f"{kind}_token_id": token for token, kind in enumerate(("boi", "eoi", "image"), VOCAB_SIZE - 3)}
    return {"text_config": text, "vision_config": vision, "canvas_length": 16, **ids}


def _configs(size):
    """Each model's class and settings."""
    plain = {key: size[key] for key in ("vocab_size", "num_hidden_layers", "hidden_size", "num_attention_heads")}
    vocabulary, layers, width, heads = plain.values()
    inner = size["intermediate_size"]
    encoder = plain | {"intermediate_size": inner}
    moe = size | {"num_experts_per_tok": 2}
    local_experts = moe | {"num_local_experts": 4}
    glm4 = moe | {"n_routed_experts": 4, "moe_intermediate_size": 32}
    latent = plain | {"q_lora_rank": 64, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    deepseek_v4 = {"head_dim": 64, "o_groups": 2, "o_lora_rank": 32, "mlp_layer_types": ["moe"] * layers}
    deepseek_v4 |= {"layer_types": ["compressed_sparse_attention"] * layers}
    seq2seq = {"vocab_size": vocabulary, "d_model": width}
    t5 = {"d_kv": 16, "d_ff": inner, "num_layers": layers, "num_heads": heads, "decoder_start_token_id": 0}
    half = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    bart = seq2seq | {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in half.items()}
    audio = {"num_mel_bins": 8, "max_source_positions": 16, "decoder_start_token_id": 1}
    tower = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 8}
    llava = {"text_config": {"model_type": "llama", **size}, "image_token_index": vocabulary - 1}
    llava |= {"vision_config": {"model_type": "clip_vision_model", **tower}, "vision_feature_layer": -1}
    gemma3_vision = {"text_config": size, "vision_config": tower | {"vision_use_head": False}, "mm_tokens_per_image": 4}
    per_layer = {"vocab_size_per_layer_input": vocabulary, "hidden_size_per_layer_input": 32, "global_head_dim": 16}
    tied = {"tie_word_embeddings": True}
    byte = {"max_position_embeddings": 96, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
    llama_3_2 = _sizes(VOCAB_SIZE, 128, 16) | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
    return {
        "llama": ("LlamaForCausalLM", size),
        "qwen3": ("Qwen3ForCausalLM", size),
        "gemma3": ("Gemma3ForCausalLM", size),  # a computed buffer beside the embedding
        "gemma4": ("Gemma4ForCausalLM", size | per_layer),  # a second table, with a part for each block
        "qwen2": ("Qwen2ForCausalLM", size),
        "gemma2": ("Gemma2ForCausalLM", size),
        "phi3": ("Phi3ForCausalLM", size | _IDS),  # fused projections
        "opt": ("OPTForCausalLM", plain | {"ffn_dim": inner, "word_embed_proj_dim": width}),
        "gpt2": ("GPT2LMHeadModel", plain | _IDS),  # Conv1D
        "qwen3_moe": ("Qwen3MoeForCausalLM", moe | {"num_experts": 4, "moe_intermediate_size": 32}),
        "mixtral": ("MixtralForCausalLM", local_experts),  # experts stored one by one, under other names
        "gpt_oss": ("GptOssForCausalLM", local_experts),  # stored fused, transposed and interleaved, with biases
        "granite_moe": ("GraniteMoeForCausalLM", local_experts),
        "llama4": ("Llama4ForCausalLM", local_experts | {"intermediate_size_mlp": inner}),
        "glm4_moe": ("Glm4MoeForCausalLM", glm4),  # a stored buffer, kept in float32
        "deepseek_v32": ("DeepseekV32ForCausalLM", latent | {"num_key_value_heads": heads, "n_group": 1}),
        "deepseek_v4": ("DeepseekV4ForCausalLM", latent | deepseek_v4),
        "kimi_linear": ("KimiLinearForCausalLM", plain | _IDS | {"intermediate_size": inner, "num_experts": 8}),
        "bert": ("BertForMaskedLM", encoder),
        "nomic_bert": ("NomicBertModel", encoder),  # projections that loading splits
        "t5": ("T5ForConditionalGeneration", seq2seq | t5),
        "bart": ("BartForConditionalGeneration", bart),
        "whisper": ("WhisperForConditionalGeneration", bart | audio | _IDS),
        "vit": ("ViTForImageClassification", tower),
        "llava": ("LlavaForConditionalGeneration", llava),
        "gemma3_vision": ("Gemma3ForConditionalGeneration", gemma3_vision),
        "qwen3_5_text": ("Qwen3_5ForCausalLM", size),
        "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", _qwen3_5(layers, 1, tied=False)),
        "byte_llama": ("LlamaForCausalLM", size | tied | byte | {"vocab_size": 257}),  # for hub.byte_tokenizer
        # Twins of published models have the original depth and module names, so that their recipes apply unchanged.
        "diffusion_gemma": ("DiffusionGemmaForBlockDiffusion", _diffusion_gemma()),  # both halves share their weights
        "glm4_5_air": ("Glm4MoeForCausalLM", glm4 | {"num_hidden_layers": 46, "attention_bias": True}),
        "qwen3_5_27b": ("Qwen3_5ForConditionalGeneration", _qwen3_5(64, 27, tied=False)),  # 3 in 4 attend linearly
        "qwen3_5_4b": ("Qwen3_5ForConditionalGeneration", _qwen3_5(32, 24, tied=True)),
        "llama_3_2_1b": ("LlamaForCausalLM", llama_3_2 | tied),
    }


def tiny(name="llama", size=WIDE, *, seed=0, dtype=None, depth=None, **changes):
    """A row of the table with `changes` to its config. `depth` cuts a twin to so many layers and one vision block."""
    class_name, settings = _configs(size)[name]
    cls, settings = getattr(tf, class_name), copy.deepcopy(settings | changes)
    if depth:
        settings.get("text_config", settings)["num_hidden_layers"] = depth
        if "depth" in settings.get("vision_config", {}):
            settings["vision_config"]["depth"] = 1
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        config = cls.config_class(**settings)
        model = (cls._from_config(config, dtype=dtype) if dtype else cls(config)).eval()
        # Norm weights start at 0 or 1 and biases at 0, which would hide a wrong fold or a tensor that is not loaded.
        for key, parameter in model.named_parameters():
            if key.endswith((".bias", "_proj_bias")):
                parameter.normal_(std=0.02)
            elif "Norm" in type(model.get_submodule(key.rpartition(".")[0])).__name__:
                parameter.add_(torch.empty_like(parameter).uniform_(-0.5, 0.5))
        if name == "glm4_moe":
            for layer in model.model.layers[1:]:
                layer.mlp.gate.e_score_correction_bias.normal_(std=0.02)
        if name == "diffusion_gemma":
            # Attention here is unscaled and every branch ends in a norm. With gains near 1 the random
            # model is chaotic: rounding it to bfloat16 is enough to make the logits unrecognisable.
            for layer in model.model.decoder.layers:  # the encoder holds the same tensors
                layer.self_attn.q_norm.weight.mul_(0.25)
                layer.post_attention_layernorm.weight.mul_(0.05)
                layer.post_feedforward_layernorm.weight.mul_(0.05)
    return model


def saved(folder, kind="llama", max_shard_size="50GB", **changes):
    """`folder`, holding a NARROW model in bfloat16. With 11 experts, their names sort unlike their numbers."""
    usual = {"llama": {"tie_word_embeddings": True}, "mixtral": {"num_local_experts": 11}}.get(kind, {})
    model = tiny(kind, NARROW, **{"dtype": torch.bfloat16, "initializer_range": 0.05, **usual, **changes})
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def tokens(rows=4, length=48, seed=0, vocabulary=VOCAB_SIZE - 8):
    """`[rows, length]` ids, none of them special."""
    return torch.randint(3, vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed))


def token_rows(count=4, length=24, seed=0, vocabulary=NARROW["vocab_size"]):
    """A data set for a NARROW model."""
    return list(tokens(count, length, seed, vocabulary))


def inputs(name, seed=0):
    """One batch of everything that a WIDE model reads."""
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
def logits(model, batch=IDS):
    """In float32, for a batch or for ids. A model without a head gives its last hidden states."""
    if isinstance(batch, torch.Tensor):
        # Left to itself, DiffusionGemma's decoder draws a new random canvas on every call.
        two_sided = model.config.is_encoder_decoder or model.config.model_type == "diffusion_gemma"
        batch = {"input_ids": batch} | ({"decoder_input_ids": batch} if two_sided else {})
    output = model(**batch)
    return getattr(output, "logits", output[0]).float()


def distance(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()
