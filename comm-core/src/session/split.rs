//! New communicators from an old one.

use super::Session;
use crate::backend::{Buffers, Meeting, Parts, Pattern, Subgroup};
use crate::base::{Error, ErrorKind, RankList, Result, Settings, hash_words, mix, nonce};
use crate::message::{BlockingCall, Lent, Messenger, Outcome};
use crate::process::ProcessArc;
use crate::record::{Group, Signature};
use crate::state::Shared;

/// A little-endian `u64`.
type Word = [u8; 8];

impl Session<'_> {
    /// Makes a group of the ranks that give the same `color`, ordered by `key` and then by rank.
    pub fn split(
        &mut self,
        color: Option<usize>,
        key: usize,
    ) -> Result<Option<ProcessArc<Shared>>> {
        let has_color = u64::from(color.is_some());
        let own_color = color.unwrap_or(0) as u64;
        let own = [has_color, own_color, key as u64];
        // Gather every rank's color and key. The all-gather overwrites the other ranks' copies of
        // `own`.
        let mut all = vec![own; self.size];
        let buffers = Buffers::in_place(bytemuck::cast_slice_mut(&mut all));
        let pattern = Pattern::AllGather(Parts::Even(size_of_val(&own)));
        self.round(Signature::default(), pattern, buffers)?;

        let mut keys_and_ranks = Vec::new();
        if color.is_some() {
            for (rank, &[peer_has_color, peer_color, peer_key]) in all.iter().enumerate() {
                if peer_has_color == has_color && peer_color == own_color {
                    keys_and_ranks.push((peer_key, rank));
                }
            }
        }
        keys_and_ranks.sort_unstable();
        let members: Vec<usize> = keys_and_ranks.into_iter().map(|(_, rank)| rank).collect();
        // All members compute the same id. The count of collectives distinguishes this split from
        // the parent's other splits, and the color distinguishes this split's groups.
        let id = mix(mix(self.shared.group.id, self.state.collectives), own_color);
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

    /// Fails unless `members` are distinct ranks, and this rank is one of them.
    fn check_members(&self, members: &[usize]) -> Result<()> {
        let mut is_listed = vec![false; self.size];
        for &member in members {
            self.shared.check_rank("member", member)?;
            if is_listed[member] {
                return Err(Error::invalid(format!("rank {member} is listed twice")));
            }
            is_listed[member] = true;
        }
        if !is_listed[self.rank] {
            return Err(Error::invalid(
                "this rank is not in the list; only the listed ranks call `group`",
            ));
        }
        Ok(())
    }

    /// As `split`, but only the `members` make the call. So they cannot use a collective, and
    /// exchange point-to-point messages instead.
    pub fn group(&mut self, members: &[usize]) -> Result<ProcessArc<Shared>> {
        self.check_members(members)?;
        let Self { shared, intent, options, wait, .. } = *self;
        // Build an all-gather among the members out of blocking sends and receives. The backend
        // gets this all-gather too, to set up the new group.
        let transfer = |transfers: &mut [Lent<'_>]| {
            BlockingCall::new(Messenger::of(shared), intent, options, transfers, wait).run()
        };
        let meeting: Meeting<'_> = &|record| gather_among(members, shared.rank, record, &transfer);
        let id = self.agree_on_group(members, meeting)?;
        self.join(&Subgroup { members, id, meeting: Some(meeting) })?.ok_or_else(no_group)
    }

    /// Checks that all `members` called `group` with the same list, and returns the new group's id.
    /// `all_gather` runs an all-gather among the members.
    fn agree_on_group(&self, members: &[usize], all_gather: Meeting<'_>) -> Result<u64> {
        // Each member gives a record of three words: its rank, a hash of its list of members, and a
        // random number.
        let own_list_hash = hash_words(members).to_le_bytes();
        let own: [Word; 3] =
            [(self.rank as u64).to_le_bytes(), own_list_hash, nonce().to_le_bytes()];
        let all = all_gather(own.as_flattened())?;
        let (words, _): (&[Word], _) = all.as_chunks();
        let (records, _) = words.as_chunks::<3>();

        let mut differing = Vec::new();
        for &[rank, list_hash, _nonce] in records {
            if list_hash != own_list_hash {
                differing.push(u64::from_le_bytes(rank) as usize);
            }
        }
        if !differing.is_empty() {
            return Err(lists_differ(members, differing));
        }
        // The first member's random number makes the id unique.
        let Some(&[_rank, _list_hash, first_nonce]) = records.first() else {
            return Err(no_group());
        };
        Ok(mix(self.shared.group.id, u64::from_le_bytes(first_nonce)))
    }

    /// Makes this rank's communicator for the `new` group, or returns `None` if this rank is not a
    /// member.
    fn join(&mut self, new: &Subgroup<'_>) -> Result<Option<ProcessArc<Shared>>> {
        let parent = self.shared;
        let settings = Settings {
            timeout: self.options.timeout,
            warn_after: self.options.warn_after,
            ..parent.settings.clone()
        };
        let world_ranks = new.members.iter().map(|&rank| parent.group.world_ranks[rank]).collect();
        let group = Group { id: new.id, backend: parent.group.backend, world_ranks };
        self.with_backend(|backend, wait| {
            let Some(new_backend) = backend.split(new, wait)? else { return Ok(None) };
            Shared::new(new_backend, group, parent.member.clone(), settings).map(Some)
        })
    }
}

/// Gathers each member's `record` on every member, in the order of `members`. One member, the
/// leader, receives all records and sends them back. `transfer` runs a list of sends and receives.
fn gather_among(
    members: &[usize],
    own_rank: usize,
    record: &[u8],
    transfer: &impl Fn(&mut [Lent<'_>]) -> Result<Outcome>,
) -> Result<Vec<u8>> {
    // The lowest rank leads, so that ranks which list each other in different orders still meet.
    // `members` is never empty, because it includes this rank.
    let leader = members.iter().copied().min().unwrap_or_default();
    if own_rank != leader {
        // Receive the reply as a tensor of any length. The reply has an unexpected length if the
        // leader's list has another number of members.
        let reply = transfer(&mut [Lent::send(record, leader)?, Lent::RecvTensor(Some(leader))])?
            .take_tensor();
        let all: Vec<u8> = reply.ok_or_else(no_group)?.into_vec()?;
        if all.len() != record.len() * members.len() {
            return Err(lists_differ(members, vec![leader]));
        }
        return Ok(all);
    }

    // This rank is the leader. It fills `all` with copies of its own record, and then receives each
    // other member's record over that member's copy.
    let mut all = record.repeat(members.len());
    let mut receives = Vec::new();
    for (member_record, &member) in all.chunks_mut(record.len()).zip(members) {
        if member != leader {
            receives.push(Lent::recv(member_record, Some(member))?);
        }
    }
    transfer(&mut receives)?;
    drop(receives);

    let mut sends = Vec::new();
    for &member in members {
        if member != leader {
            sends.push(Lent::send(&all, member)?);
        }
    }
    transfer(&mut sends)?;
    drop(sends);
    Ok(all)
}

/// The error for `ranks` that called `group` with a list that differs from this rank's `members`.
fn lists_differ(members: &[usize], ranks: Vec<usize>) -> Error {
    let cause =
        format!("this rank lists {members:?}, and the list of {} differs", RankList(&ranks));
    Error::new(ErrorKind::Mismatch, cause).with_ranks(ranks)
}

fn no_group() -> Error {
    Error::backend("the backend made no group")
}
