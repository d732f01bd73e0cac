//! A vision projector, as two small models: a tower whose rows are patches, and a merger whose rows are tokens.
//!
//! The patches of a token follow one another, so the tower's results are the merger's input as they lie.

mod merger;
mod tower;

use plimsoll_backend_api::graph::{Activation, MAX_DIMENSION, RowCount, Shape};
use plimsoll_gguf::{Array, Gguf, Tensor, Value};

use crate::builder::Builder;
use crate::keys::{Keys, Reads};
use crate::params::{MOST_HEADS, Params};
use crate::{Error, Model, Options, Reading, Result, Side, Stage, read, unread};

const MOST_BLOCKS: u32 = 256;
const POSITIONS: &str = "v.position_embd.weight";

/// The values of `clip.projector_type` that can be run.
pub fn projector_types() -> impl Iterator<Item = &'static str> {
    ["gemma3", "qwen3vl_merger"].into_iter()
}

/// What a projector takes and gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Projector {
    /// The pixels along a side of a patch.
    pub patch: u32,
    /// The patches along a side of a token.
    pub merge: u32,
    /// The patches along a side of the table of positions.
    pub side: u32,
    /// Whether an image keeps its shape, and is not stretched to that of the table.
    pub keeps_shape: bool,
    /// Is taken from each channel.
    pub mean: [f32; 3],
    /// Then divides it.
    pub deviation: [f32; 3],
    /// The text before an image, and after it.
    pub frame: [&'static str; 2],
    /// The table of positions, which is read on the host: a row for each patch of a square.
    pub positions: Tensor,
    /// It is fed [`Side::Pixels`], [`Side::Places`], [`Side::Ahead`] and perhaps [`Side::Positions`].
    pub tower: Model,
    /// It is fed each result of the tower as [`Side::Features`]. It gives the tokens' embeddings, and then what
    /// each of the language model's first blocks adds to its result.
    pub merger: Model,
}

/// The hyperparameters of both halves.
struct Sizes<'a> {
    file: &'a Gguf,
    params: Params<'a>,
    options: Options,
    is_qwen: bool,
    heads: u32,
    patch: u32,
    merge: u32,
    /// The width of a token's embedding.
    output: u32,
    /// The blocks whose results the merger takes too.
    taps: Vec<u32>,
}

impl<'a> Sizes<'a> {
    fn read(file: &'a Gguf, reads: &'a Reads) -> Result<Self> {
        let header = file.header();
        let clip = Keys { header, architecture: "clip", reads };
        if header.get::<&str>("general.architecture")? != Some("clip") {
            return Err(Error::NotAProjector);
        }
        let mut kind = None;
        for key in ["projector_type", "vision.projector_type", "audio.projector_type"] {
            kind = kind.or(clip.find::<&str>(key)?);
        }
        // The first files, for LLaVA, do not say.
        let kind = kind.unwrap_or("mlp");
        if !projector_types().any(|known| known == kind) {
            return Err(Error::ProjectorType(kind.into()));
        }
        let (keys, is_qwen) = (clip.under("clip.vision"), kind != "gemma3");
        let mut params = Params::plain(keys, keys.get("embedding_length", None, 1..=1 << 14)?);
        params.blocks = keys.get("block_count", None, 1..=MOST_BLOCKS)?;
        params.epsilon = keys.get("attention.layer_norm_epsilon", None, 0.0..=1.0)?;
        params.activation = match (clip.find("use_gelu")?, clip.find("use_silu")?) {
            (_, Some(true)) => Activation::Silu,
            (Some(false), _) => {
                return Err(Error::Feature("quick GELU, which clip.use_gelu = false asks for,".into()));
            }
            _ => Activation::Gelu,
        };
        let heads = keys.get("attention.head_count", None, 1..=MOST_HEADS)?;
        if !params.width.is_multiple_of(if is_qwen { 4 * heads } else { heads }) {
            return Err(keys.wrong(
                "attention.head_count",
                heads,
                format!("one that divides {}", params.width),
            ));
        }
        let (merge, usual) = if is_qwen { ("spatial_merge_size", 2) } else { ("projector.scale_factor", 4) };
        let tapped =
            |block: &u32| is_qwen && file.tensor(&format!("v.deepstack.{block}.fc1.weight")).is_some();
        Ok(Self {
            file,
            options: Options::default(),
            is_qwen,
            heads,
            patch: keys.get("patch_size", None, 1..=64)?,
            merge: keys.get(merge, Some(usual), 1..=8)?,
            output: keys.get("projection_dim", None, 1..=MAX_DIMENSION)?,
            taps: (0..params.blocks).filter(tapped).collect(),
            params,
        })
    }

    fn builder<'b>(&'b self, sides: &'b mut Vec<(Side, Shape)>) -> Builder<'b> {
        Builder::new(self.file, &self.params, &self.options, None, sides)
    }

    /// Nothing of it outlasts a step.
    fn model(&self, carried: Shape, sides: Vec<(Side, Shape)>, stages: Vec<Stage>) -> Model {
        let mut model = Model { carried, ..Model::of(&self.params, sides, stages) };
        model.pools.iter_mut().for_each(|pool| pool.transient = true);
        model
    }

