//! What is launched, with no driver: also for GPUs that no software rasterizer resembles.

use plimsoll_backend_api::graph::{self, Activation, Cache, RowCount, Weight};

use super::*;
use crate::driver::Hazards;
use crate::kernels::Kernel;
use crate::layout::cache_unit_bytes;
use crate::lower::{lower, weight_bytes};

const LIMITS: Limits = Limits { tokens: 512, outputs: 1, sequences: 1, threads: 1 };

/// A layer of Llama 3 8B.
fn layer() -> Result<Graph> {
    let mut graph = Graph::new();
    let norm = |graph: &mut Graph, x| {
        let gains = Some(graph.weight(Weight::table(Encoding::F32, 4096, 1))?);
        graph.push(Op::RmsNorm { x, group: 4096, gains, epsilon: 1e-5 })
    };
    let project = |graph: &mut Graph, x: ValueId, rows| {
        let weight = graph.weight(Weight::matrix(Encoding::Q4_K, graph[x].width, rows))?;
        graph.push(Op::MatMul { x, weight, scale: 1.0, bias: None })
    };
    let rope = |graph: &mut Graph, x| {
        let (frequencies, factors, positions) = (vec![0.5; 64], None, None);
        graph.push(Op::Rope {
            x,
            head_size: 128,
            frequencies,
            halves: false,
            factors,
            magnitude: 1.0,
            positions,
        })
    };
    let g = &mut graph;
    let input = g.input(graph::Shape::floats(RowCount::Tokens, 4096))?;
    let x = norm(g, input)?;
    let (q, k, v) = (project(g, x, 4096)?, project(g, x, 1024)?, Some(project(g, x, 1024)?));
    let (q, k) = (rope(g, q)?, rope(g, k)?);
    let cache = Cache::paged(0, Encoding::F16, 8, 128);
    let (keys, values, window, sinks, ahead) = (g.cache(cache)?, Some(g.cache(cache)?), None, None, None);
    let x =
        g.push(Op::Attention { q, k, v, keys, values, value_size: 128, scale: 0.1, window, sinks, ahead })?;
    let b = project(g, x, 4096)?;
    let a = g.push(Op::Add { a: input, b, scale: 1.0 })?;
    let x = norm(g, a)?;
    let (gate, up) = (project(g, x, 14336)?, Some(project(g, x, 14336)?));
    let x = g.push(Op::Gate { gate, up, activation: Activation::Silu })?;
    let b = project(g, x, 4096)?;
    let sum = g.push(Op::Add { a, b, scale: 1.0 })?;
    g.output(sum).map(|()| graph)
}

/// The kernels of a step at the end of a context of 8192, and the barriers between them.
fn kernels(profile: &str, tokens: u32) -> Result<(Vec<Kernel>, usize)> {
    kernels_at(profile, tokens, 8192)
}

fn kernels_at(profile: &str, tokens: u32, reach: u32) -> Result<(Vec<Kernel>, usize)> {
    let (profile, graph) = (Profile::USUAL.edited(profile)?, layer()?);
    let (plan, _) = lower(&profile, &graph, &LIMITS);
    let mut handle = 0;
    let mut region = |bytes: u64| {
        handle += 1;
        Region::imagined(handle, bytes)
    };
    let ropes = graph.nodes().filter(|(_, op)| matches!(op, Op::Rope { .. }));
    let weights = graph.ops().iter().flat_map(Op::weights);
    let bound = Bound {
        items: plan.homes.iter().map(|(&item, &(_, bytes))| (item, region(bytes))).collect(),
        weights: weights.map(|id| weight_bytes(&graph, id).map(&mut region)).collect::<Result<_>>()?,
        slots: vec![None; graph.weights().len()],
        caches: graph.caches().iter().map(|cache| region(256 * cache_unit_bytes(cache).unwrap())).collect(),
        turns: ropes.map(|(value, _)| (value, region(512))).collect(),
        grids: BTreeMap::new(),
        step: region(1024),
        fault: region(16),
        plan,
    };
    bound.check(&profile)?;
    let shape = Shape { tokens, outputs: 1, spans: 1, longest: tokens, reach };
    let (mut kernels, mut hazards, mut barriers) = (Vec::new(), Hazards::default(), 0);
    for launch in bound.launches(&profile, shape)? {
        let (kernel, bindings) = launch.resolve(&profile, &bound.step)?;
        barriers += usize::from(hazards.add(&bindings));
        kernels.push(kernel);
    }
    Ok((kernels, barriers))
}

