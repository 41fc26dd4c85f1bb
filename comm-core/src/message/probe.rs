//! A look at the message that a receive would take.

use std::time::Duration;

use super::endpoint::{Endpoint, Header};
use super::mailbox::Messenger;
use crate::base::Result;
use crate::buffer::Layout;
use crate::record::{Intent, Options, Subject, Tick};

/// A message's sender and layout.
type Probed = Option<(usize, Layout<'static>)>;

impl Messenger<'_> {
    /// Describes the message that a receive with this intent would take now.
    pub fn probe(self, intent: &Intent, options: &Options) -> Result<Probed> {
        let subject = Subject(intent, options.label.as_ref());
        let header = Header::new(intent, options);
        let own_rank = self.mailbox.rank;
        let mut is_due_for_check = false;
        let found = self.with_endpoint(&subject, |endpoint| {
            let found = look(endpoint, intent.src, header)?;
            // No send checks on this rank itself, so probes use its pair to time their checks.
            is_due_for_check =
                found.is_none() && endpoint.is_due_for_check(own_rank, Tick::now().period());
            Ok(found)
        })?;
        if !is_due_for_check {
            return Ok(found);
        }

        // A loop of probes has no deadline, so it must hear of a sender that has failed.
        let is_sender =
            |&peer: &usize| peer != own_rank && intent.src.is_none_or(|src| src == peer);
        let senders: Vec<usize> = (0..self.mailbox.size).filter(is_sender).collect();
        let mut failed = self.find_departed(&senders, Duration::MAX)?;
        failed.retain(|_, reason| !reason.is_orderly);
        self.with_endpoint(&subject, |endpoint| match look(endpoint, intent.src, header)? {
            None if !failed.is_empty() => Err(self.lost(failed)),
            found => Ok(found),
        })
    }
}

/// Looks at the messages that are waiting and then, if need be, at those still on the link.
fn look(endpoint: &mut Endpoint, source: Option<usize>, header: Header) -> Result<Probed> {
    if let Some(found) = endpoint.probe(source, header)? {
        return Ok(Some(found));
    }
    endpoint.drain(source)?;
    endpoint.probe(source, header)
}
