//! What a buffer can hold, structs included: [`Plain`] at compile time and [`ElementType`] at run
//! time.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

use super::{DType, Error, Result};

/// A type that a buffer can hold: an [`Element`](super::Element), or any other [`bytemuck::Pod`].
///
/// A type that is not an `Element` has the dtype [`DType::Struct`]. Such structs can be moved but
/// not reduced with a `ReduceOp`. Ranks compare only their size. The trait is sealed: derive `Pod`
/// to get it.
///
/// ```
/// # use comm_api::prelude::*;
/// #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     cell: u32,
///     position: [f32; 2],
/// }
///
/// comm_api::launch(2, |comm| {
///     let rank = comm.rank();
///     let mut own = [0, 1, 1].map(|cell| Particle { cell, position: [rank as f32, 0.5] });
///     let (arrived, _) = comm.all_to_all_split(&own, &[1, 2])?;
///     let arrived: &[Particle] = arrived.as_slice()?;
///     assert!(arrived.iter().all(|particle| particle.cell == rank as u32));
///
///     // A single value is a slice of one.
///     comm.broadcast(std::slice::from_mut(&mut own[0]), 1)?;
///     Ok(assert_eq!(own[0].position, [1.0, 0.5]))
/// })?;
/// # comm_api::Result::Ok(())
/// ```
#[diagnostic::on_unimplemented(
    message = "a buffer cannot hold `{Self}`",
    label = "not a number, a `bool` or a `bytemuck::Pod`",
    note = "for a struct, add `#[repr(C)]` and `#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]`"
)]
pub trait Plain: PodOrBool {}

#[diagnostic::do_not_recommend]
impl<T: PodOrBool> Plain for T {}

/// Seals [`Plain`]. These types have no padding, and any bits are valid except in a `bool`.
pub trait PodOrBool: NoUninit + Zeroable {}

// Separate impls for `T: Pod` and for `bool` would overlap, since bytemuck could one day make
// `bool` a `Pod`. So `WithBits` is implemented for the pair of a type and its
// `CheckedBitPattern::Bits` instead. For a `Pod` that pair is `(T, T)`, and for `bool` it is
// `(bool, u8)`, so the two impls can never overlap.
impl<T: NoUninit + Zeroable + CheckedBitPattern> PodOrBool for T where (T, T::Bits): WithBits {}

pub trait WithBits {}
impl<T: Pod> WithBits for (T, T) {}
impl WithBits for (bool, u8) {}

/// A dtype and the size of one element. The size tells one [`DType::Struct`] from another, and is
/// never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElementType {
    dtype: DType,
    size: u32,
}

impl ElementType {
    /// The element type of `T`.
    #[inline]
    pub fn of<T: Plain>() -> Self {
        let size = const {
            let size = size_of::<T>();
            assert!(size > 0 && size <= u32::MAX as usize, "an element must have 1 byte to 4 GiB");
            size as u32
        };
        Self { dtype: DType::of::<T>(), size }
    }

    /// The element type of a dtype that the user has named without a Rust type. Fails for `Struct`,
    /// whose size is then unknown.
    pub fn named(dtype: DType) -> Result<Self> {
        if dtype == DType::Struct {
            return Err(Error::invalid(
                "dtype struct does not say how large an element is: pass a `Vec` or slice of them",
            ));
        }
        Ok(dtype.into())
    }

    /// The form in which ranks send an element type: the dtype's number, and the size.
    #[inline]
    pub fn to_wire(self) -> (u8, u32) {
        (self.dtype as u8, self.size)
    }

    /// The inverse of [`to_wire`](Self::to_wire). Returns `None` for values that no element type
    /// has.
    pub fn from_wire(index: u8, size: u32) -> Option<Self> {
        if index == DType::Struct as u8 {
            return if size > 0 { Some(Self { dtype: DType::Struct, size }) } else { None };
        }
        let mut known = DType::ALL.iter().map(|&dtype| Self::from(dtype));
        known.find(|known| known.to_wire() == (index, size))
    }

    /// The dtype, as users see it.
    #[inline]
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The size of one element, in bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.size as usize
    }
}

impl From<DType> for ElementType {
    #[inline]
    fn from(dtype: DType) -> Self {
        Self { dtype, size: dtype.size() as u32 }
    }
}

impl PartialEq<DType> for ElementType {
    #[inline]
    fn eq(&self, dtype: &DType) -> bool {
        self.dtype == *dtype
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.dtype, self.size) {
            (DType::Struct, 1) => f.write_str("struct(1 byte)"),
            (DType::Struct, size) => write!(f, "struct({size} bytes)"),
            (dtype, _) => dtype.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Element, with_element};

    #[test]
    fn only_an_element_has_a_dtype_of_its_own() {
        for &dtype in DType::ALL {
            let found =
                with_element!(dtype, T => (ElementType::of::<T>(), T::DTYPE), _ => panic!());
            assert_eq!(found, (dtype.into(), dtype));
        }
        assert_eq!(ElementType::of::<usize>(), ElementType::of::<u64>());
        assert_eq!(ElementType::of::<isize>(), ElementType::of::<i64>());
        assert_eq!(ElementType::of::<[f32; 1]>().to_string(), "struct(4 bytes)");
        assert_eq!(ElementType::of::<u128>(), ElementType::of::<[u8; 16]>());
    }

    #[test]
    fn a_peer_cannot_give_a_wrong_size() {
        for known in [ElementType::of::<[u8; 12]>(), ElementType::of::<f32>()] {
            let (index, size) = known.to_wire();
            assert_eq!(ElementType::from_wire(index, size), Some(known));
            assert_eq!(ElementType::from_wire(index, 0), None);
        }
        assert_eq!(ElementType::from_wire(DType::F32 as u8, 8), None);
        assert_eq!(ElementType::from_wire(200, 4), None);
    }
}
