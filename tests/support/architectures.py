"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import copy

import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, WINDOW = 256, 8
MAX_PARAMETERS = 30e6


def _words(text):
    return text.split()


POPULAR = _words("""
    llama qwen2 qwen3 qwen2_moe qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text gemma gemma2 gemma3_text
    gemma3n_text gemma4_text mistral ministral ministral3 mixtral phi phi3 phimoe glm glm4 glm4_moe glm4_moe_lite
    glm_moe_dsa deepseek_v2 deepseek_v3 gpt_oss granite granitemoe granitemoehybrid olmo olmo2 olmo3 olmoe falcon
    falcon_h1 falcon_mamba mamba mamba2 jamba nemotron_h lfm2 lfm2_moe cohere cohere2 gptj gpt2 gpt_neox opt bloom
    starcoder2 minimax minimax_m2 ernie4_5 ernie4_5_moe llama4_text smollm3
""")
VLM = _words("""
    llava gemma3 gemma4 qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe mistral3 llama4 idefics3
    internvl
""")
ENCODER = _words("bert roberta xlm-roberta distilbert deberta-v2 modernbert albert electra mpnet nomic_bert")
SEQ2SEQ = _words("t5 mt5 bart mbart marian pegasus m2m_100 t5gemma switch_transformers")
OTHER_POPULAR = _words("""
    llava gemma3 gemma4 qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe mistral3 llama4 bert modernbert t5 bart
""")

#: The fields of configs that get each size.
_FIELDS = {
    256: """
        vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size max_position_embeddings
        n_positions max_seq_len
    """,
    64: """
        hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim dim emb_dim embedding_dim lru_width
        attention_hidden_size out_hidden_size pooler_hidden_size projection_dim input_embedding_size
        output_embedding_size cross_attention_hidden_size index_topk
    """,
    128: """
        intermediate_size ffn_dim d_ff n_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim hidden_dim dff d_inner
        intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size dim_ff mlp_dim
        prefix_dense_intermediate_size
    """,
    32: """
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size expert_intermediate_size kv_lora_rank q_lora_rank
        o_lora_rank hidden_size_per_layer_input laurel_rank global_head_dim index_head_dim time_step_rank
        mamba_dt_rank
    """,
    2: """
        num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers depth num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk moe_top_k
        top_k_experts linear_num_key_heads index_n_heads num_experts_per_token o_groups swa_num_key_value_heads
    """,
    4: """
        num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads swa_num_attention_heads
    """,
    16: """
        head_dim d_kv kv_channels linear_key_head_dim linear_value_head_dim v_head_dim qk_nope_head_dim
        qk_rope_head_dim mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim d_head dim_head
        swa_head_dim linear_head_dim
    """,
    1: """
        n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers num_global_key_value_heads
    """,
    8: """
        mamba_n_heads mamba_num_heads rotary_dim mamba_chunk_size chunk_size sliding_window attention_chunk_size
        window_size attention_window_size local_attention sliding_window_size
    """,
    0: "num_kv_shared_layers",
}
SMALL = {field: size for size, fields in _FIELDS.items() for field in _words(fields)}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SMALL |= {
    "image_token_id": VOCABULARY - 1,
    "image_token_index": VOCABULARY - 1,
    "video_token_id": VOCABULARY - 2,
    "vision_start_token_id": VOCABULARY - 3,
    "vision_end_token_id": VOCABULARY - 4,
}

_MLA = {"num_key_value_heads": 4}
_LIN = {"layer_types": ["linear_attention", "full_attention"]}
_SW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_QSW = {**_SW, "use_sliding_window": True}
_Q35 = {
    **_LIN,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_G4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
#: Settings that the sizes alone do not make consistent.
SPECIAL = {
    "qwen2": _QSW,
    "qwen3": _QSW,
    "qwen3_next": _LIN,
    "qwen3_5_text": _Q35,
    "qwen3_5_moe_text": _Q35,
    "qwen2_vl_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen3_vl_text": _MROPE,
    "qwen3_vl_moe_text": _MROPE,
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0]},
    "qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
    "gemma3_text": _SW,
    "gemma4_text": _G4,
    "gemma4_unified_text": _G4,
    "cohere2": _SW,
    "olmo3": _SW,
    "exaone4": _SW,
    "gemma3n_text": {**_G4, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "deepseek_v2": {**_MLA, **_MOE},
    "dots1": _MOE,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "llama4_text": {"no_rope_layers": [1, 0], "num_experts_per_tok": 1},
    "llama4_vision_model": {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "olmo_hybrid": _LIN,
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1, "attention_hidden_size": 128},
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "adapter_rank": 32,
        "attention_hidden_size": 128,
        "kv_channels": 16,
        "attention_head_dim": 32,
    },
    "t5": {"decoder_start_token_id": 1},
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"axial_pos_embds": False},
    "longcat_flash": {"head_dim": 16, "num_layers": 1, "zero_expert_num": 2},
    "bailing_hybrid": {"head_dim": 16, **_LIN},
    "helium": {"head_dim": 16},
    "xmod": {"default_language": "en_XX"},
    "switch_transformers": {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "decoder_start_token_id": 1,
    },
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "ministral": {"head_dim": 16},
}


