//! Element types: [`DType`] at run time and [`Element`] at compile time.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use super::{Error, Result, parse_name};

/// A Rust type that a buffer can hold: one for each [`DType`].
pub trait Element: Plain + Copy + Default + PartialEq + fmt::Debug + Send + Sync + 'static {
    /// This type's run-time name.
    const DTYPE: DType;
}

/// Seals [`Element`]. Every bit pattern is a valid value of these types, except for `bool`.
pub trait Plain: bytemuck::NoUninit + bytemuck::Zeroable {}

macro_rules! dtypes {
    ($($variant:ident $type:ident $($alias:literal)*,)*) => {
        /// The type of a buffer's elements.
        ///
        /// Parses from Rust's, torch's and Jittor's names: `f32`, `float32`, `torch.float`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
        }

        impl DType {
            #[doc(hidden)]
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The size of one element, in bytes.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>(),)* }
            }

            /// Rust's name, then the others.
            const fn names(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[stringify!($type), $($alias),*],)* }
            }
        }

        /// Evaluates an expression in which a given name is the dtype's `Element`.
        macro_rules! with_element {
            ($dtype:expr, $element:ident => $body:expr) => {
                match $dtype { $(DType::$variant => { type $element = $type; $body })* }
            };
        }
        pub(crate) use with_element;

        $(
            impl Plain for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

dtypes! {
    F16 f16 "float16" "half",
    BF16 bf16 "bfloat16",
    F32 f32 "float32" "float",
    F64 f64 "float64" "double",
    I8 i8 "int8",
    I16 i16 "int16" "short",
    I32 i32 "int32" "int",
    I64 i64 "int64" "long",
    U8 u8 "uint8",
    U32 u32 "uint32",
    U64 u64 "uint64",
    Bool bool,
}

impl DType {
    #[doc(hidden)]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        parse_name("dtype", name.trim_start_matches("torch."), Self::ALL, Self::names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        }
        assert_eq!(" torch.Float32".parse::<DType>().unwrap(), DType::F32);
        let error = "u16".parse::<DType>().unwrap_err().to_string();
        assert!(error.starts_with("unknown dtype \"u16\": expected one of f16, bf16"), "{error}");
    }
}
