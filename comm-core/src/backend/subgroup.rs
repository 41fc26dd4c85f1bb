//! A new group of some of a backend's ranks.

use super::{Backend, gather_records};
use crate::base::Result;
use crate::wait::Wait;

/// Gives each member every member's record, in their order.
pub type Meeting<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<u8>>;

/// What [`Backend::split`] is to make.
pub struct Subgroup<'a> {
    /// The ranks of this rank's new group, in their new order; or none, to join no group.
    pub members: &'a [usize],
    /// The same on all members, and that of no other group of the job.
    pub id: u64,
    /// How the members meet, if only they make the call. `None` means that every rank of the parent makes it.
    pub meeting: Option<Meeting<'a>>,
}

impl Subgroup<'_> {
    /// Each member's `record`, in their order. All must have one length, which is not 0.
    pub fn gather(
        &self,
        backend: &mut (impl Backend + ?Sized),
        record: &[u8],
        wait: &Wait<'_>,
    ) -> Result<Vec<u8>> {
        if let Some(meeting) = self.meeting {
            return meeting(record);
        }
        let all = gather_records(backend, record, wait)?;
        let len = record.len();
        Ok(self.members.iter().flat_map(|member| &all[member * len..][..len]).copied().collect())
    }
}
