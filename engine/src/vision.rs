//! Images in a step: runs the projector, and gives the model its embeddings and each token's place.

use plimsoll_backend_api::Limits;
use plimsoll_gguf::Gguf;
use plimsoll_model::{Projector, Reading, Side, describe_projector};
use plimsoll_placement::{Companion, Request};
use plimsoll_vision::{Geometry, Grid, Picture, is_image_token};

use crate::devices::after;
use crate::files::File;
use crate::member::{Member, Seat};
use crate::program::{Extras, Program};
use crate::schedule::Runner;
use crate::{Error, Feed, Images, Logits, Result};

/// Stands for an image's token where only text can be. Its embedding is replaced.
const PLACEHOLDER: u32 = 0;

/// A projector, and how it is used with one model.
#[derive(Clone, Debug)]
pub(crate) struct Sight {
    pub(crate) projector: Projector,
    pub(crate) images: Images,
    pub(crate) reading: Reading,
}

impl Sight {
    pub(crate) fn new(model: &Gguf, projector: &Gguf, request: &Request) -> Result<Self> {
        let projector = describe_projector(projector).map_err(|error| Error::of("the projector", error))?;
        let reading = projector.reading(model).map_err(|error| match error {
            plimsoll_model::Error::Mismatch(_) => {
                Error::Input(format!("the projector cannot be used: {error}"))
            }
            error => error.into(),
        })?;
        Ok(Self { images: Images::of(&projector, request.companions.image_tokens), projector, reading })
    }

    /// The tower and the merger, each sized for the largest image that the context can hold.
    pub(crate) fn members(&self, device: usize, request: &Request) -> Result<[Member; 2]> {
        let Projector { tower, merger, merge, .. } = &self.projector;
        let tokens = self.images.geometry.most_tokens().min(request.context.unwrap_or(u32::MAX));
        let (patches, most) = (tokens * merge * merge, Limits::MAX);
        if patches > most {
            let words = format!("an image of {tokens} tokens has {patches} patches, and the limit is {most}");
            return Err(Error::Input(words));
        }
        let post = (Some(Companion::Projector), File::Projector, Seat::Fixed { device, layers: usize::MAX });
        Ok([(tower, patches), (merger, tokens)].map(|(model, tokens)| {
            let limits = Limits { tokens, outputs: 1, sequences: 1, threads: request.threads };
            Member::new(post, model.clone(), limits, request)
        }))
    }
}

/// The tokens of an image that one step must take together, if the projector in `file` has that need.
pub(crate) fn least_step(file: &Gguf) -> Option<u32> {
    let projector = describe_projector(file).ok().filter(|projector| !projector.keeps_shape)?;
    Some((projector.side / projector.merge).pow(2))
}

/// An image in a sequence. The sequence may end before the image does.
#[derive(Clone, Copy)]
struct Seen {
    token: u32,
    start: u32,
    grid: Grid,
    /// Where rope has it. Text goes on from there by the image's longer side.
    time: u32,
}

impl Seen {
    fn end(&self) -> u32 {
        self.start + self.grid.tokens()
    }

