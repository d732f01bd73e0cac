//! One placement as a list of buffers and a list of tasks, before any device is touched.

mod lending;

use std::collections::HashMap;
use std::ops::Range;

use plimsoll_backend_api::Bindings;
use plimsoll_backend_api::graph::{Op, Shape, ValueId, Weight};
use plimsoll_backend_api::host::Lowered;
use plimsoll_guard::Priced;
use plimsoll_model::{Side, Source, Stage};
use plimsoll_placement::{Bytes, HOST, Placement, Role};

use crate::cut::Piece;
use crate::files::File;
use crate::handover::Handed;
use crate::layout::{Layout, Placed};
use crate::loan::{Loan, Terms};
use crate::member::Member;
use crate::price::Residence;

/// A buffer's index, and an offset in it.
pub(crate) type Spot = (usize, u64);

/// What a buffer is for. Two buffers of one size with equal contents can stand for each other.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Contents {
    Scratch,
    /// Pages of this pool, or recurrent state, in units of this size.
    Cache {
        pool: Option<u32>,
        unit: u64,
    },
    /// A whole tensor in the mapped file.
    Mapped(File, Source),
    /// Weights at their offsets.
    Weights(File, Vec<(u64, Weight, Source)>),
    /// The slots of streamed experts.
    Slots,
}

#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    pub(crate) device: usize,
    pub(crate) bytes: Bytes,
    pub(crate) contents: Contents,
}

/// A tensor whose experts are read from the file as they are needed.
pub(crate) struct Stream<'a> {
    pub(crate) weight: Weight,
    pub(crate) file: File,
    pub(crate) source: &'a Source,
    pub(crate) class: usize,
    pub(crate) table: Spot,
}

/// Where a step's choices of experts are on the host.
#[derive(Clone, Copy)]
pub(crate) struct Choices<A> {
    pub(crate) at: A,
    pub(crate) shape: Shape,
}

/// One layer's experts on a GPU that has slots and on the host, in that order.
#[derive(Clone)]
pub(crate) struct Sharing<A> {
    pub(crate) streams: [Range<usize>; 2],
    pub(crate) choices: [Choices<A>; 2],
    /// Where each leaves its share of the weighted sum, and its shape.
    pub(crate) sums: ([A; 2], Shape),
}

/// As [`Action`](crate::schedule::Action), with no addresses or programs yet.
pub(crate) enum Task<'a> {
    Run { lowered: &'a Lowered, bindings: Bindings<Spot> },
    Copy { from: Spot, to: Spot, shape: Shape },
    Replace { at: Spot, shape: Shape },
    Prefetch { choices: Choices<Spot>, streams: Range<usize> },
    Share { places: Sharing<Spot>, on_gpu: Vec<Task<'a>>, on_host: Vec<Task<'a>> },
    Fetch { choices: Choices<Spot>, streams: Range<usize> },
    Upload { choices: Choices<Spot>, weight: Weight, file: File, source: &'a Source, to: Spot },
    Either { from: u32, shape: Shape, long: Vec<Task<'a>>, short: Vec<Task<'a>> },
}

/// What one member does in a step.
#[derive(Default)]
pub(crate) struct Script<'a> {
    pub(crate) tasks: Vec<Task<'a>>,
    /// Each device's scratch buffer.
    pub(crate) scratch: Vec<Option<usize>>,
    /// The buffers of its caches.
    pub(crate) caches: Vec<usize>,
    /// Where the sides that no stage makes are to be written.
    pub(crate) fed: Vec<(Side, Spot)>,
    /// The outputs of the last stage.
    pub(crate) results: Vec<(Spot, Shape)>,
}

#[derive(Default)]
pub(crate) struct Blueprint<'a> {
    pub(crate) buffers: Vec<Buffer>,
    /// One for each member.
    pub(crate) scripts: Vec<Script<'a>>,
    pub(crate) streams: Vec<Stream<'a>>,
    /// For each class of streamed experts that has slots, their buffer and their number. The host's come first.
    pub(crate) classes: Vec<Option<(usize, u32)>>,
    host_classes: usize,
    /// By device and id, the tensors that stages share.
    shared: HashMap<(usize, u8), usize>,
}

