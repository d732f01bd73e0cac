//! Prices a stage from the sizes of its tensors alone, for a model that no backend has lowered.

use std::convert::Infallible;

use crate::{Bytes, CacheCost, Charge, HOST, Home, Request, Role, Stage, Streaming, divide};

/// One tensor of an [`Outline`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// The name that overrides are matched against.
    pub name: String,
    /// Its size.
    pub bytes: Bytes,
    /// The bytes of it that one token reads.
    pub touched: Bytes,
    /// If it holds experts, its class in [`Table::slot_classes`](crate::Table::slot_classes).
    pub slot_class: Option<usize>,
    /// If several stages use it, an id for it below 64.
    pub shared: Option<u8>,
}

impl Part {
    /// A tensor of which every token reads all.
    pub fn dense(name: impl Into<String>, bytes: Bytes) -> Self {
        Self { name: name.into(), bytes, touched: bytes, slot_class: None, shared: None }
    }

    /// A tensor of experts, of which a token reads `touched` bytes.
    pub fn experts(name: impl Into<String>, bytes: Bytes, touched: Bytes, slot_class: usize) -> Self {
        Self { touched, slot_class: Some(slot_class), ..Self::dense(name, bytes) }
    }
}

/// A stage as a list of sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outline {
    /// What it is in its model.
    pub role: Role,
    /// Its tensors. Those with experts spill in this order.
    pub parts: Vec<Part>,
    /// Its caches.
    pub caches: Vec<CacheCost>,
    /// The working memory that it needs on each device that has any of it.
    pub scratch: Bytes,
}

impl Outline {
    /// A stage with nothing in it.
    pub fn new(role: Role) -> Self {
        Self { role, parts: Vec::new(), caches: Vec::new(), scratch: Bytes::ZERO }
    }

    /// Prices every placing. Under tensor parallelism, a block's tensors and caches are divided by the shares.
    pub fn price(&self, request: &Request) -> Stage {
        const UNITS: usize = 1 << 16;
        let experts: Vec<&Part> = self.parts.iter().filter(|part| part.slot_class.is_some()).collect();
        let pins: Vec<Option<usize>> = self.parts.iter().map(|part| request.pinned(&part.name)).collect();
        let ranges = divide(UNITS, &request.split());
        // Lanes with their pieces of `bytes`, which add up to it.
        let pieces = |bytes: Bytes, divided: bool| -> Vec<(Option<usize>, Bytes)> {
            let up_to = |units: usize| bytes.share(units as u64, UNITS as u64);
            let lanes = ranges.iter().enumerate().filter(|(_, range)| !range.is_empty());
            let lanes = lanes.map(|(lane, range)| (Some(lane), up_to(range.end) - up_to(range.start)));
            if divided { lanes.collect() } else { vec![(None, bytes)] }
        };

        let names = experts.iter().map(|part| part.name.clone()).collect();
        let Ok(stage) = Stage::new(request, self.role, names, |choice| {
            let (placing, charges) = (choice.placing, &mut choice.charges);
            let divided = placing.home == Home::Divided && self.role == Role::Block;
            for (part, &pinned) in self.parts.iter().zip(&pins) {
                let rank = experts.iter().position(|expert| expert.name == part.name);
                let on_host = request.tensor_device(placing, None, pinned, rank) == HOST;
                let divided = divided && !on_host && part.shared.is_none();
                for ((lane, bytes), (_, touched)) in
                    pieces(part.bytes, divided).into_iter().zip(pieces(part.touched, divided))
                {
                    let charge = &mut charges[request.tensor_device(placing, lane, pinned, rank)];
                    charge.touched += touched;
                    match (part.shared, part.slot_class) {
                        (Some(id), _) => charge.shared.push((id, bytes)),
                        (_, Some(class)) if on_host && request.streaming == Streaming::On => {
                            charge.streamed.push(class)
                        }
                        _ => charge.weights += bytes,
                    }
                }
            }
            for cache in &self.caches {
                for (lane, unit) in pieces(cache.unit, divided) {
                    charges[request.cache_device(placing, lane)].caches.push(CacheCost { unit, ..*cache });
                }
            }
            let home = request.home_device(placing, None);
            for (device, charge) in charges.iter_mut().enumerate() {
                if device == home || *charge != Charge::default() {
                    charge.scratch = self.scratch;
                }
            }
            Ok::<(), Infallible>(())
        });
        stage
    }
}