fn names(kernels: &[Kernel]) -> String {
    kernels.iter().map(|kernel| kernel.0["kernel"].to_string().replace(".wgsl", " ")).collect()
}

#[test]
fn norms_ropes_gates_and_residuals_need_no_kernel_and_independent_kernels_no_barrier() {
    for (profile, expected, expected_barriers) in [
        ("software=1", "norm matvec matvec matvec store store attention merge matvec norm matvec matvec ", 8),
        ("", "staged staged staged store store attention merge staged staged staged ", 6),
        ("matrix=16,bindings=64", "staged staged staged flash merge staged staged staged ", 5),
    ] {
        let (kernels, barriers) = kernels(profile, 1).unwrap();
        assert_eq!((names(&kernels).as_str(), barriers), (expected, expected_barriers));
    }
}

#[test]
fn products_of_one_input_narrow_it_once() {
    let start = |profile: &str| names(&kernels(profile, 512).unwrap().0[..5]);
    assert_eq!(start("dot=0"), "norm matmul matmul matmul store ");
    assert_eq!(start("dot=1"), "norm prepare matmul matmul matmul ");
    assert_eq!(start("matrix=16"), "prepare cooperative cooperative cooperative store ");
}

/// The bytes of a module's workgroup variables.
fn workgroup_bytes(code: &[u32]) -> u32 {
    use spirv::{Op, StorageClass};
    // The size of each type, and the value of each constant.
    let (mut known, mut rest, mut total) = (BTreeMap::new(), &code[5..], 0);
    while let Some(first) = rest.first() {
        let words;
        (words, rest) = rest.split_at((first >> 16) as usize);
        let of = |index: usize| known.get(&words[index]).copied().unwrap_or(0);
        known.extend(match Op::from_u32(first & 0xffff) {
            Some(Op::TypeInt | Op::TypeFloat) => Some((words[1], words[2] / 8)),
            Some(Op::TypeVector) => Some((words[1], of(2) * words[3])),
            Some(Op::TypeArray) => Some((words[1], of(2) * of(3))),
            Some(Op::TypePointer) => Some((words[1], of(3))),
            Some(Op::Constant) => Some((words[2], words[3])),
            Some(Op::Variable) if words[3] == StorageClass::Workgroup as u32 => {
                total += of(1);
                None
            }
            _ => None,
        });
    }
    total
}

#[test]
fn the_kernels_of_other_gpus_compile_and_keep_to_their_limits() {
    for (profile, sizes) in [
        ("subgroup=32,matrix=16,shared=49152,bindings=64", &[1, 512][..]),
        ("subgroup=64,matrix=16", &[20, 512]),
        ("subgroup=128,threads=128", &[1]),
        ("subgroup=1,dot=0", &[1, 4]),
    ] {
        let limits = Profile::USUAL.edited(profile).unwrap();
        for kernel in sizes.iter().flat_map(|&tokens| kernels(profile, tokens).unwrap().0) {
            let (code, name) = (kernel.spirv().unwrap(), &kernel.0["kernel"]);
            assert!(kernel.0["threads"] <= limits.threads.into(), "{name} with {profile}");
            let bytes = workgroup_bytes(&code);
            assert!(bytes <= limits.shared, "{name} takes {bytes} bytes with {profile}");
        }
    }
}

#[test]
fn the_scratch_is_the_same_for_every_device() {
    let scratch =
        |profile: &str| lower(&Profile::USUAL.edited(profile).unwrap(), &layer().unwrap(), &LIMITS).1;
    for profile in ["matrix=16", "subgroup=1,dot=0,binding=134217728,bindings=16", "software=1"] {
        assert_eq!(scratch(profile), scratch(""), "{profile}");
    }
}

#[test]
fn a_kernel_with_too_many_banks_is_refused() {
    let message = kernels("binding=1048576", 1).unwrap_err().to_string();
    assert!(
        message.contains("needs 53 bindings of up to 1048576 bytes, and the device allows 32"),
        "{message}"
    );
}

#[test]
fn only_a_software_rasterizer_has_a_longest_context() {
    kernels_at("software=0", 512, 1 << 20).and(kernels_at("software=1", 512, 1 << 16)).unwrap();
    let message = kernels_at("software=1", 512, 1 << 17).unwrap_err().to_string();
    assert!(message.starts_with("a software rasterizer cannot attend to a context this long"), "{message}");
}
