//! Several collectives as one call.
//!
//! The first round carries a fingerprint of the whole list, so no buffer is written unless the
//! ranks agree on every entry. Entries that the backend can run on its GPU are queued together.
//! Small entries in host memory are packed into shared all-gathers. The remaining entries run one
//! by one.

use std::fmt;

use super::collectives::Round;
use super::{Session, description};
use crate::backend::{Buffers, Fingerprint, Gathered, Parts, Pattern, Verdict, boundaries};
use crate::base::{Error, ReduceOp, Result, mix};
use crate::buffer::{Buffer, BufferMut, Input, Output};
use crate::gpu::uncapturable;
use crate::kernel::Reducer;
use crate::process::Callback;
use crate::record::{Intent, Operation, Signature, Volume};
use crate::wait::WaitContext;

/// The most bytes that all ranks together put into one shared all-gather (a *batch*).
///
/// After such an all-gather, every rank does all the arithmetic itself. So a larger entry is faster
/// as a collective of its own, which divides the arithmetic among the ranks.
const BATCH_BYTES: usize = 32 << 10;

/// One entry of a [`coalesce`](crate::Communicator::coalesce)d list. Each constructor takes the
/// arguments of the [`Communicator`](crate::Communicator) method of its name.
pub struct Collective<'a> {
    intent: Intent,
    arguments: Result<Arguments<'a>>,
}

enum Arguments<'a> {
    AllReduce(Output<'a>, ReduceOp),
    AllReduceInto(Output<'a>, Input<'a>, ReduceOp),
    Reduce(Output<'a>, ReduceOp, usize),
    Broadcast(Output<'a>, usize),
    AllGather(Output<'a>, Input<'a>),
    AllGatherInPlace(Output<'a>),
    ReduceScatter(Output<'a>, Input<'a>, ReduceOp),
    Gather(Result<Output<'a>>, Input<'a>, usize),
    Scatter(Output<'a>, Result<Input<'a>>, usize),
    AllToAll(Output<'a>, Input<'a>),
}

impl<'a> Collective<'a> {
    /// If `borrow_buffers` fails, the entry keeps the error, and `coalesce` returns it later.
    fn new(intent: Intent, borrow_buffers: impl FnOnce() -> Result<Arguments<'a>>) -> Self {
        Self { intent, arguments: borrow_buffers() }
    }

    /// Replaces `data` on every rank with the reduction of all ranks' `data`.
    pub fn all_reduce(data: &'a mut (impl BufferMut + ?Sized), op: ReduceOp) -> Self {
        let intent = Operation::AllReduce.intent().op(op);
        Self::new(intent, move || Ok(Arguments::AllReduce(data.lend_mut()?, op)))
    }

    /// Writes the reduction of all ranks' `input` to `out` on every rank.
    pub fn all_reduce_into(
        out: &'a mut (impl BufferMut + ?Sized),
        input: &'a (impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Self {
        let intent = Operation::AllReduce.intent().op(op);
        Self::new(intent, move || Ok(Arguments::AllReduceInto(out.lend_mut()?, input.lend()?, op)))
    }

    /// Replaces `data` on `root` with the reduction of all ranks' `data`.
    pub fn reduce(data: &'a mut (impl BufferMut + ?Sized), op: ReduceOp, root: usize) -> Self {
        let intent = Operation::Reduce.intent().op(op).root(root);
        Self::new(intent, move || Ok(Arguments::Reduce(data.lend_mut()?, op, root)))
    }

    /// Replaces `data` on every rank with `root`'s.
    pub fn broadcast(data: &'a mut (impl BufferMut + ?Sized), root: usize) -> Self {
        let intent = Operation::Broadcast.intent().root(root);
        Self::new(intent, move || Ok(Arguments::Broadcast(data.lend_mut()?, root)))
    }

    /// Fills `out` with every rank's `input`, in rank order.
    pub fn all_gather_base(
        out: &'a mut (impl BufferMut + ?Sized),
        input: &'a (impl Buffer + ?Sized),
    ) -> Self {
        let intent = Operation::AllGather.intent();
        Self::new(intent, move || Ok(Arguments::AllGather(out.lend_mut()?, input.lend()?)))
    }

    /// As `all_gather_base`, where each rank has filled its own part of `data`.
    pub fn all_gather_in_place(data: &'a mut (impl BufferMut + ?Sized)) -> Self {
        let intent = Operation::AllGather.intent();
        Self::new(intent, move || Ok(Arguments::AllGatherInPlace(data.lend_mut()?)))
    }

    /// Reduces all ranks' `input`, and writes this rank's part of the result to `out`.
    pub fn reduce_scatter_base(
        out: &'a mut (impl BufferMut + ?Sized),
        input: &'a (impl Buffer + ?Sized),
        op: ReduceOp,
    ) -> Self {
        let intent = Operation::ReduceScatter.intent().op(op);
        Self::new(intent, move || Ok(Arguments::ReduceScatter(out.lend_mut()?, input.lend()?, op)))
    }

    /// Fills `out` on `root` with every rank's `input`.
    pub fn gather(
        out: &'a mut (impl BufferMut + ?Sized),
        input: &'a (impl Buffer + ?Sized),
        root: usize,
    ) -> Self {
        let intent = Operation::Gather.intent().root(root);
        Self::new(intent, move || Ok(Arguments::Gather(out.lend_mut(), input.lend()?, root)))
    }

    /// Writes this rank's part of `root`'s `input` to `out`.
    pub fn scatter(
        out: &'a mut (impl BufferMut + ?Sized),
        input: &'a (impl Buffer + ?Sized),
        root: usize,
    ) -> Self {
        let intent = Operation::Scatter.intent().root(root);
        Self::new(intent, move || Ok(Arguments::Scatter(out.lend_mut()?, input.lend(), root)))
    }

    /// Part `j` of rank `i`'s `input` becomes part `i` of rank `j`'s `out`.
    pub fn all_to_all(
        out: &'a mut (impl BufferMut + ?Sized),
        input: &'a (impl Buffer + ?Sized),
    ) -> Self {
        let intent = Operation::AllToAll.intent();
        Self::new(intent, move || Ok(Arguments::AllToAll(out.lend_mut()?, input.lend()?)))
    }
}

impl fmt::Debug for Collective<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.intent.operation.name())
    }
}

