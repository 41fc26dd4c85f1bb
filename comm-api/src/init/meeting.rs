//! From an open bootstrap to a backend: the survey, the vote, and the winner's start.
//!
//! The survey is an all-gather that finds which ranks share a machine. In the vote, each rank gives
//! its objections: for each backend that it cannot use, the reason.
//!
//! Both `init` and `connect` hold a meeting, and a process may hold any number of them.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::wait::Wait;
use comm_core::{BackendKind, Result};
use comm_local::Survey;

use super::bootstrap::Bootstrap;
use super::gathering::Gathering;
use super::selection::Selection;
use super::vote::{self, Ballot};
use super::{mpi, nccl, ucx};
use crate::Config;
use crate::rendezvous::AllGather;

/// Why MPI cannot be used in a world that `connect` makes.
const NO_MPI_LAUNCHER: &str =
    "MPI serves only the world of an MPI launcher; between machines, use ucx";

/// Ranks that have met, and know which of them share a machine.
pub(crate) struct Meeting<'a> {
    pub(super) bootstrap: Bootstrap<'a>,
    pub(super) rank: usize,
    pub(super) survey: Survey,
    /// Where the ranks met, in words for a log.
    pub(super) channel: String,
    /// The name of the launcher that started the ranks.
    pub launcher: &'static str,
    /// The launcher's local rank, which overrides the survey's.
    pub(super) local_rank: Option<usize>,
    /// The reason why MPI cannot serve this job, or `None` if the ranks met through MPI.
    pub(super) mpi_objection: Option<String>,
}

/// The connected backend that the ranks have chosen, and the reasons for that choice.
pub(crate) struct Choice {
    pub backend: Box<dyn Backend>,
    pub local_rank: usize,
    pub selection: Selection,
}

impl<'a> Meeting<'a> {
    /// Takes the survey of machines, in one all-gather over `bootstrap`. `channel` describes the
    /// bootstrap for logs.
    pub fn new(mut bootstrap: Bootstrap<'a>, rank: usize, channel: String) -> Result<Self> {
        // Ranks may share memory only if they pass the same partition number. All pass 0 here, so
        // any two ranks on one machine may.
        let partition = Some(0);
        let survey = Survey::take(rank, partition, |record| bootstrap.all_gather(record))?;
        Ok(Self::with_survey(bootstrap, rank, survey, channel))
    }

    /// As [`Self::new`], for ranks that have already taken the survey.
    pub(super) fn with_survey(
        bootstrap: Bootstrap<'a>,
        rank: usize,
        survey: Survey,
        channel: String,
    ) -> Self {
        let mpi_objection = Some(NO_MPI_LAUNCHER.to_owned());
        Self { bootstrap, rank, survey, channel, launcher: "none", local_rank: None, mpi_objection }
    }

    /// Finds which backends this rank cannot use and why, exchanges those reasons with the other
    /// ranks, and connects the forced backend, or else the first that all ranks can use.
    pub fn choose(self, config: &Config, settings: &Settings, wait: &Wait<'_>) -> Result<Choice> {
        let Self { bootstrap, rank, survey, channel, launcher, mpi_objection, .. } = self;
        let forced = config.forced_backend()?;
        let local_rank = self.local_rank.unwrap_or(survey.local_rank());
        let met_through_mpi = bootstrap.kind() == Some(BackendKind::Mpi);
        let met_in_shared_memory = bootstrap.kind() == Some(BackendKind::Local);
        // The local backend needs all ranks to reach one shared memory.
        let local_objection = if met_in_shared_memory { None } else { survey.why_not_one_memory() };
        let machines = survey.machines();
        let follows_gloo = config.follows_gloo;
        let mut ranks = Gathering { bootstrap, survey, rank, local_rank, follows_gloo };

        // Find out whether NCCL and UCX can be used. The first step is an all-gather.
        let gpu = nccl::offer(&mut ranks, config, wait)?;
        // UCX comes last in the vote, so it is loaded only if it could win.
        let needs_ucx = match forced {
            Some(kind) => kind == BackendKind::Ucx,
            None => !gpu.do_all_have_one && !met_through_mpi && local_objection.is_some(),
        };
        let ucx = if needs_ucx { ucx::load() } else { ucx::leave_unloaded() };

        // Vote. For each backend, in the order of `BackendKind::ALL`, this rank sends the reason
        // why it cannot use that backend, or `None` if it can.
        let objections = [
            gpu.own.as_ref().err().cloned(),
            mpi_objection,
            local_objection,
            ucx.as_ref().err().cloned(),
        ];
        let ballots = vote::collect(&mut ranks.bootstrap, &Ballot { forced, objections })?;
        let (kind, objections) = vote::count(&ballots)?;

        // Connect the winner. No rank has objected to it, so its GPU or library is `Ok` here.
        let backend = match (kind, gpu.own, ucx) {
            (BackendKind::Nccl, Ok(gpu), _) => nccl::connect(gpu, ranks, settings, wait)?,
            (BackendKind::Ucx, _, Ok(ucx)) => ucx::connect(ucx, ranks, settings, wait)?,
            // MPI or the local backend has won. The bootstrap may already be that backend.
            _ => match ranks.bootstrap {
                Bootstrap::Backend(backend, _) if backend.kind() == kind => backend,
                _ => Box::new(ranks.survey.join(wait)?),
            },
        };
        // If the ranks met through MPI, assume that every backend except the local one depends on
        // MPI. The world must then end before MPI is finalized.
        let uses_mpi = met_through_mpi && kind != BackendKind::Local;
        let library = if uses_mpi { mpi::LIBRARY } else { None };
        let selection =
            Selection { launcher, channel, backend: kind, objections, library, machines };
        Ok(Choice { backend, local_rank, selection })
    }
}
