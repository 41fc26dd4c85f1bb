//! The ranks' vote for the first backend that all of them can use.

use comm_core::base::{RankList, contrast, group_ranks, hash_bytes, peer_text};
use comm_core::{BackendKind, Error, ErrorKind, Result};

use crate::rendezvous::AllGather;

/// A longer reason is cut.
const MAX_REASON_BYTES: usize = 1024;
/// How many different reasons are shown for one backend.
const MAX_REASONS_SHOWN: usize = 3;

/// The forced backend and each objection, with their NULs.
const MAX_BALLOT_BYTES: usize = (1 + BackendKind::ALL.len()) * (MAX_REASON_BYTES + 1);

/// For each of [`BackendKind::ALL`], why it cannot be used.
pub(super) type Objections = [Option<String>; BackendKind::ALL.len()];

pub(super) struct Ballot {
    pub forced: Option<BackendKind>,
    pub objections: Objections,
}

impl Ballot {
    /// The forced backend and the objections, as texts that each end in a NUL.
    fn encode(&self) -> Vec<u8> {
        let forced = self.forced.map(|kind| kind.to_string());
        let field = |text: &Option<String>| {
            let text = text.as_deref().unwrap_or_default();
            text[..text.floor_char_boundary(MAX_REASON_BYTES)].replace('\0', " ") + "\0"
        };
        std::iter::once(&forced).chain(&self.objections).map(field).collect::<String>().into_bytes()
    }

    fn decode(bytes: &[u8]) -> Self {
        let mut fields = bytes.split(|&byte| byte == 0).map(peer_text);
        let mut next = || fields.next().filter(|text| !text.is_empty());
        Self {
            forced: next().and_then(|name| name.parse().ok()),
            objections: std::array::from_fn(|_| next()),
        }
    }
}

/// Every rank's ballot. Usually they are all the same, and then only their lengths and hashes travel.
pub(super) fn collect(ranks: &mut dyn AllGather, ballot: &Ballot) -> Result<Vec<Ballot>> {
    let mut mine = ballot.encode();
    let own = [&(mine.len() as u16).to_le_bytes()[..], &hash_bytes(&mine).to_le_bytes()].concat();
    let summaries = ranks.all_gather(&own)?;
    let summaries = || summaries.chunks_exact(own.len());
    if summaries().all(|summary| summary == own) {
        return Ok(summaries().map(|_| Ballot::decode(&mine)).collect());
    }
    let longest = summaries().map(|summary| u16::from_le_bytes([summary[0], summary[1]])).max();
    let longest = longest.map_or(0, usize::from).clamp(mine.len(), MAX_BALLOT_BYTES);
    mine.resize(longest, 0);
    Ok(ranks.all_gather(&mine)?.chunks(longest).map(Ballot::decode).collect())
}

/// Returns the winner and the job's objections, or an error.
pub(super) fn count(ballots: &[Ballot]) -> Result<(BackendKind, Objections)> {
    let forced = agreed_choice(ballots)?;
    let mut objections = Objections::default();
    let mut winner = None;
    for (index, kind) in BackendKind::ALL.into_iter().enumerate() {
        let each = ballots.iter().map(|ballot| ballot.objections[index].as_deref()).enumerate();
        let reasons = group_ranks(each.filter_map(|(rank, why)| Some((rank, why?))));
        objections[index] = summarize(&reasons, ballots.len());
        match &objections[index] {
            Some(why) if forced == Some(kind) => {
                let cause = format!("the {kind} backend was asked for, but cannot be used: {why}");
                let mut ranks: Vec<_> = reasons.into_iter().flat_map(|(ranks, _)| ranks).collect();
                ranks.sort_unstable();
                return Err(Error::new(ErrorKind::Unsupported, cause).with_ranks(ranks));
            }
            None if forced.is_none_or(|forced| forced == kind) => winner = winner.or(Some(kind)),
            _ => {}
        }
    }
    let Some(winner) = winner else {
        let mut cause = "no backend can serve this job:".to_owned();
        for (kind, why) in BackendKind::ALL.iter().zip(objections.iter().flatten()) {
            cause += &format!("\n  {kind}: {why}");
        }
        return Err(Error::launch(cause));
    };
    Ok((winner, objections))
}