    /// One number for each of red, green and blue.
    fn channels(&self, key: &str, least: f32) -> Result<[f32; 3]> {
        let array: Array<'_> = self.params.keys.require(key)?;
        let values = array.iter().take(4).map(|value| value.to().filter(|x| (least..=1e3).contains(x)));
        let values = values.collect::<Option<Vec<f32>>>().and_then(|values| values.try_into().ok());
        let expected = || format!("three numbers from {least} to 1000");
        values.ok_or_else(|| self.params.keys.wrong(key, Value::Array(array), expected()))
    }

    /// Whether a key under `clip.` that was not read changes nothing.
    fn is_inert(&self, key: &str, value: Value<'_>) -> bool {
        let is = |number: u32| unread::is_among(value, &[number as f32]);
        match key {
            "has_vision_encoder" | "has_audio_encoder" | "has_text_encoder" => true,
            // The tensors say the same.
            "vision.image_size" | "vision.is_deepstack_layers" => true,
            // The settings bound an image's size.
            "vision.image_min_pixels" | "vision.image_max_pixels" => true,
            "vision.num_channels" => is(3),
            "vision.temporal_patch_size" => is(1 + u32::from(self.is_qwen)),
            "vision.attention.head_count_kv" => is(self.heads),
            "vision.attention.head_dim" => is(self.params.width / self.heads),
            "vision.mm_patch_merge_type" => value.to() == Some("flat"),
            "has_llava_projector" | "has_minicpmv_projector" | "has_glm_projector" | "has_qwen2vl_merger" => {
                is(0)
            }
            _ => ["audio.", "gen.audio.", "has_gen_audio"].iter().any(|prefix| key.starts_with(prefix)),
        }
    }
}

fn floats(width: u32) -> Shape {
    Shape::floats(RowCount::Tokens, width)
}

/// Describes the projector in `file`, from its header alone. That may be a language model's file with one bundled.
pub fn describe_projector(file: &Gguf) -> Result<Projector> {
    let bundled = file.bundled_projector();
    let file = bundled.as_ref().unwrap_or(file);
    let reads = Reads::default();
    let sizes = Sizes::read(file, &reads)?;
    let Sizes { is_qwen, patch, merge, .. } = sizes;
    let entries = file.tensor(POSITIONS).and_then(|table| table.shape().get(1).copied());
    let side = entries.unwrap_or(1).isqrt().clamp(1, 256) as u32;
    let positions = sizes.builder(&mut Vec::new()).tensor(POSITIONS, &[sizes.params.width, side * side])?;
    if positions.encoding().decoder().is_none() {
        return Err(Error::Feature(format!("the tensor {POSITIONS:?} in {}", positions.encoding())));
    }
    if !is_qwen && !side.is_multiple_of(merge) {
        return Err(sizes.params.keys.wrong(
            "projector.scale_factor",
            merge,
            format!("one that divides {side}"),
        ));
    }
    let projector = Projector {
        patch,
        merge,
        side,
        keeps_shape: is_qwen,
        mean: sizes.channels("image_mean", -1e3)?,
        deviation: sizes.channels("image_std", 1e-3)?,
        frame: match is_qwen {
            true => ["<|vision_start|>", "<|vision_end|>"],
            false => ["\n\n<start_of_image>", "<end_of_image>\n\n"],
        },
        positions,
        tower: tower::describe(&sizes)?,
        merger: merger::describe(&sizes)?,
    };
    unread::check_keys(sizes.params.keys.under("clip"), |key, value| sizes.is_inert(key, value))?;
    // The table of positions is read on the host, and the others are for sound.
    let is_spare = |name: &str| name == POSITIONS || name.starts_with("a.") || name.starts_with("mm.a.");
    unread::check_tensors(file, projector.tower.stages.iter().chain(&projector.merger.stages), is_spare)?;
    Ok(projector)
}

impl Projector {
    /// How the language model in `file` reads this projector's tokens, if the two belong together.
    pub fn reading(&self, file: &Gguf) -> Result<Reading> {
        let reads = Reads::default();
        let (params, _) = read(file, &reads)?;
        let Params { keys, width, .. } = params;
        let output = &self.merger.stages[1].graph;
        let (given, taps) = (output[output.outputs()[0]].width, output.outputs().len() as u32 - 1);
        let wanted = keys.get("n_deepstack_layers", Some(0), 0..=params.blocks)?;
        let fault =
            if params.diffusion.is_some() || params.layer_input > 0 || keys.architecture == "deepseek2" {
                format!("a {} model cannot read its images", keys.architecture)
            } else if given != width {
                format!("its embeddings have {given} values, and the model's have {width}")
            } else if taps != wanted {
                format!("it has features for {taps} of the model's blocks, and {wanted} take them")
            } else {
                let axes = if self.keeps_shape { axes(&params)? } else { Vec::new() };
                return Ok(Reading { axes, looks_ahead: !self.keeps_shape, taps });
            };
        Err(Error::Mismatch(fault))
    }
}

/// The axes take turns for as long as each one's section lasts, and time has the pairs that are left.
fn axes(params: &Params<'_>) -> Result<Vec<usize>> {
    const KEY: &str = "rope.dimension_sections";
    let (Some(rope), Some(_)) = (&params.rope, params.keys.find::<Array<'_>>(KEY)?) else {
        return Ok(Vec::new());
    };
    let axis = |pair: u32| {
        let section = params.keys.of_layer(KEY, pair % 3, None, 0..=MOST_HEADS)?;
        Ok(if pair / 3 < section { pair as usize % 3 } else { 0 })
    };
    (0..rope.frequencies.len() as u32).map(axis).collect()
}
