//! The launchers that we know, and the variables that each sets.

use super::environment::Environment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Torchrun,
    Commctl,
    /// torchrun's variables, set by a script or an operator such as Kubeflow's.
    Variables,
    OpenMpi,
    /// MPICH's `mpiexec`, and those of Intel MPI and MVAPICH.
    Hydra,
    Srun,
    None,
}

/// The names of a launcher, and of the variables that place a rank.
pub(super) struct Names {
    pub launcher: &'static str,
    pub rank: &'static str,
    pub size: &'static str,
    pub local_rank: &'static str,
    pub local_size: &'static str,
    /// Together these tell the job from every other on its machine.
    pub job: &'static [&'static str],
}

/// SLURM numbers its batch, interactive and other special steps from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

impl Kind {
    /// The launchers whose variables are present, in their usual order from the inside out.
    pub(super) fn present(env: &Environment) -> Vec<Self> {
        // `commctl run` removes an outer torchrun's variables, so any that are here are newer.
        let torch = if env.has("TORCHELASTIC_RUN_ID") {
            Self::Torchrun
        } else if env.has("COMM_JOB_ID") {
            Self::Commctl
        } else {
            Self::Variables
        };
        // A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is not a step.
        let step = env.get("SLURM_STEP_ID").and_then(|id| id.parse::<u32>().ok());
        let srun = step.is_some_and(|id| id < FIRST_SPECIAL_STEP) && env.has("SLURM_PROCID");
        // `srun --mpi=pmi2` sets PMI_RANK as well, but none of Hydra's own variables.
        let hydra = env.has("PMI_RANK") && (!srun || env.has("MPI_LOCALRANKID"));
        let open_mpi = env.has("OMPI_COMM_WORLD_RANK");
        // Batch scripts written for torch export WORLD_SIZE, and leave the rank to their launcher.
        let lacks_rank = env.has("WORLD_SIZE") && !(open_mpi || hydra || srun);
        [
            (torch, env.has("RANK") || lacks_rank),
            (Self::OpenMpi, open_mpi),
            (Self::Hydra, hydra),
            (Self::Srun, srun),
        ]
        .into_iter()
        .filter_map(|(kind, present)| present.then_some(kind))
        .collect()
    }

    pub(super) fn names(self) -> Names {
        let torch = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
        let (launcher, [rank, size, local_rank, local_size], job): (_, _, &[_]) = match self {
            Self::Torchrun => ("torchrun", torch, &["TORCHELASTIC_RUN_ID"]),
            Self::Commctl => ("commctl run", torch, &[]),
            Self::Variables => ("RANK and WORLD_SIZE", torch, &[]),
            Self::OpenMpi => (
                "Open MPI's mpirun",
                [
                    "OMPI_COMM_WORLD_RANK",
                    "OMPI_COMM_WORLD_SIZE",
                    "OMPI_COMM_WORLD_LOCAL_RANK",
                    "OMPI_COMM_WORLD_LOCAL_SIZE",
                ],
                &["PMIX_NAMESPACE"],
            ),
            Self::Hydra => (
                "MPICH's mpiexec",
                ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
                &[],
            ),
            Self::Srun => (
                "srun",
                [
                    "SLURM_PROCID",
                    "SLURM_STEP_NUM_TASKS",
                    "SLURM_LOCALID",
                    "SLURM_STEP_TASKS_PER_NODE",
                ],
                &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            ),
            Self::None => ("none", torch, &[]),
        };
        Names { launcher, rank, size, local_rank, local_size, job }
    }

    pub fn name(self) -> &'static str {
        self.names().launcher
    }
}
