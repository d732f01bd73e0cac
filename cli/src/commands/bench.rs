//! `plimsoll bench`: tokens per second, alone or in turns with a peer.

use std::hint::black_box;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Barrier;
use std::time::Instant;

use clap::{Args, value_parser};
use plimsoll_engine::{Engine, Host};
use plimsoll_placement::Bytes;
use serde::Serialize;
use serde_json::json;

use super::peer::Peer;
use super::{load, make_room};
use crate::args::{ModelArg, PlacementArgs};
use crate::{Result, Status, output};

/// The size of the buffer whose reading is timed. A smaller one would measure the processor's caches.
const BANDWIDTH_BYTES: RangeInclusive<Bytes> = Bytes::mib(128)..=Bytes::mib(1024);

#[derive(Args)]
pub(super) struct Bench {
    #[command(flatten)]
    model: ModelArg,
    /// Tokens in the prompt; 0 skips it
    #[arg(short, long = "n-prompt", value_name = "N", default_value_t = 512)]
    prompt: u32,
    /// Tokens to generate; 0 skips it
    #[arg(short = 'n', long = "n-gen", value_name = "N", default_value_t = 128)]
    generate: u32,
    /// Tokens that are already in the context
    #[arg(short, long, value_name = "D", default_value_t = 0)]
    depth: u32,
    /// Rounds, of which the median counts
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    repetitions: u32,
    /// A llama-bench to run between rounds, and to compare with
    #[arg(long, value_name = "LLAMA_BENCH")]
    peer: Option<PathBuf>,
    #[command(flatten)]
    placement: PlacementArgs,
}

/// The work of one round.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) prompt: u32,
    pub(super) generate: u32,
    pub(super) depth: u32,
}

/// Tokens per second; `None` for a part that was skipped.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Speeds {
    pub(super) prompt_tps: Option<f64>,
    pub(super) generate_tps: Option<f64>,
}

impl Speeds {
    /// Each part's speeds in `all`, combined.
    fn combine(all: &[Self], combine: fn(&mut [f64]) -> f64) -> Self {
        let part = |part: fn(&Self) -> Option<f64>| {
            let mut speeds: Vec<f64> = all.iter().filter_map(part).collect();
            (!speeds.is_empty()).then(|| combine(&mut speeds))
        };
        Self {
            prompt_tps: part(|speeds| speeds.prompt_tps),
            generate_tps: part(|speeds| speeds.generate_tps),
        }
    }

    fn row(self, label: &str, decimals: usize) -> Vec<String> {
        let cell = |speed: Option<f64>| speed.map_or("-".into(), |speed| format!("{speed:.decimals$}"));
        vec![label.into(), cell(self.prompt_tps), cell(self.generate_tps)]
    }
}

fn median(speeds: &mut [f64]) -> f64 {
    speeds.sort_by(f64::total_cmp);
    speeds[(speeds.len() - 1) / 2].midpoint(speeds[speeds.len() / 2])
}

