//! Granite's mixture of experts: a Llama with four constant multipliers and fused expert matrices.

use super::Decoder;
use crate::Error;
use crate::recipe::Values;

pub fn moe(model: &mut Decoder) -> Result<(), Error> {
    for (from, to) in [
        ("attention_multiplier", "attention.scale"),
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("logits_scaling", "logit_scale"),
    ] {
        model.set(to, model.config.positive(from, Some(1.0))?);
    }
    let (width, inner, experts) = (model.width, model.feed_forward, model.experts()?);
    for layer in 0..model.layers {
        model.attention(layer)?;
        model.rename(
            layer,
            "block_sparse_moe.router.layer.weight",
            "ffn_gate_inp.weight",
            &[experts, width],
        )?;
        // Each expert has its gate's rows, then those of its up projection.
        let fused =
            model.take(layer, "block_sparse_moe.input_linear.weight", &[experts, 2 * inner, width])?;
        for (half, to) in [(0, "ffn_gate_exps.weight"), (1, "ffn_up_exps.weight")] {
            let halves = (0..experts).map(|n| fused.part((2 * n + half) * inner * width, inner * width));
            model.put(layer, to, &[experts, inner, width], Values::Joined(halves.collect()));
        }
        let down = [experts, width, inner];
        model.rename(layer, "block_sparse_moe.output_linear.weight", "ffn_down_exps.weight", &down)?;
    }
    Ok(())
}
