//! New communicators from an old one.

use super::Session;
use crate::backend::{Buffers, Meeting, Parts, Pattern, Subgroup};
use crate::base::{Error, ErrorKind, RankList, Result, Settings, hash_words, mix, nonce};
use crate::message::{BlockingCall, Lent, Messenger};
use crate::process::ProcessArc;
use crate::record::{Group, Options, Signature};
use crate::state::Shared;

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
        let id = mix(mix(self.shared.group.id, self.state.collectives), own[1]);
        self.join(&Subgroup { members: &members, id, meeting: None })
    }

    pub fn duplicate(&mut self) -> Result<ProcessArc<Shared>> {
        self.split(Some(0), self.rank)?.ok_or_else(no_group)
    }

    /// Splits the ranks by their machines, and keeps their order.
    pub fn split_by_machine(&mut self) -> Result<ProcessArc<Shared>> {
        let machine = self.state.backend.machine();
        self.split(Some(machine), self.rank)?.ok_or_else(no_group)
    }

    /// As `split`, where only the `members` are in the call. They meet by messages.
    pub fn group(&mut self, members: &[usize]) -> Result<ProcessArc<Shared>> {
        let mut is_listed = vec![false; self.size];
        for &member in members {
            self.shared.check_rank("member", member)?;
            if std::mem::replace(&mut is_listed[member], true) {
                return Err(Error::invalid(format!("rank {member} is listed twice")));
            }
        }
        if !is_listed[self.rank] {
            return Err(Error::invalid(
                "this rank is not in the list; only the listed ranks call `group`",
            ));
        }
        let Self { shared, intent, options, wait, .. } = *self;
        let transfer = |transfers: &mut [Lent<'_>]| {
            BlockingCall::new(Messenger::of(shared), intent, options, transfers, wait).run()
        };
        let differs = |ranks: Vec<usize>| {
            let cause = format!(
                "this rank lists {members:?}, and the list of {} differs",
                RankList(&ranks)
            );
            Error::new(ErrorKind::Mismatch, cause).with_ranks(ranks)
        };
        // The lowest leads, so that ranks which list each other in different orders still meet.
        let leader = members.iter().copied().min().unwrap_or_default();
        let meeting: Meeting<'_> = &|record| {
            if shared.rank != leader {
                let all =
                    transfer(&mut [Lent::send(record, leader)?, Lent::RecvTensor(Some(leader))])?
                        .take_tensor();
                let all = all.ok_or_else(no_group)?.into_vec()?;
                let is_whole = all.len() == record.len() * members.len();
                return if is_whole { Ok(all) } else { Err(differs(vec![leader])) };
            }
            let mut all = record.repeat(members.len());
            let others =
                all.chunks_mut(record.len()).zip(members).filter(|(_, rank)| **rank != leader);
            transfer(
                &mut others
                    .map(|(room, &rank)| Lent::recv(room, Some(rank)))
                    .collect::<Result<Vec<_>>>()?,
            )?;
            let others = members.iter().filter(|&&rank| rank != leader);
            transfer(&mut others.map(|&rank| Lent::send(&all, rank)).collect::<Result<Vec<_>>>()?)?;
            Ok(all)
        };
        let own = [self.rank as u64, hash_words(members), nonce()].map(u64::to_le_bytes);
        let records = meeting(own.as_flattened())?;
        let records = records.as_chunks::<8>().0.as_chunks::<3>().0;
        let differing = records.iter().filter(|record| record[1] != own[1]);
        let differing: Vec<usize> =
            differing.map(|record| u64::from_le_bytes(record[0]) as usize).collect();
        let Some([.., drawn]) = records.first().filter(|_| differing.is_empty()) else {
            return Err(differs(differing));
        };
        let id = mix(shared.group.id, u64::from_le_bytes(*drawn));
        self.join(&Subgroup { members, id, meeting: Some(meeting) })?.ok_or_else(no_group)
    }

    fn join(&mut self, new: &Subgroup<'_>) -> Result<Option<ProcessArc<Shared>>> {
        let (parent, Options { timeout, warn_after, .. }) = (self.shared, self.options);
        let settings =
            Settings { timeout: *timeout, warn_after: *warn_after, ..parent.settings.clone() };
        let world_ranks = new.members.iter().map(|&rank| parent.group.world_ranks[rank]).collect();
        let group = Group { id: new.id, backend: parent.group.backend, world_ranks };
        self.backend(|backend, wait| {
            let backend = backend.split(new, wait)?;
            backend
                .map(|backend| Shared::new(backend, group, parent.member.clone(), settings))
                .transpose()
        })
    }
}

fn no_group() -> Error {
    Error::backend("the backend made no group")
}
