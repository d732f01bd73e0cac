//! DeepSeek V4 and V4.1.

use plimsoll_gguf::Encoding;

use super::Header;
use super::family::{Family, variants};
use super::streams::{INDEXER, MHC};
use crate::{Shape, Spec};

pub(super) const FAMILY: Family =
    Family { architectures: &["deepseek4", "deepseek41"], models, keys, ends, block, shapes: SHAPES };

const ENTRY_SOURCES: &str = "attention.kv_source_layers";
const SELECTORS: &str = "attention.indexer.source_layers";

/// llama.cpp ties neither.
fn models() -> Vec<(String, Spec)> {
    let all = [
        variants("deepseek4", Spec::mixtral()),
        variants("deepseek41", Spec { blocks: 6, ..Spec::mixtral() }),
    ];
    all.concat().into_iter().map(|(name, spec)| (name, Spec { tied: false, ..spec })).collect()
}

/// With extras, RoPE is scaled. V4 then states an MTP block that it lacks, and V4.1 has candidate blocks.
fn keys(h: &mut Header<'_>) {
    let Spec { width, hidden, blocks, extras, .. } = *h.spec;
    let is_v41 = h.is("deepseek41");
    let ratios: &[u32] = if is_v41 { &[0, 2, 2, 1] } else { &[0, 4, 128, 4] };
    h.key(
        "attention.compress_ratios",
        Vec::from_iter((0..blocks as usize).map(|block| ratios[block.min(3)])),
    );
    h.keys(
        "attention.head_count_kv=1 attention.key_length=96 attention.value_length=96 rope.dimension_count=16",
    );
    h.keys("attention.compress_rope_freq_base=4000.0 attention.q_lora_rank=96 attention.sliding_window=12");
    h.keys("attention.output_group_count=2 attention.output_lora_rank=32 attention.indexer.top_k=8");
    h.keys("expert_shared_count=1 expert_gating_func=4 expert_weights_norm=true expert_weights_scale=1.5");
    h.key("swiglu_clamp_exp", vec![1.5f32; blocks as usize]).key("expert_feed_forward_length", hidden);
    h.key("hash_layer_count", u32::from(!is_v41)).keys(INDEXER).keys(MHC);
    if extras {
        h.keys("rope.scaling.type=yarn rope.scaling.factor=8.0 rope.scaling.original_context_length=256");
    }
    if is_v41 {
        for (key, all) in [(ENTRY_SOURCES, &[1u32, 3][..]), (SELECTORS, &[1, 3, 4]), ("ple.layers", &[0, 2])]
        {
            h.key(key, Vec::from_iter(all.iter().copied().filter(|&block| block < blocks)));
        }
        h.keys("ple.ngram_size=3 ple.heads_per_ngram=2 ple.head_vocab_sizes=52 engram.pad_token_id=2");
        h.key("embedding_length_per_layer_input", width / 4);
    }
    if extras && is_v41 && blocks > 3 {
        h.keys("attention.indexer.candidate_block_size=4 attention.indexer.candidate_top_k_blocks=5");
        h.key("attention.indexer.candidate_source_layer", 3i32);
    } else if extras && !is_v41 && blocks > 1 {
        h.keys("nextn_predict_layers=1");
    }
}

fn ends(h: &mut Header<'_>) {
    let table = [h.spec.width, h.vocabulary];
    h.weights(&[("token_embd", &table), ("output_norm", &table[..1]), ("output", &table)]);
    if h.is("deepseek4") {
        return h.mhc("output_hc", false);
    }
    h.key("engram.token_map", Vec::from_iter((0..table[1] as i32).map(|token| token / 2 + 5)));
    if let source @ 1.. = h.size("attention.indexer.candidate_source_layer") {
        h.key("attention.indexer.candidate_source_layer", source as i32);
    }
    h.ngram_table();
}

fn block(h: &mut Header<'_>) {
    let Spec { width, heads, .. } = *h.spec;
    let [head, rank, groups, output_rank, ratio] =
        ["key_length", "q_lora_rank", "output_group_count", "output_lora_rank", "compress_ratios"]
            .map(|key| h.size(&format!("attention.{key}")));
    let [makes_entries, selects, has_ngrams] =
        [ENTRY_SOURCES, SELECTORS, "ple.layers"].map(|key| h.list(key).contains(&h.block));
    let [index_heads, size] = h.indexer();
    ["hc_attn", "hc_ffn"].into_iter().for_each(|stem| h.mhc(stem, true));
    h.norms(&["attn_norm", "ffn_norm"]);
    h.weights(&[
        ("attn_q_a", &[width, rank]),
        ("attn_q_a_norm", &[rank]),
        ("attn_q_b", &[rank, heads * head]),
    ]);
    h.weights(&[("attn_kv", &[width, head]), ("attn_kv_a_norm", &[head]), ("attn_sinks", &[heads])]);
    h.weight("attn_output_a", &[heads * head / groups, output_rank * groups], false);
    h.weight("attn_output_b", &[output_rank * groups, width], false);
    if makes_entries || ratio >= 4 {
        compressor(h, "attn_compressor", head, ratio);
    }
    if makes_entries {
        h.weights(&[("indexer.attn_k", &[head, size]), ("indexer.k_norm", &[size])]);
    } else if ratio == 4 {
        compressor(h, "indexer_compressor", size, ratio);
    }
    if selects || ratio == 4 {
        h.weights(&[
            ("indexer.attn_q_b", &[rank, index_heads * size]),
            ("indexer.proj", &[width, index_heads]),
        ]);
    }
    if has_ngrams {
        let all = h.streams_width();
        h.weights(&[("engram_kv", &[h.ngram_width(), all + width]), ("engram_gate", &[width, all / width])]);
    }
    let is_hashed = h.block < h.size("hash_layer_count");
    h.moe_with_shared(!is_hashed);
    if is_hashed {
        h.fixed("ffn_gate_tid2eid.weight", &[h.size("expert_used_count"), h.vocabulary], Encoding::I32);
    }
}

