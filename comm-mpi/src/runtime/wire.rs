//! The schedules' [`Wire`]: shared memory to ranks on this machine, and MPI to the rest.

use comm_core::backend::{Buffers, Call, Fingerprint};
use comm_core::base::limits::MAX_SEGMENT_BYTES;
use comm_core::schedule::{LocalCall, Wire};
use comm_core::wait::{Progress, Wait};
use comm_core::{Error, Result};

use super::agreement::AgreementBuffers;
use super::ffi::BorrowedRequest;
use super::peers::{Peers, Pending};
use super::progress::{Transfers, complete};
use super::tags::Tag;

pub(super) struct MpiWire<'a> {
    pub peers: &'a mut Peers,
    pub agreement: &'a mut AgreementBuffers,
    pub chunk_limit: usize,
    pub wait: &'a Wait<'a>,
}

impl Wire for MpiWire<'_> {
    fn agreement_buffers(&mut self) -> (&mut [u8], &[u8]) {
        self.agreement.bodies()
    }

    fn swap_agreement(&mut self, to: Option<usize>, len: usize, from: Option<usize>) -> Result<()> {
        complete(self.peers, self.agreement.swap(to, len, from), self.wait)
    }

    fn transfer(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
    ) -> Result<()> {
        self.transfer_during(sends, receives, &mut [])
    }

    fn transfer_during(
        &mut self,
        sends: &[(usize, &[u8])],
        receives: &mut [(usize, &mut [u8])],
        meanwhile: &mut [LocalCall<'_>],
    ) -> Result<()> {
        let sends = sends.iter().map(|&(peer, rest)| Flow::new(peer, rest)).collect();
        let receives = receives.iter_mut().map(|(peer, rest)| Flow::new(*peer, &mut **rest));
        let segment = self.chunk_limit.min(MAX_SEGMENT_BYTES);
        let mut flows = Flows { sends, receives: receives.collect(), segment, busy: Vec::new() };
        let mut run = |(pattern, data): &mut LocalCall<'_>| {
            // Only between steps: MPI may yield the core, which within one would hold up the whole machine.
            flows.poll(self.peers)?;
            let engine =
                self.peers.engine.as_mut().ok_or_else(|| Error::backend("there is no engine"))?;
            let call = Call::internal(*pattern, Fingerprint::internal("a step", 0));
            let (call, data) = (
                Call { chunk_limit: self.chunk_limit, ..call },
                Buffers { output: data.output, ..*data },
            );
            engine.step(&call, data, self.wait)
        };
        if let Err(error) = meanwhile.iter_mut().try_for_each(&mut run) {
            flows.release(self.peers, &self.wait.explain(error.clone()));
            return Err(error);
        }
        complete(self.peers, flows, self.wait)
    }
}

/// One send or receive. Each segment is split off the front of `rest` and given to `request`.
struct Flow<B> {
    peer: usize,
    rest: B,
    request: BorrowedRequest,
}

impl<B: AsRef<[u8]>> Flow<B> {
    fn new(peer: usize, rest: B) -> Self {
        Self { peer, rest, request: BorrowedRequest::default() }
    }

    /// The peer, and whether the flow is done.
    fn state(&self) -> (usize, bool) {
        (self.peer, self.rest.as_ref().is_empty() && !self.request.0.is_active())
    }
}

struct Flows<'a> {
    sends: Vec<Flow<&'a [u8]>>,
    receives: Vec<Flow<&'a mut [u8]>>,
    /// MPI counts in `i32`, and each segment that ends shows that a large transfer has not stalled.
    segment: usize,
    busy: Vec<usize>,
}

/// Gives `advance` the first unfinished flow of each peer, so that a peer's stay in order while different
/// peers' overlap. Returns whether all are done, and whether any has moved.
#[inline]
fn drive<B: AsRef<[u8]>>(
    flows: &mut [Flow<B>],
    busy: &mut Vec<usize>,
    mut advance: impl FnMut(&mut Flow<B>) -> Result<bool>,
) -> Result<(bool, bool)> {
    busy.clear();
    let mut moved = false;
    for flow in flows {
        if !flow.state().1 && !busy.contains(&flow.peer) {
            moved |= advance(flow)?;
            busy.extend((!flow.state().1).then_some(flow.peer));
        }
    }
    Ok((busy.is_empty(), moved))
}

impl Transfers for Flows<'_> {
    fn poll(&mut self, peers: &mut Peers) -> Result<Progress> {
        let got = drive(&mut self.receives, &mut self.busy, |flow| {
            if flow.request.0.is_active() {
                return flow.request.0.test();
            } else if let Some((engine, from)) = peers.nearby(flow.peer) {
                let len = engine.pull_bytes(from, flow.rest)?;
                return Ok(flow.rest.split_off_mut(..len).is_some() && len > 0);
            }
            let room = flow.rest.split_off_mut(..self.segment.min(flow.rest.len()));
            let from = peers.from(flow.peer, Tag::Collective);
            // SAFETY: `room` is borrowed for as long as the flow lives, and is no longer part of `rest`.
            unsafe { flow.request.0.recv(room.unwrap_or_default(), from) }.map(|()| true)
        })?;
        let sent = drive(&mut self.sends, &mut self.busy, |flow| {
            if flow.request.0.is_active() {
                return flow.request.0.test();
            } else if let Some((engine, to)) = peers.nearby(flow.peer) {
                let len = engine.push_bytes(to, flow.rest)?;
                return Ok(flow.rest.split_off(..len).is_some() && len > 0);
            }
            let bytes = flow.rest.split_off(..self.segment.min(flow.rest.len()));
            let to = peers.to(flow.peer, Tag::Collective);
            // SAFETY: as for the receive.
            unsafe { flow.request.0.send(bytes.unwrap_or_default(), to) }.map(|()| true)
        })?;
        Ok(Progress::of(sent.0 && got.0, sent.1 || got.1))
    }

    fn pending(&self) -> Vec<(usize, Pending)> {
        let all = self.sends.iter().map(Flow::state).chain(self.receives.iter().map(Flow::state));
        all.filter(|(_, done)| !done).map(|(peer, _)| (peer, Pending::Collective)).collect()
    }

    fn release(&mut self, peers: &Peers, error: &Error) {
        let receives = self.receives.iter_mut().map(|flow| (flow.peer, &mut flow.request));
        let sends = self.sends.iter_mut().map(|flow| (flow.peer, &mut flow.request));
        peers.release(receives.chain(sends), error);
    }
}
