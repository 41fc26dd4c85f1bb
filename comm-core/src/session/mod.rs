//! Runs one call, once the communicator's earlier calls have ended: checks its arguments, and
//! drives the backend through one or more *rounds*. A round is one collective of the backend, which
//! opens with an agreement on the call's fingerprint.
//!
//! A collective's body just returns `InvalidArgument` for bad arguments. [`Session::attempt`] then
//! takes part in the round that the peers are in, so that the peers fail at once too. A body must
//! therefore finish all its checks and allocations before its last round.

mod coalesced;
mod collectives;
mod copies;
pub(crate) mod description;
mod device;
mod negotiated;
mod scan;
mod split;
mod uneven;

pub use coalesced::Collective;

pub(crate) use crate::kernel::Prefix;

use crate::backend::{
    Backend, Buffers, Call, Fingerprint, Operands, Pattern, Verdict, gather_records,
};
use crate::base::{Error, ErrorKind, Result, Settings};
use crate::gpu::Timer;
use crate::record::{Intent, Options, Signature, Volume};
use crate::state::{Shared, TurnState};
use crate::wait::Wait;

// The values of `Signature::step`, in an operation that takes two rounds.
const FIRST_ROUND: u8 = 0;
const SECOND_ROUND: u8 = 1;

/// Whether `error` only turns down this call's arguments, and leaves the communicator usable.
fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported)
}

/// One call on one rank.
pub(crate) struct Session<'a> {
    shared: &'a Shared,
    options: &'a Options,
    state: &'a mut TurnState,
    intent: &'a Intent,
    wait: &'a Wait<'a>,
    rank: usize,
    size: usize,
    /// How much data the call has moved, for the flight recorder and the metrics.
    pub volume: Volume,
    /// Set if the call has queued work on a stream, and is one of those that are timed.
    pub timer: Option<Timer>,
    /// Set if the call's stream is capturing a CUDA graph.
    is_captured: bool,
}

impl<'a> Session<'a> {
    #[inline]
    pub fn new(
        shared: &'a Shared,
        options: &'a Options,
        state: &'a mut TurnState,
        intent: &'a Intent,
        wait: &'a Wait,
    ) -> Self {
        Self {
            shared,
            options,
            state,
            intent,
            wait,
            rank: shared.rank,
            size: shared.size(),
            volume: Volume::default(),
            timer: None,
            is_captured: false,
        }
    }

    /// Checks the call's label and its rank arguments, and then runs `body`.
    ///
    /// An error from the backend, a timeout or a lost peer ends the communicator. If this rank's
    /// arguments to a collective are invalid, the peers are told, so that they do not wait for this
    /// rank.
    #[inline]
    pub fn attempt(&mut self, body: &mut dyn FnMut(&mut Session<'_>) -> Result<()>) -> Result<()> {
        let outcome = match self.shared.check_intent(self.intent, self.options) {
            Ok(()) => body(self),
            Err(error) => Err(error),
        };
        let Err(error) = outcome else { return Ok(()) };
        if matches!(error.kind(), ErrorKind::Backend | ErrorKind::Timeout | ErrorKind::PeerLost) {
            // Errors of these kinds end the communicator. `with_backend` has already ended it if
            // the error came from the backend, but not if the error came from the GPU or from a
            // tensor.
            return Err(self.fail(error));
        }
        if is_refusal(&error)
            && self.state.backend.checks()
            && self.intent.operation.is_collective()
        {
            // Ignore any error from telling the peers. This call returns the error about its own
            // arguments, and the next call will report that the communicator has failed.
            _ = self.refuse(&error);
        }
        Err(error)
    }

    /// Tells the peers that this rank's arguments are invalid, so that they fail at once and can
    /// say why. `refusal` is this rank's error.
    ///
    /// This rank joins the peers' agreement round with a fingerprint that no valid call has. The
    /// ranks then exchange descriptions of their calls, and this rank's description has the error.
    #[cold]
    fn refuse(&mut self, refusal: &Error) -> Result<()> {
        let call = Call::internal(Pattern::Barrier, Fingerprint::internal("refusal", 0));
        let verdict =
            self.with_backend(|backend, wait| backend.collective(&call, Buffers::default(), wait))?;
        match verdict {
            // The fingerprints match only if every rank has invalid arguments.
            Verdict::Done => Ok(()),
            Verdict::Differ => self.descriptions(&Signature::default(), Some(refusal)).map(drop),
        }
    }

    /// Runs `action` on the backend. Any error from it ends the communicator.
    #[inline]
    fn with_backend<T>(
        &mut self,
        action: impl FnOnce(&mut dyn Backend, &Wait<'_>) -> Result<T>,
    ) -> Result<T> {
        action(&mut *self.state.backend, self.wait).map_err(|error| self.fail(error))
    }

    /// Ends the communicator because of `error`, and returns the error for the program.
    #[cold]
    fn fail(&self, error: Error) -> Error {
        // `InvalidArgument` and `Unsupported` promise that the communicator still works, so an
        // error that ends the communicator must not keep either kind.
        let error = if is_refusal(&error) { error.with_kind(ErrorKind::Backend) } else { error };
        self.shared.fail(self.wait.explain(error))
    }

    /// Makes the [`Call`] that the backend is given, with this communicator's settings.
    #[inline(always)]
    fn call<'p>(&self, pattern: Pattern<'p>, fingerprint: Fingerprint) -> Call<'p> {
        let Settings { reproducible, chunk_limit, .. } = self.shared.settings;
        Call { pattern, fingerprint, reproducible, chunk_limit }
    }

    /// Runs one round: the ranks agree on `signature`, and the bytes move as `pattern` says.
    #[inline(always)]
    fn round<'b>(
        &mut self,
        signature: Signature<'_>,
        pattern: Pattern<'_>,
        operands: impl Into<Operands<'b>>,
    ) -> Result<()> {
        let mut operands = operands.into();
        let fingerprint = signature.fingerprint(self.intent, self.options.label.as_ref());
        let call = self.call(pattern, fingerprint);
        self.volume = Volume { elements: signature.elements(), bytes: operands.bytes() };
        let verdict = match operands.host() {
            Some(buffers) => {
                self.with_backend(|backend, wait| backend.collective(&call, buffers, wait))?
            }
            None => self.collective_on_device(&call, &mut operands)?,
        };
        match verdict {
            Verdict::Done => Ok(()),
            Verdict::Differ => self.reconcile(&signature, &call, &mut operands),
        }
    }

    /// Gathers every rank's description of its call, so that an error can say how they differ.
    fn descriptions(&mut self, signature: &Signature, refusal: Option<&Error>) -> Result<Vec<u8>> {
        self.descriptions_of(self.intent, signature, refusal)
    }

    /// As `descriptions`, for a call with another `intent`, such as an entry of a coalesced list.
    fn descriptions_of(
        &mut self,
        intent: &Intent,
        signature: &Signature,
        refusal: Option<&Error>,
    ) -> Result<Vec<u8>> {
        let label = self.options.label.as_ref();
        let record = description::describe(intent, label, signature, self.is_captured, refusal);
        self.with_backend(|backend, wait| gather_records(backend, &record, wait))
    }

    /// Waits for the work that earlier calls have queued: the backend's, and then local copies.
    pub fn synchronize(&mut self) -> Result<()> {
        self.with_backend(|backend, wait| backend.synchronize(wait))?;
        self.state.copies.drain(..).try_for_each(|copy| copy.wait(self.wait))
    }
}
