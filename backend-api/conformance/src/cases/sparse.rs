//! Attention over selected positions and over compressed entries.

use plimsoll_backend_api::Encoding::{self, F16, F32, Q8_0};
use plimsoll_backend_api::graph::{Cache, Op};

use super::attention::{CACHE_TYPES, RARE_CACHE_TYPES, crowd, long_past, rewound, short};
use super::{Cases, few_steps};
use crate::compare::Tolerance;
use crate::data::{around, clear_of_ties, whole};
use crate::sample::Sample;
use crate::script::{Spans, batches, ragged};

/// One layer's [`Op::SparseAttention`].
#[derive(Clone, Copy)]
pub(super) struct Sparse {
    /// Query heads, KV heads, and the sizes of a key and of a value.
    shape: [u32; 4],
    keys: Encoding,
    /// `None` for MLA.
    values: Option<Encoding>,
    block: u32,
    tail: bool,
    /// A token selects up to the first number of blocks, from among the second.
    selected: [u32; 2],
}

impl Sparse {
    pub(super) const PLAIN: Self =
        Self { shape: [2, 1, 32, 32], keys: F16, values: Some(F16), block: 4, tail: true, selected: [6, 11] };

    pub(super) fn op(self, sample: &mut Sample) -> Op {
        let Self { shape: [heads, kv_heads, key_size, value_size], block, tail, .. } = self;
        let q = sample.input(heads * key_size, whole(1.0 / 32.0));
        let k = sample.input(kv_heads * key_size, clear_of_ties(self.keys));
        let v = self.values.map(|encoding| sample.input(kv_heads * value_size, clear_of_ties(encoding)));
        let keys = sample.cache(Cache::paged(0, self.keys, kv_heads, key_size));
        let values =
            self.values.map(|encoding| sample.cache(Cache::paged(0, encoding, kv_heads, value_size)));
        let selection = sample.selection(self.selected);
        let scale = 2.5 / (key_size as f32).sqrt();
        Op::SparseAttention { q, k, v, keys, values, value_size, scale, selection, block, tail }
    }
}

/// One layer's [`Op::CompressedAttention`]. Its window has a pool of its own.
#[derive(Clone, Copy)]
pub(super) struct Compressed {
    heads: u32,
    size: u32,
    /// The encodings of the window's keys and of the entries.
    caches: [Encoding; 2],
    window: u32,
    stride: u32,
    /// A token selects up to the first number of entries, from among the second.
    selected: Option<[u32; 2]>,
    sinks: bool,
}

impl Compressed {
    pub(super) const PLAIN: Self = Self {
        heads: 3,
        size: 32,
        caches: [F16; 2],
        window: 7,
        stride: 4,
        selected: Some([6, 11]),
        sinks: true,
    };

    pub(super) fn op(self, sample: &mut Sample) -> Op {
        let Self { heads, size, caches, window, stride, .. } = self;
        let q = sample.input(heads * size, whole(1.0 / 32.0));
        let [k, compressed] = caches.map(|encoding| sample.input(size, clear_of_ties(encoding)));
        let keys = sample.cache(Cache::paged(1, caches[0], 1, size));
        let entries = sample.cache(Cache::compressed(0, caches[1], size, stride));
        let selection = self.selected.map(|selected| sample.selection(selected));
        let sinks = self.sinks.then(|| sample.vector(heads, around(1.5, 2.0)));
        let scale = 2.5 / (size as f32).sqrt();
        Op::CompressedAttention { q, k, keys, window, compressed, entries, selection, scale, sinks }
    }
}

pub(super) fn add(cases: &mut Cases) {
    sparse(cases);
    compressed(cases);
}

