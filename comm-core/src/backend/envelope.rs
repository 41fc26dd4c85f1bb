//! The dtype and shape that travel ahead of data whose receiver may not know them.
//!
//! An envelope is little-endian, and has these fields:
//!
//! | bytes | field |
//! |---|---|
//! | 1 | the dtype's index |
//! | 1 | the number of dimensions, or 255 if the data has no shape |
//! | 1 | 1 if the data is on a GPU, and otherwise 0 |
//! | 1 | zero |
//! | 4 | the size of an element |
//! | 8 | the number of elements |
//! | 8 each | the dimensions |

use crate::base::limits::{MAX_DIMS, MAX_ENVELOPE_BYTES, MAX_NEGOTIATED_BYTES};
use crate::base::{ElementType, Error, Result};
use crate::buffer::{Layout, Placement, Tensor};

const NO_SHAPE: u8 = u8::MAX;

/// The offset of the byte that says whether the data is on a GPU.
const ON_GPU_OFFSET: usize = 2;

/// The length of the fields that come before the dimensions.
const FIXED_BYTES: usize = 16;

/// The length of an envelope whose shape has `dims` dimensions.
#[inline]
fn len_with_dims(dims: usize) -> usize {
    FIXED_BYTES + size_of::<u64>() * dims
}

/// The length of `layout`'s envelope. A layout with no shape has no dimensions to send.
#[inline]
pub(crate) fn encoded_len(layout: &Layout<'_>) -> usize {
    len_with_dims(layout.shape.as_deref().unwrap_or_default().len())
}

/// Writes `layout`'s envelope to the first [`encoded_len`] bytes of `to`.
#[inline]
pub(crate) fn encode(layout: &Layout<'_>, on_gpu: bool, to: &mut [u8]) {
    let shape = layout.shape.as_deref();
    let dims = shape.map_or(NO_SHAPE, |shape| shape.len() as u8);
    let (words, _) = to.as_chunks_mut::<8>();
    let (dtype, size) = layout.dtype.to_wire();
    let size = size.to_le_bytes();
    words[0] = [dtype, dims, u8::from(on_gpu), 0, size[0], size[1], size[2], size[3]];
    words[1] = (layout.count as u64).to_le_bytes();
    for (word, &dim) in words[2..].iter_mut().zip(shape.unwrap_or_default()) {
        *word = (dim as u64).to_le_bytes();
    }
}

pub(crate) fn is_on_gpu(bytes: &[u8]) -> bool {
    bytes.get(ON_GPU_OFFSET) == Some(&1)
}

/// If the envelope at the start of `bytes` matches `expected`, returns the envelope's length.
/// Unlike [`decode`] it allocates nothing, so it is the fast path for the usual message.
#[inline]
pub(crate) fn matches(bytes: &[u8], expected: &Layout<'_>) -> Option<usize> {
    let (words, _) = bytes.as_chunks::<8>();
    let [[dtype, dims, _on_gpu, _zero, size @ ..], count, rest @ ..] = words else {
        return None;
    };
    let is_same_dtype = (*dtype, u32::from_le_bytes(*size)) == expected.dtype.to_wire();
    if !is_same_dtype || word(count) != expected.count {
        return None;
    }
    // A buffer with no shape matches any shape of the same count.
    if *dims == NO_SHAPE {
        return Some(len_with_dims(0));
    }
    let shape = rest.get(..usize::from(*dims))?;
    if shape.len() > MAX_DIMS {
        return None;
    }
    if let Some(expected_shape) = expected.shape.as_deref()
        && !shape.iter().map(word).eq(expected_shape.iter().copied())
    {
        return None;
    }
    Some(len_with_dims(shape.len()))
}

/// Reads a count or a dimension. A value that is too large for a `usize` saturates, and so fails
/// the later checks.
fn word(bytes: &[u8; 8]) -> usize {
    usize::try_from(u64::from_le_bytes(*bytes)).unwrap_or(usize::MAX)
}

