//! Times a device on a few layers of an 8B model in Q4_K, and counts their memory.

use std::time::{Duration, Instant};

use plimsoll_backend_api::host::{Device, Plugin};
use plimsoll_backend_api::{Encoding, Limits, PAGE_TOKENS, Result, Span, Step};

use crate::data;
use crate::layers::Layer;
use crate::rig::Rig;

/// Together they are several times the size of any GPU's cache.
const LAYERS: usize = 4;

/// How long each speed is measured for.
const TIME: Duration = Duration::from_millis(300);

/// What [`measure`] found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Measured {
    /// The bytes that a plan would count for the layers.
    pub planned: u64,
    /// How far the driver's free memory fell as they were loaded and run.
    pub counted: u64,
    /// The bytes of weights that generation reads in a second.
    pub generation_bytes: f64,
    /// The floating-point operations of prefill's matmuls in a second.
    pub prefill_flops: f64,
}

/// Measures a device that `plugin` opened with `profile` and one thread. It takes about 700 MiB there, or little if it is `small`.
pub fn measure(plugin: &Plugin, profile: &str, device: &mut Device, small: bool) -> Result<Measured> {
    let [width, hidden, tokens] = if small { [512, 512, 64] } else { [4096, 14_336, 512] };
    let graph =
        Layer { encoding: Encoding::Q4_K, cache: Encoding::F16, width, head_size: 128, hidden, experts: 0 }
            .graph()?;
    let limits = Limits { tokens, outputs: 1, sequences: 1, threads: 1 };
    let lowered = plugin.lower(profile, &graph, &limits)?;
    let mut rng = fastrand::Rng::with_seed(1);
    let weights = data::weights(&graph, &mut rng)?;
    let input =
        Vec::from_iter(graph.inputs().flat_map(|id| data::input(&graph, id, tokens as usize, &mut rng)));
    let pages = Vec::from_iter(0..tokens / PAGE_TOKENS);

    let free = device.memory()?.free;
    let mut rigs = Vec::new();
    for _ in 0..LAYERS {
        let rig = Rig::new(device, &graph, &lowered, &limits, &weights, pages.len() as u32)?;
        device.write(rig.bindings.inputs[0], bytemuck::cast_slice(&input))?;
        rigs.push(rig);
    }
    let programs = Vec::from_iter(rigs.iter().map(|rig| rig.program));
    let mut layers_a_second = |len: u32| -> Result<f64> {
        let ids = vec![0; len as usize];
        let spans = [Span { sequence: 0, position: 0, len }];
        let step = Step { tokens: &ids, spans: &spans, outputs: &[], pages: &pages[..spans[0].table_len()] };
        let mut run = || device.submit(&programs, &step).and_then(|()| device.wait());
        // The first step compiles and records.
        run()?;
        let start = Instant::now();
        let mut steps = 0;
        while start.elapsed() < TIME {
            run()?;
            steps += 1;
        }
        Ok((steps * LAYERS) as f64 / start.elapsed().as_secs_f64())
    };
    let matrices = || graph.weights().iter().filter(|weight| weight.multiplied);
    let bytes: f64 = matrices().map(|weight| weight.row_bytes() as f64 * f64::from(weight.rows)).sum();
    let values: f64 = matrices().map(|weight| f64::from(weight.columns) * f64::from(weight.rows)).sum();
    let measured = Measured {
        prefill_flops: layers_a_second(tokens)? * 2.0 * values * f64::from(tokens),
        generation_bytes: layers_a_second(1)? * bytes,
        planned: rigs.iter().map(|rig| rig.bytes).sum(),
        counted: free.saturating_sub(device.memory()?.free),
    };
    rigs.iter().try_for_each(|rig| device.free(rig.buffer)).map(|()| measured)
}
