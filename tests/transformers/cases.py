"""A small model of every class that converts, with its configuration spelled as published checkpoints spell it."""

from dataclasses import dataclass, field
from typing import Any

from vocabularies import SIZE

type Config = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    architecture: str
    config: Config
    tokenizer: str = "llama-bpe"
    # Names of functions in published.py, which add to the checkpoint what transformers does not write.
    extras: tuple[str, ...] = ()
    # For each reader that is known to differ from transformers, the cause.
    differs: dict[str, str] = field(default_factory=dict)


def text(model_type: str, **changes: object) -> Config:
    """Rows of 256 values take the K quants."""
    sizes = {"vocab_size": SIZE, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    return {"model_type": model_type, **sizes, **heads, **ids, **changes}


def wrap(model_type: str, inner: Config, vision: Config, **changes: object) -> Config:
    return {"model_type": model_type, "text_config": inner, "vision_config": vision, **changes}


def yarn(original: int = 256, **changes: object) -> Config:
    scaling = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": original, **changes}
    return {"rope_scaling": scaling, "max_position_embeddings": 8 * original}


def long_rope(original: int, pairs: int) -> Config:
    factors = {"short_factor": [1 + n / 16 for n in range(pairs)], "long_factor": [1.5 + n for n in range(pairs)]}
    contexts = {"original_max_position_embeddings": original, "max_position_embeddings": 8192}
    return {"rope_scaling": {"type": "longrope", **factors}, **contexts}


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXTRAL = VISION | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}
SIGLIP = VISION | {"image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
GEMMA_VISION = VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
GEMMA_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}

LLAMA_3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MINISTRAL_3 = text(
    "ministral3",
    head_dim=32,
    **yarn(
        original=24,
        rope_theta=1e4,
        beta_fast=2.0,
        beta_slow=0.1,
        mscale=1.0,
        mscale_all_dim=1.0,
        llama_4_scaling_beta=0.3,
    ),
)
QWEN_35: Config = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [3, 3, 2]},
}
QWEN_EXPERTS: Config = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_35_MOE = text("qwen3_5_moe_text", **QWEN_35, **QWEN_EXPERTS, shared_expert_intermediate_size=96)
GEMMA_3 = text("gemma3_text", num_hidden_layers=7, head_dim=32, sliding_window=12, query_pre_attn_scalar=32)
GEMMA_4: Config = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 12,
    "final_logit_softcapping": 10.0,
}
GEMMA_4_LARGE: Config = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_EDGE = text(
    "gemma4_text",
    **GEMMA_4,
    hidden_size_per_layer_input=128,
    vocab_size_per_layer_input=SIZE,
    num_kv_shared_layers=3,
    use_double_wide_mlp=True,
)
GEMMA_4_MOE = text(
    "gemma4_text",
    **GEMMA_4_LARGE,
    hidden_size_per_layer_input=0,
    enable_moe_block=True,
    num_experts=6,
    top_k_experts=2,
    moe_intermediate_size=64,
)
GRANITE: Config = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 2,
}
GRANITE_MOE: Config = GRANITE | {"num_local_experts": 6, "intermediate_size": 64}
GRANITE_4: Config = {"layer_types": ["attention"] * 3, "shared_intermediate_size": 96}
GPT_OSS = text("gpt_oss", num_hidden_layers=4, intermediate_size=96, num_local_experts=6, sliding_window=12)
EXPERTS: Config = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
MLA: Config = EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
}
DEEPSEEK_V3 = text(
    "deepseek_v3",
    **MLA,
    **yarn(mscale=1.0, mscale_all_dim=1.0),
    q_lora_rank=96,
    first_k_dense_replace=1,
    n_group=4,
    topk_group=2,
)
LFM_2 = text("lfm2", num_hidden_layers=5, block_ff_dim=700, block_multiple_of=128, full_attn_idxs=[1, 4])
UNTRUNCATED = "it rounds the ends of YaRN's ramp"

