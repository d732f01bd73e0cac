//! Stores a step's keys and values, and attends over pages.

use minijinja::{Value, context};
use plimsoll_backend_api::graph::{Attending, CacheId, Graph, Op, ValueId};
use plimsoll_backend_api::{Encoding, Error, Result};

use super::{Frame, Launch, THREADS};
use crate::layout::CacheLayout;
use crate::lower::BufferKey;
use crate::profile::Profile;
use crate::step::Shape;

/// The most tokens times splits in a step whose context is split.
const MAX_PARTIALS: u32 = 128;

/// A context is split until there are this many workgroups, on a GPU and on processor cores.
const WANTED_GROUPS: [u32; 2] = [512, 32];

/// The floats of queries that fit in 32 KiB of workgroup memory beside the rest.
const MAX_QUERY_VALUES: u32 = 5120;

/// Room for the expressions of a query, a key and a value in one kernel, beside caches in banks.
const STORING_BINDINGS: u32 = 64;

/// The shape of a workgroup of `flash.wgsl`.
#[derive(Clone, Copy)]
struct Flash {
    queries: u32,
    /// The subgroups that divide a head's columns, so that each one's matrices fit its registers.
    slices: u32,
    /// The threads for each query in a subgroup.
    lanes: u32,
}

impl Flash {
    /// `None` if the device cannot run it with heads of these sizes.
    fn of(profile: &Profile, key_size: u32, value_size: u32) -> Option<Self> {
        let lanes = profile.subgroup.checked_div(profile.rows()).filter(|&lanes| lanes <= 4)?;
        let columns = if profile.has_few_registers() { 128 } else { 256 };
        let slices = (key_size + value_size).div_ceil(columns).next_power_of_two();
        let suits =
            [key_size, value_size].iter().all(|&size| size <= 256 && size.is_multiple_of(16 * slices));
        let fits = |shape: &Self| {
            shape.threads() <= profile.threads
                && shape.shared_bytes(key_size / 8, value_size / 8) <= profile.shared
        };
        [64, 32].into_iter().map(|queries| Self { queries, slices, lanes }).find(fits).filter(|_| suits)
    }

    fn threads(&self) -> u32 {
        self.queries * self.slices * self.lanes
    }

    /// For keys and values of this many octets.
    fn shared_bytes(&self, keys: u32, values: u32) -> u32 {
        // All are in sixteens of bytes. Beside `held`, `fresh` takes one for each octet, and the rest 18.
        let page = 32 * if self.slices > 1 { keys.max(values) + 1 } else { keys + values + 2 };
        let held = (page + (9 * self.slices + 5) * self.queries).max(self.queries * (keys + 1));
        16 * (held + keys + values + 18)
    }
}

pub(crate) fn partials_bytes(graph: &Graph, value: ValueId) -> u64 {
    let Some(Attending { value_size, .. }) = graph.attending(graph.op(value)) else { return 0 };
    4 * u64::from(MAX_PARTIALS) * u64::from(graph[value].width / value_size) * u64::from(value_size + 2)
}

/// The most fours of queries that a workgroup can take, for heads of these sizes.
pub(crate) fn query_quads(key_size: u32, value_size: u32) -> Result<u32> {
    let fits = |quads: &u32| {
        4 * quads * key_size.next_multiple_of(8) <= MAX_QUERY_VALUES
            && quads * value_size.div_ceil(8) <= THREADS
    };
    [4, 2, 1].into_iter().find(fits).ok_or_else(|| {
        let keys = MAX_QUERY_VALUES / 4;
        let values = 8 * THREADS;
        Error::unsupported(format!("attention takes heads of up to {keys} for keys and {values} for values"))
    })
}

