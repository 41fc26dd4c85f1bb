//! A new group of some of a backend's ranks.

use super::{Backend, gather_records};
use crate::base::Result;
use crate::wait::Wait;

/// An all-gather among the members alone. It takes this rank's record, and returns every member's
/// in the order of the new group.
pub type Meeting<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<u8>>;

/// What [`Backend::split`] is to make.
pub struct Subgroup<'a> {
    /// The ranks of this rank's new group, in their new order; or none, to join no group.
    pub members: &'a [usize],
    /// The new group's id. It is the same on all members, and unique within the job.
    pub id: u64,
    /// How the members meet, if only they make the call. `None` means that every rank of the parent makes it.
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
        let all = gather_records(backend, record, wait)?;
        let len = record.len();
        let mut of_members = Vec::with_capacity(self.members.len() * len);
        for member in self.members {
            of_members.extend_from_slice(&all[member * len..][..len]);
        }
        Ok(of_members)
    }
}
