//! The collectives on candle's tensors, and their gradients.

use std::ops::Range;

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use comm_api::parallel::shares;
use comm_api::{AnyCommunicator, Collective, Communicator, ReduceOp, View, ViewMut};

use crate::Comm;
use crate::error::{Wrap, invalid};
use crate::storage::{Output, prepare, read, snapshot, write};

impl Comm {
    /// The reduction of all ranks' `input`. `Sum` and `Avg` have a gradient, which is the same
    /// all-reduce. Where all ranks compute one and the same loss, use
    /// [`reduce_from`](Self::reduce_from).
    pub fn all_reduce(&self, input: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let output = self.reduced(input, op)?;
        if !is_linear(op) {
            return output.without_gradient("an all_reduce other than Sum or Avg", input);
        }
        output.with_collective_gradient(self, "all_reduce", input, move |comm, gradient| {
            comm.all_reduce(gradient, op)
        })
    }

    /// Overwrites `data`, which must be contiguous, with the reduction of all ranks' `data`. As
    /// with `Var::set`, every tensor that shares the storage sees the new values, and the graph
    /// does not record the change.
    pub fn all_reduce_in_place(&self, data: &Tensor, op: ReduceOp) -> Result<()> {
        let call = |view: &mut ViewMut<'_>| self.on(data.device()).all_reduce(view, op).wrap();
        self.or_refuse("all_reduce", write(data, call))?
    }

    /// The all-reduce of each of `inputs`, in one call. Each input is copied first. The results
    /// have no gradient, so a backward pass through them fails.
    #[doc(alias = "coalesce")]
    pub fn all_reduce_coalesced(&self, inputs: &[Tensor], op: ReduceOp) -> Result<Vec<Tensor>> {
        let copies = inputs.iter().map(|input| snapshot(&self.on(input.device()), input));
        let mut copies: Vec<_> = self.or_refuse("coalesce", copies.collect())?;
        self.raw().coalesce(copies.iter_mut().map(|data| Collective::all_reduce(data, op)))?;
        let mut results = Vec::new();
        for (reduced, input) in copies.into_iter().zip(inputs) {
            let result = self.adopt(reduced, input)?;
            results.push(result.without_gradient("all_reduce_coalesced", input)?);
        }
        Ok(results)
    }

    /// The reduction of all ranks' `input` on `root`, and `None` on the others.
    pub fn reduce(&self, input: &Tensor, op: ReduceOp, root: usize) -> Result<Option<Tensor>> {
        let output = self.on_a_copy("reduce", input, |comm, data| comm.reduce(data, op, root))?;
        if self.rank() != root {
            return Ok(None);
        }
        output.without_gradient("reduce", input).map(Some)
    }

    /// The reduction of this rank's `input` and those of the ranks before it.
    pub fn scan(&self, input: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.on_a_copy("scan", input, |comm, data| comm.scan(data, op))?
            .without_gradient("scan", input)
    }

    /// As [`scan`](Self::scan), but leaves out this rank's own `input`. Rank 0 gets the identity of
    /// `op`.
    pub fn exclusive_scan(&self, input: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.on_a_copy("exclusive_scan", input, |comm, data| comm.exclusive_scan(data, op))?
            .without_gradient("exclusive_scan", input)
    }

    /// Returns `root`'s tensor on every rank. The other ranks need not know its shape or dtype, and
    /// what they pass is ignored. Their result is outside any graph.
    pub fn broadcast(&self, tensor: Option<&Tensor>, root: usize) -> Result<Tensor> {
        let own = if self.rank() == root { tensor } else { None };
        let comm = self.on(own.map_or(self.device(), Tensor::device));
        let copy = self.or_refuse("broadcast", own.map(|own| snapshot(&comm, own)).transpose())?;
        let result = comm.broadcast_tensor(copy, root)?;
        match own {
            Some(own) => self.adopt(result, own)?.without_gradient("broadcast", own),
            None => self.received(result),
        }
    }

    /// Overwrites `data`, which must be contiguous, with `root`'s `data`. Shared storage and the
    /// graph behave as in [`all_reduce_in_place`](Self::all_reduce_in_place).
    pub fn broadcast_in_place(&self, data: &Tensor, root: usize) -> Result<()> {
        let call = |view: &mut ViewMut<'_>| self.on(data.device()).broadcast(view, root).wrap();
        self.or_refuse("broadcast", write(data, call))?
    }

    /// Every rank's `input`, concatenated along `dim`. The lengths along `dim` may differ, or be 0.
    /// The gradient is a reduce-scatter. Where all ranks compute one and the same loss, use
    /// [`gather_from`](Self::gather_from).
    pub fn all_gather(&self, input: &Tensor, dim: impl Dim) -> Result<Tensor> {
        self.all_gather_with_sizes(input, dim).map(|(all, _)| all)
    }