impl Frame<'_> {
    /// What `kv.wgsl` needs. Consecutive keys are read an entry to a thread, so they are `transposed` to have that change
    /// fastest. Values are read an octet to a thread, and gathered keys lie as those do.
    pub(super) fn cache(&self, name: &str, id: CacheId, transposed: bool) -> Result<Value> {
        let cache = self.graph[id];
        let CacheLayout { planes, slab_words } = CacheLayout::of(&cache)?;
        let encoding = cache.encoding.name();
        let stride = cache.stride.unwrap_or(1);
        let rows = cache.unit_entries();
        Ok(
            context! { name, transposed, encoding, stride, rows, planes, slab_words, heads => cache.heads, width => cache.width },
        )
    }

    pub(super) fn store(&mut self, new: ValueId, id: CacheId, transposed: bool) -> Result<()> {
        let cache = self.graph[id];
        let mut launch =
            Launch::new("store.wgsl", [cache.width.div_ceil(THREADS), cache.heads, self.shape.tokens]);
        launch.set("c", self.cache("cache", id, transposed)?).write("cache", &self.bound.caches[id.index()]);
        launch.number("pool", cache.pool.unwrap_or_default());
        self.with_step(&mut launch);
        self.input(&mut launch, new);
        self.launches.push(launch);
        Ok(())
    }

    /// The most places that a token goes through, if it has entries of its own.
    fn gathered_places(&self, op: &Op) -> Option<u32> {
        let reach = self.shape.reach;
        let listed = |selection: ValueId, block: u32| self.graph[selection].width * block;
        match *op {
            Op::SparseAttention { selection, block, .. } => Some(reach.min(listed(selection, block) + block)),
            Op::CompressedAttention { window, entries, selection, .. } => {
                let seen = reach / self.graph[entries].stride.unwrap_or(1);
                let far = selection.map_or(seen, |selection| seen.min(listed(selection, 1)));
                Some(window.min(reach).div_ceil(THREADS).saturating_mul(THREADS).saturating_add(far))
            }
            _ => None,
        }
    }

    fn with_sinks(&self, launch: &mut Launch, op: &Op, heads: u32) {
        match *op {
            Op::Attention { sinks, .. } | Op::CompressedAttention { sinks, .. } => {
                self.optional(launch.number("sink_count", heads), "sunk", "sinks", sinks)
            }
            Op::BiasedAttention { sinks, .. } => {
                self.optional_value(launch.number("sink_count", u32::MAX), "sunk", "sinks", sinks)
            }
            _ => self.optional(launch, "sunk", "sinks", None),
        }
    }

    /// Gives the kernel what the kinds of attention differ in.
    fn with_options(&self, launch: &mut Launch, op: &Op) -> Result<()> {
        launch.set("looks_ahead", false).set("adjusting", false).set("entries", Vec::<Value>::new());
        let mut select = |selection: Option<ValueId>, block: u32| {
            launch.set("block", block).number("selected", selection.map_or(0, |id| self.graph[id].width));
            self.optional_value(launch, "selecting", "selection", selection);
        };
        match *op {
            Op::Attention { ahead, .. } => self.optional_value(launch, "looks_ahead", "ahead", ahead),
            Op::BiasedAttention { cap, relative, distances, .. } => {
                launch.set("adjusting", cap.is_some() || relative.is_some());
                launch.set("capped", cap.is_some()).float("cap", cap.unwrap_or(0.0));
                self.optional_value(launch, "biased", "relative", relative);
                if let Some(id) = distances {
                    launch.number("features", self.graph[id].rows).number("extent", self.graph[id].columns);
                    launch.read("distances", self.weight(id));
                }
            }
            Op::SparseAttention { selection, block, tail, .. } => {
                select(Some(selection), block);
                launch.set("tail", tail);
            }
            Op::CompressedAttention { entries, selection, .. } => {
                select(selection, 1);
                launch.set("entries", vec![self.cache("entries", entries, false)?]);
                launch.number("entries_pool", self.graph[entries].pool.unwrap_or_default());
                launch.read("entries", &self.bound.caches[entries.index()]);
            }
            _ => unreachable!("{} is not attention", op.name()),
        }
        Ok(())
    }

    pub(super) fn attend(&mut self, value: ValueId) -> Result<()> {
        let op = self.graph.op(value);
        let Some(Attending { q, k, v, keys, values, value_size, scale, window, .. }) =
            self.graph.attending(op)
        else {
            return Ok(());
        };
        let cache = self.graph[keys];
        let places = self.gathered_places(op);
        let gathered = places.is_some();
        let shape =
            if gathered { Shape { spans: self.shape.tokens, longest: 1, ..self.shape } } else { self.shape };
        let heads = self.graph[value].width / value_size;
        let queries = u64::from(shape.longest) * u64::from(heads / cache.heads);
        let encodings = [keys, values.unwrap_or(keys)].map(|id| self.graph[id].encoding);
        let is_narrow = !encodings.iter().any(|encoding| matches!(encoding, Encoding::F32 | Encoding::BF16));
        let flash = Flash::of(self.profile, cache.width, value_size).filter(|_| is_narrow && !gathered);
        let storing = flash.is_some_and(|flash| queries <= flash.queries.into())
            && shape.tokens == 1
            && values.is_some()
            && encodings == [Encoding::F16; 2]
            && self.profile.bindings >= STORING_BINDINGS;
        let before_rope = [q, k].map(|operand| self.bound.plan.fusion.before_rope(self.graph, operand));
        if !storing {
            before_rope.into_iter().for_each(|norm| self.make(norm));
            self.store(k, keys, !gathered)?;
            v.zip(values).map(|(v, values)| self.store(v, values, false)).transpose()?;
        }
        if let Op::CompressedAttention { compressed, entries, .. } = *op {
            self.store(compressed, entries, false)?;
        }

        let quads =
            query_quads(cache.width, value_size)?.min(queries.div_ceil(4).next_power_of_two().min(4) as u32);
        let at_once = flash.map_or(4 * quads, |flash| flash.queries);
        let tiles = queries.div_ceil(at_once.into()) as u32;
        let seen =
            window.map_or(shape.reach, |window| shape.reach.min(window.saturating_add(shape.longest - 1)));
        let seen = places.unwrap_or(seen);
        let groups = tiles.saturating_mul(cache.heads).saturating_mul(shape.spans);
        let wanted = WANTED_GROUPS[self.profile.software as usize].div_ceil(groups);
        let splits = wanted.min(seen.div_ceil(THREADS)).min(MAX_PARTIALS / shape.tokens).max(1);

        let octets = cache.width.div_ceil(8);
        let parts = THREADS / (quads * value_size.div_ceil(8));
        // A position bias has a loop for each of a thread's scores.
        let others = if matches!(op, Op::BiasedAttention { relative: Some(_), .. }) { 64 } else { 8 };
        let iterations =
            u64::from(seen.div_ceil(THREADS * splits)) * u64::from(octets + THREADS.div_ceil(parts) + others);
        self.allow_iterations(iterations, "attend to a context this long")?;

        let template = if flash.is_some() { "flash.wgsl" } else { "attention.wgsl" };
        let mut launch = Launch::new(template, [tiles, cache.heads * splits, shape.spans]);
        launch.work = u64::from(seen.div_ceil(splits)) * u64::from(at_once * (cache.width + value_size));
        if let Some(flash) = flash {
            launch.set("threads", flash.threads()).set("slices", flash.slices).set("storing", storing);
            launch.teams(flash.lanes, self.profile).matrices(self.profile);
            let mut normed = Vec::new();
            for (name, norm) in ["x", "k"].into_iter().zip(before_rope) {
                if let Some((_, _, epsilon)) = self.unmade_norm(norm) {
                    launch.float(&format!("{name}_epsilon"), epsilon);
                    normed.push(name);
                }
            }
            launch.set("normed", normed);
        } else {
            launch.teams(THREADS / quads, self.profile).set("quads", quads).set("unroll", self.unroll(4));
            launch.set("key_unroll", self.unroll((1 << octets.trailing_zeros()).min(8 / quads)));
        }
        if let Some(v) = v.filter(|_| storing) {
            self.function(&mut launch, "k", k);
            self.function(&mut launch, "v", v);
        }
        let mut caches = Vec::new();
        for (name, id) in [("keys", keys)].into_iter().chain(values.map(|values| ("values", values))) {
            caches.push(self.cache(name, id, id == keys && !gathered)?);
            let bind = if storing { Launch::write } else { Launch::read };
            bind(&mut launch, name, &self.bound.caches[id.index()]);
        }
        launch.set("caches", caches).set("gathered", gathered);
        launch.set("kv_heads", cache.heads).set("sharing", heads / cache.heads).set("value_size", value_size);
        launch.number("pool", cache.pool.unwrap_or_default()).number("window", window.unwrap_or(u32::MAX));
        launch.number("splits", splits).float("scale", scale);
        let partials = self.item(BufferKey::Partials(value));
        let result = self.value(value);
        launch.write("partials", partials).write("result", result);
        self.with_sinks(&mut launch, op, heads);
        self.with_options(&mut launch, op)?;
        self.with_step(&mut launch);
        self.input(&mut launch, q);
        self.launches.push(launch);

        if splits > 1 {
            let mut merge =
                Launch::new("merge.wgsl", [value_size.div_ceil(THREADS), shape.tokens * heads, 1]);
            merge.number("size", value_size).number("splits", splits);
            merge.set("unroll", self.unroll(8)).read("partials", partials).write("result", result);
            self.with_sinks(&mut merge, op, heads);
            self.launches.push(merge);
        }
        Ok(())
    }
}