fn sparse(cases: &mut Cases) {
    let plain = Sparse::PLAIN;
    let mut add = |name: String, steps: Spans, layer: Sparse, required: bool| {
        let case = cases.graph(format!("SparseAttention/{name}"), steps, move |sample| {
            let op = layer.op(sample);
            sample.output(op, Tolerance::HALF);
        });
        case.required = required;
    };
    for (block, selected) in [(1, [37, 45]), (2, [1, 3]), (4, [6, 11]), (32, [2, 3])] {
        add(format!("blocks-of-{block}"), short(), Sparse { block, selected, tail: false, ..plain }, true);
    }
    let three_pages = ragged(&[[67, 0, 1], [1, 0, 1]]);
    add("a-tail-of-a-page".into(), three_pages, Sparse { block: 32, selected: [2, 3], ..plain }, true);
    for shape @ [heads, kv_heads, key_size, value_size] in [[9, 3, 72, 40], [26, 1, 8, 8], [5, 1, 10, 13]] {
        let name = format!("heads-{heads}-on-{kv_heads}-size-{key_size}-{value_size}");
        add(name, few_steps(), Sparse { shape, ..plain }, value_size % 8 == 0);
    }
    for (index, keys) in CACHE_TYPES.into_iter().chain(RARE_CACHE_TYPES).enumerate() {
        let values = CACHE_TYPES[(index + 1) % CACHE_TYPES.len()];
        let layer = Sparse { shape: [4, 2, 64, 32], keys, values: Some(values), selected: [3, 4], ..plain };
        add(format!("keys-{keys}-values-{values}"), few_steps(), layer, CACHE_TYPES.contains(&keys));
    }
    add(
        "mla-Q8_0".into(),
        short(),
        Sparse { shape: [4, 2, 64, 48], keys: Q8_0, values: None, ..plain },
        true,
    );
    let real = Sparse { selected: [512, 520], ..plain };
    add("heads-24-on-2-size-256".into(), batches(&[5, 1]), Sparse { shape: [24, 2, 256, 256], ..real }, true);
    let mla = Sparse { shape: [64, 1, 576, 512], values: None, block: 1, selected: [2048, 2100], ..plain };
    add("mla-576-512".into(), batches(&[2, 1]), mla, true);
    add("17-sequences".into(), crowd(), Sparse { block: 1, selected: [2, 3], ..plain }, true);
    add("rewound-and-restarted".into(), rewound(), plain, true);

    let (steps, prefill) = long_past(2);
    cases.graph("SparseAttention/long-context", steps, move |sample| {
        sample.program_ops = 1;
        sample.prefill = prefill;
        let mut op = Sparse { selected: [1, 1], block: 1, ..plain }.op(sample);
        sample.output(op.clone(), Tolerance::HALF);
        for (size, selected) in [(4, [150, 230]), (1, [700, 900])] {
            if let Op::SparseAttention { selection, block, .. } = &mut op {
                *selection = sample.selection(selected);
                *block = size;
            }
            sample.output(op.clone(), Tolerance::HALF);
        }
    });
}

fn compressed(cases: &mut Cases) {
    let plain = Compressed::PLAIN;
    let mut add = |name: String, steps: Spans, layer: Compressed, required: bool| {
        let case = cases.graph(format!("CompressedAttention/{name}"), steps, move |sample| {
            let op = layer.op(sample);
            sample.output(op, Tolerance::HALF);
        });
        case.required = required;
    };
    for (stride, selected) in [(1, [35, 45]), (2, [9, 22]), (4, [6, 11])] {
        let layer = Compressed { stride, selected: Some(selected), ..plain };
        add(format!("selected-of-stride-{stride}"), short(), layer, true);
    }
    let all = Compressed { selected: None, sinks: false, ..plain };
    add("all-of-stride-2".into(), short(), Compressed { stride: 2, window: 1, ..all }, true);
    let blocks = ragged(&[[127, 0, 0], [1, 2, 0], [131, 0, 1], [1, 1, 0]]);
    add(
        "all-of-stride-128".into(),
        blocks,
        Compressed { stride: 128, caches: [F16, Q8_0], window: 45, ..all },
        true,
    );
    add("size-72".into(), few_steps(), Compressed { heads: 19, size: 72, ..plain }, true);
    add("size-13".into(), few_steps(), Compressed { size: 13, ..plain }, false);
    for (index, entries) in CACHE_TYPES.into_iter().chain(RARE_CACHE_TYPES).enumerate() {
        let keys = CACHE_TYPES[(index + 1) % CACHE_TYPES.len()];
        let layer = Compressed { size: 96, caches: [keys, entries], ..all };
        add(format!("keys-{keys}-entries-{entries}"), few_steps(), layer, CACHE_TYPES.contains(&entries));
    }
    let real =
        Compressed { heads: 64, size: 512, window: 128, stride: 2, selected: Some([512, 520]), ..plain };
    add("heads-64-size-512".into(), batches(&[3, 1]), real, true);
    add("17-sequences".into(), crowd(), Compressed { stride: 2, caches: [F32; 2], ..all }, true);
    // A sequence goes back only as far as its window has kept.
    add("rewound-and-restarted".into(), rewound(), Compressed { window: 40, ..plain }, true);

    // The sink must count once however the entries are cut up.
    let (steps, prefill) = long_past(2);
    cases.graph("CompressedAttention/long-context", steps, move |sample| {
        sample.program_ops = 1;
        sample.prefill = prefill;
        let mut op = Compressed { window: 1, stride: 2, selected: Some([1, 1]), ..plain }.op(sample);
        sample.output(op.clone(), Tolerance::HALF);
        for selected in [Some([300, 450]), None] {
            if let Op::CompressedAttention { selection, window, .. } = &mut op {
                *selection = selected.map(|selected| sample.selection(selected));
                *window = 128;
            }
            sample.output(op.clone(), Tolerance::HALF);
        }
    });
}
