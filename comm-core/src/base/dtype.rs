//! Element types: [`DType`] at run time and [`Element`] at compile time.

use std::any::TypeId;
use std::fmt;
use std::str::FromStr;

use super::{Error, Plain, Result, parse_name};

/// A Rust type that has a [`DType`] of its own, and so can be reduced. `usize` has the dtype of
/// `u64`, and `isize` has the dtype of `i64`. The trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no dtype of its own",
    note = "the elements are `bool`, integers of up to 64 bits, `f32`, `f64`, and comm_api's `f16`, `bf16`, `F8E4M3`, `F8E5M2` and `Complex`"
)]
pub trait Element:
    Listed + Plain + Copy + Default + PartialEq + fmt::Debug + Send + Sync + 'static
{
    /// This type's run-time name.
    const DTYPE: DType;
}

/// Seals [`Element`].
pub trait Listed {}

/// Defines [`DType`], the [`Element`] impls and two helper macros from one table. A row is a
/// variant, its Rust type, perhaps a second Rust type of the same layout, and its names.
macro_rules! dtypes {
    ($($variant:ident $type:ty $(| $twin:ty)?: $($name:literal)+,)*) => {
        /// The type of a buffer's elements.
        ///
        /// Parses from Rust's, torch's and Jittor's names: `f32`, `float32`, `torch.float`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`" $(, " and `", stringify!($twin), "`")?)]
            $variant,)*
            /// Any other [`Plain`] type. Only a buffer knows its size: see
            /// [`Tensor::element_size`](crate::Tensor::element_size).
            // The variant has no field for the size, because programs may cast a `DType` with `as`.
            // The number 30 leaves room for more dtypes, and fits the 5 bits of a fingerprint.
            Struct = 30,
        }

        impl DType {
            /// Every dtype except `Struct`.
            #[doc(hidden)]
            pub const ALL: &[DType] = &[$(Self::$variant),*];

            /// The size of one element, in bytes. For `Struct`, whose size varies, it is 1.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>(),)* Self::Struct => 1 }
            }

            pub(crate) const fn alignment(self) -> usize {
                match self { $(Self::$variant => align_of::<$type>(),)* Self::Struct => 1 }
            }

            /// The names that this dtype parses from. `Display` prints the first name.
            const fn names(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[$($name),+],)* Self::Struct => &["struct"] }
            }

            /// The dtype of `T`. An optimised build folds the comparisons to a constant.
            #[inline]
            pub(super) fn of<T: Plain>() -> Self {
                let id = TypeId::of::<T>();
                $(if id == TypeId::of::<$type>() $(|| id == TypeId::of::<$twin>())? {
                    return Self::$variant;
                })*
                Self::Struct
            }
        }

        /// Evaluates `$body` with `$element` defined as the Rust type of `$dtype`. For `Struct`,
        /// which has no such type, it evaluates `$otherwise`.
        macro_rules! with_element {
            ($dtype:expr, $element:ident => $body:expr, _ => $otherwise:expr) => {
                match $dtype {
                    $(DType::$variant => { type $element = $type; $body })*
                    DType::Struct => $otherwise,
                }
            };
        }
        pub(crate) use with_element;

        /// Calls a macro with every `Element`.
        macro_rules! each_element {
            ($each:ident) => { $($each!($type); $($each!($twin);)?)* };
        }
        pub(crate) use each_element;

        $(
            impl Listed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
            $(
                const _: () = assert!(size_of::<$twin>() == size_of::<$type>());
                impl Listed for $twin {}
                impl Element for $twin {
                    const DTYPE: DType = DType::$variant;
                }
            )?
        )*
    };
}

// Add a new dtype at the end. Programs may cast a `DType` with `as`, so the existing dtypes must
// keep their numbers.
dtypes! {
    F16 half::f16: "f16" "float16" "half",
    BF16 half::bf16: "bf16" "bfloat16",
    F32 f32: "f32" "float32" "float",
    F64 f64: "f64" "float64" "double",
    I8 i8: "i8" "int8",
    I16 i16: "i16" "int16" "short",
    I32 i32: "i32" "int32" "int",
    I64 i64 | isize: "i64" "int64" "long" "isize",
    U8 u8: "u8" "uint8",
    U32 u32: "u32" "uint32",
    U64 u64 | usize: "u64" "uint64" "usize",
    Bool bool: "bool",
    U16 u16: "u16" "uint16",
    F8E4M3 float8::F8E4M3: "f8e4m3" "float8_e4m3fn",
    F8E5M2 float8::F8E5M2: "f8e5m2" "float8_e5m2",
    ComplexF32 num_complex::Complex<f32>: "complex_f32" "complex64" "cfloat",
    ComplexF64 num_complex::Complex<f64>: "complex_f64" "complex128" "cdouble",
}

impl DType {
    /// Returns true for floats and for complex numbers.
    pub const fn is_float(self) -> bool {
        use DType::*;
        matches!(self, F8E4M3 | F8E5M2 | F16 | BF16 | F32 | F64) || self.is_complex()
    }

    #[doc(hidden)]
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::ComplexF32 | Self::ComplexF64)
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
        assert_eq!("torch.complex64".parse::<DType>().unwrap(), DType::ComplexF32);
        assert_eq!("torch.float8_e4m3fn".parse::<DType>().unwrap(), DType::F8E4M3);
        assert!("struct".parse::<DType>().is_err());
        let error = "u128".parse::<DType>().unwrap_err().to_string();
        assert!(error.starts_with("unknown dtype \"u128\": expected one of f16, bf16"), "{error}");
    }

    #[test]
    fn released_dtypes_cast_to_the_same_numbers() {
        use DType::*;
        let released = [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U32, U64, Bool];
        assert_eq!(released.map(|dtype| dtype as usize), std::array::from_fn(|index| index));
    }
}
