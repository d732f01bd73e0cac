//! Holds the crate to `abi-1.txt`, whose lines a plugin of any 1.x relies on. Lines are added there, and never changed.

use std::collections::BTreeSet;

use abi_stable::StableAbi;
use abi_stable::library::RootModule;
use abi_stable::std_types::{RStr, RString, RVec};
use abi_stable::type_layout::{TLField, TypeLayout};

use crate::abi::{Handle, Reply, RootRef};
use crate::extension::{
    ArgmaxCalls, CopyCalls, DedicatedCalls, FallbackCalls, IdentityCalls, KernelsCalls, PeerCopyCalls,
};
use crate::graph::{MAX_DIMENSION, MAX_EXPERTS, MAX_SELECTED, NO_INDEX, wire};
use crate::{ALIGNMENT, Address, Argmax, DeviceKind, ErrorKind, Extension, Limits};
use crate::{NO_PAGE, NO_SLOT, PAGE_TOKENS, ROW_GROUP};

/// The types that have been described, and a line for each of this crate's.
#[derive(Default)]
struct Layouts {
    seen: Vec<&'static TypeLayout>,
    lines: BTreeSet<String>,
}

impl Layouts {
    /// Returns the type's name, with its parameters if it is another crate's.
    fn add(&mut self, layout: &'static TypeLayout) -> String {
        let name = layout.name();
        let fields = Vec::from_iter(layout.get_fields().into_iter().flatten());
        if layout.package() != env!("CARGO_PKG_NAME") {
            // Only a pointer lists its parameters. A reply holds its own, and a list starts with a pointer to them.
            let inner = match name {
                "RResult" => Vec::from_iter(fields.iter().map(TLField::layout)),
                "RSlice" | "RSliceMut" | "RVec" => vec![fields[0].layout()],
                _ => layout.generics().type_params().iter().map(|inner| inner()).collect(),
            };
            let inner = Vec::from_iter(inner.into_iter().map(|inner| self.add(inner))).join(", ");
            return if inner.is_empty() { name.into() } else { format!("{name}<{inner}>") };
        }
        if !self.seen.iter().any(|seen| seen.get_utypeid() == layout.get_utypeid()) {
            self.seen.push(layout);
            let head = format!("{name} ({} bytes, {} fields)", layout.size(), fields.len());
            for (index, field) in fields.iter().enumerate() {
                let line = format!("{head} {index:2} {}: {}", field.name(), self.field(field));
                self.lines.insert(line);
            }
        }
        name.into()
    }

    fn field(&mut self, field: &TLField) -> String {
        let Some(call) = field.function_range().get(0).filter(|_| field.is_function()) else {
            return self.add(field.layout());
        };
        let arguments = Vec::from_iter(call.param_type_layouts.iter().map(|layout| self.add(layout())));
        let reply = call.return_type_layout().map_or("()".into(), |layout| self.add(layout()));
        format!("fn({}) -> {reply}", arguments.join(", "))
    }
}

macro_rules! values {
    ($($name:expr),*) => { [$(format!("{} = {:?}", stringify!($name), $name)),*] };
}

fn lines() -> BTreeSet<String> {
    let mut layouts = Layouts::default();
    layouts.add(RootRef::LAYOUT);
    layouts.add(Argmax::LAYOUT);
    let mut lines = layouts.lines;
    lines.extend(wire::schema());
    lines.extend(values![RootRef::NAME, ALIGNMENT, ROW_GROUP, PAGE_TOKENS, NO_PAGE, NO_SLOT]);
    lines.extend(values![Limits::MAX, MAX_DIMENSION, MAX_EXPERTS, MAX_SELECTED, NO_INDEX]);
    lines.extend(values![Extension::COPY, Extension::PEER_COPY, Extension::ARGMAX]);
    lines.extend(values![Extension::IDENTITY, Extension::FALLBACK, Extension::DEDICATED, Extension::KERNELS]);
    lines.extend(values![
        DeviceKind::CPU,
        DeviceKind::DISCRETE,
        DeviceKind::INTEGRATED,
        DeviceKind::SOFTWARE
    ]);
    lines.extend(values![ErrorKind::UNSUPPORTED, ErrorKind::INVALID, ErrorKind::OUT_OF_MEMORY]);
    lines.extend(values![ErrorKind::SEALED, ErrorKind::UNAVAILABLE, ErrorKind::DEVICE, ErrorKind::PANIC]);
    lines
}

#[test]
#[cfg_attr(not(target_pointer_width = "64"), ignore = "the sizes are those of a 64-bit target")]
fn every_layout_and_number_is_that_of_abi_1() {
    let now = lines();
    let frozen = include_str!("../abi-1.txt").lines().map(String::from).collect();
    let only_in = |one: &BTreeSet<String>, other| Vec::from_iter(one.difference(other).cloned()).join("\n");
    assert!(now.is_superset(&frozen), "this breaks released plugins:\n{}", only_in(&frozen, &now));
    assert!(now.is_subset(&frozen), "add these to abi-1.txt:\n{}", only_in(&now, &frozen));
    assert_eq!(env!("CARGO_PKG_VERSION_MAJOR"), "1");
}

/// An extension's table has no layout for the loader to compare, so its type is written out once more.
const _: fn(CopyCalls, PeerCopyCalls, ArgmaxCalls) = |copy, peer_copy, argmax| {
    let _: unsafe extern "C" fn(&mut Handle, Address, Address, u64) -> Reply<()> = copy.call;
    let _: unsafe extern "C" fn(&mut Handle, &mut Handle, Address, Address, u64) -> Reply<()> =
        peer_copy.call;
    let _: unsafe extern "C" fn(&mut Handle, Address, u32) -> Reply<Argmax> = argmax.call;
};

const _: fn(IdentityCalls, FallbackCalls, DedicatedCalls, KernelsCalls) =
    |identity, fallback, dedicated, kernels| {
        let _: unsafe extern "C" fn(RStr<'_>) -> Reply<RString> = identity.call;
        let _: unsafe extern "C" fn(RStr<'_>, RStr<'_>) -> Reply<RVec<RString>> = fallback.call;
        let _: unsafe extern "C" fn(RStr<'_>) -> Reply<u64> = dedicated.call;
        let _: unsafe extern "C" fn() -> Reply<RString> = kernels.call;
    };
