//! Attention in cooperative matrices fades its sums only when scores rise steeply, which random ones never do.

use plimsoll_backend_api::graph::{Cache, Graph, Op, RowCount, Shape};
use plimsoll_backend_api::host::Plugin;
use plimsoll_backend_api::{Bindings, Encoding, Limits, Result, Span, Step};

const SIZE: u32 = 48;
const PROMPT: u32 = 150;
/// How much each head's score rises from one position to the next.
const SLOPES: [f32; 4] = [1.0, 0.125, 0.0, -1.0];

fn value(position: u32, column: u32) -> f32 {
    ((position / 8 + column) % 7) as f32
}

fn expected(last: u32, slope: f32, column: u32) -> f64 {
    let share = |position: u32| (f64::from(slope) * f64::from(position)).exp();
    let sum: f64 = (0..=last).map(|position| share(position) * f64::from(value(position, column))).sum();
    sum / (0..=last).map(share).sum::<f64>()
}

#[test]
fn sums_fade_when_scores_rise() -> Result<()> {
    let plugin = Plugin::built_in(plimsoll_vulkan::table());
    let opened = plugin.devices().unwrap_or_default().into_iter().find_map(|info| {
        // A software rasterizer's profile leaves its matrices out.
        let asked = if info.profile.contains("matrix=0") { ",software=0,matrix=8" } else { "" };
        let profile = format!("{}{asked}", info.profile);
        Some((plugin.open(&info.id, &profile, 1).ok()?, profile))
    });
    let Some((mut device, profile)) = opened else {
        assert!(
            std::env::var_os("PLIMSOLL_REQUIRE_MATRICES").is_none(),
            "no device has cooperative matrices"
        );
        eprintln!("skipped: no device has cooperative matrices");
        return Ok(());
    };

    let mut graph = Graph::new();
    let mut input = |heads: u32| graph.input(Shape::floats(RowCount::Tokens, heads * SIZE));
    let (q, k, v) = (input(4)?, input(1)?, Some(input(1)?));
    let cache = Cache::paged(0, Encoding::F16, 1, SIZE);
    let (keys, values, window, sinks, ahead) =
        (graph.cache(cache)?, Some(graph.cache(cache)?), None, None, None);
    let result = graph.push(Op::Attention {
        q,
        k,
        v,
        keys,
        values,
        value_size: SIZE,
        scale: 1.0,
        window,
        sinks,
        ahead,
    })?;
    graph.output(result)?;
    let lowered =
        plugin.lower(&profile, &graph, &Limits { tokens: PROMPT, outputs: 1, sequences: 1, threads: 1 })?;
    let mut room = || device.alloc(lowered.scratch_bytes().max(1 << 20)).map(|buffer| buffer.at(0));
    let mut bindings = Bindings::new(room()?);
    (bindings.inputs, bindings.outputs) = (vec![room()?, room()?, room()?], vec![room()?]);
    (bindings.caches, bindings.cache_units) = (vec![room()?, room()?], vec![5; 2]);
    let program = device.bind(&lowered, &bindings)?;

    for (position, len) in [(0, PROMPT), (PROMPT, 1)] {
        let positions = position..position + len;
        let leading = |first: f32| (0..SIZE).map(move |column| if column == 0 { first } else { 0.0 });
        let inputs: [Vec<f32>; 3] = [
            positions.clone().flat_map(|_| SLOPES).flat_map(leading).collect(),
            positions.clone().flat_map(|at| leading(at as f32)).collect(),
            positions.flat_map(|at| (0..SIZE).map(move |column| value(at, column))).collect(),
        ];
        for (&address, values) in bindings.inputs.iter().zip(&inputs) {
            device.write(address, bytemuck::cast_slice(values))?;
        }
        let (tokens, spans) = (vec![0; len as usize], [Span { sequence: 0, position, len }]);
        device.submit(
            &[program],
            &Step { tokens: &tokens, spans: &spans, outputs: &[], pages: &[3, 0, 4, 1, 2] },
        )?;
        let mut found = vec![0f32; inputs[0].len()];
        device.read(bindings.outputs[0], bytemuck::cast_slice_mut(&mut found))?;
        for (index, found) in (0..).zip(found) {
            let (last, slope) = (position + index / SIZE / 4, SLOPES[(index / SIZE % 4) as usize]);
            let expected = expected(last, slope, index % SIZE);
            assert!(
                (f64::from(found) - expected).abs() < 0.005,
                "{found}, not {expected}, at {last} with {slope}"
            );
        }
    }
    Ok(())
}
