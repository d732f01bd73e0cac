//! Turns a bound plan into the launches for a step of some size. Nothing here touches a driver.

mod attention;
mod index;
mod matmul;
mod recurrent;
mod route;
mod rows;
mod streams;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) use attention::AttentionShape;
pub(crate) use index::IndexShape;
pub(crate) use matmul::{FEW_ROWS, MatMulShape};
use plimsoll_backend_api::graph::{Activation, CacheId, Graph, Op, ValueId, WeightId};
use plimsoll_backend_api::{Bindings, Error, Result};
use plimsoll_gpu_kernels::Kernel;
use plimsoll_gpu_kernels::records::{self, Record};
use plimsoll_lowering::{Instruction, Prologue};

use crate::lower::{BufferKey, Plan};
use crate::step::{Places, Size};
use crate::{Launch, Traits};

/// The shared memory that every card gives a block.
const SHARED_BYTES: u32 = 64 << 10;

/// A plan with its addresses.
pub(crate) struct Program {
    /// No two programs have the same one, so it can name their graphs.
    pub(crate) number: u64,
    plan: Arc<Plan>,
    bindings: Bindings<u64>,
}

impl Program {
    pub(crate) fn new(plan: Arc<Plan>, bindings: Bindings<u64>) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self { number: MADE.fetch_add(1, Ordering::Relaxed), plan, bindings }
    }

    pub(crate) fn launches(&self, size: Size, places: Places, traits: &Traits) -> Vec<Launch> {
        let plan = &*self.plan;
        let bindings = &self.bindings;
        let mut frame = Frame {
            plan,
            graph: &plan.graph,
            bindings,
            size,
            places,
            traits,
            launches: Vec::new(),
            settled: None,
        };
        let mut instructions = plan.fusion.instructions().iter().enumerate().peekable();
        while let Some((index, instruction)) = instructions.next() {
            if frame.rows(instruction.results()[0]) == 0 {
                continue;
            }
            let start = frame.address(BufferKey::Workspace(index));
            let workspace = plan.workspaces[index].map(|offset| start + offset);
            match *instruction {
                Instruction::Op(value) => match plan.graph.op(value) {
                    op if plan.graph.attending(op).is_some() => frame.attend(value, workspace),
                    Op::Index { .. } => frame.index(value, workspace),
                    op if !op.caches().is_empty() => frame.recur(value),
                    _ => frame.single(value),
                },
                Instruction::MatMuls(ref matmuls) => {
                    let route = instructions.peek().and_then(|(_, next)| frame.route_after(matmuls, next));
                    instructions.next_if(|_| route.is_some());
                    frame.multiply(matmuls, route, workspace);
                }
            }
        }
        frame.launches
    }
}

/// One program in one step.
struct Frame<'a> {
    plan: &'a Plan,
    graph: &'a Graph,
    bindings: &'a Bindings<u64>,
    size: Size,
    places: Places,
    traits: &'a Traits,
    launches: Vec<Launch>,
    /// The choices that the last matmul read. A later kernel can read those without waiting.
    settled: Option<ValueId>,
}

impl Frame<'_> {
    fn launch(&mut self, kernel: Kernel, grid: [u32; 3], shared_bytes: u32, record: &impl Record) {
        self.launches.push(Launch::new(kernel, grid, shared_bytes, record));
    }

    fn rows(&self, value: ValueId) -> u32 {
        self.size.rows(self.graph[value].rows)
    }

    fn width(&self, value: ValueId) -> u32 {
        self.graph[value].width
    }

    /// The address of a value, or 0 for none.
    fn value(&self, value: impl Into<Option<ValueId>>) -> u64 {
        value.into().map_or(0, |value| self.address(value.into()))
    }

    fn address(&self, key: BufferKey) -> u64 {
        let (start, offset) = self.plan.locations[&key].resolve(self.bindings);
        start + offset
    }

    fn prologue(&self, operand: ValueId) -> Prologue {
        self.plan.fusion.prologue(self.graph, operand)
    }

    /// The address of a weight, or 0 for none.
    fn weight(&self, weight: impl Into<Option<WeightId>>) -> u64 {
        weight.into().map_or(0, |weight| self.bindings.weights[weight.index()])
    }

    fn cache(&self, cache: CacheId) -> records::Cache {
        self.plan.caches[cache.index()].at(self.bindings.caches[cache.index()])
    }
}

/// The shared memory for arrays of these sizes, as the kernels carve it.
fn shared_bytes<const N: usize>(arrays: [u32; N]) -> u32 {
    arrays.iter().map(|bytes| bytes.next_multiple_of(16)).sum()
}

pub(crate) fn activation_code(activation: Activation) -> Result<u32> {
    Ok(match activation {
        Activation::Silu => records::SILU,
        Activation::Gelu => records::GELU,
        Activation::Sigmoid => records::SIGMOID,
        Activation::Identity => records::IDENTITY,
        Activation::ClampedSilu => records::CLAMPED_SILU,
        Activation::SquaredRelu => records::SQUARED_RELU,
        Activation::RootSigmoid => records::ROOT_SIGMOID,
        _ => return Err(Error::unsupported(format!("there is no kernel for {activation:?}"))),
    })
}
