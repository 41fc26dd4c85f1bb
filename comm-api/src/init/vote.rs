//! The ranks' vote for the first backend that all of them can use.

use comm_core::base::{RankList, contrast, group_ranks, hash_bytes, peer_text};
use comm_core::{BackendKind, Error, ErrorKind, Result};

use crate::rendezvous::AllGather;

/// An objection is cut to this length before it is sent.
const MAX_REASON_BYTES: usize = 1024;
/// How many different reasons are shown for one backend.
const MAX_REASONS_SHOWN: usize = 3;

/// The largest size of an encoded ballot: one text for the forced backend and one for each
/// objection, each ended by a NUL.
const MAX_BALLOT_BYTES: usize = (1 + BackendKind::ALL.len()) * (MAX_REASON_BYTES + 1);

/// For each backend in [`BackendKind::ALL`], the reason why it cannot be used, or `None` if it can.
pub(super) type Objections = [Option<String>; BackendKind::ALL.len()];

/// One rank's vote: the backend that its user has asked for, and the backends that it cannot use.
pub(super) struct Ballot {
    pub forced: Option<BackendKind>,
    pub objections: Objections,
}

impl Ballot {
    /// Writes the forced backend and then the objections, as texts that each end in a NUL. An empty
    /// text stands for `None`.
    fn encode(&self) -> Vec<u8> {
        let forced = self.forced.map(|kind| kind.to_string());
        let mut encoded = String::new();
        for field in std::iter::once(&forced).chain(&self.objections) {
            let text = field.as_deref().unwrap_or_default();
            let cut = &text[..text.floor_char_boundary(MAX_REASON_BYTES)];
            encoded += &cut.replace('\0', " ");
            encoded.push('\0');
        }
        encoded.into_bytes()
    }

    /// The inverse of `encode`. It accepts any bytes: a missing or unreadable field becomes `None`.
    fn decode(bytes: &[u8]) -> Self {
        let mut fields = bytes.split(|&byte| byte == 0).map(peer_text);
        let mut next_field = || fields.next().filter(|text| !text.is_empty());
        Self {
            forced: next_field().and_then(|name| name.parse().ok()),
            objections: std::array::from_fn(|_| next_field()),
        }
    }
}

/// Gathers every rank's ballot.
///
/// The ranks first exchange only the length and hash of their ballots. Usually all ballots are the
/// same, so each rank can use copies of its own. Only if they differ does a second all-gather
/// exchange the ballots themselves.
pub(super) fn collect(ranks: &mut dyn AllGather, ballot: &Ballot) -> Result<Vec<Ballot>> {
    let mut encoded = ballot.encode();
    let mut own_summary = (encoded.len() as u16).to_le_bytes().to_vec();
    own_summary.extend(hash_bytes(&encoded).to_le_bytes());
    let gathered = ranks.all_gather(&own_summary)?;
    let summaries: Vec<&[u8]> = gathered.chunks_exact(own_summary.len()).collect();
    if summaries.iter().all(|summary| *summary == own_summary) {
        return Ok(summaries.iter().map(|_| Ballot::decode(&encoded)).collect());
    }

    // An all-gather needs parts of one length, so each ballot is padded to the longest.
    let mut longest = encoded.len();
    for summary in summaries {
        // A summary begins with the length of its ballot.
        let length = usize::from(u16::from_le_bytes([summary[0], summary[1]]));
        // A peer's length is capped, so that a corrupt one cannot enlarge the all-gather.
        longest = longest.max(length.min(MAX_BALLOT_BYTES));
    }
    encoded.resize(longest, 0);
    let gathered = ranks.all_gather(&encoded)?;
    Ok(gathered.chunks(longest).map(Ballot::decode).collect())
}

/// Returns the winning backend, and all ranks' objections to each backend. The winner is the forced
/// backend, or else the first to which no rank objects.
pub(super) fn count(ballots: &[Ballot]) -> Result<(BackendKind, Objections)> {
    let forced = agreed_choice(ballots)?;
    let mut objections = Objections::default();
    let mut winner = None;
    for (index, kind) in BackendKind::ALL.into_iter().enumerate() {
        let reasons = reasons_against(index, ballots);
        objections[index] = summarize(&reasons, ballots.len());
        if forced == Some(kind)
            && let Some(why) = &objections[index]
        {
            // A forced backend has no fallback. The error blames the ranks that have objected.
            let cause = format!("the {kind} backend was asked for, but cannot be used: {why}");
            let mut ranks: Vec<_> = reasons.into_iter().flat_map(|(ranks, _)| ranks).collect();
            ranks.sort_unstable();
            return Err(Error::new(ErrorKind::Unsupported, cause).with_ranks(ranks));
        }
        let is_usable = objections[index].is_none();
        let is_allowed = forced.is_none() || forced == Some(kind);
        // The loop goes on after a winner is found, to collect the objections to later backends.
        if winner.is_none() && is_usable && is_allowed {
            winner = Some(kind);
        }
    }
    let Some(winner) = winner else {
        // Every backend has an objection, so `flatten` skips none and the pairs line up.
        let mut cause = "no backend can serve this job:".to_owned();
        for (kind, why) in BackendKind::ALL.iter().zip(objections.iter().flatten()) {
            cause += &format!("\n  {kind}: {why}");
        }
        return Err(Error::launch(cause));
    };
    Ok((winner, objections))
}

/// Returns each different objection to the backend at `index`, with the ranks that have raised it.
fn reasons_against(index: usize, ballots: &[Ballot]) -> Vec<(Vec<usize>, &str)> {
    let mut objections = Vec::new();
    for (rank, ballot) in ballots.iter().enumerate() {
        if let Some(why) = &ballot.objections[index] {
            objections.push((rank, why.as_str()));
        }
    }
    group_ranks(objections)
}

/// Returns the backend that the ranks have forced, if any. It is an error if they differ.
fn agreed_choice(ballots: &[Ballot]) -> Result<Option<BackendKind>> {
    let name = |ballot: &Ballot| match ballot.forced {
        Some(kind) => kind.to_string(),
        None => "none".to_owned(),
    };
    let groups = group_ranks(ballots.iter().map(name).enumerate());
    if groups.len() <= 1 {
        return Ok(ballots.first().and_then(|ballot| ballot.forced));
    }
    let (who_has_what, blamed) = contrast(&groups);
    let cause = format!("ranks disagree on COMM_BACKEND or `Config::backend`: {who_has_what}");
    Err(Error::new(ErrorKind::Mismatch, cause).with_ranks(blamed))
}

/// Combines the objections to one backend into one text, or returns `None` if there are none. The
/// text names the ranks, unless all `size` ranks have the same objection.
fn summarize(reasons: &[(Vec<usize>, &str)], size: usize) -> Option<String> {
    if reasons.is_empty() {
        return None;
    }
    if let [(ranks, why)] = reasons
        && ranks.len() == size
    {
        return Some((*why).into());
    }
    let mut parts = Vec::new();
    for (ranks, why) in reasons.iter().take(MAX_REASONS_SHOWN) {
        parts.push(format!("on {}, {why}", RankList(ranks)));
    }
    if reasons.len() > MAX_REASONS_SHOWN {
        parts.push("and other reasons on other ranks".into());
    }
    Some(parts.join("; "))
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
