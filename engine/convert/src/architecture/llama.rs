//! Llama and Mistral, and Mixtral, which GGUF treats as a Llama with experts.

use super::Decoder;
use crate::Error;
use crate::recipe::Values;

pub fn dense(model: &mut Decoder) -> Result<(), Error> {
    let (width, inner) = (model.width, model.feed_forward);
    let bias = model.config.get("mlp_bias")?.unwrap_or(false);
    for layer in 0..model.layers {
        model.attention(layer)?;
        model.linear(layer, "mlp.gate_proj", "ffn_gate", [inner, width], bias)?;
        model.linear(layer, "mlp.up_proj", "ffn_up", [inner, width], bias)?;
        model.linear(layer, "mlp.down_proj", "ffn_down", [width, inner], bias)?;
    }
    Ok(())
}

/// The checkpoint has three matrices for each expert. GGUF stacks each of the three.
pub fn mixtral(model: &mut Decoder) -> Result<(), Error> {
    let (width, inner, experts) = (model.width, model.feed_forward, model.experts()?);
    for layer in 0..model.layers {
        model.attention(layer)?;
        model.rename(layer, "block_sparse_moe.gate.weight", "ffn_gate_inp.weight", &[experts, width])?;
        for (from, to, rows, row) in
            [("w1", "gate", inner, width), ("w3", "up", inner, width), ("w2", "down", width, inner)]
        {
            let take =
                |n| model.take(layer, &format!("block_sparse_moe.experts.{n}.{from}.weight"), &[rows, row]);
            let stack = Values::Joined((0..experts).map(take).collect::<Result<_, _>>()?);
            model.put(layer, &format!("ffn_{to}_exps.weight"), &[experts, rows, row], stack);
        }
    }
    Ok(())
}
