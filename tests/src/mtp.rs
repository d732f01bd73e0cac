//! Seeded models with an MTP block.

use plimsoll_gguf::{Encoding, TensorSpec};

use crate::{Contents, Spec};

/// Three blocks and an MTP block, which has its `own` embedding, norm and LM head or else the model's.
pub fn with_mtp((architecture, experts): (&'static str, u32), own: bool) -> Contents {
    // With its extras, GLM 5's last block would have no indexer.
    let is_glm5 = ["glm-dsa", "glm5-next"].contains(&architecture);
    let spec = Spec { architecture, experts, extras: !is_glm5, tied: !own && !is_glm5, ..Spec::llama() };
    let mut contents = spec.contents_with("nextn_predict_layers=1");
    contents
        .tensors
        .retain(|tensor| !["blk.3.hc_", "blk.3.nextn."].iter().any(|own| tensor.name().starts_with(own)));
    if is_glm5 {
        // Past the top-k, llama.cpp's MTP blocks and these do not read the same positions.
        contents.metadata.set(format!("{architecture}.attention.indexer.top_k"), 128u32);
    }
    let shapes: [(&str, &[u64]); 6] = [
        ("eh_proj", &[256, 128]),
        ("enorm", &[128]),
        ("hnorm", &[128]),
        ("shared_head_norm", &[128]),
        ("embed_tokens", &[128, 267]),
        ("shared_head_head", &[128, 267]),
    ];
    let tensor = |&(stem, shape): &(&str, &[u64])| {
        TensorSpec::new(format!("blk.3.nextn.{stem}.weight"), shape, Encoding::F32).unwrap()
    };
    contents.tensors.extend(shapes[..if own { 6 } else { 3 }].iter().map(tensor));
    contents
}
