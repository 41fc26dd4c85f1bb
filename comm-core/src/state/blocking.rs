//! A blocking send, receive or exchange, from its first attempt to its end.

use std::time::Duration;

use super::Shared;
use crate::base::{Error, Result};
use crate::buffer::Layout;
use crate::message::{Call, CallId, Endpoint, HeadStart, Header, Lent, Outcome, handoff};
use crate::record::{Intent, Options, Tick};
use crate::wait::{Awaited, ExitReason, MissingRank, Pace, Progress, Wait, peer_lost};

impl Shared {
    /// Whether these are a send, a receive or both, of host memory and with other ranks.
    #[inline(always)]
    fn are_simple(&self, transfers: &[Lent<'_>]) -> bool {
        match transfers {
            [one] => self.is_simple(one),
            [send @ Lent::Send(..), recv @ Lent::Recv(..)] => {
                self.is_simple(send) && self.is_simple(recv)
            }
            _ => false,
        }
    }

    #[inline(always)]
    fn is_simple(&self, transfer: &Lent<'_>) -> bool {
        let is_other =
            !self.is_self(transfer.peer()) && transfer.peer().is_none_or(|peer| peer < self.size());
        is_other && transfer.on_device().is_none()
    }

    /// Begins a simple call at `now`, by checking its receiver and sending its message if that is short. It is
    /// apart from the rest so that the call can be recorded while the message is on its way.
    #[inline(always)]
    pub fn send_at_once(
        &self,
        header: Header,
        transfers: &[Lent<'_>],
        (now, wait): (Tick, &Wait<'_>),
        start: &mut HeadStart,
    ) -> Result<()> {
        let ([Lent::Send(input, dst), ..], true) = (transfers, self.are_simple(transfers)) else {
            return Ok(());
        };
        self.with_endpoint(
            wait.subject(),
            #[inline(always)]
            |endpoint| {
                endpoint.check_usable()?;
                self.check_receiver(endpoint, *dst, now)?;
                endpoint.send_short((input, *dst), header, start)
            },
        )
    }

    /// Does what [`send_at_once`](Self::send_at_once) has left of a blocking call.
    #[inline(always)]
    pub fn transfer(
        &self,
        (terms, header): ((&Intent, &Options), Header),
        (transfers, start): (&mut [Lent<'_>], &mut HeadStart),
        (now, wait): (Tick, &Wait<'_>),
        outcome: &mut Outcome,
    ) -> Result<()> {
        if start.ends(transfers) {
            return Ok(());
        }
        let (id, mark, moved, scan_after) = Default::default();
        let mut waiting = Waiting { shared: self, wait, id, outcome, mark, moved, scan_after };
        if self.are_simple(transfers) {
            self.with_endpoint(
                wait.subject(),
                #[inline(always)]
                |endpoint| {
                    endpoint.check_usable()?;
                    let (send, receive) = match transfers {
                        [Lent::Send(input, dst), Lent::Recv(out, src)] => {
                            (Some((&*input, *dst)), Some((out, *src)))
                        }
                        [Lent::Send(input, dst)] => (Some((&*input, *dst)), None),
                        [Lent::Recv(out, src)] => (None, Some((out, *src))),
                        _ => (None, None),
                    };
                    endpoint.run_now(send, receive, (header, self.mailbox.pace.spins), start)?;
                    waiting.outcome.source = start.source;
                    let left = usize::from(start.is_sent)
                        ..transfers.len() - usize::from(start.is_received);
                    match &mut transfers[left] {
                        [] => Ok(()),
                        left => {
                            waiting.post(endpoint, self.prepare(terms, left, true)?, left, *start)
                        }
                    }
                },
            )?;
        } else {
            self.post_any((terms, header), transfers, now, &mut waiting)?;
        }
        if waiting.id.is_some() {
            return waiting.finish();
        }
        Ok(())
    }

    #[inline(never)]
    fn post_any(
        &self,
        (terms, header): ((&Intent, &Options), Header),
        transfers: &mut [Lent<'_>],
        now: Tick,
        waiting: &mut Waiting<'_>,
    ) -> Result<()> {
        let (mut call, wait) = (self.prepare(terms, transfers, true)?, waiting.wait);
        let is_staged = |it: &Lent| {
            it.on_device().is_some()
                && call.direct(self.device_link(), it.on_device()) != Some(true)
        };
        // So that a short send from a GPU need not wait for its receive.
        if transfers.iter().any(|it| it.is_send() && it.peer() != Some(self.rank) && is_staged(it))
            && let Some(ready) = call.take_ready()
        {
            ready.wait(wait).map_err(|error| self.shut(error, wait.subject()))?;
        }
        let handoff = handoff(terms.1, transfers);
        self.with_endpoint(wait.subject(), |endpoint| {
            if self.lacks_own_messages(endpoint, header, transfers) {
                return Ok(Err(nothing_from_self()));
            }
            self.check_receivers(endpoint, transfers, now)?;
            waiting.post(endpoint, call, transfers, HeadStart::default()).map(Ok)
        })??;
        waiting.finish().and(handoff.end())
    }

    pub fn check_receivers(
        &self,
        endpoint: &mut Endpoint,
        transfers: &[Lent],
        now: Tick,
    ) -> Result<()> {
        let mut receivers = transfers.iter().filter(|it| it.is_send()).filter_map(Lent::peer);
        receivers.try_for_each(|peer| self.check_receiver(endpoint, peer, now))
    }

    /// Whether the receives that only this rank could answer outnumber its messages to itself.
    fn lacks_own_messages(&self, endpoint: &Endpoint, header: Header, transfers: &[Lent]) -> bool {
        let own = |is_send| {
            transfers.iter().filter(|it| it.is_send() == is_send && self.is_self(it.peer())).count()
        };
        let needed = own(false).saturating_sub(own(true));
        needed > 0 && !endpoint.has_own_messages(header, needed)
    }

    /// Whether `peer`, where `None` is any, can only be this rank.
    #[inline(always)]
    pub fn is_self(&self, peer: Option<usize>) -> bool {
        peer.map_or(self.size() == 1, |peer| peer == self.rank)
    }

    /// The sender and layout of the message that a receive would take now.
    pub fn probe(
        &self,
        header: Header,
        src: Option<usize>,
        wait: &Wait,
    ) -> Result<Option<(usize, Layout<'static>)>> {
        let look = |endpoint: &mut Endpoint| match endpoint.probe(src, header)? {
            None => endpoint.drain(src).and_then(|_| endpoint.probe(src, header)),
            found => Ok(found),
        };
        let (found, is_due) = self.with_endpoint(wait.subject(), |endpoint| {
            let found = look(endpoint)?;
            let is_due =
                found.is_none() && endpoint.is_due_for_check(self.rank, Tick::now().period());
            Ok((found, is_due))
        })?;
        if !is_due {
            return Ok(found);
        }
        // A loop of probes has no deadline, so it must hear of a sender that has failed.
        let senders =
            src.map_or(0..self.size(), |src| src..src + 1).filter(|&peer| peer != self.rank);
        let mut failed = self.departed(&senders.collect::<Vec<_>>(), Duration::MAX)?;
        failed.retain(|_, reason| !reason.is_orderly);
        self.with_endpoint(wait.subject(), |endpoint| match look(endpoint)? {
            None if !failed.is_empty() => Err(wait.locate(peer_lost(failed.into_iter().collect()))),
            found => Ok(found),
        })
    }
}

pub(crate) fn nothing_from_self() -> Error {
    Error::invalid("this rank receives from itself, but has sent itself nothing")
}

/// A call that has been posted. Dropping it takes the call back.
struct Waiting<'a> {
    shared: &'a Shared,
    wait: &'a Wait<'a>,
    id: Option<CallId>,
    outcome: &'a mut Outcome,
    mark: Option<u64>,
    /// Whether any call's messages have moved since the last sleep.
    moved: bool,
    /// A look at all its requests waits for a stall this long, or a long list would cost quadratic time.
    scan_after: Duration,
}

impl Waiting<'_> {
    /// `transfers` are those that `Shared::transfer` has borrowed, for longer than it keeps this.
    #[inline(never)]
    fn post(
        &mut self,
        endpoint: &mut Endpoint,
        mut call: Call,
        transfers: &mut [Lent<'_>],
        start: HeadStart,
    ) -> Result<()> {
        (call.head_start, self.scan_after) =
            (start, Duration::from_micros(transfers.len() as u64 / 64 * 64));
        // SAFETY: `transfer` does not use them again, and drops this before it returns, even in a panic. That
        // takes the call back.
        let (id, posted) = unsafe { endpoint.post(call, transfers, None) };
        self.id = Some(id);
        posted
    }

    #[inline(never)]
    fn finish(&mut self) -> Result<()> {
        let (shared, wait) = (self.shared, self.wait);
        wait.until(self).map_err(|error| shared.shut(error, wait.subject()))?;
        self.outcome.error.take().map_or(Ok(()), Err)
    }

    fn look<T: Default>(&self, look: impl FnOnce(&mut Endpoint, CallId) -> T) -> T {
        self.id
            .map(|id| look(&mut self.shared.mailbox.locked.lock().endpoint, id))
            .unwrap_or_default()
    }
}

impl Awaited for Waiting<'_> {
    #[inline]
    fn poll(&mut self) -> Result<Progress> {
        let Some(id) = self.id else { return Ok(Progress::Done) };
        self.shared.with_endpoint(self.wait.subject(), |endpoint| {
            if !endpoint.has_ended(id) {
                self.moved |= endpoint.poll()?;
            }
            if endpoint.has_ended(id) {
                (*self.outcome, self.id) = (endpoint.take(id), None);
            }
            Ok(Progress::of(self.id.is_none(), endpoint.has_moved(id)))
        })
    }

    #[inline]
    fn pace(&self) -> Pace {
        self.shared.mailbox.pace
    }

    fn lost(&mut self, stalled: Duration) -> Vec<(usize, ExitReason)> {
        if stalled < self.scan_after {
            return Vec::new();
        }
        let awaited = self.look(|endpoint, id| endpoint.awaited(Some(id)));
        // After an error, the next poll fails too.
        let departed = self.shared.departed(&awaited, stalled).unwrap_or_default();
        self.look(|endpoint, id| {
            endpoint.recycle(awaited);
            endpoint.lost(id, &departed)
        })
    }

    fn rest(&mut self, stalled: Duration, limit: Duration) -> Result<Progress> {
        if stalled >= self.scan_after {
            let mark = self.look(|endpoint, id| endpoint.mark(id));
            if self.mark.replace(mark).is_some_and(|before| before != mark) {
                return Ok(Progress::Moved);
            }
        }
        let mut found = Ok(Progress::Blocked);
        self.shared.sleep(stalled, limit, &mut || {
            found = self.poll();
            std::mem::take(&mut self.moved) || !matches!(found, Ok(Progress::Blocked))
        });
        found
    }

    fn missing(&mut self) -> Vec<MissingRank> {
        self.shared.mailbox.presence.missing(&self.look(|endpoint, id| endpoint.awaited(Some(id))))
    }

    fn note(&self) -> Option<String> {
        self.look(|endpoint, id| endpoint.stalled(id)?.note)
    }
}

impl Drop for Waiting<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.take_back(id);
        }
    }
}

impl Waiting<'_> {
    #[cold]
    fn take_back(&self, id: CallId) {
        if !self.look(|endpoint, id| endpoint.has_ended(id)) {
            self.shared.shut(Error::backend("a panic interrupted it"), self.wait.subject());
        }
        self.shared.mailbox.locked.lock().endpoint.take(id);
    }
}
