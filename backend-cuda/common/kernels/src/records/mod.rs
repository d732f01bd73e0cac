//! The constants, records and kernel arguments that both sides know. The device's declarations are made from
//! these, so the two cannot differ.

pub use arguments::*;
pub use constants::*;

/// A value with the layout that C gives it.
pub trait Record {
    /// Its alignment.
    const ALIGN: usize;

    /// Appends its bytes, after any padding that aligns them.
    fn put(&self, bytes: &mut Vec<u8>);
}

fn align(bytes: &mut Vec<u8>, to: usize) {
    bytes.resize(bytes.len().next_multiple_of(to), 0);
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Record for $type {
            const ALIGN: usize = size_of::<Self>();

            fn put(&self, bytes: &mut Vec<u8>) {
                align(bytes, Self::ALIGN);
                bytes.extend_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u32, u64, f32);

/// A fixed number of values.
#[derive(Clone, Copy, Debug)]
pub struct Array<T, const N: usize>(pub [T; N]);

impl<T: Copy + Default, const N: usize> Default for Array<T, N> {
    fn default() -> Self {
        Self([T::default(); N])
    }
}

impl<T: Record, const N: usize> Record for Array<T, N> {
    const ALIGN: usize = T::ALIGN;

    fn put(&self, bytes: &mut Vec<u8>) {
        self.0.iter().for_each(|value| value.put(bytes));
    }
}

macro_rules! pointers {
    ($($name:ident)*) => {$(
        /// An address on the device; 0 for none.
        pub type $name = u64;
    )*};
}
pointers!(Bytes F16s Words Floats Choices Tokens Spans Batches Ranks);

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*

        pub(crate) fn declare_constants() -> String {
            [$(format!("constexpr u32 {} = {};\n", stringify!($name), $name)),*].concat()
        }
    };
}

macro_rules! field_type {
    ($type:ident) => { $type };
    ($type:ident $len:expr) => { Array<$type, { $len as usize }> };
}

macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ident $([$len:expr])?,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default)]
            #[allow(missing_docs, reason = "a field without a note is the op's attribute or operand of that name")]
            pub struct $name {
                $($(#[$note])* pub $field: field_type!($type $($len)?),)*
            }

            impl Record for $name {
                const ALIGN: usize = if $(<$type>::ALIGN == 8)||* { 8 } else { 4 };

                fn put(&self, bytes: &mut Vec<u8>) {
                    align(bytes, Self::ALIGN);
                    $(self.$field.put(bytes);)*
                    align(bytes, Self::ALIGN);
                }
            }
        )*

        pub(crate) fn declare_records() -> String {
            let mut text = String::new();
            $(
                text += concat!("struct ", stringify!($name), " {\n");
                $(text += concat!("    ", stringify!($type), " ", stringify!($field), $("[", stringify!($len), "]",)? ";\n");)*
                text += "};\n";
            )*
            text
        }
    };
}

// They come after the macros that they use.
mod arguments;
mod constants;
