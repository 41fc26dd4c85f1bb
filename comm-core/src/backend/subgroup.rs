//! A new group of some of a backend's ranks.

use super::{Backend, gather_records};
use crate::base::Result;
use crate::wait::Wait;

/// A function that runs an all-gather among only the members of the new group. It takes this rank's
/// record, and returns all members' records in the order of the new group.
pub type Meeting<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<u8>>;

/// What [`Backend::split`] is to make.
pub struct Subgroup<'a> {
    /// The ranks of this rank's new group, in their new order. Empty if this rank joins no group.
    pub members: &'a [usize],
    /// The new group's id. It is the same on all members, and unique within the job.
    pub id: u64,
    /// How the members exchange records, when only the members take part in the split. `None` means
    /// that every rank of the parent group takes part.
    pub meeting: Option<Meeting<'a>>,
}

impl Subgroup<'_> {
    /// Gathers each member's `record`, in the order of the new group. All records must have the
    /// same length, which is not 0.
    pub fn gather(
        &self,
        backend: &mut (impl Backend + ?Sized),
        record: &[u8],
        wait: &Wait<'_>,
    ) -> Result<Vec<u8>> {
        if let Some(meeting) = self.meeting {
            return meeting(record);
        }
        // Every rank of the parent takes part, so gather all records and pick out the members'
        // records.
        let all = gather_records(backend, record, wait)?;
        let len = record.len();
        let mut of_members = Vec::with_capacity(self.members.len() * len);
        for member in self.members {
            of_members.extend_from_slice(&all[member * len..][..len]);
        }
        Ok(of_members)
    }
}
