//! Collectives whose parts differ in length from rank to rank.

use super::{FIRST_ROUND, SECOND_ROUND, Session};
use crate::backend::{Buffers, Operands, Parts, Pattern, boundaries, envelope};
use crate::base::limits::MAX_ENVELOPE_BYTES;
use crate::base::{DType, Error, ReduceOp, Result};
use crate::buffer::{
    Buffer, BufferMut, Input, Layout, Output, Placement, Readable, Tensor, Writable,
};
use crate::gpu::Rows;
use crate::record::Signature;

/// A tensor's shape, as seen along the dimension `dim`. A *row* is one index of that dimension. In
/// memory the tensor is `outer` blocks, each of which has `rows` rows of `row_bytes` bytes.
struct AlongDim {
    dim: usize,
    /// The shape with 0 at `dim`, which is what the ranks' shapes have in common.
    shape: Vec<usize>,
    rows: usize,
    outer: usize,
    row_bytes: usize,
}

impl AlongDim {
    fn new(layout: &Layout<'_>, dim: usize) -> Result<Self> {
        let mut shape = layout.dims().to_vec();
        let Some(&rows) = shape.get(dim) else {
            return Err(Error::invalid(format!("dim {dim} is out of range for shape {shape:?}")));
        };
        shape[dim] = 0;
        let outer = shape[..dim].iter().product();
        let row_bytes = shape[dim + 1..].iter().product::<usize>() * layout.dtype.size();
        Ok(Self { dim, shape, rows, outer, row_bytes })
    }

    fn signature(&self, layout: &Layout<'_>, step: u8) -> Signature<'_> {
        Signature {
            dtype: Some(layout.dtype),
            shape: Some(&self.shape),
            dim: Some(self.dim),
            step,
            ..Signature::default()
        }
    }

    /// Fails unless `sizes` has a number of rows for each rank, and they add up to all the rows.
    fn check_sizes(&self, sizes: &[usize], ranks: usize) -> Result<()> {
        let Self { rows, dim, .. } = *self;
        let given = sizes.len();
        let sum: u128 = sizes.iter().map(|&size| size as u128).sum();
        if given != ranks {
            return Err(Error::invalid(format!("there are {given} sizes for {ranks} ranks")));
        }
        if sum != rows as u128 {
            let cause =
                format!("the sizes add up to {sum}, but `input` has {rows} along dim {dim}");
            return Err(Error::invalid(cause));
        }
        Ok(())
    }

    /// Allocates a tensor whose rows are the sum of `sizes`, which may have come from peers.
    fn allocate(&self, layout: &Layout<'_>, sizes: &[usize], place: &Placement) -> Result<Tensor> {
        envelope::allocate_in_order(layout.dtype, &self.shape_with(total(sizes)), place)
    }

    fn shape_with(&self, rows: usize) -> Vec<usize> {
        let mut shape = self.shape.clone();
        shape[self.dim] = rows;
        shape
    }

    /// The bytes in a part of this many `rows`. The number may have come from a peer, so this fails
    /// if the part is over the limit.
    fn part_bytes(&self, rows: usize) -> Result<usize> {
        let bytes = rows.saturating_mul(self.outer * self.row_bytes);
        envelope::check_negotiated(DType::U8, bytes)?;
        Ok(bytes)
    }

    /// Checks that `out` and `input` differ at most in their first dimension.
    fn check_rows_of(&self, out: &Layout<'_>, input: &Layout<'_>) -> Result<()> {
        let has_same_row_shape = match (out.shape.as_deref(), input.shape.as_deref()) {
            (Some(out_shape), Some(input_shape)) => out_shape.get(1..) == input_shape.get(1..),
            _ => true,
        };
        if out.dtype == input.dtype && has_same_row_shape {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "`out` has {out}, but `input` has {input}: they may differ only along dim 0"
        )))
    }

    /// The byte offsets of the ranks' parts. The caller must already have a buffer that holds all
    /// the parts, which proves that the offsets do not overflow.
    fn offsets(&self, sizes: &[usize]) -> Vec<usize> {
        boundaries(sizes.iter().map(|size| self.outer * self.row_bytes * size))
    }

    /// Whether the ranks' parts interleave in the whole tensor, and so must be packed for the wire.
    fn interleaves(&self) -> bool {
        self.outer > 1 && self.row_bytes > 0
    }

    /// Returns the strided copies that pack the ranks' parts one after another, or unpack them.
    ///
    /// There is a pair for each rank whose part is not empty. The first `Rows` locates the part in
    /// the whole tensor, and the second locates the part in the packed buffer.
    fn parts(&self, sizes: &[usize]) -> Vec<(Rows, Rows)> {
        // Each of the tensor's `outer` blocks has one run of bytes from every rank's part.
        let block_bytes = self.row_bytes * sizes.iter().sum::<usize>();
        let count = self.outer;
        let mut parts = Vec::new();
        let mut start_in_block = 0;
        for size in sizes {
            let len = size * self.row_bytes;
            if len > 0 {
                let in_whole = Rows { start: start_in_block, pitch: block_bytes, len, count };
                let in_packed = Rows { start: start_in_block * count, pitch: len, len, count };
                parts.push((in_whole, in_packed));
            }
            start_in_block += len;
        }
        parts
    }
}

