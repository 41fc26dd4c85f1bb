//! Reductions by the user's function.
//!
//! A short buffer is all-gathered, and each rank folds all the copies. A long buffer is processed
//! one window at a time. Each window is cut into one slice for each rank. An all-to-all gives rank
//! `r` slice `r` from every rank, rank `r` folds those slices, and a second collective distributes
//! the results.

use comm_core::base::{ElementType, contrast, group_ranks};

use crate::compose::{BufferInfo, CopyRange, copy_ranges, refuse};
use crate::unwinding::aborting_on_panic;
use crate::{BufferMut, Communicator, Error, ErrorKind, Plain, Result};

/// If all ranks' buffers together have at most this many bytes, every rank gathers and folds them
/// all. At this size, saving a round of communication gains more than dividing the work.
const ONE_ROUND_BYTES: usize = 4 << 10;

/// About how much of a long buffer is processed at a time. This bounds the scratch space.
const WINDOW_BYTES: usize = 1 << 20;

/// Reductions by a function of yours, on elements of any [`Plain`] type. Every [`Communicator`] has
/// them.
///
/// The result is the left fold in rank order, `f(f(x0, x1), x2)`, element by element. So `f` need
/// be neither commutative nor associative. `f` must be the same on every rank, and depend only on
/// its arguments, because any rank may fold any element. `f` runs on the CPU, on a copy of `data`.
/// If `f` panics, the communicator is aborted.
///
/// Ranks compare the operation, the root, the type and the number of elements, but not shapes.
pub trait ReduceWith: Communicator {
    /// Replaces `data` on every rank with the fold of all ranks' `data`.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(3, |comm| {
    /// // Arg-max: the greatest score, and the first rank that has it.
    /// let mut best = [[[4, 9, 9][comm.rank()], comm.rank()]];
    /// comm.all_reduce_with(&mut best, |a: [usize; 2], b| if b[0] > a[0] { b } else { a })?;
    /// assert_eq!(best, [[9, 1]]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn all_reduce_with<T: Plain>(
        &self,
        data: &mut (impl BufferMut + ?Sized),
        f: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        Fold { comm: self, form: Form::AllReduce, f }.run(data)
    }

    /// Replaces `data` on `root` with the fold of all ranks' `data`. On the other ranks, `data` is
    /// unchanged.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(3, |comm| {
    /// let mut digits = comm.rank() as u32 + 1;
    /// comm.reduce_with(&mut digits, |a: u32, b| 10 * a + b, 0)?;
    /// assert_eq!(digits, [123, 2, 3][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn reduce_with<T: Plain>(
        &self,
        data: &mut (impl BufferMut + ?Sized),
        f: impl FnMut(T, T) -> T,
        root: usize,
    ) -> Result<()> {
        Fold { comm: self, form: Form::Reduce { root }, f }.run(data)
    }

    /// Replaces `data` on each rank with the fold of the `data` of ranks 0 up to and including that
    /// rank.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(3, |comm| {
    /// let mut digits = comm.rank() as u32 + 1;
    /// comm.scan_with(&mut digits, |a: u32, b| 10 * a + b)?;
    /// assert_eq!(digits, [1, 12, 123][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn scan_with<T: Plain>(
        &self,
        data: &mut (impl BufferMut + ?Sized),
        f: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        Fold { comm: self, form: Form::Scan, f }.run(data)
    }

    /// Replaces `data` on each rank with the fold of the `data` of all lower ranks. Rank 0 has no
    /// lower rank, and gets `empty` in every element. `empty` plays no part in the other ranks'
    /// results.
    ///
    /// ```
    /// # use comm_api::prelude::*;
    /// # comm_api::launch(3, |comm| {
    /// let mut digits = comm.rank() as u32 + 1;
    /// comm.exclusive_scan_with(&mut digits, 0, |a: u32, b| 10 * a + b)?;
    /// assert_eq!(digits, [0, 1, 12][comm.rank()]);
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    fn exclusive_scan_with<T: Plain>(
        &self,
        data: &mut (impl BufferMut + ?Sized),
        empty: T,
        f: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        Fold { comm: self, form: Form::ExclusiveScan { empty }, f }.run(data)
    }
}

impl<C: Communicator> ReduceWith for C {}

