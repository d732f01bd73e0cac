//! Mends what naga writes.

use std::collections::HashSet;

use spirv::{Decoration, Op};

const HEADER_WORDS: usize = 5;

/// naga gives every array and structure an explicit layout, which Vulkan forbids outside buffers and arguments. In
/// these kernels, those are made only of blocks and their members.
pub(super) fn without_private_layouts(code: &[u32]) -> Vec<u32> {
    let (header, mut rest) = code.split_at(HEADER_WORDS);
    let mut instructions = Vec::new();
    while let Some(first) = rest.first() {
        let instruction;
        (instruction, rest) = rest.split_at((first >> 16).max(1) as usize);
        instructions.push((Op::from_u32(first & 0xffff), instruction));
    }
    let mut shared = HashSet::new();
    for &(op, words) in &instructions {
        match op {
            Some(Op::Decorate) if words[2] == Decoration::Block as u32 => shared.extend([words[1]]),
            Some(Op::TypeStruct) if shared.contains(&words[1]) => shared.extend(&words[2..]),
            _ => {}
        }
    }
    let kept = instructions.iter().filter(|&&(op, words)| match op {
        Some(Op::Decorate) if words[2] == Decoration::ArrayStride as u32 => shared.contains(&words[1]),
        Some(Op::MemberDecorate) => shared.contains(&words[1]),
        _ => true,
    });
    header.iter().chain(kept.flat_map(|(_, words)| *words)).copied().collect()
}