impl Bench {
    pub(super) fn run(self, json: bool) -> Result {
        let work = Work { prompt: self.prompt, generate: self.generate, depth: self.depth };
        let longest = work.prompt.max(work.generate) as usize;
        if longest == 0 {
            return Err(Status::Usage.because("-p and -n are both 0, so there is nothing to measure"));
        }
        let (host, mut settings) = (Host::discover(), self.placement.settings()?);
        let peer = self.peer.as_deref().map(Peer::new).transpose()?;
        let model = self.model.find()?;
        let header = model.header()?;
        make_room(&mut settings, &header, "a round", work.depth as usize + longest, Some(0))?;
        let mut engine = load(&host, &model, &header, &settings)?;
        let (plan, file) = (engine.plan().clone(), model.fetch()?);

        let mut rng = fastrand::Rng::with_seed(0);
        let tokens: Vec<u32> =
            (0..work.depth as usize + longest).map(|_| rng.u32(..engine.vocabulary())).collect();
        // This also touches every page that the rounds will.
        engine.feed(0, &tokens)?;
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..self.repetitions {
            ours.push(round(&mut engine, work, &tokens)?);
            theirs.extend(peer.as_ref().map(|peer| peer.round(&file, work, &plan)).transpose()?);
        }
        drop(engine);
        let bandwidth = measure_bandwidth(&host, &plan)?;

        let speeds = Speeds::combine(&ours, median);
        // The peer's figure is the better of its settings' medians.
        let medians = |setting: usize| {
            Speeds::combine(&theirs.iter().map(|round| round[setting]).collect::<Vec<_>>(), median)
        };
        let medians: Vec<Speeds> = (0..theirs.first().map_or(0, Vec::len)).map(medians).collect();
        let best = Speeds::combine(&medians, |speeds| speeds.iter().copied().fold(0.0, f64::max));
        let ratio = |ours: Option<f64>, theirs: Option<f64>| Some(ours? / theirs?);
        let ratios = Speeds {
            prompt_tps: ratio(speeds.prompt_tps, best.prompt_tps),
            generate_tps: ratio(speeds.generate_tps, best.generate_tps),
        };
        if json {
            return output::json(&json!({
                "prompt_tps": speeds.prompt_tps,
                "generate_tps": speeds.generate_tps,
                "rounds": ours,
                "peer": peer.map(|_| best),
                "prompt_ratio": ratios.prompt_tps,
                "generate_ratio": ratios.generate_tps,
                "read_bandwidth": bandwidth,
                "plan": plan,
            }));
        }
        let mut rows =
            vec![["tokens/s", "prompt", "generation"].map(String::from).to_vec(), speeds.row("plimsoll", 1)];
        rows.extend(peer.map(|_| [best.row("peer", 1), ratios.row("ratio", 2)]).into_iter().flatten());
        let read = bandwidth
            .map(|bytes| format!("{} threads read memory at {:.1} GB/s", plan.threads, bytes.0 as f64 / 1e9));
        output::lines(output::table(&rows, &[1, 2]).into_iter().chain(read))
    }
}

/// Each part starts from the depth, as in llama-bench. Logits are read, and nothing is sampled.
fn round(engine: &mut Engine, work: Work, tokens: &[u32]) -> Result<Speeds> {
    let mut timed = |count: u32, at_once: u32| -> Result<Option<f64>> {
        let kept = engine.truncate(0, work.depth)?;
        if kept < work.depth {
            engine.feed(0, &tokens[kept as usize..work.depth as usize])?;
        }
        let started = Instant::now();
        for tokens in tokens[work.depth as usize..][..count as usize].chunks(at_once.max(1) as usize) {
            engine.feed(0, tokens)?;
        }
        Ok((count > 0).then(|| f64::from(count) / started.elapsed().as_secs_f64()))
    };
    Ok(Speeds { prompt_tps: timed(work.prompt, work.prompt)?, generate_tps: timed(work.generate, 1)? })
}

/// Measures how fast the plan's threads read memory, and keeps it for the planner. The buffer is no larger
/// than the plan that was just unloaded, so a small model skips this.
fn measure_bandwidth(host: &Host, plan: &plimsoll_engine::Plan) -> Result<Option<Bytes>> {
    const PASSES: u32 = 4;
    const STREAMS: usize = 4;
    let (bytes, mut words) = (plan.devices[0].total.min(*BANDWIDTH_BYTES.end()), Vec::new());
    if !BANDWIDTH_BYTES.contains(&bytes) || words.try_reserve_exact(bytes.0 as usize / 64).is_err() {
        return Ok(None);
    }
    words.resize(bytes.0 as usize / 64, [1u64; 8]);
    let threads = plan.threads as usize;
    let barrier = Barrier::new(threads);
    let read = |part: &[[u64; 8]]| {
        let stream = part.len() / STREAMS;
        let pass = |_| {
            barrier.wait();
            let started = Instant::now();
            // One word of each line is enough to fetch it.
            black_box((0..stream).fold(0, |sum, line| {
                (0..STREAMS).fold(sum, |sum, index| sum ^ part[index * stream + line][0])
            }));
            barrier.wait();
            started.elapsed()
        };
        (0..PASSES).map(pass).min()
    };
    let slowest = std::thread::scope(|scope| {
        let workers: Vec<_> = words
            .chunks_exact(words.len() / threads)
            .take(threads)
            .map(|part| scope.spawn(|| read(part)))
            .collect();
        workers.into_iter().filter_map(|worker| worker.join().ok().flatten()).max()
    });
    let bandwidth = slowest.map(|time| Bytes((bytes.0 as f64 / time.as_secs_f64()) as u64));
    if let Some(Err(error)) =
        bandwidth.map(|bandwidth| host.store_bandwidth(&host.cpu()?, plan.threads, bandwidth))
    {
        output::log(format_args!("note: the bandwidth is not kept for later plans: {error}"));
    }
    Ok(bandwidth)
}
