//! DeepSeek V2 and V3: MLA, and experts beside a shared one.

use plimsoll_backend_api::graph::ValueId;

use super::{Architecture, DECODER};
use crate::blocks::{attention_sublayer, ffn_sublayer, mla};
use crate::builder::Builder;
use crate::params::{MOST_HEADS, Params};
use crate::rope::scale;
use crate::{Result, unread};

pub(super) const DEEPSEEK2: Architecture = Architecture { configure, block, is_spare, ..DECODER };

/// GLM-4.7-Flash routes by sigmoid, and its first files did not say so.
const GLM_VOCABULARY: u32 = 154_880;

pub(super) fn configure(params: &mut Params<'_>) -> Result<()> {
    let keys = params.keys;
    params.key_size = keys.get("attention.key_length_mla", Some(params.key_size), 2..=MOST_HEADS)?;
    params.value_size = keys.get("attention.value_length_mla", Some(params.value_size), 1..=MOST_HEADS)?;
    params.rope_neox = false;
    params.takes_images = false;
    params.attention_scale = 1.0 / (params.key_size as f32).sqrt();
    // YaRN's gain goes on all of each score here, and not on the rotary dimensions alone.
    if let Some(rope) = &mut params.rope {
        let stated = keys.factor("rope.scaling.yarn_log_multiplier")?;
        if stated.is_some() {
            rope.magnitude = keys.factor("rope.scaling.attn_factor")?.unwrap_or(1.0);
        }
        let gain = 1.0 + stated.unwrap_or(0.0) * scale(keys)?.ln();
        params.attention_scale *= (rope.magnitude * gain).powi(2);
    }
    params.sigmoid_routing = params.vocabulary == GLM_VOCABULARY;
    params.normalized_routing = false;
    Ok(())
}

pub(super) fn is_spare(params: &Params<'_>, name: &str) -> bool {
    match unread::in_block(name) {
        // Some files have the up-projections both as one matrix and as two, and the keys say which are used.
        Some((_, "attn_kv_b" | "attn_k_b" | "attn_v_b")) => true,
        // MLA applies no RoPE factors, so a file that has them would give wrong results.
        _ => !unread::is_rope_factors(name) && unread::is_spare(params, name),
    }
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, |b, x| mla(b, x, |_, _| Ok(None)))?;
    ffn_sublayer(b, x)
}
