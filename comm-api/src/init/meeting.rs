//! From an open bootstrap to a backend: the survey, the vote, and the winner's start.
//!
//! It needs no launcher, and a process may hold any number of meetings.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;

#[cfg(feature = "nccl")]
use super::nccl;
use super::vote::{self, Ballot};
use super::{Bootstrap, Selection, mpi};
use crate::Config;
use crate::rendezvous::AllGather;

/// What a rank with no GPU gives as its GPU's identity.
pub(super) const NO_GPU: [u8; 16] = [0; 16];

/// Ranks that have met, and know which of them share a machine.
pub(crate) struct Meeting<'a> {
    pub(super) bootstrap: Bootstrap<'a>,
    pub(super) rank: usize,
    pub(super) survey: Survey,
    /// Where they have met, for people to read.
    pub(super) channel: String,
    /// What started them, likewise.
    pub launcher: &'static str,
    /// The launcher's local rank, which overrides the survey's.
    pub(super) local_rank: Option<usize>,
    /// Why MPI is not the bootstrap, under a launcher that could have started it.
    pub(super) mpi_objection: Option<String>,
}

/// The outcome of a meeting.
pub(crate) struct Choice {
    pub backend: Box<dyn Backend>,
    pub local_rank: usize,
    pub selection: Selection,
}

impl<'a> Meeting<'a> {
    /// Takes the survey, in one round of `bootstrap`. `channel` says where that is.
    pub fn survey(mut bootstrap: Bootstrap<'a>, rank: usize, channel: String) -> Result<Self> {
        let survey = Survey::take(rank, Some(0), |record| bootstrap.all_gather(record))?;
        Ok(Self::surveyed(bootstrap, rank, survey, channel))
    }

    pub(super) fn surveyed(
        bootstrap: Bootstrap<'a>,
        rank: usize,
        survey: Survey,
        channel: String,
    ) -> Self {
        let (launcher, local_rank, mpi_objection) = ("none", None, None);
        Self { bootstrap, rank, survey, channel, launcher, local_rank, mpi_objection }
    }

    /// Holds the vote, and connects the winner.
    pub fn choose(self, config: &Config, settings: &Settings, wait: &Wait<'_>) -> Result<Choice> {
        let Self { mut bootstrap, rank, survey, channel, launcher, mpi_objection, .. } = self;
        let (size, forced) = (survey.size(), config.forced_backend()?);
        let local_rank = self.local_rank.unwrap_or(survey.local_rank());
        let is = |kind| matches!(&bootstrap, Bootstrap::Backend(it, _) if it.kind() == kind);
        let has_mpi = is(BackendKind::Mpi);
        let local_objection = survey.why_not_one_memory().filter(|_| !is(BackendKind::Local));
        #[cfg(feature = "nccl")]
        let gpu = nccl::offer(&mut bootstrap, (forced, config), (rank, local_rank), wait)?;
        // The same round as on a rank that was built with NCCL.
        #[cfg(not(feature = "nccl"))]
        let gpu = bootstrap.all_gather(&NO_GPU).map(|_| not_built::<()>("`nccl`"))?;
        let mut hold_vote = |is_mpi_needed| {
            let offer = || mpi::offer_unlaunched(is_mpi_needed, mpi_objection.as_deref());
            let mpi = (!has_mpi).then(offer).transpose();
            let objections = [gpu.as_ref().err(), mpi.as_ref().err(), local_objection.as_ref()];
            let ballot = Ballot { forced, objections: objections.map(Option::<&_>::cloned) };
            vote::collect(&mut bootstrap, &ballot).map(|ballots| (ballots, mpi.ok().flatten()))
        };
        let (mut ballots, mut startable) = hold_vote(false)?;
        if vote::needs_mpi(&ballots) {
            (ballots, startable) = hold_vote(true)?;
        }
        let (kind, objections) = vote::count(&ballots)?;

        let (memory, machines) = (survey.memory_name("local", 0), survey.machines());
        let library =
            mpi::LIBRARY.filter(|_| (has_mpi || startable.is_some()) && kind != BackendKind::Local);
        let selection =
            Selection { launcher, channel, backend: kind, objections, library, machines };
        let backend = match (bootstrap, gpu, startable) {
            #[cfg(feature = "nccl")]
            (bootstrap, Ok(gpu), _) if kind == BackendKind::Nccl => {
                let memory = selection.why_not(BackendKind::Local).is_none().then_some(memory);
                nccl::connect(gpu, bootstrap, (rank, size), memory, settings, wait)?
            }
            (mut bootstrap, _, Some(mpi)) => mpi.start(
                rank,
                &survey,
                &mut |record| bootstrap.all_gather(record),
                settings,
                wait,
            )?,
            (Bootstrap::Backend(backend, _), ..) if backend.kind() == kind => backend,
            _ => comm_local::join(&memory, rank, size, wait)?,
        };
        Ok(Choice { backend, local_rank, selection })
    }
}

#[cfg(not(all(any(feature = "mpi", feature = "mpi-dynamic"), feature = "nccl")))]
pub(super) fn not_built<T>(feature: &str) -> std::result::Result<T, String> {
    Err(format!("this program was built without it; turn on the {feature} feature"))
}
