//! The two launches of attention: one for the heads' RMSNorm, RoPE and KV write, and one that attends.

use plimsoll_backend_api::graph::{Attending, Graph, Op, ValueId};
use plimsoll_backend_api::{Error, Limits, Result};
use plimsoll_gpu_kernels::records::{self, FEW_QUERIES, MANY_QUERIES, PAGE, Part, RESULT_TILES, THREADS};
use plimsoll_gpu_kernels::{Encoding, Kernel, Module};
use plimsoll_lowering::Prologue;

use super::{Frame, SHARED_BYTES, shared_bytes};
use crate::lower::Workspace;
use crate::step::{COUNTERS, Size};
use crate::{Feature, Traits};

/// The most blocks among which one row's context is split. The last of them reads all their results.
const MAX_PARTS: u32 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionShape {
    kv_heads: u32,
    group: u32,
    key_size: u32,
    value_size: u32,
    /// The encodings of the keys and of the values, unless the keys serve as both, as in MLA.
    caches: Option<[Encoding; 2]>,
    /// Whether each token has entries of its own, so that a block takes only one.
    is_gathered: bool,
    has_position_bias: bool,
}

/// Whether queries need a pass of their own before attention reads them.
fn is_changed(queries: &Prologue) -> bool {
    queries.norm.is_some() || queries.rope.is_some()
}

impl AttentionShape {
    pub(crate) fn of(graph: &Graph, op: &Op) -> Self {
        let Attending { q, keys, values, value_size, .. } = graph.attending(op).expect("it is attention");
        let kv_heads = graph[keys].heads;
        let key_size = graph[keys].width;
        let caches = values.map(|values| [graph[keys].encoding, graph[values].encoding]);
        let group = graph[q].width / key_size / kv_heads;
        let is_gathered = matches!(op, Op::SparseAttention { .. } | Op::CompressedAttention { .. });
        let has_position_bias = matches!(op, Op::BiasedAttention { relative: Some(_), .. });
        Self { kv_heads, group, key_size, value_size, caches, is_gathered, has_position_bias }
    }

    /// The size of its heads, if such a card has kernels for that.
    pub(crate) fn own_size(&self, traits: &Traits) -> Option<u32> {
        let plain = self.caches.is_some() && self.key_size == self.value_size && !self.is_gathered;
        (plain && traits.has(Feature::Heads) && Module::HEAD_SIZES.contains(&self.key_size))
            .then_some(self.key_size)
    }

    /// The kernel for a step, the rows of its blocks, and their shared memory.
    fn choose(&self, size: Size, traits: &Traits) -> (Kernel, u32, u32) {
        let each = size.tokens.saturating_mul(self.group) / self.spans(size);
        let own = self.own_size(traits).and_then(|head| {
            let direct = |cache: &Encoding| matches!(cache, Encoding::F16 | Encoding::Q8_0);
            if each > MANY_QUERIES {
                let keys = if head > 128 { PAGE } else { 2 * PAGE };
                let bytes = 2 * 2 * keys * 2 * (head + 8);
                (!self.has_position_bias).then_some((Kernel::AttendMany(head), MANY_QUERIES, bytes))
            } else {
                let bytes = THREADS / 32 * FEW_QUERIES * 4 * (head + 4);
                self.caches?.iter().all(direct).then_some((Kernel::AttendFew(head), FEW_QUERIES, bytes))
            }
        });
        own.filter(|&(.., bytes)| bytes <= traits.shared_bytes).unwrap_or_else(|| {
            // Blocks take as many rows as they can mostly fill, so long as that leaves work for the whole card.
            let suits = |&rows: &u32| {
                self.fits(rows) && each > rows / 2 && self.blocks(size, rows) >= traits.multiprocessors
            };
            let rows = [64, 32].into_iter().find(suits).unwrap_or(16);
            (
                if self.is_gathered { Kernel::AttendGathered } else { Kernel::Attend },
                rows,
                self.shared_bytes(rows),
            )
        })
    }

    /// The runs of tokens that can share a block.
    fn spans(&self, size: Size) -> u32 {
        if self.is_gathered { size.tokens } else { size.spans }
    }

    /// The most blocks of a launch that is divided, which bounds the memory for their results.
    fn most_divided(&self) -> u32 {
        if self.value_size > 128 { COUNTERS / 2 } else { COUNTERS }
    }

