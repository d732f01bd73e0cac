//! gpt-oss: windowed and full layers in turn, attention sinks, and experts with biases and a clamped gate.

use plimsoll_backend_api::graph::Activation;

use crate::Result;
use crate::params::Params;
use crate::rope::Rope;

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    params.ffn_norm = "post_attention_norm";
    params.activation = Activation::ClampedSilu;
    let base = params.keys.factor("rope.freq_base_swa")?;
    params.read_window(2, None, Some(Rope::read(params.keys, params.key_size, base)?))
}
