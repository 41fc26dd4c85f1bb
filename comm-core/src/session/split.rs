//! New communicators from an old one.

use super::Session;
use crate::backend::{Buffers, Parts, Pattern};
use crate::base::{Error, Result, Settings, mix};
use crate::process::ProcessArc;
use crate::record::{Group, Signature};
use crate::state::{Options, Shared};

impl Session<'_> {
    pub fn split(
        &mut self,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<ProcessArc<Shared>>> {
        let own = [u64::from(color.is_some()), color.unwrap_or(0) as u64, key as u64];
        let mut all = vec![own; self.size];
        let buffers = Buffers::in_place(bytemuck::cast_slice_mut(&mut all));
        let pattern = Pattern::AllGather(Parts::Even(size_of_val(&own)));
        self.round(Signature::default(), pattern, buffers)?;

        let alike = |rank: &usize| color.is_some() && all[*rank][..2] == own[..2];
        let mut members: Vec<usize> = (0..self.size).filter(alike).collect();
        members.sort_by_key(|&rank| all[rank][2]);
        let backend = self.backend(|backend, wait| backend.split(&members, wait))?;

        let (parent, Options { timeout, warn_after, .. }) = (self.shared, self.options);
        Ok(backend.map(|backend| {
            let group = Group {
                id: mix(mix(parent.group.id, self.state.collectives), own[1]),
                backend: parent.group.backend,
                world_ranks: members.iter().map(|&rank| parent.group.world_ranks[rank]).collect(),
            };
            let settings =
                Settings { timeout: *timeout, warn_after: *warn_after, ..parent.settings.clone() };
            Shared::new(backend, group, parent.member.clone(), settings)
        }))
    }

    pub fn duplicate(&mut self) -> Result<ProcessArc<Shared>> {
        self.split(Some(0), self.rank)?.ok_or_else(|| Error::backend("the backend made no group"))
    }
}
