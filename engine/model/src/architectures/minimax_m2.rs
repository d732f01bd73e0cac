//! MiniMax-M2: MoE layers with a sigmoid router, and QK norms that span all heads.

use plimsoll_backend_api::graph::ValueId;

use super::{Architecture, DECODER};
use crate::Result;
use crate::blocks::{Gqa, attention_sublayer, ffn_sublayer, rms_norm_groups};
use crate::builder::Builder;
use crate::matrix::Matrix;
use crate::params::Params;

pub(super) const MINIMAX_M2: Architecture = Architecture { configure, block, ..DECODER };

fn configure(params: &mut Params<'_>) -> Result<()> {
    params.sigmoid_routing = true;
    Ok(())
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, attention)?;
    ffn_sublayer(b, x)
}

/// The norms need every head, so tensor parallelism splits the queries and keys only after them.
fn attention(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let gqa = Gqa::read(b)?;
    let [to_q, to_k, to_v] = gqa.qkv_weights(b, gqa.key_size)?;
    let mut normed = |weights: Matrix, norm: &str| {
        let width = weights.height();
        let heads = b.project(x, weights, None)?;
        rms_norm_groups(b, heads, norm, width)
    };
    let q = normed(to_q, "attn_q_norm")?;
    let k = normed(to_k, "attn_k_norm")?;
    gqa.each_shard(b, |b, shard| {
        let v = shard.project(b, x, &to_v)?;
        let q = shard.own_heads(b, q).and_then(|q| shard.rope(b, q))?;
        let k = shard.own_heads(b, k).and_then(|k| shard.rope(b, k))?;
        shard.attend(b, [q, k, v])
    })
}
