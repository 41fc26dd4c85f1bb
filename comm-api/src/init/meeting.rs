//! From an open bootstrap to a backend: the survey, the vote, and the winner's start.
//!
//! It needs no launcher, and a process may hold any number of meetings.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;

use super::gathering::Gathering;
use super::vote::{self, Ballot};
use super::{Bootstrap, Selection, mpi, nccl, ucx};
use crate::Config;
use crate::rendezvous::AllGather;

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
    /// Why MPI is not the bootstrap, if it is not.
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
        let no_launcher = "MPI serves only the world of an MPI launcher; between machines, use ucx";
        let mpi_objection = Some(no_launcher.to_owned());
        Self { bootstrap, rank, survey, channel, launcher: "none", local_rank: None, mpi_objection }
    }

    /// Holds the vote, and connects the winner.
    pub fn choose(self, config: &Config, settings: &Settings, wait: &Wait<'_>) -> Result<Choice> {
        let Self { bootstrap, rank, survey, channel, launcher, mpi_objection, .. } = self;
        let forced = config.forced_backend()?;
        let local_rank = self.local_rank.unwrap_or(survey.local_rank());
        let has_mpi = bootstrap.kind() == Some(BackendKind::Mpi);
        let has_local = bootstrap.kind() == Some(BackendKind::Local);
        let local_objection = survey.why_not_one_memory().filter(|_| !has_local);
        let machines = survey.machines();
        let follows_gloo = config.follows_gloo;
        let mut ranks = Gathering { bootstrap, survey, rank, local_rank, follows_gloo };

        let gpu = nccl::offer(&mut ranks, config, wait)?;
        let can_another_serve = gpu.do_all_have_one || has_mpi || local_objection.is_none();
        let ucx = ucx::offer(forced.map_or(!can_another_serve, |kind| kind == BackendKind::Ucx));
        let objections = [
            gpu.own.as_ref().err().cloned(),
            mpi_objection,
            local_objection,
            ucx.as_ref().err().cloned(),
        ];
        let ballots = vote::collect(&mut ranks.bootstrap, &Ballot { forced, objections })?;
        let (kind, objections) = vote::count(&ballots)?;

        let backend = match (kind, gpu.own, ucx) {
            (BackendKind::Nccl, Ok(gpu), _) => nccl::connect(gpu, ranks, settings, wait)?,
            (BackendKind::Ucx, _, Ok(ucx)) => ucx::connect(ucx, ranks, settings, wait)?,
            _ => match ranks.bootstrap {
                Bootstrap::Backend(backend, _) if backend.kind() == kind => backend,
                _ => Box::new(ranks.survey.join(wait)?),
            },
        };
        let library = mpi::LIBRARY.filter(|_| has_mpi && kind != BackendKind::Local);
        let selection =
            Selection { launcher, channel, backend: kind, objections, library, machines };
        Ok(Choice { backend, local_rank, selection })
    }
}
