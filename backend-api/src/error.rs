//! The one error type that crosses the ABI.

use abi_stable::StableAbi;
use abi_stable::std_types::RString;

/// The result of a backend call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`]. It is a number, so that a later ABI can add classes.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, StableAbi)]
pub struct ErrorKind(u32);

impl ErrorKind {
    /// The backend does not know, or cannot run, this op, attribute or encoding.
    pub const UNSUPPORTED: Self = Self(1);
    /// The caller broke a rule of the ABI.
    pub const INVALID: Self = Self(2);
    /// The device has no room for an allocation.
    pub const OUT_OF_MEMORY: Self = Self(3);
    /// An allocation was asked of a sealed device.
    pub const SEALED: Self = Self(4);
    /// The driver or the device is absent.
    pub const UNAVAILABLE: Self = Self(5);
    /// The driver or the device failed.
    pub const DEVICE: Self = Self(6);
    /// The plugin panicked. The device on which it happened refuses all further calls.
    pub const PANIC: Self = Self(7);
}

/// A failed backend call.
#[repr(C)]
#[derive(Clone, Debug, StableAbi, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    native: i64,
    message: RString,
}

impl Error {
    /// An error with no native code.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, native: 0, message: message.into().into() }
    }

    /// An error of the kind [`ErrorKind::UNSUPPORTED`].
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::UNSUPPORTED, message)
    }

    /// An error of the kind [`ErrorKind::INVALID`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::INVALID, message)
    }

    /// Adds the code that the driver or the operating system gave.
    #[must_use]
    pub fn with_native(self, native: i64) -> Self {
        Self { native, ..self }
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The driver's own code, or 0.
    pub fn native(&self) -> i64 {
        self.native
    }
}

/// Returns an `INVALID` error with the given message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
