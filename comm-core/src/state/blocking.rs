//! A blocking send, receive or exchange, from its first attempt to its end.

use std::time::Duration;

use super::Shared;
use crate::base::{Error, Result};
use crate::buffer::Layout;
use crate::message::{CallId, Endpoint, Header, Lent, Look, Outcome};
use crate::record::{Intent, Options, Tick};
use crate::wait::{Awaited, ExitReason, MissingRank, Pace, Progress, Wait, peer_lost};

impl Shared {
    /// Moves `transfers`, which began at `now`.
    #[inline]
    pub fn transfer(
        &self,
        call: (&Intent, &Options),
        transfers: &mut [Lent<'_>],
        (now, wait): (Tick, &Wait<'_>),
        outcome: &mut Outcome,
    ) -> Result<()> {
        let is_peer = |peer: usize| peer != self.rank && peer < self.size();
        let is_plain =
            |it: &Lent| it.on_device().is_none() && it.peer().map_or(self.size() > 1, is_peer);
        let (mut done, mut is_sent) = (0, false);
        if matches!(transfers, [_] | [Lent::Send(..), Lent::Recv(..)])
            && transfers.iter().all(is_plain)
        {
            let header = Header::new(call.0, call.1.label.as_ref());
            self.with_endpoint(wait.subject(), |endpoint| {
                endpoint.check_usable()?;
                if let [Lent::Send(input, dst), ..] = &*transfers {
                    self.check_receiver(endpoint, *dst, now)?;
                    // A peer that waits for this rank to read would make the spinning vain.
                    let spins = if transfers.len() == 1 && endpoint.is_idle() {
                        self.mailbox.pace.spins
                    } else {
                        0
                    };
                    is_sent = endpoint.send_now(input, *dst, header, spins)?;
                    if !(is_sent && endpoint.is_flushed(*dst)?) {
                        return Ok(());
                    }
                    (done, is_sent) = (1, false);
                }
                if let [.., Lent::Recv(out, src)] = transfers
                    && endpoint.is_quiet()
                {
                    for _ in 0..=self.mailbox.pace.spins {
                        match endpoint.receive_now(out, *src, header)? {
                            Look::Nothing => std::hint::spin_loop(),
                            Look::Other => break,
                            Look::Received(source) => {
                                (done, outcome.source) = (done + 1, Some(source));
                                break;
                            }
                        }
                    }
                }
                Ok(())
            })?;
            if done == transfers.len() {
                return Ok(());
            }
        }
        *outcome = self.post_and_wait(call, &mut transfers[done..], is_sent, (now, wait))?;
        outcome.error.take().map_or(Ok(()), Err)
    }

    #[inline(never)]
    fn post_and_wait(
        &self,
        terms: (&Intent, &Options),
        transfers: &mut [Lent<'_>],
        is_sent: bool,
        (now, wait): (Tick, &Wait<'_>),
    ) -> Result<Outcome> {
        let mut call = self.prepare(terms, transfers, true)?;
        call.is_sent = is_sent;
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
        let header = Header::new(terms.0, terms.1.label.as_ref());
        let (id, outcome, mark, moved) = Default::default();
        let scan_after = Duration::from_micros(transfers.len() as u64 / 64 * 64);
        let mut waiting = Waiting { shared: self, wait, id, outcome, mark, moved, scan_after };
        self.with_endpoint(wait.subject(), |endpoint| {
            if self.lacks_own_messages(endpoint, header, transfers) {
                waiting.outcome =
                    Some(Outcome { error: Some(nothing_from_self()), ..Outcome::default() });
                return Ok(());
            }
            self.check_receivers(endpoint, transfers, now)?;
            // SAFETY: `waiting` takes the call back before this function ends, even in a panic.
            let (id, posted) = unsafe { endpoint.post(call, transfers, None) };
            waiting.id = Some(id);
            posted
        })?;
        if waiting.outcome.is_none() {
            wait.until(&mut waiting).map_err(|error| self.shut(error, wait.subject()))?;
        }
        Ok(waiting.outcome.take().unwrap_or_default())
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
    outcome: Option<Outcome>,
    mark: Option<u64>,
    /// Whether any call's messages have moved since the last sleep.
    moved: bool,
    /// A look at all its requests waits for a stall this long, or a long list would cost quadratic time.
    scan_after: Duration,
}

impl Waiting<'_> {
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
                (self.outcome, self.id) = (Some(endpoint.take(id)), None);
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
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        if !self.look(|endpoint, id| endpoint.has_ended(id)) {
            self.shared.shut(Error::backend("a panic interrupted it"), self.wait.subject());
        }
        self.shared.mailbox.locked.lock().endpoint.take(id);
    }
}
