//! For tests alone: edits to a kernel's text that make a software rasterizer stand in for a GPU, or a faulty one.

use crate::profile::Profile;

/// The bits of a profile's `fault`, each with the text that it replaces and what it puts there.
const FAULTS: [(u32, &str, &str); 5] = [
    (1, "coopStoreT(", "coopStoreT(1.5 * "),
    (2, "dot4I8Packed(", "2 * dot4I8Packed("),
    (4, "subgroupShuffleXor(", "subgroupShuffleXor(2 * "),
    // No profile escapes this one.
    (8, "bitcast<u32>(value)", "bitcast<u32>(value + 1.0)"),
    // What uses subgroups does not compile.
    (16, "subgroupShuffleXor(", "unknownFunction("),
];

/// The calls that `emulated_matrices.wgsl` stands in for.
const MATRIX_CALLS: [(&str, &str); 6] = [
    ("coopLoadT<Left>(", "load_left("),
    ("coopLoadT<Right>(", "Factor(true, "),
    ("coopLoad<Right>(", "Factor(false, "),
    ("coopLoadT<Sums>(", "load_sums("),
    ("coopStoreT(", "store_sums("),
    ("coopMultiplyAdd(", "multiply_add("),
];

pub(crate) fn native(profile: Profile) -> Profile {
    let sound = Profile { emulated: 0, fault: 0, ..profile };
    if profile.emulated == 0 {
        return sound;
    }
    // lavapipe gives a kernel all the workgroup memory that it declares, whatever its limit says.
    let shared = Profile::PORTABLE.shared;
    Profile { subgroup: profile.subgroup.min(profile.emulated), matrix: 0, matrix_rows: 0, shared, ..sound }
}

pub(super) fn altered(mut source: String, profile: &Profile) -> String {
    for (_, sound, faulty) in FAULTS.iter().filter(|(bit, ..)| profile.fault & bit != 0) {
        source = source.replace(sound, faulty);
    }
    if profile.emulated > 0 && profile.subgroup > 1 { emulated(source, profile) } else { source }
}

fn emulated(mut source: String, profile: &Profile) -> String {
    let Profile { subgroup, matrix: side, .. } = *profile;
    let native = profile.native().subgroup;
    let numbering = format!("subgroup * {native}u + lane;\n    own_thread = thread;");
    source = source.replace(&format!("subgroup * {subgroup}u + lane;"), &numbering);
    for distance in (native.ilog2()..subgroup.ilog2()).map(|bit| 1 << bit) {
        let arguments = format!("result, {distance}u)");
        source =
            source.replace(&format!("subgroupShuffleXor({arguments}"), &format!("exchanged({arguments}"));
    }
    source += &format!("\nconst SUBGROUP = {subgroup}u;\n{}", include_str!("emulated_subgroups.wgsl"));
    if !source.contains("coop_mat") {
        return source;
    }
    for (role, stand_in) in [("A", "mat4x4f"), ("B", "Factor"), ("C", "mat2x4f")] {
        source = source.replace(&format!("coop_mat{side}x{side}<f32, {role}>"), stand_in);
    }
    for (call, stand_in) in MATRIX_CALLS {
        source = source.replace(call, stand_in);
    }
    // The stand-ins take an index in place of a pointer.
    let mut pieces = source.split("&held[");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |text, piece| text + &piece.replacen(']', "", 1))
        + include_str!("emulated_matrices.wgsl")
}
