//! Images in a step: runs the projector, and gives the model its embeddings and each token's M-RoPE position.

use plimsoll_model::{Output, Side};
use plimsoll_vision::{Geometry, Grid, Picture, is_image_token};

use crate::Result;
use crate::error::ImageError;
use crate::exec::devices::after;
use crate::exec::executor::{Executor, Extras};
use crate::exec::feed::Feed;
use crate::exec::projector::ProjectorExecutors;
use crate::exec::runtime::Runtime;
use crate::plan::projector::VisionConfig;

/// Stands for an image's token where only text can be. Its embedding is replaced. It is Gemma's padding token.
const PLACEHOLDER: u32 = 0;

/// An image in a sequence. The sequence may end before the image does.
#[derive(Clone, Copy)]
struct ImageSpan {
    token: u32,
    start: u32,
    grid: Grid,
    /// Its position on the time axis of M-RoPE. Text goes on from there by the image's longer side.
    time: u32,
}

impl ImageSpan {
    fn end(&self) -> u32 {
        self.start + self.grid.tokens()
    }

    /// The time, row and column of a position that is in this image, or in the text after it.
    fn place(&self, position: u32) -> [u32; 3] {
        let index = position - self.start;
        let Grid { columns, rows, .. } = self.grid;
        match position.checked_sub(self.end()) {
            Some(past) => [self.time + columns.max(rows) + past; 3],
            None => [0, index / columns, index % columns].map(|offset| self.time + offset),
        }
    }
}

/// Consecutive tokens of one image in a step.
struct Run {
    token: u32,
    /// The first one's row in the step, and its number in the image.
    row: usize,
    first: usize,
    len: usize,
}

/// What a step needs for its images.
#[derive(Default)]
struct StepImages {
    runs: Vec<Run>,
    positions: Vec<f32>,
    lookahead: Vec<f32>,
    is_text: Vec<f32>,
}

pub(crate) struct Vision {
    config: VisionConfig,
    projector: ProjectorExecutors,
    /// The picture whose results the merger has.
    encoded: Option<u32>,
    /// For each sequence, in order. Those past its end are stale.
    spans: Vec<Vec<ImageSpan>>,
}

/// `tokens` for an executor that knows nothing of images.
pub(crate) fn as_text(tokens: &[u32]) -> Vec<u32> {
    tokens.iter().map(|&token| if is_image_token(token) { PLACEHOLDER } else { token }).collect()
}

impl Vision {
    pub(crate) fn new(config: VisionConfig, [tower, merger]: [Executor; 2], sequences: u32) -> Self {
        let projector = ProjectorExecutors { tower, merger };
        Self { config, projector, encoded: None, spans: vec![Vec::new(); sequences as usize] }
    }

    pub(crate) fn config(&self) -> &VisionConfig {
        &self.config
    }

    pub(crate) fn fork(&mut self, from: u32, to: u32) {
        if self.spans.len() <= to as usize {
            self.spans.resize(to as usize + 1, Vec::new());
        }
        self.spans[to as usize] = self.spans[from as usize].clone();
    }

    /// Makes the next picture go through the tower, even if it was the last one to.
    pub(crate) fn forget_picture(&mut self) {
        self.encoded = None;
    }

    /// Says that a sequence has no images.
    pub(crate) fn clear(&mut self, sequence: u32) {
        self.spans[sequence as usize] = Vec::new();
    }

