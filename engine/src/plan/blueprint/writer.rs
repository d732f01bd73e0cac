//! Turns a component's stages into tasks, and gives their values, weights and caches places in buffers.

use std::collections::HashMap;
use std::ops::Range;

use plimsoll_backend_api::Bindings;
use plimsoll_backend_api::graph::{Op, ValueId};
use plimsoll_model::{Side, Source, Stage};
use plimsoll_placement::{HOST, Placement, Role};

use super::read_ahead::add_guesses;
use super::{Blueprint, BufferOffset, Choices, Contents, Stream, Task, TaskList};
use crate::plan::component::Component;
use crate::plan::cut::Piece;
use crate::plan::layout::Placed;
use crate::plan::offload::{Offload, OffloadMode};
use crate::plan::price::Residence;
use crate::plan::stage_io::StageValue;

/// Adds one component to a blueprint.
pub(super) struct Writer<'a, 'b> {
    pub(super) blueprint: &'b mut Blueprint<'a>,
    pub(super) component: &'a Component,
    context: u32,
    list: TaskList<'a>,
    /// By device and id, the caches that its stages share.
    shared_caches: HashMap<(usize, u8), usize>,
    /// Every place where each side is, the one where it was made first.
    sides: HashMap<Side, Vec<BufferOffset>>,
    /// The pieces that choose streamed experts on the host.
    routers: Vec<&'a Piece>,
}

/// Pieces that do not wait for one another. All their inputs are copied before any of them runs, and the host's
/// run last, so the devices work at the same time.
#[derive(Default)]
struct Wave<'a> {
    made: Vec<ValueId>,
    copies: Vec<Task<'a>>,
    on_gpus: Vec<Task<'a>>,
    on_host: Vec<Task<'a>>,
}

impl<'a> Wave<'a> {
    fn end(&mut self) -> impl Iterator<Item = Task<'a>> + use<'a> {
        let Self { copies, on_gpus, on_host, .. } = std::mem::take(self);
        copies.into_iter().chain(on_gpus).chain(on_host)
    }
}

impl<'a, 'b> Writer<'a, 'b> {
    /// Adds the buffers of a component's `stages`, and returns their tasks.
    pub(super) fn write(
        blueprint: &'b mut Blueprint<'a>,
        component: &'a Component,
        stages: &[(&'a Stage, &'a Placed)],
        placement: &Placement,
    ) -> TaskList<'a> {
        let mut list = TaskList::default();
        for device in 0..placement.usage.len() {
            let most = stages.iter().map(|(_, placed)| placed.cut.scratch[device]).max();
            list.scratch.push(blueprint.add_if_any(device, most.unwrap_or_default(), Contents::Scratch));
        }
        let context = placement.context;

