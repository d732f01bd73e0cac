//! GLM-4.5: leading dense layers, then experts routed by sigmoid beside a shared one.

use crate::Result;
use crate::params::Params;

pub(super) fn tune(params: &mut Params<'_>) -> Result<()> {
    params.ffn_norm = "post_attention_norm";
    params.sigmoid_routing = true;
    params.normalized_routing = false;
    Ok(())
}