    /// As [`all_gather`](Self::all_gather), with each rank's length along `dim`.
    pub fn all_gather_with_sizes(
        &self,
        input: &Tensor,
        dim: impl Dim,
    ) -> Result<(Tensor, Vec<usize>)> {
        let (output, dim, sizes) = self.concatenated(input, dim)?;
        let cuts = sizes.clone();
        let backward = move |comm: &Comm, gradient: &Tensor| {
            comm.reduce_scatter_split(gradient, dim, &cuts, ReduceOp::Sum)
        };
        Ok((output.with_collective_gradient(self, "all_gather", input, backward)?, sizes))
    }

    /// Every rank's `input`, stacked along a new first dimension. All inputs must have the same
    /// shape. This takes one round less than [`all_gather`](Self::all_gather), and also has a
    /// gradient.
    pub fn all_gather_stack(&self, input: &Tensor) -> Result<Tensor> {
        let dims = [&[self.size()], input.dims()].concat();
        let output = self.filling("all_gather", input, &dims, |comm, out, input| {
            comm.all_gather_base(out, input)
        })?;
        output.with_collective_gradient(self, "all_gather_stack", input, |comm, gradient| {
            comm.reduce_scatter(gradient, 0, ReduceOp::Sum)?.squeeze(0)
        })
    }

    /// This rank's [`share`](Self::share) along `dim` of the reduction of all ranks' `input`. `Sum`
    /// and `Avg` have a gradient, which is an all-gather.
    pub fn reduce_scatter(&self, input: &Tensor, dim: impl Dim, op: ReduceOp) -> Result<Tensor> {
        let dim = self.dim("reduce_scatter", input, dim)?;
        let sizes: Vec<_> = shares(self.raw(), input.dims()[dim]).iter().map(Range::len).collect();
        self.reduce_scatter_split(input, dim, &sizes, op)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), where rank `j`'s piece has length `sizes[j]`.
    pub fn reduce_scatter_split(
        &self,
        input: &Tensor,
        dim: impl Dim,
        sizes: &[usize],
        op: ReduceOp,
    ) -> Result<Tensor> {
        const CALL: &str = "reduce_scatter";
        let dim = self.dim(CALL, input, dim)?;
        let equal_rows = self.equal_rows(input);
        let output = if dim == 0
            && let Some(rows) = equal_rows
            && sizes == vec![rows; self.size()]
        {
            // The result's shape is known, so it can be written straight to candle's own memory.
            let dims = [&[rows], &input.dims()[1..]].concat();
            self.filling(CALL, input, &dims, |comm, out, all| {
                comm.reduce_scatter_base(out, all, op)
            })?
        } else {
            let piece = self
                .reading(CALL, input, |comm, all| comm.reduce_scatter_split(all, dim, sizes, op))?;
            self.adopt(piece, input)?
        };
        if !is_linear(op) {
            return output.without_gradient("a reduce_scatter other than Sum or Avg", input);
        }
        output.with_collective_gradient(self, CALL, input, move |comm, gradient| match op {
            ReduceOp::Avg => comm.all_gather(gradient, dim)? / comm.size() as f64,
            _ => comm.all_gather(gradient, dim),
        })
    }

    /// Cuts `input` into equal parts along its first dimension. Part `j` of rank `i` becomes part
    /// `i` of rank `j`'s result. Its gradient is the same all-to-all.
    pub fn all_to_all(&self, input: &Tensor) -> Result<Tensor> {
        let dims = input.dims();
        let ranks = self.size();
        let uneven =
            || invalid(format!("the rows of shape {dims:?} do not divide among {ranks} ranks"));
        self.or_refuse("all_to_all", self.equal_rows(input).ok_or_else(uneven))?;
        self.filling("all_to_all", input, dims, |comm, out, input| comm.all_to_all(out, input))?
            .with_collective_gradient(self, "all_to_all", input, Comm::all_to_all)
    }

    /// Sends the next `sizes[j]` rows of `input` to each rank `j`, as a mixture of experts does.
    /// Returns the rows received, in rank order, and how many came from each rank. Its gradient
    /// goes back the same way.
    pub fn all_to_all_split(
        &self,
        input: &Tensor,
        sizes: &[usize],
    ) -> Result<(Tensor, Vec<usize>)> {
        const CALL: &str = "all_to_all_split";
        let (rows, sizes) =
            self.reading(CALL, input, |comm, all| comm.all_to_all_split(all, sizes))?;
        let sizes_back = sizes.clone();
        let backward = move |comm: &Comm, gradient: &Tensor| {
            let (returned, _) = comm.all_to_all_split(gradient, &sizes_back)?;
            Ok(returned)
        };
        let output = self.adopt(rows, input)?;
        Ok((output.with_collective_gradient(self, CALL, input, backward)?, sizes))
    }

    /// As [`all_gather`](Self::all_gather), but only `root` gets the result, and it has no
    /// gradient.
    pub fn gather(&self, input: &Tensor, dim: impl Dim, root: usize) -> Result<Option<Tensor>> {
        let dim = self.dim("gather", input, dim)?;
        let all = self.reading("gather", input, |comm, own| comm.gather_cat(own, dim, root))?;
        let Some((all, _)) = all else { return Ok(None) };
        self.adopt(all, input)?.without_gradient("gather", input).map(Some)
    }