/// Converts a size from a peer. A size that is too large for a `usize` saturates, and so fails the
/// later checks.
fn to_size(word: u64) -> usize {
    usize::try_from(word).unwrap_or(usize::MAX)
}

fn total(sizes: &[usize]) -> usize {
    sizes.iter().fold(0, |sum, &size| sum.saturating_add(size))
}

fn largest(sizes: &[usize]) -> usize {
    sizes.iter().copied().max().unwrap_or(0)
}

/// The length of the number at the start of a [`PieceInfo`]'s record.
const LENGTH_BYTES: usize = size_of::<u64>();
const PIECE_RECORD_BYTES: usize = LENGTH_BYTES + MAX_ENVELOPE_BYTES;

/// What the root tells a rank about its piece, in the first round of `scatter_split`.
///
/// This travels as a record of fixed length: `longest`, and then the piece's [`envelope`].
struct PieceInfo {
    /// The bytes in the longest piece that any rank gets.
    longest: usize,
    layout: Layout<'static>,
    is_on_gpu: bool,
}

impl PieceInfo {
    /// Returns a record for each rank, where rank `r` gets `sizes[r]` rows of `input`.
    fn encode_all(axis: &AlongDim, input: &Input<'_>, sizes: &[usize]) -> Result<Vec<u8>> {
        let longest = (axis.part_bytes(largest(sizes))? as u64).to_le_bytes();
        let mut records = vec![0; sizes.len() * PIECE_RECORD_BYTES];
        for (record, &rows) in records.chunks_mut(PIECE_RECORD_BYTES).zip(sizes) {
            let shape = axis.shape_with(rows);
            let piece = Layout::new(input.layout.dtype, shape.iter().product(), Some(&shape));
            let (length_field, envelope_field) = record.split_at_mut(LENGTH_BYTES);
            length_field.copy_from_slice(&longest);
            envelope::encode(&piece, input.on_device().is_some(), envelope_field);
        }
        Ok(records)
    }

    /// Reads one record. Fails if the record is malformed, or if its sizes are over the limit.
    fn decode(record: &[u8]) -> Result<Self> {
        let (length_field, envelope_field) = record.split_at(LENGTH_BYTES);
        let longest = to_size(u64::from_le(bytemuck::pod_read_unaligned(length_field)));
        let layout = envelope::decode(envelope_field)?;
        envelope::check_negotiated(DType::U8, longest)?;
        if layout.bytes() > longest {
            return Err(Error::invalid("the root sent a malformed size"));
        }
        Ok(Self { longest, layout, is_on_gpu: envelope::is_on_gpu(envelope_field) })
    }
}

/// What a rank has learned in the first round of an all-to-all of uneven parts.
struct Incoming {
    /// How many rows each rank sends to this one.
    sizes: Vec<usize>,
    /// The most rows that any rank sends to any other.
    most: usize,
}

