//! Sends and receives. The backend sees neither messages to self nor those that are already here.

use std::collections::HashMap;

use super::Session;
use crate::backend::{Direction, Held, Incoming, Outgoing, Transfer, envelope};
use crate::base::{Error, ErrorKind, Result};
use crate::buffer::{Buffer, BufferMut, Input, Layout, Output, Tensor};
use crate::record::Volume;

impl Session<'_> {
    #[inline]
    pub fn send(&mut self, input: Input<'_>, dst: usize) -> Result<()> {
        self.transfer(&mut [Outgoing::new(input, dst)], &mut [])
    }

    #[inline]
    pub fn recv(&mut self, out: Output<'_>, src: usize) -> Result<()> {
        self.transfer(&mut [], &mut [Incoming::new(Some(out), src)])
    }

    pub fn recv_tensor(&mut self, src: usize) -> Result<Tensor> {
        let mut receives = [Incoming::new(None, src)];
        self.transfer(&mut [], &mut receives)?;
        let held = receives[0].held.take().ok_or_else(|| Error::backend("no message came"))?;
        self.count(&held.layout, held.layout.bytes());
        Ok(held.tensor)
    }

    #[inline]
    pub fn send_recv(
        &mut self,
        out: Output<'_>,
        src: usize,
        input: Input<'_>,
        dst: usize,
    ) -> Result<()> {
        self.transfer(&mut [Outgoing::new(input, dst)], &mut [Incoming::new(Some(out), src)])
    }

    pub fn exchange(&mut self, transfers: Vec<Transfer<'_>>) -> Result<()> {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for Transfer(direction) in transfers {
            match direction {
                Direction::Send(input, dst) => {
                    self.check_rank("dst", dst)?;
                    sends.push(Outgoing::new(input?, dst));
                }
                Direction::Recv(out, src) => {
                    self.check_rank("src", src)?;
                    receives.push(Incoming::new(Some(out?), src));
                }
            }
        }
        // Those to and from this rank go last, where `transfer` cuts them off.
        sends.sort_by_key(|send| send.peer() == self.rank);
        self.transfer(&mut sends, &mut receives)
    }

    fn count(&mut self, layout: &Layout<'_>, bytes: usize) {
        self.volume = Volume { elements: Some((layout.dtype, layout.count)), bytes };
    }

    /// Moves the messages. Sends to this rank come last in `sends`.
    fn transfer(
        &mut self,
        sends: &mut [Outgoing<'_>],
        receives: &mut [Incoming<'_>],
    ) -> Result<()> {
        let inputs = sends.iter().map(|send| &send.input.layout);
        let outputs = receives.iter().flat_map(|receive| &receive.output).map(|out| &out.layout);
        let sent: usize = inputs.clone().map(Layout::bytes).sum();
        if let Some(first) = inputs.chain(outputs.clone()).next() {
            self.count(first, sent.max(outputs.map(Layout::bytes).sum()));
        }

        receives.iter_mut().for_each(|receive| receive.place = self.placement_of_gpu_data());
        let on_device = self.stream_of_messages(sends, receives)?;

        let own = |peer: usize| peer == self.rank;
        let (sends, to_self) = sends.split_at_mut(sends.partition_point(|send| !own(send.peer())));
        let from_self = receives.iter().any(|receive| own(receive.peer()));
        let mut here = 0;
        if from_self || !to_self.is_empty() || !self.state.held.is_empty() {
            here = self.assign_held(to_self, receives)?;
        }
        let moved = match &on_device {
            Some(stream) => self.exchange_on_device(sends, &mut receives[here..], stream),
            None => self.exchange_on_host(sends, &mut receives[here..]),
        };
        match receives.iter().any(|receive| receive.held.is_some() && receive.output.is_some()) {
            true => moved.and_then(|()| self.deliver_held(receives)),
            false => moved,
        }
    }

    #[inline]
    pub(super) fn exchange_on_host(
        &mut self,
        sends: &mut [Outgoing],
        receives: &mut [Incoming],
    ) -> Result<()> {
        self.backend(|backend, wait| {
            backend.exchange(sends, receives, wait).map_err(|error| advise(error, sends))
        })
    }

    /// Pairs receives with the messages that are here already, those in `to_self` included. Moves
    /// these receives to the front, and returns how many they are.
    fn assign_held(
        &mut self,
        to_self: &[Outgoing<'_>],
        receives: &mut [Incoming<'_>],
    ) -> Result<usize> {
        let own = self.state.held.get(&self.rank).map_or(0, |queue| queue.len()) + to_self.len();
        if receives.iter().filter(|receive| receive.peer() == self.rank).count() > own {
            return Err(Error::invalid(
                "this rank receives from itself, but has sent itself nothing",
            ));
        }
        let copies: Vec<Held> =
            to_self.iter().map(|send| self.hold(&send.input)).collect::<Result<_>>()?;
        let held = &mut self.state.held;
        held.entry(self.rank).or_default().extend(copies);
        for receive in receives.iter_mut() {
            receive.held = held.get_mut(&receive.peer()).and_then(|q| q.pop_front()).map(Box::new);
        }
        held.retain(|_, queue| !queue.is_empty());
        // Held messages went to each peer's earliest receives, so a stable sort keeps each peer's order.
        receives.sort_by_key(|receive| receive.held.is_none());
        Ok(receives.partition_point(|receive| receive.held.is_some()))
    }

    /// Copies held messages to the receives that they match, and puts the others back in order.
    fn deliver_held(&mut self, receives: &mut [Incoming<'_>]) -> Result<()> {
        let mut refused: HashMap<usize, Vec<Held>> = HashMap::new();
        let mut first_error = None;
        for receive in receives {
            let peer = receive.peer();
            let (Some(out), Some(held)) = (&mut receive.output, receive.held.take()) else {
                continue;
            };
            if held.layout.matches(&out.layout) {
                self.copy(out, &held.tensor.lend()?)?;
                continue;
            }
            let cause = format!(
                "rank {peer} sent {}, but `out` has {}; the message waits for the next receive",
                held.layout, out.layout
            );
            first_error.get_or_insert(Error::new(ErrorKind::Mismatch, cause).with_ranks([peer]));
            refused.entry(peer).or_default().push(*held);
        }
        for (peer, messages) in refused {
            let queue = self.state.held.entry(peer).or_default();
            messages.into_iter().rev().for_each(|held| queue.push_front(held));
        }
        first_error.map_or(Ok(()), Err)
    }

    /// A copy of a message to this rank.
    fn hold(&mut self, input: &Input<'_>) -> Result<Held> {
        let layout = input.layout.to_static();
        let mut tensor =
            envelope::allocate(layout.dtype, layout.dims(), &self.placement_like(input)?)?;
        self.copy(&mut tensor.lend_mut()?, input)?;
        Ok(Held { layout, tensor })
    }
}

/// Adds the likely cause to a timeout that has left some of `sends` unsent.
#[cold]
pub(super) fn advise(error: Error, sends: &[Outgoing<'_>]) -> Error {
    if error.kind() != ErrorKind::Timeout || sends.iter().all(Outgoing::is_done) {
        return error;
    }
    error.with_note(
        "a send may wait for its receive, so transfers that must overlap go in one send_recv or \
         exchange",
    )
}