    /// This rank's [`share`](Self::share) along `dim` of `root`'s `input`. The other ranks need not
    /// know the input's shape or dtype. What they pass is ignored, and their result is outside any
    /// graph.
    pub fn scatter(&self, input: Option<&Tensor>, dim: impl Dim, root: usize) -> Result<Tensor> {
        if self.rank() != root {
            // Off the root, the input, the dimension and the sizes are only placeholders.
            let piece = self.on(self.device()).scatter_split(&[0u8; 0], 0, &[], root);
            return self.received(piece?);
        }
        let input = input.ok_or_else(|| invalid("the root has no tensor"));
        let input = self.or_refuse("scatter", input)?;
        let dim = self.dim("scatter", input, dim)?;
        let sizes: Vec<_> = shares(self.raw(), input.dims()[dim]).iter().map(Range::len).collect();
        let piece =
            self.reading("scatter", input, |comm, all| comm.scatter_split(all, dim, &sizes, root))?;
        self.adopt(piece, input)?.without_gradient("scatter", input)
    }

    /// The all-reduce of `input`, not yet joined to a graph.
    pub(crate) fn reduced(&self, input: &Tensor, op: ReduceOp) -> Result<Output> {
        self.filling("all_reduce", input, input.dims(), |comm, out, input| {
            comm.all_reduce_into(out, input, op)
        })
    }

    /// All-gathers `input` along `dim`. Returns the result, the index of `dim`, and each rank's
    /// length.
    pub(crate) fn concatenated(
        &self,
        input: &Tensor,
        dim: impl Dim,
    ) -> Result<(Output, usize, Vec<usize>)> {
        let dim = self.dim("all_gather", input, dim)?;
        let (all, sizes) =
            self.reading("all_gather", input, |comm, own| comm.all_gather_cat(own, dim))?;
        Ok((self.adopt(all, input)?, dim, sizes))
    }

    /// The index of `dim` in `input`'s shape. If `dim` is out of range, this rank refuses the
    /// collective `call`, so that the peers fail too.
    fn dim(&self, call: &'static str, input: &Tensor, dim: impl Dim) -> Result<usize> {
        self.or_refuse(call, dim.to_index(input.shape(), call))
    }

    /// The number of `input`'s rows for each rank, or `None` if they do not divide evenly.
    fn equal_rows(&self, input: &Tensor) -> Option<usize> {
        let rows = *input.dims().first()?;
        if rows.is_multiple_of(self.size()) { Some(rows / self.size()) } else { None }
    }

    /// Runs the collective `call` on a view of `input`. If the view cannot be made, this rank
    /// refuses the collective, so that the peers fail too.
    fn reading<T>(
        &self,
        name: &str,
        input: &Tensor,
        call: impl FnOnce(&AnyCommunicator, &View<'_>) -> comm_api::Result<T>,
    ) -> Result<T> {
        let comm = self.on(input.device());
        let made = prepare(input).and_then(|input| read(&input, |view| Ok(call(&comm, view))));
        // An outer error means that the collective never started, so it must be refused. An inner
        // error came from the collective itself.
        self.or_refuse(name, made)?.wrap()
    }

    /// Makes a collective that reads `input`, and fills a result of shape `dims`.
    fn filling(
        &self,
        name: &str,
        input: &Tensor,
        dims: &[usize],
        call: impl FnOnce(&AnyCommunicator, &mut ViewMut<'_>, &View<'_>) -> comm_api::Result<()>,
    ) -> Result<Output> {
        let mut output =
            self.or_refuse(name, Output::zeros(dims, input.dtype(), input.device()))?;
        let made =
            output.write(|out| Ok(self.reading(name, input, |comm, view| call(comm, out, view))));
        // An outer error means that the collective never started, so it must be refused. An inner
        // error came from the collective itself.
        self.or_refuse(name, made)??;
        Ok(output)
    }

    /// Makes a collective that works in place, on a copy of `input`.
    fn on_a_copy(
        &self,
        name: &str,
        input: &Tensor,
        call: impl FnOnce(&AnyCommunicator, &mut ViewMut<'_>) -> comm_api::Result<()>,
    ) -> Result<Output> {
        let comm = self.on(input.device());
        let mut output = self.or_refuse(name, Output::copy_of(&comm, input))?;
        let made = output.write(|data| Ok(call(&comm, data)));
        // An outer error means that the collective never started, so it must be refused. An inner
        // error came from the collective itself.
        self.or_refuse(name, made)??;
        Ok(output)
    }

    /// Moves a `result` that `comm-api` has allocated into candle's memory, on `input`'s device.
    fn adopt(&self, result: comm_api::Tensor, input: &Tensor) -> Result<Output> {
        Output::adopt(&self.on(input.device()), result, input.device())
    }

    /// Turns the result of a call that had no input into a tensor on this rank's device.
    pub(crate) fn received(&self, result: comm_api::Tensor) -> Result<Tensor> {
        Output::adopt(&self.on(self.device()), result, self.device()).map(Output::into_tensor)
    }
}

fn is_linear(op: ReduceOp) -> bool {
    matches!(op, ReduceOp::Sum | ReduceOp::Avg)
}