    fn blocks(&self, size: Size, rows: u32) -> u32 {
        self.tiles(size.tokens, size.spans, rows).saturating_mul(self.kv_heads)
    }

    fn shared_bytes(&self, rows: u32) -> u32 {
        let [keys, values] = [self.key_size, self.value_size].map(|size| size.next_multiple_of(16) + 8);
        shared_bytes([
            4 * PAGE * u32::from(self.is_gathered),
            2 * rows * keys,
            2 * PAGE * keys.max(values),
            4 * rows * (PAGE + 4),
            4 * rows,
            2 * rows * (PAGE + 8),
        ])
    }

    /// Whether a block can take this many rows.
    fn fits(&self, rows: u32) -> bool {
        rows / 16 * self.value_size.div_ceil(16) <= RESULT_TILES && self.shared_bytes(rows) <= SHARED_BYTES
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { key_size, value_size, .. } = *self;
        let wide = || {
            format!("attention takes keys of at most 624 and values of 512, not {key_size} and {value_size}")
        };
        if self.fits(16) { Ok(()) } else { Err(Error::unsupported(wide())) }
    }

    /// The blocks for one KV head. Each span may leave one of them part empty.
    fn tiles(&self, tokens: u32, spans: u32, rows: u32) -> u32 {
        match self.is_gathered {
            true => tokens.saturating_mul(self.group.div_ceil(rows)),
            false => tokens.saturating_mul(self.group) / rows + spans,
        }
    }

    /// The sizes of the prepared queries, and of the results of the parts.
    pub(crate) fn workspace(&self, queries: Prologue, limits: &Limits) -> Workspace {
        let row = 4 * u64::from(self.kv_heads * self.group * self.key_size);
        let prepared = if is_changed(&queries) { row * u64::from(limits.tokens) } else { 0 };
        let tiles = self.tiles(limits.tokens, limits.sequences.min(limits.tokens), FEW_QUERIES);
        let blocks = tiles.saturating_mul(self.kv_heads).saturating_mul(MAX_PARTS).min(self.most_divided());
        [
            prepared,
            u64::from(blocks) * 16 * 4 * u64::from(self.value_size.next_multiple_of(16) + 4),
            0,
            0,
            0,
            0,
        ]
    }
}

