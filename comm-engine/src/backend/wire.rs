//! The [`Wire`] on which the core's schedules run one collective.

use comm_core::backend::{Buffers, Call, Fingerprint};
use comm_core::base::limits::MAX_SEGMENT_BYTES;
use comm_core::schedule::{LocalCall, Wire};
use comm_core::wait::Wait;
use comm_core::{Error, Result};

use super::agreement::AgreementBuffers;
use super::flows::Flows;
use super::step::Routes;
use crate::protocol::Traffic;

/// What one collective of a group that spans machines needs to move its data.
pub struct GroupWire<'a> {
    pub routes: &'a mut Routes,
    pub agreement: &'a mut AgreementBuffers,
    pub chunk_limit: usize,
    pub wait: &'a Wait<'a>,
}

impl GroupWire<'_> {
    /// Makes the calls in `meanwhile` on this machine while `flows` are in flight, and then waits
    /// for `flows`.
    fn overlap(&mut self, flows: &mut Flows<'_>, meanwhile: &mut [LocalCall<'_>]) -> Result<()> {
        for (pattern, data) in meanwhile {
            // The network is polled between the local calls, never during a local call. MPI may
            // yield the CPU when it is polled, and a yield during a local call would hold up every
            // rank of the machine.
            self.routes.poll(flows)?;
            let no_engine = || Error::backend("the ranks of this machine share no memory");
            let engine = self.routes.engine.as_mut().ok_or_else(no_engine)?;
            // The ranks have already agreed on the collective, so every step has the same
            // fingerprint.
            let call = Call::internal(*pattern, Fingerprint::internal("a step", 0));
            let call = Call { chunk_limit: self.chunk_limit, ..call };
            engine.step(&call, Buffers { output: data.output, ..*data }, self.wait)?;
        }
        self.routes.complete(flows, self.wait)
    }
}

impl Wire for GroupWire<'_> {
    fn agreement_buffers(&mut self) -> (&mut [u8], &[u8]) {
        self.agreement.bodies()
    }

    fn swap_agreement(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Result<()> {
        self.routes.complete(&mut self.agreement.swap(to, len, from), self.wait)
    }

    fn expect_transfers(&mut self) -> Result<()> {
        self.routes.directory.membership.with(|view| view.expect_segments(Traffic::Collectives))
    }

    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        self.transfer_during(sends, receives, &mut [])
    }

    /// Runs `sends` and `receives` to their end, and makes the calls in `meanwhile` among this
    /// machine's ranks while the data is in flight.
    fn transfer_during(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        let membership = self.routes.directory.membership.clone();
        let segment = self.chunk_limit.min(MAX_SEGMENT_BYTES);
        let mut flows = Flows::new(&membership, sends, receives, segment);
        let outcome = self.overlap(&mut flows, meanwhile);
        if let Err(error) = &outcome {
            // Take the buffers back from the fabric here and not in the drop of `flows`, so that
            // the peers are told the real error.
            flows.release(|| self.wait.explain(error.clone()));
        }
        outcome
    }
}
