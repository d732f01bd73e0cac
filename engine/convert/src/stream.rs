//! Re-encodes tensors in small pieces on every core, and hands the pieces over in order.
//!
//! Of `n` workers, each takes every `n`th piece and may run only a little ahead of the writer, so
//! memory depends on the number of cores and not on the size of the model or of any tensor.

use std::num::NonZero;
use std::sync::mpsc;
use std::thread;

use plimsoll_gguf::{Encoding, TensorSpec};

use crate::Error;
use crate::recipe::{Recipe, Span, Values};

/// The values in a piece: whole blocks of every encoding, and few enough to stay in a core's cache.
const PIECE_VALUES: u64 = 1 << 16;
/// The finished pieces that a worker may have waiting.
const QUEUED_PIECES: usize = 4;

/// One tensor's values and the encoding to give them.
pub struct Job<'a> {
    name: &'a str,
    values: &'a Values,
    encoding: Encoding,
}

/// Pairs each tensor with its encoding, and checks that there is a way from the one it has.
pub fn prepare<'a>(recipe: &'a Recipe, specs: &[TensorSpec]) -> Result<Vec<Job<'a>>, Error> {
    let pair = |(tensor, spec): (&'a crate::recipe::Tensor, &TensorSpec)| {
        let job = Job { name: &tensor.name, values: &tensor.values, encoding: spec.encoding() };
        let stuck = |span: &&Span| span.encoding != job.encoding && span.encoding.decoder().is_none();
        let Some(span) = job.spans().iter().find(stuck) else { return Ok(job) };
        let readable: Vec<_> =
            Encoding::ALL.iter().filter(|e| e.decoder().is_some()).map(|e| e.name()).collect();
        let what = format!("converting tensor {:?} from {}", span.tensor, span.encoding);
        Err(Error::unsupported(&span.input.path, what, &readable))
    };
    recipe.tensors.iter().zip(specs).map(pair).collect()
}

/// Passes the data of every job to `write`, in order. The first error in that order ends the run.
pub fn run(jobs: &[Job], write: &mut dyn FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error> {
    let workers = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let mut queues = Vec::new();
        for worker in 0..workers {
            let (sender, queue) = mpsc::sync_channel(QUEUED_PIECES);
            let work = move || {
                let mut scratch = Vec::new();
                let pieces = jobs.iter().flat_map(|job| job.pieces().map(move |piece| (job, piece)));
                for (job, piece) in pieces.skip(worker).step_by(workers) {
                    // Sending fails once the writer has given up.
                    if sender.send(job.convert(piece, &mut scratch)).is_err() {
                        break;
                    }
                }
            };
            thread::Builder::new().spawn_scoped(scope, work).map_err(Error::Thread)?;
            queues.push(queue);
        }
        queues.iter().cycle().map_while(|queue| queue.recv().ok()).try_for_each(|bytes| write(&bytes?))
    })
}

/// Part of a job's values.
enum Piece<'a> {
    Stored { span: &'a Span, start: u64, values: u64 },
    Computed(&'a [f32]),
}

impl<'a> Job<'a> {
    fn spans(&self) -> &'a [Span] {
        match self.values {
            Values::Joined(spans) => spans,
            Values::Interleaved { span, .. } => std::slice::from_ref(span),
            Values::Computed(_) => &[],
        }
    }

    fn pieces(&self) -> impl Iterator<Item = Piece<'a>> + use<'a> {
        let (size, computed) = match self.values {
            Values::Joined(_) => (PIECE_VALUES, None),
            Values::Interleaved { rows, row, .. } => {
                (PIECE_VALUES.next_multiple_of((rows * row) as u64), None)
            }
            Values::Computed(values) => (PIECE_VALUES, Some(Piece::Computed(values))),
        };
        let split = move |span: &'a Span| {
            let starts = (0..span.values).step_by(size as usize);
            starts.map(move |start| Piece::Stored { span, start, values: size.min(span.values - start) })
        };
        self.spans().iter().flat_map(split).chain(computed)
    }

    fn convert(&self, piece: Piece, values: &mut Vec<f32>) -> Result<Vec<u8>, Error> {
        let span = match piece {
            Piece::Stored { span, start, values } => span.part(start, values),
            Piece::Computed(values) => return self.check(self.name, values).map(|()| self.encode(values)),
        };
        let mut bytes = span.read()?;
        if let Values::Interleaved { rows, row, .. } = *self.values {
            bytes = interleave(&bytes, rows, row * span.encoding.block_bytes());
        }
        // `prepare` lets an encoding without a decoder through only to be copied.
        let Some(decoder) = span.encoding.decoder() else { return Ok(bytes) };
        values.resize(span.values as usize, 0.0);
        decoder.decode(&bytes, values);
        self.check(&span.tensor, values)?;
        Ok(if span.encoding == self.encoding { bytes } else { self.encode(values) })
    }

    fn encode(&self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; values.len() / self.encoding.block_values() * self.encoding.block_bytes()];
        self.encoding.codec().expect("file types use only encodings with codecs").encode(values, &mut bytes);
        bytes
    }

    /// Refuses values that the output would hold as NaN or infinity, or clip.
    fn check(&self, tensor: &str, values: &[f32]) -> Result<(), Error> {
        let limit = match self.encoding {
            Encoding::F32 => f32::MAX,
            Encoding::BF16 => f32::from_bits(0x7f7f_0000),
            // The largest 16-bit float. The quantized encodings keep their scales in those.
            _ => 65504.0,
        };
        let fits = |value: &f32| value.abs() <= limit;
        // With no early exit this pass vectorizes, and the search below is rarely needed.
        if values.iter().fold(true, |all, value| all & fits(value)) {
            return Ok(());
        }
        let (tensor, value) = (tensor.into(), values.iter().copied().find(|v| !fits(v)).unwrap_or(f32::NAN));
        Err(match value.is_finite() {
            true => Error::TooLarge { tensor, value, encoding: self.encoding },
            false => Error::NotFinite { tensor, value },
        })
    }
}

/// Within each head of `rows` rows, alternates the rows of the first half with those of the second.
fn interleave(heads: &[u8], rows: usize, row_bytes: usize) -> Vec<u8> {
    let mut result = Vec::with_capacity(heads.len());
    for head in heads.chunks(rows * row_bytes) {
        let (first, second) = head.split_at(head.len() / 2);
        for (first, second) in first.chunks(row_bytes).zip(second.chunks(row_bytes)) {
            result.extend_from_slice(first);
            result.extend_from_slice(second);
        }
    }
    result
}
