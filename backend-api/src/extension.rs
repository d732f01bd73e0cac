//! Calls that came after the root table. Each has a number and a table of its own, frozen once released.
//!
//! Their arguments are types of the root table, whose layouts the loader has compared, or plain numbers.
//! Nothing compares the layout of [`Argmax`] at load time, so `abi-1.txt` alone holds it still.

use std::fmt;

use abi_stable::std_types::{RStr, RString, RVec};

use crate::abi::{Handle, Reply};
use crate::{Address, Argmax};

/// The number of an optional call. Numbers from 2³¹ up are free for a backend's private use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Extension(u32);

impl Extension {
    /// A copy within one device: [`Device::copy`](crate::plugin::Device::copy).
    pub const COPY: Self = Self(1);
    /// A copy between two devices of one backend: [`Device::copy_from_peer`](crate::plugin::Device::copy_from_peer).
    pub const PEER_COPY: Self = Self(2);
    /// The largest of a row of floats: [`Device::argmax`](crate::plugin::Device::argmax).
    pub const ARGMAX: Self = Self(3);
    /// What a self-check is remembered under: [`Backend::identity`](crate::plugin::Backend::identity).
    pub const IDENTITY: Self = Self(4);
    /// What to try after a failed self-check: [`Backend::fallback`](crate::plugin::Backend::fallback).
    pub const FALLBACK: Self = Self(5);
    /// An integrated GPU's own memory: [`Backend::dedicated`](crate::plugin::Backend::dedicated).
    pub const DEDICATED: Self = Self(6);
    /// Where the kernels come from: [`Backend::kernels`](crate::plugin::Backend::kernels).
    pub const KERNELS: Self = Self(7);
    /// Each that this version of the ABI knows.
    pub const ALL: &[Self] = &[
        Self::COPY,
        Self::PEER_COPY,
        Self::ARGMAX,
        Self::IDENTITY,
        Self::FALLBACK,
        Self::DEDICATED,
        Self::KERNELS,
    ];

    /// Its number in the ABI.
    pub const fn id(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Extension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::COPY => f.pad("copy"),
            Self::PEER_COPY => f.pad("peer copy"),
            Self::ARGMAX => f.pad("argmax"),
            Self::IDENTITY => f.pad("identity"),
            Self::FALLBACK => f.pad("fallback"),
            Self::DEDICATED => f.pad("dedicated memory"),
            Self::KERNELS => f.pad("kernels"),
            Self(id) => write!(f, "extension {id}"),
        }
    }
}

/// The table of one extension.
///
/// # Safety
/// Whatever a plugin returns for `EXTENSION` must have this type's layout.
pub(crate) unsafe trait Calls: Copy {
    const EXTENSION: Extension;
}

macro_rules! tables {
    ($($(#[$doc:meta])* $extension:ident: $name:ident($($argument:ty),*) -> $reply:ty;)*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub(crate) struct $name {
            pub(crate) call: unsafe extern "C" fn($($argument),*) -> Reply<$reply>,
        }

        // SAFETY: this is the definition of that extension's table.
        unsafe impl Calls for $name {
            const EXTENSION: Extension = Extension::$extension;
        }
    )*};
}

tables! {
    /// Takes a device, the source, the target and the number of bytes.
    COPY: CopyCalls(&mut Handle, Address, Address, u64) -> ();
    /// The same, with the source's device, which is another of this table's, after the target's.
    PEER_COPY: PeerCopyCalls(&mut Handle, &mut Handle, Address, Address, u64) -> ();
    /// Takes a device, the row and its length.
    ARGMAX: ArgmaxCalls(&mut Handle, Address, u32) -> Argmax;
    /// Takes a device's id.
    IDENTITY: IdentityCalls(RStr<'_>) -> RString;
    /// Takes a device's id and a profile. The reply is empty, or the next profile and what it does without.
    FALLBACK: FallbackCalls(RStr<'_>, RStr<'_>) -> RVec<RString>;
    /// Takes a device's id.
    DEDICATED: DedicatedCalls(RStr<'_>) -> u64;
    /// Takes nothing.
    KERNELS: KernelsCalls() -> RString;
}