/// How this rank would run an entry. If the ranks choose different routes for any entry, they fall
/// back to running all entries one by one.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// The backend queues the entry on its GPU, together with the others that take this route.
    Queued,
    /// The entry shares an all-gather with others. The number is how many bytes all ranks together
    /// put into that all-gather for this entry.
    Batched(usize),
    /// The entry runs as a round of its own.
    Alone,
}

/// A collective of the list, once its arguments have been checked and its route chosen.
struct Entry<'a> {
    intent: Intent,
    round: Round<'a>,
    route: Route,
}

/// Adds the `index` of the entry that has failed to `error`.
fn in_entry(index: usize, error: Error) -> Error {
    error.with_note(format!("this is entry {index} of the list"))
}

impl Session<'_> {
    /// Runs the closure of `start_coalesce`, which builds the list. If the closure makes a call on
    /// this communicator, the communicator is ended, and `make_list` returns the error.
    pub fn make_list<T>(&self, build: impl FnOnce() -> T) -> Result<T> {
        let list = self.shared.calling_back(Callback::CoalescedList, build);
        self.shared.check_usable()?;
        Ok(list)
    }

    /// Runs a list of collectives as one call. It checks each entry and chooses its route, has the
    /// ranks agree on the whole list, runs the queued and batched entries together, and then runs
    /// the remaining entries one by one.
    pub fn coalesce(&mut self, mut list: Vec<Collective<'_>>) -> Result<()> {
        let mut entries = Vec::with_capacity(list.len());
        for (index, collective) in list.iter_mut().enumerate() {
            entries.push(self.entry(collective).map_err(|error| in_entry(index, error))?);
        }
        // A CUDA graph records only the work that is queued on its stream.
        if self.is_captured
            && let Some(index) = entries.iter().position(|entry| entry.route != Route::Queued)
        {
            return Err(in_entry(
                index,
                uncapturable("a list with an entry that NCCL does not run"),
            ));
        }
        let bytes = entries.iter().map(|entry| entry.round.operands.bytes()).sum();
        let volume = Volume { elements: None, bytes };
        self.volume = volume;

        if self.run_together(&mut entries)? == Verdict::Differ {
            self.compare_entries(&entries)?;
            // `compare_entries` found no real mismatch. The ranks differ only in their routes or in
            // which buffers have shapes, so they can still run the entries one by one.
            for entry in &mut entries {
                entry.route = Route::Alone;
            }
        }
        let mut rest = entries.into_iter().filter(|entry| entry.route == Route::Alone);
        let outcome = rest.try_for_each(|entry| self.run(entry.round));
        // Each entry that ran alone has overwritten `self.volume`, so restore the total for the
        // whole list.
        self.volume = volume;
        outcome
    }

    /// Checks one collective of a list, and chooses its route.
    fn entry<'c>(&mut self, collective: &'c mut Collective<'_>) -> Result<Entry<'c>> {
        let intent = collective.intent;
        if let Some(root) = intent.root {
            self.shared.check_rank("root", root)?;
        }
        let checks = self.checks();
        let mut round = match collective.arguments.as_mut().map_err(|error| error.clone())? {
            Arguments::AllReduce(data, op) => checks.all_reduce(data, *op),
            Arguments::AllReduceInto(out, input, op) => checks.all_reduce_into(out, input, *op),
            Arguments::Reduce(data, op, root) => checks.reduce(data, *op, *root),
            Arguments::Broadcast(data, root) => {
                Ok(Round::in_place(Pattern::Broadcast { root: *root }, data))
            }
            Arguments::AllGather(out, input) => checks.all_gather(out, input),
            Arguments::AllGatherInPlace(data) => checks.all_gather_in_place(data),
            Arguments::ReduceScatter(out, input, op) => checks.reduce_scatter(out, input, *op),
            Arguments::Gather(out, input, root) => checks.gather(out, input, *root),
            Arguments::Scatter(out, input, root) => checks.scatter(out, input, *root),
            Arguments::AllToAll(out, input) => checks.all_to_all(out, input),
        }?;
        let route = self.choose_route(&mut round)?;
        Ok(Entry { intent, round, route })
    }

    /// Chooses how to run an entry. An entry in host memory is batched if it is small enough, and
    /// an entry on a GPU is queued if the backend can queue it. Any other entry runs alone.
    fn choose_route(&mut self, round: &mut Round<'_>) -> Result<Route> {
        if let Some(data) = round.operands.host() {
            // Add up the bytes that each rank would put into the all-gather for this entry.
            let gathered = self.gathered(round.pattern);
            let shares = (0..self.size).map(|rank| gathered.share(rank, &data));
            let total = shares.fold(0, usize::saturating_add);
            let fits_a_batch = total <= self.batch_bytes();
            return Ok(if fits_a_batch { Route::Batched(total) } else { Route::Alone });
        }
        // `can_queue` sends nothing to the peers, so any fingerprint will do.
        let call = self.call(round.pattern, Fingerprint::default());
        let can_queue = self.can_queue(&call.into(), &round.operands)?;
        Ok(if can_queue { Route::Queued } else { Route::Alone })
    }

    fn gathered<'p>(&self, pattern: Pattern<'p>) -> Gathered<'p> {
        Gathered { pattern, rank: self.rank, size: self.size }
    }

    fn batch_bytes(&self) -> usize {
        BATCH_BYTES.min(self.shared.settings.chunk_limit)
    }

    /// The fingerprint of the whole list, which covers each entry's arguments and its route.
    fn fingerprint_of(&self, entries: &[Entry<'_>]) -> Fingerprint {
        let of_list = Signature::default().fingerprint(self.intent, self.options.label.as_ref());
        let mut call_hash = of_list.call;
        let mut shapes_hash = 0;
        let mut has_shapes = false;
        for (index, entry) in entries.iter().enumerate() {
            let of_entry = entry.round.signature.fingerprint(&entry.intent, None);
            // Any three distinct numbers would do.
            let route_code = match entry.route {
                Route::Queued => 1,
                Route::Batched(_) => 2,
                Route::Alone => 3,
            };
            call_hash = mix(mix(call_hash, of_entry.call), route_code);
            if of_entry.shape != 0 {
                shapes_hash = mix(mix(shapes_hash, index as u64), of_entry.shape.into());
                has_shapes = true;
            }
        }
        // In a fingerprint, 0 means "no shape", so a hash that happens to be 0 becomes 1.
        let shape = if has_shapes { (shapes_hash as u32).max(1) } else { 0 };
        Fingerprint { call: call_hash, shape }
    }

    /// Has the ranks agree on the list, and runs the queued and batched entries. Every round here
    /// carries the fingerprint of the whole list, so whichever round comes first serves as the
    /// agreement. If that round returns `Differ`, no entry has run.
    fn run_together(&mut self, entries: &mut [Entry<'_>]) -> Result<Verdict> {
        let fingerprint = self.fingerprint_of(entries);
        let mut queued = Vec::new();
        for entry in entries.iter() {
            if entry.route == Route::Queued {
                let call = self.call(entry.round.pattern, fingerprint);
                queued.push((call.into(), &entry.round.operands));
            }
        }
        let mut has_agreed = false;
        if !queued.is_empty() {
            if self.queue_collectives(&queued)? == Verdict::Differ {
                return Ok(Verdict::Differ);
            }
            has_agreed = true;
        }

        let mut batches = self.batches(entries);
        if batches.is_empty() && !has_agreed {
            // The ranks must still agree on the list, and an empty batch does just that.
            batches.push(Vec::new());
        }
        for batch in batches {
            match self.run_batch(batch, fingerprint)? {
                Verdict::Differ if !has_agreed => return Ok(Verdict::Differ),
                // Only a backend whose checks are off can have queued work without agreeing.
                Verdict::Differ => return Err(Error::backend("the ranks' lists differ")),
                Verdict::Done => has_agreed = true,
            }
        }
        Ok(Verdict::Done)
    }

    /// Groups the entries that share all-gathers, in order, into batches that each fit in one
    /// all-gather.
    fn batches<'e>(
        &self,
        entries: &'e mut [Entry<'_>],
    ) -> Vec<Vec<(Gathered<'static>, Buffers<'e>)>> {
        let mut batches: Vec<Vec<_>> = Vec::new();
        // How many more bytes fit in the last batch.
        let mut bytes_left = 0;
        for Entry { round, route, .. } in entries {
            let Route::Batched(total) = *route else { continue };
            let Some(data) = round.operands.host() else { continue };
            let item = (self.gathered(round.pattern), data);
            match batches.last_mut() {
                Some(batch) if total <= bytes_left => batch.push(item),
                _ => {
                    batches.push(vec![item]);
                    bytes_left = self.batch_bytes();
                }
            }
            bytes_left -= total;
        }
        batches
    }

    /// Runs a batch's entries in one all-gather.
    ///
    /// A rank's *share* of an entry is the input bytes that the other ranks need from it. Each rank
    /// contributes its shares of all the entries, one after another. Afterwards each rank computes
    /// every entry's result from the gathered shares.
    fn run_batch(
        &mut self,
        batch: Vec<(Gathered<'_>, Buffers<'_>)>,
        fingerprint: Fingerprint,
    ) -> Result<Verdict> {
        // Make a buffer with a part for each rank, and pack this rank's shares into its part.
        let part_len = |rank| batch.iter().map(|(entry, data)| entry.share(rank, data)).sum();
        let offsets = boundaries((0..self.size).map(part_len));
        let mut all = vec![0; offsets[self.size]];
        let mut at = offsets[self.rank];
        for (entry, data) in &batch {
            let len = entry.share(self.rank, data);
            entry.offer(data, &mut all[at..at + len]);
            at += len;
        }

        let call = self.call(Pattern::AllGather(Parts::Uneven(&offsets)), fingerprint);
        let buffers = Buffers::in_place(&mut all);
        let verdict =
            self.with_backend(|backend, wait| backend.collective(&call, buffers, wait))?;
        if verdict == Verdict::Differ {
            return Ok(Verdict::Differ);
        }

        // Step through all ranks' parts together, an entry at a time. `rank`'s share of the current
        // entry is `all[starts[rank]..ends[rank]]`.
        let mut starts = offsets;
        let mut ends = starts.clone();
        let mut reducer = Reducer::default();
        for (entry, data) in batch {
            for (rank, end) in ends[..self.size].iter_mut().enumerate() {
                *end += entry.share(rank, &data);
            }
            entry.finish(|rank| &all[starts[rank]..ends[rank]], data, &mut reducer);
            starts.copy_from_slice(&ends);
        }
        Ok(Verdict::Done)
    }

    /// Called after the ranks' fingerprints of the list have differed, to find out why. The ranks
    /// compare the lengths of their lists, and then each entry in turn. Fails with `Mismatch`,
    /// unless the ranks differ only in their routes, or in which of their buffers have shapes.
    #[cold]
    fn compare_entries(&mut self, entries: &[Entry<'_>]) -> Result<()> {
        // The round queued no work, so its time on the GPU means nothing.
        self.timer = None;
        let list = Signature { count: Some(entries.len()), ..Signature::default() };
        let records = self.descriptions(&list, None)?;
        if !description::are_alike(&records) {
            return Err(description::mismatch(&records));
        }
        for (index, entry) in entries.iter().enumerate() {
            let records = self.descriptions_of(&entry.intent, &entry.round.signature, None)?;
            if !description::are_alike(&records) {
                return Err(in_entry(index, description::mismatch(&records)));
            }
        }
        Ok(())
    }
}
