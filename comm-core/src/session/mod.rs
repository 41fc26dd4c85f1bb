//! One call, in its turn: checks the arguments, and drives the backend through the agreement.
//!
//! A collective's body just returns `InvalidArgument` for bad arguments. [`Session::attempt`] then
//! takes part in the round that the peers are in, so that they fail at once too. A body must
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

fn is_refusal(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported)
}

pub(crate) struct Session<'a> {
    shared: &'a Shared,
    options: &'a Options,
    state: &'a mut TurnState,
    intent: &'a Intent,
    wait: &'a Wait<'a>,
    rank: usize,
    size: usize,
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
        let (rank, size) = (shared.rank, shared.size());
        let volume = Volume::default();
        Self {
            shared,
            options,
            state,
            intent,
            wait,
            rank,
            size,
            volume,
            timer: None,
            is_captured: false,
        }
    }

    /// Checks the intent and runs `body`. If either refuses a collective, tells the peers.
    #[inline]
    pub fn attempt(&mut self, body: &mut dyn FnMut(&mut Session<'_>) -> Result<()>) -> Result<()> {
        let Err(error) =
            self.shared.check_intent(self.intent, self.options).and_then(|()| body(self))
        else {
            return Ok(());
        };
        if matches!(error.kind(), ErrorKind::Backend | ErrorKind::Timeout | ErrorKind::PeerLost) {
            // An error from the GPU or a tensor has not passed through `backend`, and must end the communicator too.
            return Err(self.fail(error));
        }
        if is_refusal(&error)
            && self.state.backend.checks()
            && self.intent.operation.is_collective()
        {
            // If the peers fail meanwhile, the next call reports it. This one reports its own error.
            _ = self.refuse(&error);
        }
        Err(error)
    }

    #[cold]
    fn refuse(&mut self, refusal: &Error) -> Result<()> {
        let call = Call::internal(Pattern::Barrier, Fingerprint::internal("refusal", 0));
        match self.backend(|backend, wait| backend.collective(&call, Buffers::default(), wait))? {
            Verdict::Done => Ok(()),
            Verdict::Differ => self.descriptions(&Signature::default(), Some(refusal)).map(drop),
        }
    }

    /// Uses the backend, whose errors are all final.
    #[inline]
    fn backend<T>(
        &mut self,
        action: impl FnOnce(&mut dyn Backend, &Wait<'_>) -> Result<T>,
    ) -> Result<T> {
        action(&mut *self.state.backend, self.wait).map_err(|error| self.fail(error))
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        // Those kinds would promise that the communicator still works.
        let error = if is_refusal(&error) { error.with_kind(ErrorKind::Backend) } else { error };
        self.shared.fail(self.wait.explain(error))
    }

    #[inline(always)]
    fn call<'p>(&self, pattern: Pattern<'p>, fingerprint: Fingerprint) -> Call<'p> {
        let Settings { reproducible, chunk_limit, .. } = self.shared.settings;
        Call { pattern, fingerprint, reproducible, chunk_limit }
    }

    /// Runs one agreed round.
    #[inline(always)]
    fn round<'b>(
        &mut self,
        signature: Signature<'_>,
        pattern: Pattern<'_>,
        operands: impl Into<Operands<'b>>,
    ) -> Result<()> {
        let mut operands = operands.into();
        let call =
            self.call(pattern, signature.fingerprint(self.intent, self.options.label.as_ref()));
        self.volume =
            Volume { elements: signature.dtype.zip(signature.count), bytes: operands.bytes() };
        let verdict = match operands.host() {
            Some(buffers) => {
                self.backend(|backend, wait| backend.collective(&call, buffers, wait))?
            }
            None => self.collective_on_device(&call, &mut operands)?,
        };
        match verdict {
            Verdict::Done => Ok(()),
            Verdict::Differ => self.reconcile(&signature, &call, &mut operands),
        }
    }

    /// Every rank's description of its call, to say how they differ.
    fn descriptions(&mut self, signature: &Signature, refusal: Option<&Error>) -> Result<Vec<u8>> {
        self.descriptions_of(self.intent, signature, refusal)
    }

    fn descriptions_of(
        &mut self,
        intent: &Intent,
        signature: &Signature,
        refusal: Option<&Error>,
    ) -> Result<Vec<u8>> {
        let label = self.options.label.as_ref();
        let record = description::describe(intent, label, signature, self.is_captured, refusal);
        self.backend(|backend, wait| gather_records(backend, &record, wait))
    }

    pub fn synchronize(&mut self) -> Result<()> {
        self.backend(|backend, wait| backend.synchronize(wait))?;
        self.state.copies.drain(..).try_for_each(|copy| copy.wait(self.wait))
    }
}