/// Adds one member to a blueprint.
struct Writer<'a, 'b> {
    blueprint: &'b mut Blueprint<'a>,
    member: &'a Member,
    context: u32,
    script: Script<'a>,
    /// By device and id, the caches that its stages share.
    shared_caches: HashMap<(usize, u8), usize>,
    /// Every place where each side is, the one where it was made first.
    sides: HashMap<Side, Vec<Spot>>,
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

impl<'a> Blueprint<'a> {
    pub(crate) fn new(layout: &'a Layout, placement: &Placement) -> Self {
        let mut blueprint = Self::default();
        for (class, &count) in layout.table().slot_classes.iter().zip(&placement.slots) {
            let buffer = blueprint.add_if_any(HOST, class.slot * count.into(), Contents::Slots);
            blueprint.classes.push(buffer.zip(Some(count)));
        }
        blueprint.host_classes = blueprint.classes.len();
        for (class, &count) in layout.table().gpu_slot_classes.iter().zip(&placement.gpu_slots) {
            let buffer = blueprint.add_if_any(class.device, class.bytes(count), Contents::Slots);
            blueprint.classes.push(buffer.zip(Some(count)));
        }
        for (number, member) in layout.members.iter().enumerate() {
            let (stages, mut script) = (layout.chosen(number, placement), Script::default());
            for device in 0..layout.targets.len() {
                let most = stages.iter().map(|(_, placed)| placed.cut.scratch[device]).max();
                script.scratch.push(blueprint.add_if_any(
                    device,
                    most.unwrap_or_default(),
                    Contents::Scratch,
                ));
            }
            let (context, (shared_caches, sides)) = (placement.context, Default::default());
            let mut writer =
                Writer { blueprint: &mut blueprint, member, context, script, shared_caches, sides };
            stages
                .iter()
                .enumerate()
                .for_each(|(index, (stage, placed))| writer.add_stage(index, stage, placed));
            let script = writer.script;
            blueprint.scripts.push(script);
        }
        blueprint
    }

    fn add(&mut self, device: usize, bytes: Bytes, contents: Contents) -> usize {
        self.buffers.push(Buffer { device, bytes, contents });
        self.buffers.len() - 1
    }

    fn add_if_any(&mut self, device: usize, bytes: Bytes, contents: Contents) -> Option<usize> {
        (bytes != Bytes::ZERO).then(|| self.add(device, bytes, contents))
    }
}

impl<'a> Writer<'a, '_> {
    fn in_scratch(&self, device: usize, offset: u64) -> Spot {
        (self.script.scratch[device].expect("every piece is charged scratch"), offset)
    }

    fn add_stage(&mut self, index: usize, stage: &'a Stage, placed: &'a Placed) {
        let cut = &placed.cut;
        let packed: Vec<Option<usize>> = (placed.buffers.packed.iter().enumerate())
            .map(|(device, &bytes)| {
                self.blueprint.add_if_any(device, bytes, Contents::Weights(self.member.file, Vec::new()))
            })
            .collect();
        // Every place where each value is, the one where it was made first.
        let mut places: HashMap<ValueId, Vec<Spot>> = HashMap::new();
        for input in stage.graph.inputs() {
            places.insert(
                input,
                match Handed::of(stage, input) {
                    Some(Handed::Aside(side)) => self.side(side, cut.pieces[0].device),
                    _ => vec![self.script.results[0].0],
                },
            );
        }

        let streamed = |residence: &&Residence| matches!(residence, Residence::Streamed { .. });
        let last_stream =
            self.blueprint.streams.len() + placed.buffers.weights.iter().flatten().filter(streamed).count();
        // Where a GPU takes a share, what the host will need is not known ahead.
        let shared = placed.buffers.lent.iter().any(|lent| !lent.is_empty() && self.has_slots(lent));
        let mut wave = Wave::default();
        for (number, piece) in cut.pieces.iter().enumerate() {
            let Piece { device, segment, .. } = piece;
            if segment.inputs.iter().any(|value| wave.made.contains(value)) {
                self.script.tasks.extend(wave.end());
            }
            let spot = |&value: &ValueId| {
                let handed =
                    Handed::of(stage, value).map(|handed| self.member.handover.offset(handed, index));
                self.in_scratch(*device, handed.unwrap_or_else(|| cut.transfers[&(*device, value)]))
            };
            let mut bindings = Bindings::new(self.in_scratch(*device, cut.working[*device]));
            bindings.inputs = segment.inputs.iter().map(spot).collect();
            bindings.outputs = segment.outputs.iter().map(spot).collect();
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
            let (lent, start) = (&placed.buffers.lent[number], |loan: &Loan| cut.working[loan.lender]);
            match &piece.loan {
                Some(loan @ Loan { terms: Terms::From(from), .. }) => {
                    tasks.push(self.lend(piece, &sources, (loan, start(loan)), *from, bindings));
                }
                Some(loan) if self.has_slots(lent) => {
                    let weights = (&sources[..], &lent[..], packed[loan.lender]);
                    tasks.push(self.share(piece, weights, (loan, start(loan)), streams, bindings));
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
                    tasks.push(Task::Run { lowered: &piece.lowered, bindings });
                    tasks.extend(routed.map(|choices| Task::Prefetch { choices, streams: later }));
                }
            }
        }
        self.script.tasks.extend(wave.end());
        self.sides.extend(stage.sides.iter().map(|(value, side)| (*side, places[value].clone())));
        self.script.results =
            stage.graph.outputs().iter().map(|&output| (places[&output][0], stage.graph[output])).collect();
        if stage.role == Role::Input {
            let (at, shape) = self.script.results[0];
            self.script.tasks.push(Task::Replace { at, shape });
        }
    }

