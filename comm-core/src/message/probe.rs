//! Describes the message that a receive would take, without taking it.

use std::time::Duration;

use super::endpoint::{Endpoint, Header};
use super::mailbox::Messenger;
use crate::base::Result;
use crate::buffer::Layout;
use crate::record::{Intent, Options, Subject, Tick};

/// A message's sender and layout.
type Probed = Option<(usize, Layout<'static>)>;

impl Messenger<'_> {
    /// Describes the message that a receive with this intent would take now. If there is no such
    /// message and a possible sender has failed, this fails with `PeerLost`.
    pub fn probe(self, intent: &Intent, options: &Options) -> Result<Probed> {
        let subject = Subject(intent, options.label.as_ref());
        let header = Header::new(intent, options);
        let own_rank = self.mailbox.rank;
        let mut is_due_for_check = false;
        let found = self.with_endpoint(&subject, |endpoint| {
            let found = look(endpoint, intent.src, header)?;
            // Checks for failed senders are limited to one in each period of the clock. The last
            // period is kept in this rank's pair with itself, where sends never use it.
            is_due_for_check =
                found.is_none() && endpoint.is_due_for_check(own_rank, Tick::now().period());
            Ok(found)
        })?;
        if !is_due_for_check {
            return Ok(found);
        }

        // A program that probes in a loop has no deadline, so it would spin for ever if it were not
        // told that a sender has failed.
        let is_sender =
            |&peer: &usize| peer != own_rank && intent.src.is_none_or(|src| src == peer);
        let senders: Vec<usize> = (0..self.mailbox.size).filter(is_sender).collect();
        let mut failed = self.find_departed(&senders, Duration::MAX)?;
        failed.retain(|_, reason| !reason.is_orderly);
        // Look again, since `find_departed` has read the last frames of the ranks that left.
        self.with_endpoint(&subject, |endpoint| match look(endpoint, intent.src, header)? {
            None if !failed.is_empty() => Err(self.lost(failed)),
            found => Ok(found),
        })
    }
}

/// Looks for a matching message among those already read. If there is none, reads from the link and
/// looks again.
fn look(endpoint: &mut Endpoint, source: Option<usize>, header: Header) -> Result<Probed> {
    if let Some(found) = endpoint.probe(source, header)? {
        return Ok(Some(found));
    }
    endpoint.drain(source)?;
    endpoint.probe(source, header)
}