_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers")
MODEL_TYPES = list(dict.fromkeys([*POPULAR, *VLM, *ENCODER, *SEQ2SEQ, *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]))


def _shrunk(key, value):
    """The small value for a config's field, or None to leave the field as it is."""
    is_size = isinstance(value, list) or (type(value) is int and value > 0)
    must_be_set = value is None and key in ("num_key_value_heads", "pad_token_id")
    if key in SMALL and (is_size or must_be_set or (key.endswith("_token_id") and value is not None)):
        return SMALL[key]
    if key.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY:
        return VOCABULARY - 5
    return None


def _one_layer_of_each_kind(fields):
    """Settings that cut the lists with an entry for each layer, and the depth to match."""
    depth = next((fields[key] for key in _DEPTH_KEYS if isinstance(fields.get(key), int)), 0)
    lists = {key: value for key, value in fields.items() if isinstance(value, list) and len(value) == depth > 2}
    if not lists:
        return {}
    kinds = {key: values for key, values in lists.items() if not isinstance(values[0], int) or len(set(values)) < 4}
    first_of_kind = {}
    for layer in range(depth):
        first_of_kind.setdefault(repr([values[layer] for values in kinds.values()]), layer)
    kept = (list(first_of_kind.values()) * 2)[: max(2, min(4, len(first_of_kind)))]
    settings = {key: [values[layer] for layer in kept] for key, values in kinds.items() if key not in SMALL}
    return settings | {key: len(kept) for key in _DEPTH_KEYS if isinstance(fields.get(key), int)}


def small_settings(default):
    """Keyword arguments for the class of the config `default` that make its model tiny."""
    fields, settings = default.to_dict(), {}
    for key, value in fields.items():
        part = getattr(default, key, None) if key in default.sub_configs else None
        if isinstance(part, tf.PreTrainedConfig):
            settings[key] = {**small_settings(part), "model_type": part.model_type}
        elif (small := _shrunk(key, value)) is not None:
            settings[key] = small
    if default.model_type not in SPECIAL:
        settings |= _one_layer_of_each_kind(fields)
    if "kv_lora_rank" in settings:
        settings |= _MLA
        settings.pop("head_dim", None)
    return settings | copy.deepcopy(SPECIAL.get(default.model_type, {}))


def auto_class(model_type):
    if model_type in VLM:
        return tf.AutoModelForImageTextToText
    if model_type in ENCODER:
        return tf.AutoModelForMaskedLM
    return tf.AutoModelForSeq2SeqLM if model_type in SEQ2SEQ else tf.AutoModelForCausalLM


def build(model_type):
    """A tiny float32 model whose biases and norms are not trivial."""
    auto, default = auto_class(model_type), tf.CONFIG_MAPPING[model_type]()
    settings = small_settings(default)
    if auto is tf.AutoModelForCausalLM and "is_decoder" in default.to_dict():
        settings["is_decoder"] = True
    config = type(default)(**settings)
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"The model still has {size:,} parameters.")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            if name.endswith("bias") and not name.endswith("dt_bias"):
                weight.add_(torch.randn_like(weight) * 0.05)
            elif "Norm" in owner or name.endswith("sinks"):
                weight.add_(torch.empty_like(weight).uniform_(-0.5, 0.5))
            elif weight.dim() > 1 and (not weight.any() or 0.015 < weight.std() < 0.025) and "Embed" not in owner:
                weight.normal_(std=0.06)  # At this width, 0.02 makes attention uniform, which hides mistakes.
    return model