impl Frame<'_> {
    /// Each part says where an input's heads go, and how wide they are.
    pub(super) fn preparation(&self, parts: &[(Prologue, Part)]) -> records::Prepare {
        let tokens = self.places.tokens;
        let pages = self.places.pages;
        let mut record = records::Prepare { tokens, pages, ..Default::default() };
        for (to, &(Prologue { x, norm, rope }, part)) in record.parts.0.iter_mut().zip(parts) {
            *to = Part {
                x: self.value(x),
                gains: self.weight(norm.and_then(|norm| norm.gains)),
                heads: self.width(x) / part.width,
                normed: norm.is_some().into(),
                rotated: rope.is_some().into(),
                epsilon: norm.map_or(0.0, |norm| norm.epsilon),
                ..part
            };
            if let Some(Op::Rope { frequencies, halves: neox, factors, magnitude, positions, .. }) =
                rope.map(|id| self.graph.op(id))
            {
                record.frequencies.0[..frequencies.len()].copy_from_slice(frequencies);
                record.pairs = frequencies.len() as u32;
                record.neox = (*neox).into();
                record.factors = self.weight(*factors);
                record.magnitude = *magnitude;
                record.positions = self.value(*positions);
            }
        }
        record
    }

    pub(super) fn prepare(&mut self, record: records::Prepare) {
        let heads: u32 = record.parts.0.iter().map(|part| part.heads).sum();
        if heads > 0 {
            self.launch(
                Kernel::Prepare,
                [self.size.tokens, heads.div_ceil(THREADS / 32), 1],
                8 * record.pairs,
                &record,
            );
        }
    }

    /// The part of the arguments in which the kinds of attention differ.
    fn options(&self, op: &Op) -> records::Attend {
        let selecting = |selection: Option<ValueId>, block: u32| records::Attend {
            selection: self.value(selection),
            selected: selection.map_or(0, |selection| self.width(selection)),
            block,
            ..Default::default()
        };
        match *op {
            Op::Attention { sinks, ahead, .. } => {
                records::Attend { sinks: self.weight(sinks), ahead: self.value(ahead), ..Default::default() }
            }
            Op::BiasedAttention { cap, relative, distances, sinks, .. } => records::Attend {
                cap: cap.unwrap_or(0.0),
                relative: self.value(relative),
                distances: self.weight(distances),
                features: distances.map_or(0, |id| self.graph[id].rows),
                extent: distances.map_or(0, |id| self.graph[id].columns),
                sinks: self.value(sinks),
                sink_stride: sinks.map_or(0, |sinks| self.width(sinks)),
                ..Default::default()
            },
            Op::SparseAttention { selection, block, tail, .. } => {
                records::Attend { tail: tail.into(), ..selecting(Some(selection), block) }
            }
            Op::CompressedAttention { entries, selection, sinks, .. } => records::Attend {
                entries: self.cache(entries),
                sinks: self.weight(sinks),
                ..selecting(selection, 1)
            },
            _ => unreachable!("{} is not attention", op.name()),
        }
    }

    pub(super) fn attend(&mut self, result: ValueId, [prepared, partial, ..]: Workspace) {
        let op = self.graph.op(result);
        let Attending { q, k, v, keys, values, scale, window, .. } =
            self.graph.attending(op).expect("it is attention");
        let options = self.options(op);
        let compressed =
            if let Op::CompressedAttention { compressed, .. } = *op { Some(compressed) } else { None };
        let [q, k, v, compressed] =
            [Some(q), Some(k), v, compressed].map(|operand| operand.map(|operand| self.prologue(operand)));
        let shape @ AttentionShape { kv_heads, group, key_size, value_size, .. } =
            AttentionShape::of(self.graph, op);
        let keys = self.cache(keys);
        let values = values.map(|values| self.cache(values)).unwrap_or_default();
        let changed = q.filter(is_changed);
        let parts = [
            (changed, Part { out: prepared, width: key_size, ..Part::default() }),
            (k, Part { cache: keys, width: key_size, ..Part::default() }),
            (v, Part { cache: values, width: value_size, ..Part::default() }),
            (compressed, Part { cache: options.entries, width: key_size, ..Part::default() }),
        ];
        let parts = Vec::from_iter(parts.into_iter().filter_map(|(input, part)| Some((input?, part))));
        let prepare = self.preparation(&parts);

        let size = self.size;
        let card = self.traits.multiprocessors;
        let (kernel, rows, bytes) = shape.choose(size, self.traits);
        let room = match kernel {
            Kernel::AttendFew(_) => card,
            _ if rows == 16 => 4 * card,
            _ => 0,
        };
        // A span's last block is often empty, and takes no time.
        let busy = (size.tokens.saturating_mul(group).div_ceil(rows).max(shape.spans(size)))
            .saturating_mul(kv_heads);
        let parts = (room / busy).min(shape.most_divided() / shape.blocks(size, rows)).clamp(1, MAX_PARTS);
        let record = records::Attend {
            keys,
            values,
            q: if changed.is_some() { prepared } else { self.value(q.map(|q| q.x)) },
            out: self.value(result),
            partial,
            counters: self.places.counters,
            spans: self.places.spans,
            pages: self.places.pages,
            span_count: size.spans,
            tokens: self.places.tokens,
            group,
            rows,
            parts,
            key_size,
            value_size,
            window: window.unwrap_or(0),
            scale,
            ..options
        };
        let grid = [shape.tiles(size.tokens, size.spans, rows), kv_heads, parts];
        let few = matches!(kernel, Kernel::AttendFew(_));
        // A lone token needs no other block's keys.
        let prepares = few && size.tokens == 1;
        if !prepares {
            self.prepare(prepare);
        }
        if few {
            self.launch(
                kernel,
                grid,
                bytes,
                &records::PreparedAttend { attend: record, prepares: prepares.into(), prepare },
            );
        } else {
            self.launch(kernel, grid, bytes, &record);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_on_heads_are_the_stated_ones() {
        let fits = |key_size, value_size| {
            let shape = AttentionShape {
                kv_heads: 1,
                group: 1,
                key_size,
                value_size,
                caches: None,
                is_gathered: true,
                has_position_bias: false,
            };
            shape.check().is_ok()
        };
        assert_eq!([fits(624, 512), fits(625, 512), fits(624, 513)], [true, false, false]);
    }
}