        let mut writer = Self {
            blueprint,
            component,
            context,
            list,
            shared_caches: HashMap::new(),
            sides: HashMap::new(),
            routers: Vec::new(),
        };
        for (index, (stage, placed)) in stages.iter().enumerate() {
            if index == component.fill_stages() {
                writer.list.fill_tasks = std::mem::take(&mut writer.list.tasks);
                // The other tasks cannot count on the copies that those make.
                writer.sides.values_mut().for_each(|places| places.truncate(1));
            }
            let first = writer.list.tasks.len();
            writer.add_stage(index, stage, placed);
            if stage.is_windowed {
                let own = writer.list.tasks.split_off(first);
                writer.list.tasks.push(Task::InWindows(own));
            }
        }
        let sides = component.model.sides.iter();
        writer.list.sides =
            sides.filter_map(|&(side, shape)| Some((side, writer.sides.get(&side)?[0], shape))).collect();
        add_guesses(&mut writer.list.tasks, &writer.routers);
        writer.list
    }

    pub(super) fn in_scratch(&self, device: usize, offset: u64) -> BufferOffset {
        (self.list.scratch[device].expect("every piece is charged scratch"), offset)
    }

    fn add_stage(&mut self, index: usize, stage: &'a Stage, placed: &'a Placed) {
        let cut = &placed.cut;
        let packed: Vec<Option<usize>> = (placed.buffers.packed.iter().enumerate())
            .map(|(device, &bytes)| self.blueprint.add_if_any(device, bytes, Contents::Weights(Vec::new())))
            .collect();
        if let Some((history, cache)) = placed.buffers.history.zip(self.component.model.row_cache()) {
            let contents = Contents::Cache { pool: None, unit: history.unit.0 };
            let history = self.blueprint.add(HOST, history.at(self.context), contents);
            self.list.caches.push(history);
            self.list.ngrams = Some([history, self.blueprint.add(HOST, cache.bytes(), Contents::Slots)]);
        }
        // Every place where each value is, the one where it was made first.
        let mut places: HashMap<ValueId, Vec<BufferOffset>> = HashMap::new();
        for input in stage.graph.inputs() {
            places.insert(
                input,
                match StageValue::of(stage, input) {
                    Some(StageValue::Side(side)) => self.side(side, cut.pieces[0].device),
                    _ => vec![self.list.results[0].0],
                },
            );
        }

        let streamed = |residence: &&Residence| matches!(residence, Residence::Streamed { .. });
        let last_stream =
            self.blueprint.streams.len() + placed.buffers.weights.iter().flatten().filter(streamed).count();
        // Where a GPU takes a share, what the host will need is not known ahead.
        let shared = placed
            .buffers
            .offloaded
            .iter()
            .any(|offloaded| !offloaded.is_empty() && self.has_slots(offloaded));
        let mut wave = Wave::default();
        for (number, piece) in cut.pieces.iter().enumerate() {
            let Piece { device, segment, .. } = piece;
            if segment.inputs.iter().any(|value| wave.made.contains(value)) {
                self.list.tasks.extend(wave.end());
            }
            let at = |&value: &ValueId| {
                let passed =
                    StageValue::of(stage, value).map(|passed| self.component.stage_io.offset(passed, index));
                self.in_scratch(*device, passed.unwrap_or_else(|| cut.transfers[&(*device, value)]))
            };
            let mut bindings = Bindings::new(self.in_scratch(*device, cut.working[*device]));
            bindings.inputs = segment.inputs.iter().map(at).collect();
            bindings.outputs = segment.outputs.iter().map(at).collect();
            for (&value, &to) in segment.inputs.iter().zip(&bindings.inputs) {
                let places = places.entry(value).or_default();
                if !places.contains(&to) {
                    wave.copies.push(Task::Copy { from: places[0], to, shape: stage.graph[value] });
                    places.push(to);
                }
            }
            places
                .extend(segment.outputs.iter().zip(&bindings.outputs).map(|(&value, &at)| (value, vec![at])));
            wave.made.extend(&segment.outputs);

            let tasks = if *device == HOST { &mut wave.on_host } else { &mut wave.on_gpus };
            let sources: Vec<&Source> = segment.weights.iter().map(|id| &stage.sources[id.index()]).collect();
            let streams = self.bind_weights(
                piece,
                &sources,
                &placed.buffers.weights[number],
                packed[*device],
                &mut bindings,
            );
            self.bind_caches(stage, placed, number, &mut bindings);
            let offloaded = &placed.buffers.offloaded[number];
            let start = |offload: &Offload| cut.working[offload.gpu];
            match &piece.offload {
                Some(offload @ Offload { mode: OffloadMode::FromRows(from), .. }) => {
                    tasks.push(self.offload_long_steps(
                        piece,
                        &sources,
                        (offload, start(offload)),
                        *from,
                        bindings,
                    ));
                }
                Some(offload) if self.has_slots(offloaded) => {
                    let weights = (&sources[..], &offloaded[..], packed[offload.gpu]);
                    tasks.push(self.share(piece, weights, (offload, start(offload)), streams, bindings));
                }
                _ => {
                    let choices = routing(piece, &bindings).filter(|_| !streams.is_empty());
                    let later = streams.start..if shared { streams.end } else { last_stream };
                    tasks.extend(
                        choices
                            .filter(|_| later != streams)
                            .map(|choices| Task::Prefetch { choices, streams: later.clone() }),
                    );
                    tasks.extend(choices.map(|choices| Task::Fetch { choices, streams }));
                    let routed = routed(piece, &bindings).filter(|_| *device == HOST && !later.is_empty());
                    self.routers.extend(routed.map(|_| piece));
                    tasks.push(Task::Run { lowered: &piece.lowered, bindings });
                    tasks.extend(routed.map(|choices| Task::Prefetch { choices, streams: later }));
                }
            }
        }
        self.list.tasks.extend(wave.end());
        self.sides.extend(stage.sides.iter().map(|(value, side)| (*side, places[value].clone())));
        self.list.results =
            stage.graph.outputs().iter().map(|&output| (places[&output][0], stage.graph[output])).collect();
        if stage.role == Role::Input {
            let (at, shape) = self.list.results[0];
            self.list.tasks.push(Task::Replace { at, shape });
        }
    }

    /// Every place where a side is. One that no stage has made is fed, on `device`.
    fn side(&mut self, side: Side, device: usize) -> Vec<BufferOffset> {
        self.sides.get(&side).cloned().unwrap_or_else(|| {
            let at = self.in_scratch(device, self.component.stage_io.offset(StageValue::Side(side), 0));
            self.list.fed.push((side, at));
            vec![at]
        })
    }

    /// Returns the streams that it adds.
    pub(super) fn bind_weights(
        &mut self,
        Piece { device, segment, .. }: &'a Piece,
        sources: &[&'a Source],
        residences: &[Residence],
        packed: Option<usize>,
        bindings: &mut Bindings<BufferOffset>,
    ) -> Range<usize> {
        let packed = || packed.expect("what is packed has a size");
        let first_stream = self.blueprint.streams.len();
        for ((&weight, &source), &residence) in segment.graph.weights().iter().zip(sources).zip(residences) {
            let file = self.component.file.holding(source);
            let mut slots = (self.in_scratch(*device, self.component.stage_io.identity), weight.experts);
            bindings.weights.push(match residence {
                Residence::Packed(offset) => {
                    if let Contents::Weights(weights) = &mut self.blueprint.buffers[packed()].contents {
                        weights.push((offset, weight, file, source.clone()));
                    }
                    (packed(), offset)
                }
                Residence::Alone { bytes, mapped, shared } => {
                    let contents = match mapped {
                        true => Contents::Mapped(file, source.clone()),
                        false => Contents::Weights(vec![(0, weight, file, source.clone())]),
                    };
                    let held = shared.and_then(|id| self.blueprint.shared.get(&(*device, id)).copied());
                    let buffer = held.unwrap_or_else(|| self.blueprint.add(*device, bytes, contents));
                    self.blueprint.shared.extend(shared.map(|id| ((*device, id), buffer)));
                    (buffer, 0)
                }
                Residence::Streamed { class, table } => {
                    let class = class + if *device == HOST { 0 } else { self.blueprint.host_classes };
                    let (buffer, count) =
                        self.blueprint.classes[class].expect("the plan has slots for every streamed tensor");
                    slots = ((packed(), table), count);
                    self.blueprint.streams.push(Stream { weight, file, source, class, table: slots.0 });
                    (buffer, 0)
                }
            });
            if weight.experts > 0 {
                bindings.slot_tables.push(slots.0);
                bindings.slot_counts.push(slots.1);
            }
        }
        first_stream..self.blueprint.streams.len()
    }

    fn bind_caches(
        &mut self,
        stage: &Stage,
        placed: &Placed,
        number: usize,
        bindings: &mut Bindings<BufferOffset>,
    ) {
        let Piece { device, segment, .. } = &placed.cut.pieces[number];
        for (cost, &id) in placed.buffers.caches[number].iter().zip(&segment.caches) {
            bindings.cache_units.push(cost.units.at(self.context));
            if let Some(&offset) = placed.cut.transients.get(&id) {
                bindings.caches.push(self.in_scratch(*device, offset));
                continue;
            }
            let shared = stage.shared_caches[id.index()].map(|id| (*device, id));
            let contents = Contents::Cache { pool: stage.graph[id].pool, unit: cost.unit.0 };
            let held = shared.and_then(|key| self.shared_caches.get(&key).copied());
            let buffer = held.unwrap_or_else(|| self.blueprint.add(*device, cost.at(self.context), contents));
            self.shared_caches.extend(shared.zip(Some(buffer)));
            self.list.caches.extend(held.is_none().then_some(buffer));
            bindings.caches.push((buffer, 0));
        }
    }
}

/// The input by which a piece chooses its experts.
pub(super) fn routing(piece: &Piece, bindings: &Bindings<BufferOffset>) -> Option<Choices<BufferOffset>> {
    let graph = &piece.segment.graph;
    let routes = |input: ValueId| {
        graph.ops().iter().any(|op| matches!(*op, Op::ExpertMatMul { choices, .. } if choices == input))
    };
    let (input, &at) = graph.inputs().zip(&bindings.inputs).find(|(input, _)| routes(*input))?;
    Some(Choices { at, shape: graph[input] })
}

/// The choices that a piece's router makes.
fn routed(piece: &Piece, bindings: &Bindings<BufferOffset>) -> Option<Choices<BufferOffset>> {
    let graph = &piece.segment.graph;
    let (&output, &at) = graph
        .outputs()
        .iter()
        .zip(&bindings.outputs)
        .find(|(output, _)| graph.op(**output).router_logits().is_some())?;
    Some(Choices { at, shape: graph[output] })
}
