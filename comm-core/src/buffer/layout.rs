//! A buffer's dtype, count and shape, and the rules by which two of them match.

use std::borrow::Cow;
use std::fmt;

use crate::base::limits::MAX_DIMS;
use crate::base::{ElementType, Error, Result};

/// What a buffer holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout<'a> {
    pub dtype: ElementType,
    pub count: usize,
    /// The shape, or `None` for a buffer such as a slice, which matches any shape of the same
    /// count.
    pub shape: Option<Cow<'a, [usize]>>,
}

/// Returns the number of elements in `shape`. It fails unless the size in bytes fits an `isize`
/// even with the zero dimensions left out, so that callers can multiply any of the dimensions
/// without overflow.
pub(crate) fn element_count(dtype: impl Into<ElementType>, shape: &[usize]) -> Result<usize> {
    let dtype = dtype.into();
    if shape.len() > MAX_DIMS {
        let dims = shape.len();
        return Err(Error::invalid(format!("a shape has {dims} dimensions, over {MAX_DIMS}")));
    }
    let mut bytes = dtype.size();
    for &dim in shape {
        bytes = bytes.saturating_mul(dim.max(1));
    }
    if isize::try_from(bytes).is_err() {
        return Err(Error::invalid(format!("the size of {dtype} shape {shape:?} overflows")));
    }
    Ok(shape.iter().product())
}

impl<'a> Layout<'a> {
    /// Checks that `shape` has `count` elements.
    pub fn check_shape(dtype: ElementType, count: usize, shape: &[usize]) -> Result<()> {
        let needed = element_count(dtype, shape)?;
        if needed != count {
            return Err(Error::invalid(format!(
                "shape {shape:?} has {needed} elements, but the buffer has {count}"
            )));
        }
        Ok(())
    }

    #[inline]
    pub fn new(dtype: impl Into<ElementType>, count: usize, shape: Option<&'a [usize]>) -> Self {
        Self { dtype: dtype.into(), count, shape: shape.map(Cow::Borrowed) }
    }

    pub fn to_static(&self) -> Layout<'static> {
        let shape = self.shape.as_ref().map(|shape| shape.to_vec().into());
        Layout { dtype: self.dtype, count: self.count, shape }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The shape, or `[count]` for a buffer that has no shape.
    pub fn dims(&self) -> &[usize] {
        self.shape.as_deref().unwrap_or(std::slice::from_ref(&self.count))
    }

    /// Returns true if the dtypes and counts are equal, and so are the shapes if both have one.
    #[inline]
    pub fn matches(&self, other: &Layout<'_>) -> bool {
        let shapes_differ = matches!((&self.shape, &other.shape), (Some(a), Some(b)) if a != b);
        self.dtype == other.dtype && self.count == other.count && !shapes_differ
    }

    /// Returns true if this layout holds exactly `ranks` copies of `part`, either concatenated
    /// along the first dimension or stacked along a new one.
    #[inline]
    pub fn holds(&self, ranks: usize, part: &Layout<'_>) -> bool {
        let shapes_fit = match (self.shape.as_deref(), part.shape.as_deref()) {
            // A scalar has no first dimension.
            (Some([]), _) => false,
            (Some([first, rest @ ..]), Some(part)) => {
                let is_stacked = *first == ranks && rest == part;
                let is_concatenated = part.split_first().is_some_and(|(rows, inner)| {
                    rows.checked_mul(ranks) == Some(*first) && inner == rest
                });
                is_stacked || is_concatenated
            }
            _ => true,
        };
        self.dtype == part.dtype && part.count.checked_mul(ranks) == Some(self.count) && shapes_fit
    }
}

impl fmt::Display for Layout<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.count, self.dtype)?;
        if let Some(shape) = &self.shape {
            write!(f, " of shape {shape:?}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::DType;

    fn shaped(shape: &[usize]) -> Layout<'_> {
        Layout::new(DType::F32, shape.iter().product(), Some(shape))
    }

    #[test]
    fn a_whole_is_its_parts_concatenated_or_stacked() {
        assert!(shaped(&[6]).holds(2, &shaped(&[3])));
        assert!(shaped(&[2, 3]).holds(2, &shaped(&[3])));
        assert!(shaped(&[2]).holds(2, &shaped(&[])));
        assert!(shaped(&[3, 2]).holds(2, &Layout::new(DType::F32, 3, None)));
        assert!(!shaped(&[3, 2]).holds(2, &shaped(&[3])));
        assert!(!shaped(&[]).holds(1, &shaped(&[])));
    }

    #[test]
    fn a_zero_does_not_hide_an_overflow() {
        assert_eq!(element_count(DType::F32, &[1, 0, 2]).unwrap(), 0);
        assert!(element_count(DType::F32, &[1 << 40, 1 << 40, 0]).is_err());
        assert!(element_count(DType::F32, &[1 << 61]).is_err());
        assert!(element_count(DType::U8, &[1; MAX_DIMS + 1]).is_err());
    }
}