    /// The time, row and column of a position that is in this image, or in the text after it.
    fn place(&self, position: u32) -> [u32; 3] {
        let (index, Grid { columns, rows, .. }) = (position - self.start, self.grid);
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
struct Survey {
    runs: Vec<Run>,
    positions: Vec<f32>,
    ahead: Vec<f32>,
}

pub(crate) struct Vision {
    sight: Sight,
    tower: Program,
    merger: Program,
    /// The picture whose results the merger has.
    encoded: Option<u32>,
    /// For each sequence, in order. Those past its end are stale.
    seen: Vec<Vec<Seen>>,
}

/// `tokens` for a program that knows nothing of images.
pub(crate) fn as_text(tokens: &[u32]) -> Vec<u32> {
    tokens.iter().map(|&token| if is_image_token(token) { PLACEHOLDER } else { token }).collect()
}

impl Vision {
    pub(crate) fn new(sight: Sight, [tower, merger]: [Program; 2], sequences: u32) -> Self {
        Self { sight, tower, merger, encoded: None, seen: vec![Vec::new(); sequences as usize] }
    }

    pub(crate) fn sight(&self) -> &Sight {
        &self.sight
    }

    pub(crate) fn fork(&mut self, from: u32, to: u32) {
        self.seen[to as usize] = self.seen[from as usize].clone();
    }

    /// Runs a step of `model`. `plain` is `feeds` [as text](as_text).
    pub(crate) fn step(
        &mut self,
        runner: &mut Runner,
        model: &mut Program,
        [feeds, plain]: [&[Feed<'_>]; 2],
    ) -> Result<()> {
        model.check_step(plain)?;
        let mut survey = Survey::default();
        for feed in feeds {
            self.survey(feed, model.len(feed.sequence)?, &mut survey)?;
        }
        let (rows, width, taps) = (survey.ahead.len(), self.merger.results[0].1, self.sight.reading.taps);
        for tap in 0..taps {
            runner.devices.write_rows(model.fed(Side::Features(tap)), [rows, width], |_, _| Ok(()))?;
        }
        let mut embeddings = Vec::new();
        for &Run { token, row, first, len } in &survey.runs {
            self.encode(runner, token)?;
            let mut values = vec![0f32; len * width];
            runner.devices.read(self.merger.result(0, first), bytemuck::cast_slice_mut(&mut values))?;
            for tap in 0..taps {
                let to = after(model.fed(Side::Features(tap)), (4 * row * width) as u64);
                runner.devices.copy(
                    self.merger.result(tap as usize + 1, first),
                    to,
                    (4 * len * width) as u64,
                )?;
            }
            embeddings.push((row, values));
        }
        let embeddings = Vec::from_iter(embeddings.iter().map(|(row, values)| (*row, &values[..])));
        let mut sides = vec![(Side::Positions, &survey.positions[..]), (Side::Ahead, &survey.ahead[..])];
        sides.retain(|&(side, _)| model.is_fed(side));
        model.step(runner, plain, Extras { sides: &sides, embeddings: &embeddings, ..Extras::default() })
    }

    /// Adds a feed that starts at position `start`.
    fn survey(&mut self, feed: &Feed<'_>, start: u32, survey: &mut Survey) -> Result<()> {
        let (seen, Sight { images, reading, .. }) = (&mut self.seen[feed.sequence as usize], &self.sight);
        seen.retain(|image| image.start < start);
        let end = start + feed.tokens.len() as u32;
        for (position, &token) in (start..).zip(feed.tokens) {
            let place = |seen: &[Seen]| seen.last().map_or([position; 3], |image| image.place(position));
            if is_image_token(token) && seen.last().is_none_or(|image| image.end() <= position) {
                let grid = find(token, &images.geometry)?.grid();
                seen.push(Seen { token, start: position, grid, time: place(seen)[0] });
            }
            let within = seen.last().filter(|image| position < image.end());
            if let Some(image) = within {
                let (all, first) = (image.grid.tokens(), position - image.start);
                if image.token != token {
                    return Err(Error::Input(format!("an image of {all} tokens ends after {first}")));
                }
                if reading.looks_ahead && image.end() > end {
                    return Err(Error::Input(format!("an image of {all} tokens must end in its step")));
                }
                if first == 0 || position == start {
                    let (row, len) = (survey.ahead.len(), image.end().min(end) - position);
                    survey.runs.push(Run { token, row, first: first as usize, len: len as usize });
                }
            }
            survey.ahead.push(within.map_or(0, |image| image.end() - 1 - position) as f32);
            let place = place(seen);
            survey.positions.extend(reading.axes.iter().map(|&axis| place[axis] as f32));
        }
        Ok(())
    }

    /// Leaves a picture's embeddings as the merger's results.
    fn encode(&mut self, runner: &mut Runner, token: u32) -> Result<()> {
        if self.encoded == Some(token) {
            return Ok(());
        }
        self.encoded = None;
        let picture = find(token, &self.sight.images.geometry)?;
        let (grid, context) = (picture.grid(), self.merger.limits.tokens);
        if grid.tokens() > context {
            return Err(Error::Input(format!("an image of {} tokens is past the context", grid.tokens())));
        }
        self.feed_tower(runner, &picture)?;
        run_alone(&mut self.tower, runner, grid.patches())?;
        for (number, &(result, width)) in (0..).zip(&self.tower.results) {
            let bytes = 4 * u64::from(grid.patches()) * width as u64;
            runner.devices.copy(result, self.merger.fed(Side::Features(number)), bytes)?;
        }
        run_alone(&mut self.merger, runner, grid.tokens())?;
        self.encoded = Some(token);
        Ok(())
    }

    fn feed_tower(&self, Runner { devices, uploader, .. }: &mut Runner, picture: &Picture) -> Result<()> {
        let (Projector { side, positions, tower, .. }, grid) = (&self.sight.projector, picture.grid());
        let patches = grid.patches() as usize;
        for &(fed, shape) in tower.sides.iter().filter(|&&(fed, _)| self.tower.is_fed(fed)) {
            devices.write_rows(self.tower.fed(fed), [patches, shape.width as usize], |patch, row| {
                let (patch, half) = (patch as u32, row.len() / 2);
                match fed {
                    Side::Pixels => {
                        row.iter_mut().zip(picture.patch(patch)).for_each(|(to, from)| *to = from)
                    }
                    Side::Places => {
                        uploader.mix(File::Projector, positions, &grid.corners(patch, *side), row)?
                    }
                    Side::Positions => {
                        row.chunks_mut(half)
                            .zip(grid.place(patch))
                            .for_each(|(half, at)| half.fill(at as f32));
                    }
                    _ => row.fill(patches as f32),
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

fn find(token: u32, geometry: &Geometry) -> Result<std::sync::Arc<Picture>> {
    let picture = Picture::find(token).filter(|picture| picture.geometry() == geometry);
    picture.ok_or_else(|| Error::Input(format!("token {token} stands for no image that this plan can take")))
}

/// One step over `rows` rows that have been fed.
fn run_alone(program: &mut Program, runner: &mut Runner, rows: u32) -> Result<()> {
    program.fork(&mut runner.devices, 0, 0, 0)?;
    let feed = Feed { sequence: 0, tokens: &vec![PLACEHOLDER; rows as usize], logits: Logits::None };
    program.step(runner, &[feed], Extras::default())
}
