//! Gemma 2: alternating SWA and full attention layers, with soft caps on the scores and on the logits. Its norms and
//! its FFN are those that Gemma 3 kept.

use plimsoll_backend_api::graph::ValueId;

use super::gemma3::{configure_scales, normed_ffn};
use super::{Architecture, DECODER};
use crate::Result;
use crate::blocks::{Gqa, attention_sublayer, residual, rms_norm};
use crate::builder::Builder;
use crate::params::Params;
use crate::rope::Rope;

pub(super) const GEMMA2: Architecture = Architecture { configure, block, ..DECODER };

const BLOCKS_OF_27B: u32 = 46;
// What every size has, and the first files do not state.
const WINDOW: u32 = 4096;
const SCORE_CAP: f32 = 50.0;
const LOGIT_CAP: f32 = 30.0;

fn configure(params: &mut Params<'_>) -> Result<()> {
    configure_scales(params, BLOCKS_OF_27B)?;
    params.usual_logit_cap = Some(LOGIT_CAP);
    params.usual_window = WINDOW;
    let base = params.keys.factor("rope.freq_base_swa")?;
    params.read_swa(2, None, Some(Rope::read(params.keys, params.key_size, base)?))
}

fn block(b: &mut Builder<'_>, x: ValueId) -> Result<ValueId> {
    let x = attention_sublayer(b, x, |b, x| {
        let cap = b.params.keys.get("attn_logit_softcapping", Some(SCORE_CAP), 0.0..=1e12)?;
        let mut gqa = Gqa::read(b)?;
        gqa.cap = (cap > 0.0).then_some(cap);
        let change = gqa.attention(b, x)?;
        rms_norm(b, change, "post_attention_norm")
    })?;
    let change = normed_ffn(b, x)?;
    residual(b, x, change)
}