    /// Every place where a side is. One that no stage has made is fed, on `device`.
    fn side(&mut self, side: Side, device: usize) -> Vec<Spot> {
        self.sides.get(&side).cloned().unwrap_or_else(|| {
            let spot = self.in_scratch(device, self.member.handover.offset(Handed::Aside(side), 0));
            self.script.fed.push((side, spot));
            vec![spot]
        })
    }

    /// Returns the streams that it adds.
    fn bind_weights(
        &mut self,
        Piece { device, segment, .. }: &'a Piece,
        sources: &[&'a Source],
        residences: &[Residence],
        packed: Option<usize>,
        bindings: &mut Bindings<Spot>,
    ) -> Range<usize> {
        let packed = || packed.expect("what is packed has a size");
        let first_stream = self.blueprint.streams.len();
        for ((&weight, &source), &residence) in segment.graph.weights().iter().zip(sources).zip(residences) {
            let mut slots = (self.in_scratch(*device, self.member.handover.identity), weight.experts);
            bindings.weights.push(match residence {
                Residence::Packed(offset) => {
                    if let Contents::Weights(_, weights) = &mut self.blueprint.buffers[packed()].contents {
                        weights.push((offset, weight, source.clone()));
                    }
                    (packed(), offset)
                }
                Residence::Alone { bytes, mapped, shared } => {
                    let contents = match mapped {
                        true => Contents::Mapped(self.member.file, source.clone()),
                        false => Contents::Weights(self.member.file, vec![(0, weight, source.clone())]),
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
                    self.blueprint.streams.push(Stream {
                        weight,
                        file: self.member.file,
                        source,
                        class,
                        table: slots.0,
                    });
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

    fn bind_caches(&mut self, stage: &Stage, placed: &Placed, number: usize, bindings: &mut Bindings<Spot>) {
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
            self.script.caches.extend(held.is_none().then_some(buffer));
            bindings.caches.push((buffer, 0));
        }
    }
}

/// The input by which a piece chooses its experts.
fn routing(piece: &Piece, bindings: &Bindings<Spot>) -> Option<Choices<Spot>> {
    let graph = &piece.segment.graph;
    let routes = |input: ValueId| {
        graph.ops().iter().any(|op| matches!(*op, Op::ExpertMatMul { choices, .. } if choices == input))
    };
    let (input, &at) = graph.inputs().zip(&bindings.inputs).find(|(input, _)| routes(*input))?;
    Some(Choices { at, shape: graph[input] })
}

/// The choices that a piece's router makes.
fn routed(piece: &Piece, bindings: &Bindings<Spot>) -> Option<Choices<Spot>> {
    let graph = &piece.segment.graph;
    let (&output, &at) = graph
        .outputs()
        .iter()
        .zip(&bindings.outputs)
        .find(|(output, _)| matches!(graph.op(**output), Op::Route { .. }))?;
    Some(Choices { at, shape: graph[output] })
}
