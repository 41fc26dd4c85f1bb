//! Serializes an object unchanged, but stops at anything that the receiver could not read back as
//! it was.
//!
//! The checks run as the object is written, so a deep one is refused before it overflows the stack.

use serde::ser::{self, Error as _, Serialize, Serializer};

/// How deeply lists, maps, structs and enums may nest. The decoder counts them in the same way.
pub const MAX_DEPTH: usize = 128;

/// The limit on how many `Some`s and newtypes may enclose a value. They do not count toward
/// [`MAX_DEPTH`], because CBOR does not write them, but each one still uses stack space.
const MAX_WRAPPERS: usize = 4 * MAX_DEPTH;

/// How deeply a value is nested in its object.
#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    wrappers: usize,
    /// True if the value is directly inside a `Some`, apart from any newtypes. CBOR then writes
    /// only the value.
    is_in_some: bool,
}

impl Nesting {
    /// The nesting inside a collection that adds this many `levels`. Fails past [`MAX_DEPTH`].
    fn inside<E: ser::Error>(self, levels: usize) -> Result<Self, E> {
        let depth = self.depth + levels;
        if depth > MAX_DEPTH {
            return Err(E::custom(format_args!("it is nested more than {MAX_DEPTH} deep")));
        }
        Ok(Self { depth, is_in_some: false, ..self })
    }

    /// The nesting inside a `Some` or a newtype. Fails past [`MAX_WRAPPERS`].
    fn wrapped<E: ser::Error>(self) -> Result<Self, E> {
        if self.wrappers == MAX_WRAPPERS {
            let cause = format!("it is nested in more than {MAX_WRAPPERS} options and newtypes");
            return Err(E::custom(cause));
        }
        Ok(Self { wrappers: self.wrappers + 1, ..self })
    }

    /// Wraps `inner`, so that the checks treat it as being at this nesting.
    fn around<T>(self, inner: T) -> Checked<T> {
        Checked { inner, nesting: self }
    }
}

/// A value, a serializer or a serializer's open collection, with the checks added.
pub struct Checked<T> {
    inner: T,
    nesting: Nesting,
}

impl<T> Checked<T> {
    pub fn new(object: T) -> Self {
        Nesting::default().around(object)
    }
}

impl<T: Serialize> Serialize for Checked<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.inner.serialize(self.nesting.around(serializer))
    }
}

impl<S: Serializer> Checked<S> {
    /// Fails if a null is about to be written inside a `Some`. CBOR writes `Some(x)` as `x`, and
    /// both `None` and `()` as null, so the receiver would read `None`.
    fn check_null(&self) -> Result<(), S::Error> {
        if self.nesting.is_in_some {
            return Err(S::Error::custom(
                "it holds `Some(None)`, `Some(())` or the like, which would arrive as `None`; use an enum",
            ));
        }
        Ok(())
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty)),* $(,)?) => {$(
        fn $method(self, value: $type) -> Result<S::Ok, S::Error> {
            self.inner.$method(value)
        }
    )*};
}

/// Defines the methods that open a collection. The last number of each row is how many levels of
/// nesting CBOR uses for that kind of collection.
macro_rules! collections {
    ($($method:ident($($argument:ident: $type:ty),*) -> $open:ident, $levels:literal;)*) => {$(
        type $open = Checked<S::$open>;

        fn $method(self, $($argument: $type),*) -> Result<Self::$open, S::Error> {
            let nesting = self.nesting.inside($levels)?;
            Ok(nesting.around(self.inner.$method($($argument),*)?))
        }
    )*};
}

type Name = &'static str;

impl<S: Serializer> Serializer for Checked<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    scalars! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_f32(f32), serialize_f64(f64),
    }

    collections! {
        serialize_seq(len: Option<usize>) -> SerializeSeq, 1;
        serialize_tuple(len: usize) -> SerializeTuple, 1;
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct, 1;
        serialize_map(len: Option<usize>) -> SerializeMap, 1;
        serialize_struct(name: Name, len: usize) -> SerializeStruct, 1;
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant, 2;
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant, 2;
    }

    fn serialize_none(self) -> Result<S::Ok, S::Error> {
        self.check_null()?;
        self.inner.serialize_none()
    }

    fn serialize_unit(self) -> Result<S::Ok, S::Error> {
        self.check_null()?;
        self.inner.serialize_unit()
    }

    fn serialize_unit_struct(self, name: Name) -> Result<S::Ok, S::Error> {
        self.check_null()?;
        self.inner.serialize_unit_struct(name)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        let nesting = Nesting { is_in_some: true, ..self.nesting.wrapped()? };
        self.inner.serialize_some(&nesting.around(value))
    }

    fn serialize_newtype_struct<T>(self, name: Name, value: &T) -> Result<S::Ok, S::Error>
    where
        T: Serialize + ?Sized,
    {
        self.inner.serialize_newtype_struct(name, &self.nesting.wrapped()?.around(value))
    }

    fn serialize_unit_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
    ) -> Result<S::Ok, S::Error> {
        // The decoder counts an enum as a level even if it holds nothing, so check the depth.
        self.nesting.inside(1)?;
        self.inner.serialize_unit_variant(name, index, variant)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        index: u32,
        variant: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        let value = self.nesting.inside(1)?.around(value);
        self.inner.serialize_newtype_variant(name, index, variant, &value)
    }

    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// Implements one of serde's traits for writing the items of a collection, such as `SerializeSeq`.
/// Each listed method takes a value, and for a struct also the field's name.
macro_rules! open_collection {
    ($open:ident: $($method:ident($($key:ident)?)),*) => {
        impl<S: ser::$open> ser::$open for Checked<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), S::Error> {
                self.inner.$method($($key,)? &self.nesting.around(value))
            })*

            fn end(self) -> Result<S::Ok, S::Error> {
                self.inner.end()
            }
        }
    };
}

open_collection!(SerializeSeq: serialize_element());
open_collection!(SerializeTuple: serialize_element());
open_collection!(SerializeTupleStruct: serialize_field());
open_collection!(SerializeTupleVariant: serialize_field());
open_collection!(SerializeMap: serialize_key(), serialize_value());
open_collection!(SerializeStruct: serialize_field(key));
open_collection!(SerializeStructVariant: serialize_field(key));