/// Reads the envelope that a peer has sent. Fails if the envelope is malformed, or if its shape is
/// too large or does not match its count.
pub(crate) fn decode(bytes: &[u8]) -> Result<Layout<'static>> {
    // Work on a copy, since `bytes` may be shared memory that the peer can still change.
    let bytes = bytes[..bytes.len().min(MAX_ENVELOPE_BYTES)].to_vec();
    let malformed = || Error::invalid("a peer sent a malformed dtype and shape");
    let (words, _) = bytes.as_chunks::<8>();
    let [[dtype, dims, _on_gpu, _zero, size @ ..], count, rest @ ..] = words else {
        return Err(malformed());
    };
    let dtype = ElementType::from_wire(*dtype, u32::from_le_bytes(*size)).ok_or_else(malformed)?;
    let mut shape: Option<Vec<usize>> = None;
    if *dims != NO_SHAPE {
        let shape_words = rest.get(..usize::from(*dims)).ok_or_else(malformed)?;
        shape = Some(shape_words.iter().map(word).collect());
    }
    let layout = Layout { dtype, count: word(count), shape: shape.map(Into::into) };
    Layout::check_shape(dtype, layout.count, layout.dims())?;
    Ok(layout)
}

/// Checks a size that came from peers against the limit, before it is allocated.
pub(crate) fn check_negotiated(dtype: impl Into<ElementType>, count: usize) -> Result<()> {
    let dtype = dtype.into();
    if count > MAX_NEGOTIATED_BYTES / dtype.size() {
        let limit = MAX_NEGOTIATED_BYTES;
        return Err(Error::invalid(format!("{count} {dtype} are over the limit of {limit} bytes")));
    }
    Ok(())
}

/// Allocates a tensor whose shape came from peers, after checking its size against the limit.
pub(crate) fn allocate(dtype: ElementType, shape: &[usize], place: &Placement) -> Result<Tensor> {
    check_negotiated(dtype, crate::buffer::element_count(dtype, shape)?)?;
    place.allocate(dtype, shape)
}

/// As [`allocate`], for a collective's output. See [`Placement::allocate_in_order`].
pub(crate) fn allocate_in_order(
    dtype: ElementType,
    shape: &[usize],
    place: &Placement,
) -> Result<Tensor> {
    check_negotiated(dtype, crate::buffer::element_count(dtype, shape)?)?;
    place.allocate_in_order(dtype, shape)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::DType;

    #[test]
    fn a_huge_tensor_is_refused_before_it_is_allocated() {
        let error = allocate(DType::F64.into(), &[1 << 20, 1 << 18], &Placement::Host).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

        #[test]
        fn damaged_envelopes_are_refused_or_consistent(
            shape in prop::option::of(prop::collection::vec(0usize..5, 0..6)),
            damage in prop::collection::vec((0usize..64, any::<u8>()), 0..4),
            keep in 0usize..100,
            dtype in prop::sample::select(vec![DType::I32.into(), ElementType::of::<[u8; 12]>()]),
        ) {
            let count = shape.as_ref().map_or(7, |shape| shape.iter().product());
            let sent = Layout::new(dtype, count, shape.as_deref());
            let mut bytes = vec![0; 100];
            encode(&sent, false, &mut bytes);
            prop_assert_eq!(&decode(&bytes).unwrap(), &sent);
            prop_assert_eq!(matches(&bytes, &sent), Some(encoded_len(&sent)));

            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(keep);
            if let Ok(read) = decode(&bytes) {
                prop_assert_eq!(read.dims().iter().product::<usize>(), read.count);
                prop_assert_eq!(matches(&bytes, &sent).is_some(), read.matches(&sent));
            }
            prop_assert!(matches(&bytes, &sent).is_none_or(|len| len <= bytes.len()));
        }

        #[test]
        fn any_bytes_decode_within_the_limits(bytes in prop::collection::vec(any::<u8>(), 0..700)) {
            prop_assert!(decode(&bytes).ok().is_none_or(|read| read.dims().len() <= MAX_DIMS));
        }
    }
}
