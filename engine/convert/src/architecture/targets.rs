//! Which of a converted model's matrices a module of transformers became, for an adapter of that module.
//!
//! An adapter's base may exist only as a GGUF file, so all of this goes by that file's header.

use plimsoll_gguf::{Gguf, Header};

use super::deepseek::REORDERED_ROPE;
use super::ffn::{NUMBERED, PROJECTIONS, ROLES};
use super::{CLASSES, attention, qwen35};
use crate::view::View;

/// Those whose classes go through [`llama::layers`](super::llama::layers).
const INTERLEAVED_ROPE: [&str; 5] = ["llama", "mistral3", "smollm3", "granite", "granitemoe"];

/// What a conversion did to a module's matrix.
pub(crate) enum Target {
    /// It is the table with this stem, whose rows are looked up.
    Table(&'static str),
    /// It is the matrix with this stem, in this order.
    Matrix(String, Order),
    /// Its first half of rows and its second are the gate and the up projection with this suffix.
    GateAndUp(&'static str),
    /// It is MLA's up-projection, which became a stack for the keys and one for the values.
    Latent,
    /// It is one expert's projection. The others' modules differ only in the number between `before` and `after`.
    Expert { role: &'static str, before: String, after: String },
    /// It is a parameter with all of a layer's experts: the gate with the up projection, or the down projection, each
    /// under this name in its module.
    Stack([&'static str; 2]),
}

/// How a matrix's rows or columns were rearranged.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    Kept,
    /// For RoPE's adjacent pairs, in as many heads as this key says.
    Rope(&'static str),
    /// Gated DeltaNet's value heads, in the rows that follow any queries and keys.
    ValueRows {
        after_keys: bool,
    },
    /// The same in the columns.
    ValueColumns,
}

/// A converted model.
#[derive(Clone, Copy)]
pub(crate) struct Base<'a> {
    file: &'a Gguf,
    pub(crate) architecture: &'a str,
}

impl<'a> Base<'a> {
    /// The names of the architectures that convert, if the file has another.
    pub(crate) fn new(file: &'a Gguf) -> Result<Self, (&'a str, Vec<&'static str>)> {
        let architecture = file.header().get("general.architecture").ok().flatten().unwrap_or_default();
        let mut known = Vec::from(CLASSES.map(|class| class.name));
        known.sort_unstable();
        known.dedup();
        if known.contains(&architecture) {
            Ok(Self { file, architecture })
        } else {
            Err((architecture, known))
        }
    }

    /// The keys that an adapter's conversion may read.
    pub(crate) fn keys(header: &Header) -> impl Iterator<Item = String> {
        let is_read = |key: &str| {
            ["general.architecture", REORDERED_ROPE].contains(&key)
                || key.contains(".head_count")
                || key.contains(".ssm.")
        };
        header.metadata().filter(move |(key, _)| is_read(key)).map(|(key, value)| format!("{key} {value}"))
    }

    fn count(self, key: &str) -> Option<u64> {
        let count = self.file.header().get::<u32>(&format!("{}.{key}", self.architecture)).ok()?;
        count.filter(|&count| count > 0).map(u64::from)
    }

    /// The experts, rows and columns of the matrix whose name is `stem` and `.weight`.
    pub(crate) fn matrix(self, stem: &str) -> Option<[u64; 3]> {
        let shape = self.file.tensor(&format!("{stem}.weight"))?.shape();
        Some([2, 1, 0].map(|axis| shape.get(axis).copied().unwrap_or(1))).filter(|all| !all.contains(&0))
    }

    /// The same, also for a matrix that the file has as part of another. The model itself settles how many rows a fused
    /// query, key or value projection has, so here that has the `stated` number.
    pub(crate) fn matrix_or_part(self, prefix: &str, stem: &str, stated: u64) -> Option<[u64; 3]> {
        let named = |stem: &str| self.matrix(&format!("{prefix}{stem}"));
        named(stem).or_else(|| match stem {
            "output" => named("token_embd"),
            "attn_q" | "attn_k" | "attn_v" if self.architecture != "phi3" => {
                named("attn_qkv").map(|[experts, _, columns]| [experts, stated, columns])
            }
            "ffn_gate_exps" | "ffn_up_exps" => {
                named("ffn_gate_up_exps").map(|[experts, rows, columns]| [experts, rows / 2, columns])
            }
            _ => None,
        })
    }

    /// What became of a module outside the layers, by its name in a model that is not wrapped.
    pub(crate) fn outer_target(module: &str) -> Option<Target> {
        Some(match module {
            "embed_tokens" => Target::Table("token_embd"),
            "embed_tokens_per_layer" => Target::Table("per_layer_token_embd"),
            "per_layer_model_projection" => Target::Matrix("per_layer_model_proj".into(), Order::Kept),
            "lm_head" => Target::Matrix("output".into(), Order::Kept),
            _ => return None,
        })
    }

    /// What became of a module of the layer whose tensors start with `prefix`, by its name there.
    pub(crate) fn target(self, prefix: &str, module: &str) -> Option<Target> {
        let has = |stem: &str| self.matrix(&format!("{prefix}{stem}")).is_some();
        let rope =
            |key| if INTERLEAVED_ROPE.contains(&self.architecture) { Order::Rope(key) } else { Order::Kept };
        let values = Order::ValueRows { after_keys: false };
        let shared = if has("ffn_down_shexp") { "_shexp" } else { "" };
        let is_reordered = matches!(self.file.header().get(REORDERED_ROPE), Ok(Some(true)));
        let (stem, order) = match module {
            "self_attn.q_proj" | "self_attn.q_b_proj" | "self_attn.kv_a_proj_with_mqa" if is_reordered => {
                return None;
            }
            "self_attn.q_proj" => ("attn_q", rope("attention.head_count")),
            "self_attn.k_proj" => ("attn_k", rope("attention.head_count_kv")),
            "self_attn.v_proj" => ("attn_v", Order::Kept),
            "self_attn.o_proj" | "self_attn.out_proj" => ("attn_output", Order::Kept),
            "self_attn.qkv_proj" if self.architecture == "phi3" => ("attn_qkv", Order::Kept),
            "mlp.gate_up_proj" => ("ffn_up", Order::Kept),
            "self_attn.q_a_proj" => ("attn_q_a", Order::Kept),
            "self_attn.q_b_proj" => ("attn_q_b", Order::Kept),
            "self_attn.kv_a_proj_with_mqa" => ("attn_kv_a_mqa", Order::Kept),
            "self_attn.kv_b_proj" if has("attn_k_b") => return Some(Target::Latent),
            "self_attn.kv_b_proj" => ("attn_kv_b", Order::Kept),
            "linear_attn.in_proj_qkv" => ("attn_qkv", Order::ValueRows { after_keys: true }),
            "linear_attn.in_proj_z" => ("attn_gate", values),
            "linear_attn.in_proj_a" => ("ssm_alpha", values),
            "linear_attn.in_proj_b" => ("ssm_beta", values),
            "linear_attn.out_proj" => ("ssm_out", Order::ValueColumns),
            "conv.in_proj" => ("shortconv.in_proj", Order::Kept),
            "conv.out_proj" => ("shortconv.out_proj", Order::Kept),
            "per_layer_input_gate" => ("inp_gate", Order::Kept),
            "per_layer_projection" => ("proj", Order::Kept),
            "mlp.gate" | "mlp.router" | "router.proj" => ("ffn_gate_inp", Order::Kept),
            "block_sparse_moe.gate" | "block_sparse_moe.router" | "block_sparse_moe.router.layer" => {
                ("ffn_gate_inp", Order::Kept)
            }
            "mlp.shared_expert_gate" => ("ffn_gate_inp_shexp", Order::Kept),
            "shared_mlp.input_linear" => return Some(Target::GateAndUp(shared)),
            "shared_mlp.output_linear" => {
                return Some(Target::Matrix(format!("ffn_down{shared}"), Order::Kept));
            }
            "experts" | "mlp.experts" | "block_sparse_moe.experts" => {
                return Some(Target::Stack(["gate_up_proj", "down_proj"]));
            }
            "block_sparse_moe.input_linear" | "block_sparse_moe.output_linear" => {
                return Some(Target::Stack(["weight"; 2]));
            }
            _ => return ffn_target(module),
        };
        Some(Target::Matrix(stem.into(), order))
    }

    /// The factors of an update of a matrix of `rows` by `columns`, in the order that the matrix now has. `None` if the
    /// model's keys do not suit that matrix.
    pub(crate) fn arrange(
        self,
        order: Order,
        [rows, columns]: [u64; 2],
        [a, b]: [View; 2],
    ) -> Option<[Vec<View>; 2]> {
        let delta_net = |length: u64| {
            let heads = [self.count("ssm.time_step_rank")?, self.count("ssm.group_count")?];
            (length.is_multiple_of(heads[0]) && heads[0].is_multiple_of(heads[1])).then_some(heads)
        };
        Some(match order {
            Order::Kept => [vec![a], vec![b]],
            Order::Rope(key) => {
                let heads = self.count(key).or(self.count("attention.head_count"));
                [
                    vec![a],
                    vec![attention::interleave_rope(
                        &b,
                        heads.filter(|heads| rows.is_multiple_of(2 * heads))?,
                    )],
                ]
            }
            Order::ValueRows { after_keys: false } => {
                [vec![a], vec![qwen35::reorder(&b, 0, delta_net(rows)?)]]
            }
            Order::ValueRows { after_keys: true } => {
                let keys = self.count("ssm.group_count")?.checked_mul(2 * self.count("ssm.state_size")?)?;
                let heads = delta_net(rows.checked_sub(keys).filter(|&values| values > 0)?)?;
                [vec![a], vec![b.slice(0, 0..keys), qwen35::reorder(&b.slice(0, keys..rows), 0, heads)]]
            }
            Order::ValueColumns => [vec![qwen35::reorder(&a, 1, delta_net(columns)?)], vec![b]],
        })
    }
}

/// A projection of a dense FFN, a shared expert or a routed one.
fn ffn_target(module: &str) -> Option<Target> {
    let (owner, projection) = module.rsplit_once('.')?;
    let index =
        [PROJECTIONS, NUMBERED].iter().find_map(|names| names.iter().position(|&own| own == projection))?;
    let role = ROLES[index];
    let suffix = match owner {
        "mlp" | "feed_forward" => "",
        "mlp.shared_expert" | "mlp.shared_experts" => "_shexp",
        _ => {
            let (experts, number) = owner.rsplit_once('.')?;
            let is_expert = experts.ends_with("experts") && number.parse::<u32>().is_ok();
            let before = format!("{experts}.");
            return is_expert.then(|| Target::Expert { role, before, after: format!(".{projection}") });
        }
    };
    Some(Target::Matrix(format!("ffn_{role}{suffix}"), Order::Kept))
}
