//! One placement as a list of buffers and a list of tasks, before any device is touched.

mod offload;
mod read_ahead;
mod writer;

use std::collections::HashMap;
use std::ops::Range;

use plimsoll_backend_api::Bindings;
use plimsoll_backend_api::graph::{Shape, Weight};
use plimsoll_backend_api::host::Lowered;
use plimsoll_guard::Priced;
use plimsoll_model::{Side, Source};
use plimsoll_placement::{Bytes, HOST, Placement};

use crate::plan::files::File;
use crate::plan::layout::Layout;
use writer::Writer;

/// A buffer's index, and an offset in it.
pub(crate) type BufferOffset = (usize, u64);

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
    Weights(Vec<(u64, Weight, File, Source)>),
    /// The slots of streamed experts, or of a table's rows.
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
    pub(crate) table: BufferOffset,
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

/// As the executor's `Action`, with no addresses or programs yet.
pub(crate) enum Task<'a> {
    Run {
        lowered: &'a Lowered,
        bindings: Bindings<BufferOffset>,
    },
    Copy {
        from: BufferOffset,
        to: BufferOffset,
        shape: Shape,
    },
    Replace {
        at: BufferOffset,
        shape: Shape,
    },
    Prefetch {
        choices: Choices<BufferOffset>,
        streams: Range<usize>,
    },
    Guess {
        choices: Choices<BufferOffset>,
        streams: Range<usize>,
    },
    Share {
        places: Sharing<BufferOffset>,
        on_gpu: Vec<Task<'a>>,
        on_host: Vec<Task<'a>>,
    },
    Fetch {
        choices: Choices<BufferOffset>,
        streams: Range<usize>,
    },
    Upload {
        choices: Choices<BufferOffset>,
        weight: Weight,
        file: File,
        source: &'a Source,
        to: BufferOffset,
    },
    Either {
        from: u32,
        shape: Shape,
        long: Vec<Task<'a>>,
        short: Vec<Task<'a>>,
    },
    InWindows(Vec<Task<'a>>),
}

/// What one component does in a step.
#[derive(Default)]
pub(crate) struct TaskList<'a> {
    pub(crate) tasks: Vec<Task<'a>>,
    /// What it does instead in a step that only fills its cache.
    pub(crate) fill_tasks: Vec<Task<'a>>,
    /// Each device's scratch buffer.
    pub(crate) scratch: Vec<Option<usize>>,
    /// The buffers of its caches.
    pub(crate) caches: Vec<usize>,
    /// With n-gram embeddings, the buffers of each sequence's last tokens and of the cached rows.
    pub(crate) ngrams: Option<[usize; 2]>,
    /// Where the sides that no stage makes are to be written.
    pub(crate) fed: Vec<(Side, BufferOffset)>,
    /// Where each side is made or fed.
    pub(crate) sides: Vec<(Side, BufferOffset, Shape)>,
    /// The outputs of the last stage.
    pub(crate) results: Vec<(BufferOffset, Shape)>,
}

#[derive(Default)]
pub(crate) struct Blueprint<'a> {
    pub(crate) buffers: Vec<Buffer>,
    /// One for each component.
    pub(crate) task_lists: Vec<TaskList<'a>>,
    pub(crate) streams: Vec<Stream<'a>>,
    /// For each class of streamed experts that has slots, their buffer and their number. The host's come first.
    pub(crate) classes: Vec<Option<(usize, u32)>>,
    host_classes: usize,
    /// By device and id, the tensors that stages share.
    shared: HashMap<(usize, u8), usize>,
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
        for (number, component) in layout.components.iter().enumerate() {
            let stages = layout.chosen(number, placement);
            let list = Writer::write(&mut blueprint, component, &stages, placement);
            blueprint.task_lists.push(list);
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