    /// Runs a step of `model`. `plain` is `feeds` [as text](as_text).
    pub(crate) fn step(
        &mut self,
        runtime: &mut Runtime,
        model: &mut Executor,
        [feeds, plain]: [&[Feed<'_>]; 2],
    ) -> Result<()> {
        model.check_step(plain)?;
        let mut step = StepImages::default();
        for feed in feeds {
            self.add_feed(feed, model.len(feed.sequence)?, &mut step)?;
        }
        let rows = step.lookahead.len();
        let width = self.projector.merger.width(Output::Features(0));
        // The merger's results that the model takes as sides, which are zeros for text.
        let deepstack =
            (0..self.config.options.deepstack_layers).map(|layer| (layer + 1, Side::Features(layer)));
        let features =
            Vec::from_iter(deepstack.chain([(0, Side::ImageEmbeddings)]).filter(|own| model.is_fed(own.1)));
        for &(_, side) in &features {
            runtime.devices.write_rows(model.fed(side), [rows, width], |_, _| Ok(()))?;
        }
        let mut embeddings = Vec::new();
        for &Run { token, row, first, len } in &step.runs {
            self.encode(runtime, token)?;
            let result = |number: u32| self.projector.merger.result(Output::Features(number), first);
            let mut values = vec![0f32; len * width];
            runtime.devices.read(result(0), bytemuck::cast_slice_mut(&mut values))?;
            for &(number, side) in &features {
                let to = after(model.fed(side), (4 * row * width) as u64);
                runtime.devices.copy(result(number), to, (4 * len * width) as u64)?;
            }
            embeddings.push((row, values));
        }
        let embeddings = Vec::from_iter(embeddings.iter().map(|(row, values)| (*row, &values[..])));
        let mut sides = vec![
            (Side::Positions, &step.positions[..]),
            (Side::Lookahead, &step.lookahead[..]),
            (Side::IsText, &step.is_text[..]),
        ];
        sides.retain(|&(side, _)| model.is_fed(side));
        let starts =
            |stride: u32| Ok((Side::BlockPositions(stride), self.block_positions(model, feeds, stride)?));
        let blocks = model.block_strides().map(starts).collect::<Result<Vec<_>>>()?;
        sides.extend(
            blocks.iter().filter(|(_, rows)| !rows.is_empty()).map(|(side, rows)| (*side, &rows[..])),
        );
        let is_text = &step.is_text;
        model.step(
            runtime,
            plain,
            Extras { sides: &sides, embeddings: &embeddings, is_text, ..Extras::default() },
        )
    }

    /// For each token, M-RoPE's positions of the token `stride - 1` before it. The feeds' images must have been added.
    fn block_positions(&self, model: &Executor, feeds: &[Feed<'_>], stride: u32) -> Result<Vec<f32>> {
        let mut positions = Vec::new();
        for feed in feeds {
            for end in (model.len(feed.sequence)? + 1..).take(feed.tokens.len()) {
                let first = end.saturating_sub(stride);
                let image = self.spans[feed.sequence as usize].iter().rfind(|image| image.start <= first);
                let place = image.map_or([first; 3], |image| image.place(first));
                positions.extend(self.config.options.mrope_axes.iter().map(|&axis| place[axis] as f32));
            }
        }
        Ok(positions)
    }

    /// Adds a feed that starts at position `start`.
    fn add_feed(&mut self, feed: &Feed<'_>, start: u32, step: &mut StepImages) -> Result<()> {
        let spans = &mut self.spans[feed.sequence as usize];
        let VisionConfig { images, options, .. } = &self.config;
        spans.retain(|image| image.start < start);
        let end = start + feed.tokens.len() as u32;
        for (position, &token) in (start..).zip(feed.tokens) {
            let place =
                |spans: &[ImageSpan]| spans.last().map_or([position; 3], |image| image.place(position));
            if is_image_token(token) && spans.last().is_none_or(|image| image.end() <= position) {
                let grid = find(token, &images.geometry)?.grid();
                spans.push(ImageSpan { token, start: position, grid, time: place(spans)[0] });
            }
            let within = spans.last().filter(|image| position < image.end());
            if let Some(image) = within {
                let all = image.grid.tokens();
                let first = position - image.start;
                if image.token != token {
                    return Err(ImageError::Truncated { tokens: all, fed: first }.into());
                }
                if options.bidirectional && image.end() > end {
                    return Err(ImageError::SplitAcrossSteps { tokens: all }.into());
                }
                if first == 0 || position == start {
                    let row = step.lookahead.len();
                    let len = image.end().min(end) - position;
                    step.runs.push(Run { token, row, first: first as usize, len: len as usize });
                }
            }
            step.lookahead.push(within.map_or(0, |image| image.end() - 1 - position) as f32);
            step.is_text.push(within.is_none().into());
            let place = place(spans);
            step.positions.extend(options.mrope_axes.iter().map(|&axis| place[axis] as f32));
        }
        Ok(())
    }

    /// Leaves a picture's embeddings as the merger's results.
    fn encode(&mut self, runtime: &mut Runtime, token: u32) -> Result<()> {
        if self.encoded == Some(token) {
            return Ok(());
        }
        self.encoded = None;
        let picture = find(token, &self.config.images.geometry)?;
        self.projector.encode(runtime, &self.config.projector, &picture)?;
        self.encoded = Some(token);
        Ok(())
    }
}

fn find(token: u32, geometry: &Geometry) -> Result<std::sync::Arc<Picture>> {
    let picture = Picture::find(token).filter(|picture| picture.geometry() == geometry);
    Ok(picture.ok_or(ImageError::Unknown { token })?)
}