/// Which of the four operations a call is, with the argument that only that operation has.
#[derive(Clone, Copy)]
enum Form<T> {
    AllReduce,
    Reduce { root: usize },
    Scan,
    ExclusiveScan { empty: T },
}

/// The names of the operations, in the order of [`Form::index`].
const NAMES: [&str; 4] = ["all_reduce_with", "reduce_with", "scan_with", "exclusive_scan_with"];

impl<T> Form<T> {
    fn index(&self) -> usize {
        match self {
            Self::AllReduce => 0,
            Self::Reduce { .. } => 1,
            Self::Scan => 2,
            Self::ExclusiveScan { .. } => 3,
        }
    }

    /// The root of a reduce, and 0 for the other forms.
    fn root(&self) -> usize {
        match *self {
            Self::Reduce { root } => root,
            _ => 0,
        }
    }
}

/// One call of a reduction, whose function is `f`.
struct Fold<'a, C, T, F> {
    comm: &'a C,
    form: Form<T>,
    f: F,
}

fn zeroed<T: Plain>(count: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(count)
        .map_err(|()| Error::invalid(format!("there is not enough memory for {count} elements")))
}

impl<C: Communicator, T: Plain, F: FnMut(T, T) -> T> Fold<'_, C, T, F> {
    /// Copies `data` to the host, checks that all ranks are making the same call, folds the values,
    /// and copies the result back to `data`.
    fn run(mut self, data: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        let comm = self.comm;
        let size = comm.size();
        let name = NAMES[self.form.index()];
        let refused = |error| refuse(comm, name, error);

        // Everything that can fail on this rank alone comes before the first collective.
        let mut values = self.read(data).map_err(refused)?;
        let count = values.len();
        let is_short = size_of_val(&values[..]).saturating_mul(size) <= ONE_ROUND_BYTES;
        // A slice is the part of a window that one rank folds. It is an even share of the buffer,
        // but short enough that a window fits in `WINDOW_BYTES`, and never empty.
        let longest_slice = WINDOW_BYTES / size / size_of::<T>();
        let even_share = count.div_ceil(size);
        let slice = longest_slice.min(even_share).max(1);
        // Each scratch buffer has one row for each rank. For a short buffer, a row holds all of
        // that rank's values. For a long buffer, a row holds one slice of a window.
        let row_len = if is_short { count } else { slice };
        let scratch_len = size * row_len;
        let mut operands = zeroed(scratch_len).map_err(refused)?;
        let mut padded = zeroed(scratch_len).map_err(refused)?;
        self.agree(count)?;

        if is_short {
            self.fold_whole(&mut values, &mut operands)?;
        } else {
            for window in values.chunks_mut(scratch_len) {
                self.fold_window(window, &mut operands, &mut padded)?;
            }
        }

        // A reduce changes `data` only on the root. In an exclusive scan, rank 0 has nothing to
        // fold.
        match self.form {
            Form::Reduce { root } if comm.rank() != root => return Ok(()),
            Form::ExclusiveScan { empty } if comm.rank() == 0 => values.fill(empty),
            _ => {}
        }
        copy_ranges(Some(&comm.to_any()), data, &values, &[CopyRange { to: 0, from: 0, count }])
    }

    /// Gathers every rank's `values` into `operands`, folds them, and leaves this rank's result in
    /// `values`.
    fn fold_whole(&mut self, values: &mut [T], operands: &mut [T]) -> Result<()> {
        let count = values.len();
        self.comm.all_gather_base(operands, &*values)?;
        self.fold(operands, count, count);
        // Row `r` now holds a scan's result for rank `r`, and the last row holds a reduction's.
        let result_row = match self.form {
            Form::AllReduce | Form::Reduce { .. } => self.comm.size() - 1,
            Form::Scan | Form::ExclusiveScan { .. } => self.comm.rank(),
        };
        values.copy_from_slice(&operands[result_row * count..][..count]);
        Ok(())
    }

    /// Replaces one `window` of the values with its result. The window is cut into one slice for
    /// each rank, and each rank folds its slice of all ranks' windows. `operands` and `padded` are
    /// scratch space.
    fn fold_window(
        &mut self,
        window: &mut [T],
        operands: &mut [T],
        padded: &mut [T],
    ) -> Result<()> {
        let comm = self.comm;
        let size = comm.size();
        let slice = window.len().div_ceil(size);
        let operands = &mut operands[..size * slice];
        let padded = &mut padded[..size * slice];
        // An all-to-all needs slices of equal length, so the window is padded. Afterwards, row `r`
        // of `operands` holds this rank's slice of the window of rank `r`.
        padded[..window.len()].copy_from_slice(window);
        comm.all_to_all(operands, padded)?;

        // The last ranks' slices may be partly or wholly padding, which is not folded.
        let own_count = window.len().saturating_sub(comm.rank() * slice).min(slice);
        self.fold(operands, slice, own_count);
        // The last row now holds the total of this rank's slice, which a reduction gathers. In a
        // scan, row `r` holds the result for rank `r`, so an all-to-all sends each row back.
        let total = &operands[(size - 1) * slice..];
        match self.form {
            Form::AllReduce => comm.all_gather_base(padded, total)?,
            Form::Reduce { root } => comm.gather(padded, total, root)?,
            Form::Scan | Form::ExclusiveScan { .. } => comm.all_to_all(padded, operands)?,
        }
        window.copy_from_slice(&padded[..window.len()]);
        Ok(())
    }

    /// Checks the arguments, and copies `data` to the host.
    fn read(&self, data: &(impl BufferMut + ?Sized)) -> Result<Vec<T>> {
        let info = BufferInfo::of(data)?;
        let wanted = ElementType::of::<T>();
        let root = self.form.root();
        let last = self.comm.size() - 1;
        if root > last {
            let cause = format!("root {root} is out of range: the ranks are 0 to {last}");
            return Err(Error::invalid(cause));
        }
        if info.dtype() != wanted.dtype() || info.element_size() != wanted.size() {
            let cause = format!("`data` has {info}, but the function takes {wanted}");
            return Err(Error::invalid(cause));
        }
        let mut values = zeroed(info.count())?;
        let all = CopyRange { to: 0, from: 0, count: info.count() };
        copy_ranges(Some(&self.comm.to_any()), &mut values, data, &[all])?;
        Ok(values)
    }

    /// Checks that all ranks have the same operation, root and `count`. The collectives that carry
    /// the data would not notice every such difference.
    fn agree(&self, count: usize) -> Result<()> {
        const FIELDS: [&str; 3] = ["operation", "root", "length"];
        let own = [self.form.index(), self.form.root(), count];
        let mut all = vec![own; self.comm.size()];
        self.comm.all_gather_in_place(&mut all)?;
        let differs = |&field: &usize| all.iter().any(|other| other[field] != own[field]);
        let Some(field) = (0..FIELDS.len()).find(differs) else { return Ok(()) };

        // Report the first field that differs. An operation is shown by name, not by its index.
        let show = |call: &[usize; 3]| match NAMES.get(call[field]) {
            Some(name) if FIELDS[field] == "operation" => (*name).to_owned(),
            _ => call[field].to_string(),
        };
        let (who_has_what, blamed) = contrast(&group_ranks(all.iter().map(show).enumerate()));
        let name = NAMES[self.form.index()];
        let rank = self.comm.rank();
        let cause =
            format!("{name} on rank {rank}: ranks disagree on {}: {who_has_what}", FIELDS[field]);
        Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(blamed))
    }

    /// `all` has one row for each rank. Replaces row `r` with the fold of rows 0 to `r`, so that
    /// the last row holds the total. In an exclusive scan, row `r` gets the fold of rows 0 to
    /// `r - 1` instead, and row 0 is unchanged. A row has `stride` elements, of which only the
    /// first `count` are folded.
    fn fold(&mut self, all: &mut [T], stride: usize, count: usize) {
        let is_exclusive = matches!(self.form, Form::ExclusiveScan { .. });
        let size = self.comm.size();
        let rows = if is_exclusive { size - 1 } else { size };
        let f = &mut self.f;
        aborting_on_panic(self.comm, "the function of a reduction", || {
            for rank in 1..rows {
                let (previous_row, row) = all[(rank - 1) * stride..].split_at_mut(stride);
                for (folded, own) in previous_row.iter().zip(&mut row[..count]) {
                    *own = f(*folded, *own);
                }
            }
        });
        if is_exclusive {
            // Move row `r` to row `r + 1`, so that each rank's row holds the fold of the lower
            // ranks only.
            all.copy_within(..(size - 1) * stride, stride);
        }
    }
}