impl Session<'_> {
    /// Concatenates all ranks' inputs along `dim`, and also returns each rank's number of rows. The
    /// first round gathers those numbers, and the second gathers the data.
    pub fn all_gather_cat(&mut self, input: Input<'_>, dim: usize) -> Result<(Tensor, Vec<usize>)> {
        let axis = AlongDim::new(&input.layout, dim)?;
        let sizes = self.gather_sizes(&axis, &input)?;
        let signature =
            Signature { sizes: Some(&sizes), ..axis.signature(&input.layout, SECOND_ROUND) };
        let whole = self.concatenate(&axis, &input, &sizes, |session, out, parts| {
            let buffers = Operands::apart(out, input.memory.bytes());
            session.round(signature, Pattern::AllGather(parts), buffers)
        })?;
        Ok((whole, sizes))
    }

    /// As `all_gather_cat`, but only the root gets the result. The backends' gather takes only
    /// equal parts. So the data moves in an all-to-all in which every part is empty, except the
    /// parts that go to the root.
    pub fn gather_cat(
        &mut self,
        input: Input<'_>,
        dim: usize,
        root: usize,
    ) -> Result<Option<(Tensor, Vec<usize>)>> {
        let axis = AlongDim::new(&input.layout, dim)?;
        let sizes = self.gather_sizes(&axis, &input)?;
        let signature =
            Signature { sizes: Some(&sizes), ..axis.signature(&input.layout, SECOND_ROUND) };
        let send = self.single_part(root, input.layout.bytes());
        let longest = axis.part_bytes(largest(&sizes))?;
        let gather = |session: &mut Self, out: Writable<'_>, recv: Parts<'_>| {
            let pattern = Pattern::AllToAll { send: Parts::Uneven(&send), recv, longest };
            session.round(signature, pattern, Operands::apart(out, input.memory.bytes()))
        };
        if self.rank != root {
            let nothing = self.single_part(root, 0);
            gather(self, Writable::Host(&mut []), Parts::Uneven(&nothing))?;
            return Ok(None);
        }
        let whole = self.concatenate(&axis, &input, &sizes, gather)?;
        Ok(Some((whole, sizes)))
    }

    /// Gives each rank its piece of the root's `input`. Only the root looks at `input`, `dim` and
    /// `sizes`.
    ///
    /// The first round scatters a [`PieceInfo`] to each rank. The second round moves the data, as
    /// an all-to-all in which only the root sends.
    pub fn scatter_split(
        &mut self,
        input: Result<Input<'_>>,
        dim: usize,
        sizes: &[usize],
        root: usize,
    ) -> Result<Tensor> {
        let input = if self.rank == root {
            Some(input?)
        } else {
            drop(input);
            None
        };
        // Only the root has records and pieces to send. On other ranks, these three stay empty.
        let mut records = Vec::new();
        let mut send = self.single_part(root, 0);
        let mut packed = None;
        if let Some(input) = &input {
            let axis = AlongDim::new(&input.layout, dim)?;
            axis.check_sizes(sizes, self.size)?;
            records = PieceInfo::encode_all(&axis, input, sizes)?;
            send = axis.offsets(sizes);
            packed = self.pack(&axis, input, sizes)?;
        }

        // The first round: each rank learns the layout of its piece, and allocates the piece.
        let mut record = [0; PIECE_RECORD_BYTES];
        let buffers = Buffers::apart(&mut record, &records);
        self.round(Signature::default(), Pattern::Scatter { root }, buffers)?;
        let PieceInfo { longest, layout, is_on_gpu } = PieceInfo::decode(&record)?;
        let place = match &input {
            Some(input) => self.placement_like(input)?,
            None if is_on_gpu => self.shared.placement_of_gpu_data(self.options),
            None => Placement::Host,
        };
        let mut piece = envelope::allocate_in_order(layout.dtype, layout.dims(), &place)?;

        // The second round: the root sends the pieces, from the packed copy if it needed one.
        let packed = packed.as_ref().map(Tensor::lend).transpose()?;
        let source = match packed.as_ref().or(input.as_ref()) {
            Some(all_pieces) => all_pieces.memory.bytes(),
            None => Readable::Host(&[]),
        };
        let recv = self.single_part(root, layout.bytes());
        self.round(
            Signature {
                dtype: Some(layout.dtype),
                sizes: Some(&[longest]),
                step: SECOND_ROUND,
                ..Signature::default()
            },
            Pattern::AllToAll { send: Parts::Uneven(&send), recv: Parts::Uneven(&recv), longest },
            Operands::apart(piece.lend_mut()?.memory.bytes(), source),
        )?;
        Ok(piece)
    }

    /// Reduces all ranks' inputs, and returns this rank's `sizes[rank]` rows of the result along
    /// `dim`. Every rank passes all the sizes, so one round is enough.
    pub fn reduce_scatter_split(
        &mut self,
        input: Input<'_>,
        dim: usize,
        sizes: &[usize],
        op: ReduceOp,
    ) -> Result<Tensor> {
        let layout = &input.layout;
        let axis = AlongDim::new(layout, dim)?;
        axis.check_sizes(sizes, self.size)?;
        let reduction = self.checks().reduction(layout, op)?;
        let place = self.placement_like(&input)?;
        let mut part = axis.allocate(layout, &[sizes[self.rank]], &place)?;

        // The backend needs each rank's part to be contiguous. If the parts interleave in `input`,
        // reduce a packed copy instead.
        let packed = self.pack(&axis, &input, sizes)?;
        let packed = packed.as_ref().map(Tensor::lend).transpose()?;
        let source = packed.as_ref().unwrap_or(&input).memory.bytes();
        let offsets = axis.offsets(sizes);
        let signature = Signature { sizes: Some(sizes), ..axis.signature(layout, FIRST_ROUND) };
        let pattern = Pattern::ReduceScatter(reduction, Parts::Uneven(&offsets));
        self.round(signature, pattern, Operands::apart(part.lend_mut()?.memory.bytes(), source))?;
        Ok(part)
    }

    /// Sends `sizes[r]` rows of `input` to each rank `r`. Returns the received rows, and how many
    /// rows came from each rank. The first round exchanges the sizes, and the second the rows.
    pub fn all_to_all_split(
        &mut self,
        input: Input<'_>,
        sizes: &[usize],
    ) -> Result<(Tensor, Vec<usize>)> {
        let axis = AlongDim::new(&input.layout, 0)?;
        let incoming = self.swap_sizes(&axis, &input, sizes)?;
        let mut out =
            axis.allocate(&input.layout, &incoming.sizes, &self.placement_like(&input)?)?;
        self.swap_rows(&axis, out.lend_mut()?.memory.bytes(), &incoming, &input, sizes)?;
        Ok((out, incoming.sizes))
    }

    /// As `all_to_all_split`, but receives into the start of `out`. Fails if `out` is too short for
    /// the incoming rows.
    pub fn all_to_all_split_into(
        &mut self,
        mut out: Output<'_>,
        input: Input<'_>,
        sizes: &[usize],
    ) -> Result<Vec<usize>> {
        let axis = AlongDim::new(&input.layout, 0)?;
        axis.check_rows_of(&out.layout, &input.layout)?;
        let incoming = self.swap_sizes(&axis, &input, sizes)?;
        let rows = total(&incoming.sizes);
        let filled = rows.saturating_mul(axis.row_bytes);
        if filled > out.layout.bytes() {
            let capacity = out.layout.bytes() / axis.row_bytes;
            let sizes = &incoming.sizes;
            let cause =
                format!("`out` has room for {capacity} rows, but the ranks send {rows}: {sizes:?}");
            return Err(Error::invalid(cause));
        }
        self.swap_rows(&axis, out.memory.bytes(), &incoming, &input, sizes)?;
        // The round has counted all of `out`. Count only the bytes that were filled.
        self.volume.bytes = filled.max(input.layout.bytes());
        Ok(incoming.sizes)
    }

    /// The offsets for [`Parts::Uneven`] when `rank`'s part has `len` bytes, and all others are
    /// empty.
    fn single_part(&self, rank: usize, len: usize) -> Vec<usize> {
        boundaries((0..self.size).map(|other| if other == rank { len } else { 0 }))
    }

    /// The first round of an uneven gather, which returns every rank's number of rows.
    fn gather_sizes(&mut self, axis: &AlongDim, input: &Input<'_>) -> Result<Vec<usize>> {
        let mut words = vec![axis.rows as u64; self.size];
        let buffers = Buffers::in_place(bytemuck::cast_slice_mut(&mut words));
        let pattern = Pattern::AllGather(Parts::Even(size_of::<u64>()));
        self.round(axis.signature(&input.layout, FIRST_ROUND), pattern, buffers)?;
        Ok(words.into_iter().map(to_size).collect())
    }

    /// Allocates and returns the concatenation of the ranks' parts along the axis.
    ///
    /// `gather` runs the collective, which writes the parts one after another. If the parts must
    /// interleave in the result, `gather` is given a temporary tensor, and the rows are then copied
    /// to their places.
    fn concatenate(
        &mut self,
        axis: &AlongDim,
        input: &Input<'_>,
        sizes: &[usize],
        gather: impl FnOnce(&mut Self, Writable<'_>, Parts<'_>) -> Result<()>,
    ) -> Result<Tensor> {
        let place = self.placement_like(input)?;
        let allocate = || axis.allocate(&input.layout, sizes, &place);
        let mut whole = allocate()?;
        let mut packed = if axis.interleaves() { Some(allocate()?) } else { None };
        let out = packed.as_mut().unwrap_or(&mut whole);
        let offsets = axis.offsets(sizes);
        gather(self, out.lend_mut()?.memory.bytes(), Parts::Uneven(&offsets))?;
        if let Some(packed) = &packed {
            self.copy_rows(&mut whole.lend_mut()?, &packed.lend()?, &axis.parts(sizes))?;
        }
        Ok(whole)
    }

    /// A copy of `input` with the ranks' parts one after another, or `None` if they are in that
    /// order already.
    fn pack(&mut self, axis: &AlongDim, input: &Input, sizes: &[usize]) -> Result<Option<Tensor>> {
        if !axis.interleaves() {
            return Ok(None);
        }
        let mut packed = axis.allocate(&input.layout, sizes, &self.placement_like(input)?)?;
        let mut rows = Vec::new();
        for (in_input, in_packed) in axis.parts(sizes) {
            rows.push((in_packed, in_input));
        }
        self.copy_rows(&mut packed.lend_mut()?, input, &rows)?;
        Ok(Some(packed))
    }

    /// The first round of an uneven all-to-all, in which each rank learns how many rows it will
    /// get.
    fn swap_sizes(&mut self, axis: &AlongDim, input: &Input, sizes: &[usize]) -> Result<Incoming> {
        axis.check_sizes(sizes, self.size)?;
        // Send each peer two numbers: how many rows it will get, and the most rows that this rank
        // sends to any peer. From the second numbers, every rank works out the same longest part,
        // which decides how many chunks the second round takes.
        let own_most = largest(sizes) as u64;
        let to_peers: Vec<[u64; 2]> = sizes.iter().map(|&rows| [rows as u64, own_most]).collect();
        let mut from_peers = vec![[0u64; 2]; self.size];
        let len = size_of::<[u64; 2]>();
        let pattern =
            Pattern::AllToAll { send: Parts::Even(len), recv: Parts::Even(len), longest: len };
        let buffers = Buffers::apart(
            bytemuck::cast_slice_mut(&mut from_peers),
            bytemuck::cast_slice(&to_peers),
        );
        self.round(axis.signature(&input.layout, FIRST_ROUND), pattern, buffers)?;
        let mut incoming = Incoming { sizes: Vec::with_capacity(self.size), most: 0 };
        for [rows, senders_most] in from_peers {
            incoming.sizes.push(to_size(rows));
            incoming.most = incoming.most.max(to_size(rows)).max(to_size(senders_most));
        }
        Ok(incoming)
    }

    /// Sends each rank its `sizes` rows of `input`. `out` must have room for all the `incoming`
    /// rows.
    fn swap_rows(
        &mut self,
        axis: &AlongDim,
        out: Writable<'_>,
        incoming: &Incoming,
        input: &Input<'_>,
        sizes: &[usize],
    ) -> Result<()> {
        let longest = axis.part_bytes(incoming.most)?;
        let send = axis.offsets(sizes);
        let recv = axis.offsets(&incoming.sizes);
        self.round(
            Signature {
                sizes: Some(&[incoming.most]),
                ..axis.signature(&input.layout, SECOND_ROUND)
            },
            Pattern::AllToAll { send: Parts::Uneven(&send), recv: Parts::Uneven(&recv), longest },
            Operands::apart(out, input.memory.bytes()),
        )
    }
}
