//! The launchers that we know, and the variables by which each speaks.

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

/// The names of the variables that place a rank.
pub(super) struct Names {
    pub rank: &'static str,
    pub size: &'static str,
    pub local_rank: &'static str,
    pub local_size: &'static str,
    /// Together these tell the job from every other on its machine.
    pub job: &'static [&'static str],
}

const fn torch(job: &'static [&'static str]) -> Names {
    Names {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_size: "LOCAL_WORLD_SIZE",
        job,
    }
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
        match self {
            Self::Torchrun => torch(&["TORCHELASTIC_RUN_ID"]),
            Self::Commctl | Self::Variables | Self::None => torch(&[]),
            Self::OpenMpi => Names {
                rank: "OMPI_COMM_WORLD_RANK",
                size: "OMPI_COMM_WORLD_SIZE",
                local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
                local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
                job: &["PMIX_NAMESPACE"],
            },
            Self::Hydra => Names {
                rank: "PMI_RANK",
                size: "PMI_SIZE",
                local_rank: "MPI_LOCALRANKID",
                local_size: "MPI_LOCALNRANKS",
                job: &[],
            },
            Self::Srun => Names {
                rank: "SLURM_PROCID",
                size: "SLURM_STEP_NUM_TASKS",
                local_rank: "SLURM_LOCALID",
                local_size: "SLURM_STEP_TASKS_PER_NODE",
                job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            },
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Torchrun => "torchrun",
            Self::Commctl => "commctl run",
            Self::Variables => "RANK and WORLD_SIZE",
            Self::OpenMpi => "Open MPI's mpirun",
            Self::Hydra => "MPICH's mpiexec",
            Self::Srun => "srun",
            Self::None => "none",
        }
    }
}