fn compressor(h: &mut Header<'_>, stem: &str, size: u32, ratio: u32) {
    let shape = [h.spec.width, if ratio == 4 { 2 * size } else { size }];
    h.weights(&[(&format!("{stem}_kv"), &shape), (&format!("{stem}_norm"), &[size])]);
    if ratio > 1 {
        h.weight(&format!("{stem}_gate"), &shape, false);
    }
    if ratio > 2 {
        h.weight(&format!("{stem}_ape"), &[shape[1], ratio], false);
    }
}

const SHAPES: &[Shape] = &[
    Shape {
        name: "deepseek-v4-flash",
        architecture: "deepseek4",
        vocabulary: 129_280,
        tied: false,
        keys: "block_count=43 nextn_predict_layers=1 context_length=1048576 embedding_length=4096 embedding_length_out=16384 \
            attention.head_count=64 attention.head_count_kv=1 attention.key_length=512 attention.value_length=512 \
            attention.q_lora_rank=1024 attention.output_group_count=8 attention.output_lora_rank=1024 \
            attention.sliding_window=128 attention.layer_norm_rms_epsilon=1e-6 \
            attention.compress_ratios=[0*2,4,128,4,128,4,128,4,128,4,128,4,128,4,128,4,128,4,128,4,128,4,128,4,128,\
            4,128,4,128,4,128,4,128,4,128,4,128,4,128,4,128,4,0] \
            rope.freq_base=1e4 rope.dimension_count=64 attention.compress_rope_freq_base=1.6e5 rope.scaling.type=yarn \
            rope.scaling.factor=16.0 rope.scaling.original_context_length=65536 \
            expert_count=256 expert_used_count=6 expert_feed_forward_length=2048 expert_shared_count=1 \
            expert_gating_func=4 expert_weights_norm=true expert_weights_scale=1.5 swiglu_clamp_exp=10.0 hash_layer_count=3 \
            attention.indexer.head_count=64 attention.indexer.key_length=128 attention.indexer.top_k=512 \
            hyper_connection.count=4 hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=1e-6",
        cut: "block_count=3 attention.compress_ratios=[0,4,128] hash_layer_count=1 expert_count=12",
    },
    Shape {
        name: "deepseek-v4.1-flash",
        architecture: "deepseek41",
        vocabulary: 129_280,
        tied: false,
        keys: "block_count=40 context_length=1048576 embedding_length=5120 \
            attention.head_count=64 attention.head_count_kv=1 attention.key_length=512 attention.value_length=512 \
            attention.q_lora_rank=1280 attention.output_group_count=8 attention.output_lora_rank=1024 \
            attention.sliding_window=128 attention.layer_norm_rms_epsilon=1e-20 attention.compress_ratios=[0*2,2*18,1*20] \
            rope.freq_base=1e4 rope.dimension_count=64 attention.compress_rope_freq_base=1.6e5 rope.scaling.type=yarn \
            rope.scaling.factor=16.0 rope.scaling.original_context_length=65536 \
            expert_count=384 expert_used_count=6 expert_feed_forward_length=2304 expert_shared_count=1 \
            expert_gating_func=4 expert_weights_norm=true expert_weights_scale=1.5 swiglu_clamp_exp=10.0 hash_layer_count=0 \
            attention.indexer.head_count=32 attention.indexer.key_length=128 attention.indexer.top_k=512 \
            attention.kv_source_layers=[2,8,14,20] attention.indexer.source_layers=[2,8,14,20,24,28,32,36] \
            attention.indexer.candidate_source_layer=20 attention.indexer.candidate_top_k_blocks=2048 \
            attention.indexer.candidate_block_size=8 \
            hyper_connection.count=4 hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=1e-6 \
            ple.layers=[1,14] ple.ngram_size=4 ple.heads_per_ngram=8 ple.head_vocab_sizes=16000000 \
            embedding_length_per_layer_input=256 engram.pad_token_id=2",
        cut: "block_count=3 attention.compress_ratios=[2,1*2] attention.kv_source_layers=[0,1] \
            attention.indexer.source_layers=[0,1] attention.indexer.candidate_source_layer=1 expert_count=8 \
            ple.layers=[1] ple.head_vocab_sizes=20000",
    },
];
