//! Qwen 3.5's MTP block, which older files keep under its names in the checkpoint.

use crate::amend::{Editor, respelled};

const NAMES: [(&str, &str); 7] = [
    ("fc", "nextn.eh_proj"),
    ("pre_fc_norm_embedding", "nextn.enorm"),
    ("pre_fc_norm_hidden", "nextn.hnorm"),
    ("norm", "nextn.shared_head_norm"),
    ("shared_head.norm", "nextn.shared_head_norm"),
    ("shared_head.head", "nextn.shared_head_head"),
    ("embed_tokens", "nextn.embed_tokens"),
];

/// Makes it the block after the last.
pub(super) fn respell(file: &mut Editor<'_>) {
    if !file.has_tensor_with("mtp.layers.0.") || file.get(".nextn_predict_layers").unwrap_or(0u32) > 0 {
        return;
    }
    let Some(blocks) = file.get::<u32>(".block_count") else { return };
    file.file.rename_tensors(|name| {
        let rest = name.strip_prefix("mtp.")?;
        let usual = match rest.strip_prefix("layers.0.") {
            Some(own) => expert(own).unwrap_or_else(|| own.into()),
            None => respelled(rest, &NAMES)?,
        };
        Some(format!("blk.{blocks}.{usual}"))
    });
    for matrix in ["gate", "up", "down"] {
        file.file.stack_experts(&format!("blk.{blocks}.ffn_{matrix}"));
    }
    file.set(".block_count", blocks.saturating_add(1));
    file.set(".nextn_predict_layers", 1u32);
    // The converter added 1 to the gains of every other block's norms.
    file.set(".nextn_zero_centered_norms", true);
}

/// GGUF's name for one expert's own tensor: `ffn_up.3.weight` for `mlp.experts.3.up_proj.weight`.
fn expert(name: &str) -> Option<String> {
    let (number, rest) = name.strip_prefix("mlp.experts.")?.split_once('.')?;
    let (matrix, suffix) = rest.split_once("_proj.")?;
    Some(format!("ffn_{matrix}.{number}.{suffix}"))
}
