//! Writes elementwise ops as WGSL functions of a row and a column, for any kernel to read its input through.

use std::f64::consts::TAU;

use plimsoll_backend_api::graph::{Activation, Op, ValueId, WeightId};

use super::{Frame, Launch};

/// The function in `functions.wgsl` that takes a gate and what it multiplies.
pub(super) fn gate_function(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "silu",
        Activation::Gelu => "gelu",
        Activation::Sigmoid => "sigmoid_gate",
        Activation::ClampedSilu => "clamped_silu",
        Activation::SquaredRelu => "squared_relu",
        Activation::RootSigmoid => "root_sigmoid",
        _ => "identity_gate",
    }
}

/// The revolutions that each pair makes from one position to the next, each as a sum of two floats.
pub(crate) fn rope_revolutions(frequencies: &[f32]) -> Vec<[f32; 2]> {
    let split = |revolutions: f64| [revolutions as f32, (revolutions - f64::from(revolutions as f32)) as f32];
    frequencies.iter().map(|&frequency| split(f64::from(frequency) / TAU)).collect()
}

/// WGSL has no literal for some floats.
fn float(value: f32) -> String {
    if value.is_finite() { format!("{value:e}f") } else { format!("float_of({}u)", value.to_bits()) }
}

impl Frame<'_> {
    /// Gives the kernel `x_at(row, column)`, which reads `value` or works it out.
    pub(super) fn input(&self, launch: &mut Launch, value: ValueId) {
        self.function(launch, "x", value);
    }

    /// The same for a value that this kernel is to store.
    pub(super) fn computed_input(&self, launch: &mut Launch, value: ValueId) {
        let body = self.body(launch, "x", value);
        define(launch, "x", &body);
    }

    /// Defines `{name}_at`, and returns that name.
    pub(super) fn function(&self, launch: &mut Launch, name: &str, value: ValueId) -> String {
        let body = if self.bound.plan.fusion.is_inlined(value) {
            self.body(launch, name, value)
        } else if let Some((x, gains, _)) = self.unmade_norm(value) {
            // Only `flash.wgsl` leaves one, and it works out each head's factor.
            let operand = name.split('_').next().unwrap_or(name);
            let size = format!("{}u", self.graph[value].width);
            launch.read(&format!("{operand}_plain"), self.value(x));
            let gain = gains.map_or(String::new(), |gains| {
                launch.read(&format!("{name}_gains"), self.weight(gains));
                format!(" * {name}_gains(column % KEY_SIZE)")
            });
            format!(
                "return {operand}_plain(row * {size} + column) * {operand}_factor(column / KEY_SIZE){gain};"
            )
        } else {
            launch.read(name, self.value(value));
            format!("return {name}(row * {}u + column);", self.graph[value].width)
        };
        define(launch, name, &body)
    }

    fn body(&self, launch: &mut Launch, name: &str, value: ValueId) -> String {
        let op = self.graph.op(value);
        let graph = self.graph;
        let width = graph[value].width;
        if matches!(op, Op::Rope { positions: None, .. } | Op::Temperature { .. } | Op::Pick { .. }) {
            self.with_step(launch);
        }
        if let Some(revolutions) = self.bound.revolutions.get(&value) {
            launch.read(&format!("{name}_revolutions"), revolutions);
        }
        if let Op::Mix { choices, .. } | Op::Scale { choices: Some(choices), .. } = *op {
            launch.read(&format!("{name}_choices"), self.value(choices));
        }
        let mut weight = |role: &str, weight: WeightId, index: &str| {
            launch.read(&format!("{name}_{role}"), self.weight(weight));
            format!("{name}_{role}({index})")
        };
        let (factor, bias) = match *op {
            Op::Rope { factors, .. } => (factors.map(|id| weight("factors", id, "pair")), None),
            Op::Scale { factor, bias, .. } => (
                Some(weight("factors", factor, "expert")),
                bias.map(|id| weight("bias", id, "expert * SIZE + column % SIZE")),
            ),
            _ => (None, None),
        };
        let factor = factor.unwrap_or_else(|| "1.0".into());
        let bias = bias.unwrap_or_else(|| "0.0".into());
        let mut count = 0;
        let mut of = |operand: ValueId| {
            count += 1;
            self.function(launch, &format!("{name}_{count}"), operand)
        };

        match *op {
            Op::Gate { gate, up, activation } => {
                let column = if graph[gate].width == width { "column" } else { "0u" };
                let up = up.map_or("1.0".into(), |up| format!("{}(row, column)", of(up)));
                format!("return {}({}(row, {column}), {up});", gate_function(activation), of(gate))
            }
            Op::Add { a, b, scale } => {
                format!("return {}(row, column) + {} * {}(row, column);", of(a), float(scale), of(b))
            }
            Op::Sum { ref parts } => {
                let terms: Vec<_> = parts.iter().map(|&part| format!("{}(row, column)", of(part))).collect();
                format!("return {};", terms.join(" + "))
            }
            Op::Scale { x, factor: factors, choices, .. } => {
                let count = choices.map_or(1, |choices| graph[choices].width);
                let chosen = format!("{name}_choices_word(2u * (row * {count}u + column / SIZE))");
                format!(
                    "const SIZE = {}u;
                    let expert = min({}, {}u);
                    return {}(row, column) * {factor} + {bias};",
                    width / count,
                    if choices.is_some() { &chosen } else { "0u" },
                    graph[factors].columns - 1,
                    of(x)
                )
            }
            Op::SoftCap { x, cap } => {
                format!("return soft_cap({}(row, column), {});", of(x), float(cap))
            }
            Op::BoundedGate { gate, up, gate_bound, up_bound, soft } => format!(
                "let gate = {}(row, column);
                let up = {}(row, column);
                let bounds = vec2f({}, {});
                return {};",
                of(gate),
                of(up),
                float(gate_bound),
                float(up_bound),
                match soft {
                    true => "soft_cap(gate, bounds.x) * sigmoid(gate) * soft_cap(up, bounds.y)",
                    false => "silu(min(gate, bounds.x), clamp(up, -bounds.y, bounds.y))",
                }
            ),
            // It reads each value once for each stream, so nothing is inlined into it, nor it into anything.
            Op::Blend { a, b, width: size, weights, first, streams, scale } => {
                let weights = weights.map(&mut of);
                let functions = [Some(a), b].into_iter().flatten().map(|id| (of(id), graph[id].width / size));
                let sources = functions.flat_map(|(function, count)| {
                    (0..count).map(move |stream| format!("{function}(row, {}u + column % {size}u)", stream * size))
                });
                let terms = (first..).step_by(streams as usize).zip(sources).map(|(weight, source)| match &weights {
                    Some(weights) => format!("sum += {source} * {weights}(row, {weight}u + column / {size}u);\n"),
                    None => format!("sum += {source};\n"),
                });
                format!("var sum = 0.0;\n{}return {} * sum;", String::from_iter(terms), float(scale))
            }
            Op::Temperature { x, growth, period } => format!(
                "return {}(row, column) * (1.0 + {} * log(f32(token_at(row).position / {period}u + 1u)));",
                of(x),
                float(growth)
            ),
            Op::Pick { x } => format!("return {}(output_at(row), column);", of(x)),
            Op::Slice { x, group, start, len } => {
                format!("return {}(row, column / {len}u * {group}u + {start}u + column % {len}u);", of(x))
            }
            Op::Join { a, b, groups } => format!(
                "const SIZES = vec2u({}u, {}u);
                let group = column / (SIZES.x + SIZES.y);
                let index = column % (SIZES.x + SIZES.y);
                if index < SIZES.x {{ return {}(row, group * SIZES.x + index); }}
                return {}(row, group * SIZES.y + index - SIZES.x);",
                graph[a].width / groups,
                graph[b].width / groups,
                of(a),
                of(b)
            ),
            Op::Mix { x, choices } => format!(
                "const COUNT = {}u;
                var sum = 0.0;
                for (var choice = 0u; choice < COUNT; choice++) {{
                    sum += {name}_choices(2u * (row * COUNT + choice) + 1u) * {}(row, choice * {width}u + column);
                }}
                return sum;",
                graph[choices].width,
                of(x)
            ),
            Op::Rope { x, head_size, ref frequencies, halves: neox, magnitude, positions, .. } => format!(
                "const PAIRS = {pairs}u;
                const APART = {apart}u;
                let index = column % {head_size}u;
                let own = {x}(row, column);
                if index >= 2u * PAIRS {{ return own; }}
                let pair = {pair};
                let second = index / APART % 2u == 1u;
                let other = {x}(row, select(column + APART, column - APART, second));
                let cos_sin = rotation({position}, bitcast<vec2f>({name}_revolutions_pair(pair)), {factor});
                return {magnitude} * dot(cos_sin, vec2f(own, select(-other, other, second)));",
                pairs = frequencies.len(),
                apart = if neox { frequencies.len() } else { 1 },
                pair = if neox { "index % PAIRS" } else { "index / 2u" },
                x = of(x),
position = positions.map_or("f32(token_at(row).position)".into(), |id| format!("{}(row, pair)", of(id))),
magnitude = float(magnitude)
            ),
            _ => unreachable!("{} is not an expression", op.name()),
        }
    }
}

fn define(launch: &mut Launch, name: &str, body: &str) -> String {
    launch.expressions.push(format!("fn {name}_at(row: u32, column: u32) -> f32 {{\n{body}\n}}\n"));
    format!("{name}_at")
}