CASES = [
    Case("llama", "LlamaForCausalLM", text("llama", attention_bias=True, mlp_bias=True, head_dim=32)),
    Case("llama3", "LlamaForCausalLM", text("llama", rope_scaling=LLAMA_3, rope_theta=5e3, tie_word_embeddings=True)),
    Case("llama-yarn", "LlamaForCausalLM", text("llama", **yarn(attention_factor=1.4))),
    Case("llama-long", "LlamaForCausalLM", text("llama", **long_rope(32, 32))),
    Case("mistral", "MistralForCausalLM", text("mistral", rope_scaling={"type": "linear", "factor": 4.0}), "tekken"),
    Case("ministral", "MinistralForCausalLM", text("ministral", head_dim=32), "tekken"),
    Case("mixtral", "MixtralForCausalLM", text("mixtral")),
    Case("ministral3", "Ministral3ForCausalLM", MINISTRAL_3, "tekken"),
    Case("mistral3", "Mistral3ForConditionalGeneration", wrap("mistral3", MINISTRAL_3, PIXTRAL), "tekken"),
    Case(
        "mistral3-small",
        "Mistral3ForConditionalGeneration",
        wrap("mistral3", text("mistral", sliding_window=None), PIXTRAL, tie_word_embeddings=False),
        "tekken",
    ),
    Case("smollm3", "SmolLM3ForCausalLM", text("smollm3", num_hidden_layers=5, rope_theta=5e3)),
    Case("qwen2", "Qwen2ForCausalLM", text("qwen2", **yarn(), tie_word_embeddings=True), "qwen2"),
    Case("qwen3", "Qwen3ForCausalLM", text("qwen3", rope_theta=1e6), "qwen2"),
    Case("qwen3-fp8", "Qwen3ForCausalLM", text("qwen3"), "qwen2", ("fp8",)),
    Case("qwen3moe", "Qwen3MoeForCausalLM", text("qwen3_moe", **QWEN_EXPERTS, norm_topk_prob=True), "qwen2"),
    Case("qwen35-text", "Qwen3_5ForCausalLM", text("qwen3_5_text", **QWEN_35, full_attention_interval=2), "qwen35"),
    Case(
        "qwen35",
        "Qwen3_5ForConditionalGeneration",
        wrap("qwen3_5", text("qwen3_5_text", **QWEN_35), QWEN_VISION, tie_word_embeddings=True),
        "qwen35",
        ("qwen_predictor",),
    ),
    Case("qwen35moe-text", "Qwen3_5MoeForCausalLM", QWEN_35_MOE, "qwen35"),
    Case(
        "qwen35moe",
        "Qwen3_5MoeForConditionalGeneration",
        wrap("qwen3_5_moe", QWEN_35_MOE, QWEN_VISION),
        "qwen35",
        ("qwen_predictor",),
    ),
    Case(
        "gemma3-text",
        "Gemma3ForCausalLM",
        GEMMA_3 | {"sliding_window_pattern": 3, "query_pre_attn_scalar": 50, "rope_local_base_freq": 100.0},
        "gemma",
    ),
    Case(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        wrap(
            "gemma3", GEMMA_3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, SIGLIP, mm_tokens_per_image=4
        ),
        "sentencepiece",
    ),
    Case(
        "gemma3-27b",
        "Gemma3ForCausalLM",
        GEMMA_3 | {"num_hidden_layers": 62, "hidden_size": 64, "intermediate_size": 64, "query_pre_attn_scalar": 16},
        "gemma",
    ),
    Case(
        "gemma4-text", "Gemma4ForCausalLM", text("gemma4_text", **GEMMA_4_LARGE, hidden_size_per_layer_input=0), "gemma"
    ),
    Case(
        "gemma4-edge",
        "Gemma4ForConditionalGeneration",
        wrap("gemma4", GEMMA_4_EDGE, GEMMA_VISION, audio_config=GEMMA_AUDIO),
        "gemma",
        ("unused_kv",),
    ),
    Case("gemma4-moe", "Gemma4ForConditionalGeneration", wrap("gemma4", GEMMA_4_MOE, GEMMA_VISION), "gemma"),
    Case("gemma4-unified-text", "Gemma4UnifiedForCausalLM", text("gemma4_unified_text", **GEMMA_4_LARGE), "gemma"),
    Case(
        "gemma4-unified",
        "Gemma4UnifiedForConditionalGeneration",
        wrap(
            "gemma4_unified",
            text("gemma4_unified_text", **GEMMA_4_LARGE),
            {"mm_embed_dim": 32, "output_proj_dims": 32},
            audio_config={},
        ),
        "gemma",
    ),
    Case("phi3", "Phi3ForCausalLM", text("phi3"), "dbrx"),
    Case("phi3-short", "Phi3ForCausalLM", text("phi3", **long_rope(2048, 32))),
    Case(
        "phi4-mini",
        "Phi3ForCausalLM",
        text("phi3", **long_rope(32, 24), partial_rotary_factor=0.75, tie_word_embeddings=True),
        "gpt-4o",
    ),
    Case("granite", "GraniteForCausalLM", text("granite", **GRANITE, attention_bias=True, mlp_bias=True)),
    Case("granitemoe", "GraniteMoeForCausalLM", text("granitemoe", **GRANITE_MOE)),
    Case(
        "granitemoe-shared",
        "GraniteMoeSharedForCausalLM",
        text("granitemoeshared", **GRANITE_MOE, shared_intermediate_size=96),
    ),
    Case(
        "granite4",
        "GraniteMoeHybridForCausalLM",
        text("granitemoehybrid", **GRANITE, **GRANITE_4, num_local_experts=0, position_embedding_type="rope"),
        "dbrx",
    ),
    Case(
        "granite4-moe",
        "GraniteMoeHybridForCausalLM",
        text("granitemoehybrid", **GRANITE_MOE, **GRANITE_4, position_embedding_type="nope"),
        "dbrx",
    ),
    Case("gpt-oss", "GptOssForCausalLM", GPT_OSS | yarn(), "gpt-4o"),
    Case("gpt-oss-mxfp4", "GptOssForCausalLM", GPT_OSS | yarn(), "gpt-4o", ("mxfp4",)),
    Case("gpt-oss-untruncated", "GptOssForCausalLM", GPT_OSS, "gpt-4o", differs={"llama.cpp": UNTRUNCATED}),
    Case(
        "deepseek2-lite",
        "DeepseekV2ForCausalLM",
        text(
            "deepseek_v2",
            **MLA,
            **yarn(mscale=0.707, mscale_all_dim=0.707),
            q_lora_rank=None,
            first_k_dense_replace=1,
            routed_scaling_factor=2.0,
        ),
        "deepseek-llm",
    ),
    Case(
        "deepseek2",
        "DeepseekV2ForCausalLM",
        text("deepseek_v2", **MLA, q_lora_rank=96, topk_method="group_limited_greedy", n_group=4, topk_group=3),
        "deepseek-llm",
        differs=dict.fromkeys(("plimsoll", "llama.cpp"), "it ranks groups of experts by their best two"),
    ),
    Case("deepseek3", "DeepseekV3ForCausalLM", DEEPSEEK_V3, "deepseek-v3", ("predictor",)),
    Case("deepseek3-fp8", "DeepseekV3ForCausalLM", DEEPSEEK_V3, "deepseek-v3", ("fp8",)),
    Case("deepseek3-neox", "DeepseekV3ForCausalLM", DEEPSEEK_V3 | {"rope_interleave": False}, "deepseek-v3"),
    Case("glm4moe-lite", "Glm4MoeLiteForCausalLM", text("glm4_moe_lite", **MLA, q_lora_rank=96)),
    Case("glm4moe-air", "Glm4MoeForCausalLM", text("glm4_moe", **EXPERTS, attention_bias=True)),
    Case(
        "glm4moe",
        "Glm4MoeForCausalLM",
        text("glm4_moe", **EXPERTS, head_dim=32, use_qk_norm=True, routed_scaling_factor=2.5, n_group=3, topk_group=2),
        extras=("predictor",),
    ),
    Case("lfm2", "Lfm2ForCausalLM", LFM_2),
    Case("lfm2-vl", "Lfm2VlForConditionalGeneration", wrap("lfm2_vl", LFM_2, VISION, projector_hidden_size=32)),
]

# What a class needs beyond its defaults, to be a model that transformers builds and that converts.
BEYOND_DEFAULTS: dict[str, Config] = {
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "granitemoehybrid": {"layer_types": ["attention"] * 32},
    "glm4_moe": {"head_dim": 128},
    "ministral": {"head_dim": 128},
}