fn agreed_choice(ballots: &[Ballot]) -> Result<Option<BackendKind>> {
    let name = |ballot: &Ballot| ballot.forced.map_or("none".into(), |kind| kind.to_string());
    let groups = group_ranks(ballots.iter().map(name).enumerate());
    if groups.len() <= 1 {
        return Ok(ballots.first().and_then(|ballot| ballot.forced));
    }
    let (who_has_what, odd) = contrast(&groups);
    let cause = format!("ranks disagree on COMM_BACKEND or `Config::backend`: {who_has_what}");
    Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(odd))
}

fn summarize(reasons: &[(Vec<usize>, &str)], size: usize) -> Option<String> {
    if let [(ranks, why)] = reasons
        && ranks.len() == size
    {
        return Some((*why).into());
    }
    let shown = reasons.iter().take(MAX_REASONS_SHOWN);
    let mut each: Vec<_> = shown.map(|(on, why)| format!("on {}, {why}", RankList(on))).collect();
    if reasons.len() > MAX_REASONS_SHOWN {
        each.push("and other reasons on other ranks".into());
    }
    (!each.is_empty()).then(|| each.join("; "))
}

#[cfg(test)]
mod tests {
    use BackendKind::{Local, Mpi, Nccl, Ucx};
    use proptest::prelude::*;

    use super::*;

    /// An empty objection is none. The ballot has been through its wire form.
    fn ballot(forced: Option<BackendKind>, objections: [&str; 4]) -> Ballot {
        Ballot::decode(
            &Ballot { forced, objections: objections.map(|text| Some(text.into())) }.encode(),
        )
    }

    #[test]
    fn one_rank_without_a_gpu_moves_all_to_the_next_backend() {
        let mut ballots: Vec<_> = (0..3).map(|_| ballot(None, [""; 4])).collect();
        assert_eq!(count(&ballots).unwrap().0, Nccl);
        ballots[1] = ballot(None, ["no GPU", "", "", ""]);
        assert_eq!(
            count(&ballots).unwrap(),
            (Mpi, [Some("on rank 1, no GPU".into()), None, None, None])
        );
    }

    #[test]
    fn a_forced_backend_wins_or_fails_but_never_falls_back() {
        assert_eq!(count(&[ballot(Some(Local), [""; 4])]).unwrap().0, Local);
        let error =
            count(&["", "no GPU"].map(|why| ballot(Some(Nccl), [why, "", "", ""]))).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Unsupported, &[1][..]));
        assert!(error.to_string().ends_with("on rank 1, no GPU"), "{error}");
    }

    #[test]
    fn ranks_must_force_the_same_backend() {
        let error =
            count(&[Some(Mpi), None, None].map(|forced| ballot(forced, [""; 4]))).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[0][..]));
        assert!(error.to_string().ends_with("rank 0 has mpi, ranks 1-2 have none"), "{error}");
    }

    #[test]
    fn with_no_winner_every_reason_is_given() {
        let error =
            count(&["", "c"].map(|local| ballot(None, ["a", "b", local, "d"]))).unwrap_err();
        assert!(
            error.to_string().ends_with("\n  nccl: a\n  mpi: b\n  local: on rank 1, c\n  ucx: d"),
            "{error}"
        );
    }

    #[test]
    fn ucx_serves_only_where_no_other_backend_can() {
        let winner = |objections| count(&[ballot(None, objections)]).unwrap().0;
        assert_eq!(winner(["no GPU", "no launcher", "", ""]), Local);
        assert_eq!(winner(["no GPU", "no launcher", "far away", ""]), Ucx);
    }

    /// Answers every round with noise of the right length.
    struct Noise(Vec<u8>);

    impl AllGather for Noise {
        fn all_gather(&mut self, part: &[u8]) -> Result<Vec<u8>> {
            assert!(part.len() <= MAX_BALLOT_BYTES);
            Ok(self.0.iter().copied().cycle().take(3 * part.len()).collect())
        }
    }

    proptest! {
        #[test]
        fn any_ballots_give_printable_reasons(
            noise in prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 1..40),
            own in "\\PC{0,1100}",
        ) {
            let ballots = collect(&mut Noise(noise), &ballot(None, [&own, "", &own, ""])).unwrap();
            let text = match count(&ballots) {
                Ok((_, objections)) => objections.into_iter().flatten().collect(),
                Err(error) => error.to_string().replace("\n  ", ""),
            };
            prop_assert!(!text.contains(char::is_control));
        }
    }
}
