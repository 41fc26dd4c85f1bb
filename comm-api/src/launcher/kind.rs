//! The launchers that we know, and the variables that each sets.

use super::environment::Environment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Torchrun,
    Commctl,
    /// torchrun's variables, set by a script or by an operator.
    Variables,
    OpenMpi,
    /// MPICH's `mpiexec`, and those of Intel MPI and MVAPICH.
    Hydra,
    Srun,
    /// The `PET_*` variables, which Kubeflow sets in each pod for a torchrun there to read.
    Kubeflow,
    /// A less common MPI launcher: a row of [`MINOR`].
    Minor(&'static Names),
    None,
}

/// How a launcher tells an MPI library about its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MpiProtocol {
    Pmi,
    Pmix,
    /// The protocol of the MPI that comes with the launcher, whatever that is.
    Native,
}

/// A launcher's name, and the names of the variables in which it gives a rank its place. A name is
/// empty if the launcher has no such variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Names {
    pub launcher: &'static str,
    pub rank: &'static str,
    pub size: &'static str,
    pub local_rank: &'static str,
    pub local_size: &'static str,
    /// The variables that together tell the job from every other on its machine.
    pub job: &'static [&'static str],
}

const fn names(
    launcher: &'static str,
    [rank, size, local_rank, local_size]: [&'static str; 4],
    job: &'static [&'static str],
) -> Names {
    Names { launcher, rank, size, local_rank, local_size, job }
}

/// The less common MPI launchers. They need no code of their own, only the names of their
/// variables. If a row has no size variable, MPI is asked for the size.
///
/// The first row whose rank variable is set is used. The last two rows must stay last, because they
/// match generic protocols whose variables the other launchers may set too.
static MINOR: [Names; 7] = [
    names("PALS's mpiexec", ["PALS_RANKID", "", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"], &[]),
    names("aprun", ["ALPS_APP_PE", "", "", ""], &[]),
    names(
        "mpirun_rsh",
        [
            "MV2_COMM_WORLD_RANK",
            "MV2_COMM_WORLD_SIZE",
            "MV2_COMM_WORLD_LOCAL_RANK",
            "MV2_COMM_WORLD_LOCAL_SIZE",
        ],
        &["MPIRUN_ID"],
    ),
    names(
        "jsrun",
        ["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", ""],
        &["PMIX_NAMESPACE"],
    ),
    names("Flux", ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""], &["FLUX_JOB_ID"]),
    names(
        "a launcher that sets PMI_PORT",
        ["PMI_ID", "", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        &["PMI_PORT"],
    ),
    names("prterun or another PMIx launcher", ["PMIX_RANK", "", "", ""], &["PMIX_NAMESPACE"]),
];

/// SLURM numbers its batch, interactive and other special steps from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

impl Names {
    /// The variables that tell this rank of this job from all others.
    pub(super) fn identifying(self) -> impl Iterator<Item = &'static str> {
        [self.rank, self.size].into_iter().chain(self.job.iter().copied())
    }
}

impl Kind {
    /// The launchers whose variables are present, in their usual order from the innermost to the
    /// outermost.
    pub(super) fn present(env: &Environment) -> Vec<Self> {
        let launchers = Self::that_give_a_rank(env);
        if !launchers.is_empty() {
            return launchers;
        }

        // No launcher gives a rank. A size variable with no rank is then a mistake, so the size's
        // launcher counts as present, and the missing rank is reported later. This check is skipped
        // when some launcher does give a rank, because batch scripts that were written for torch
        // often export a harmless WORLD_SIZE.
        let has_only_a_size = |kind: &Self| {
            env.has(kind.names().size)
                && (kind.is_torch_style() || kind.has_several(env) == Some(true))
        };
        let candidates = [Self::source_of_torch_variables(env), Self::OpenMpi, Self::Hydra];
        candidates.into_iter().filter(has_only_a_size).collect()
    }

    /// The launcher that has set `RANK` and `WORLD_SIZE`, assuming that they are set.
    fn source_of_torch_variables(env: &Environment) -> Self {
        // `commctl run` removes an outer torchrun's variables. So if torchrun's variables are
        // present, torchrun is the inner launcher of the two.
        if env.has("TORCHELASTIC_RUN_ID") {
            Self::Torchrun
        } else if env.has("COMM_JOB_ID") {
            Self::Commctl
        } else {
            Self::Variables
        }
    }

    /// The launchers whose variables make this process one of their ranks, innermost first.
    fn that_give_a_rank(env: &Environment) -> Vec<Self> {
        // A batch script has SLURM_PROCID and SLURM_NTASKS too, but it is not a step.
        let step = env.get("SLURM_STEP_ID").and_then(|id| id.parse::<u32>().ok());
        let has_srun = step.is_some_and(|id| id < FIRST_SPECIAL_STEP) && env.has("SLURM_PROCID");
        // `srun --mpi=pmi2` sets PMI_RANK as well, but none of Hydra's own variables.
        let has_hydra = env.has("PMI_RANK") && (!has_srun || env.has("MPI_LOCALRANKID"));
        let has_open_mpi = env.has("OMPI_COMM_WORLD_RANK");
        // An Open MPI that starts with no launcher sets PMIx's variables for itself.
        let is_singleton = env.get("OMPI_MCA_ess") == Some("singleton");

        let mut present = Vec::new();
        if env.has("RANK") {
            present.push(Self::source_of_torch_variables(env));
        }
        if has_open_mpi {
            present.push(Self::OpenMpi);
        }
        if has_hydra {
            present.push(Self::Hydra);
        }
        // Open MPI and Hydra set generic PMIx or PMI variables too, which rows of `MINOR` match.
        if !has_open_mpi
            && !has_hydra
            && !is_singleton
            && let Some(names) = MINOR.iter().find(|names| env.has(names.rank))
        {
            present.push(Self::Minor(names));
        }
        if has_srun {
            present.push(Self::Srun);
        }
        // Kubeflow counts only if the job may have several pods. `1` and the range `1:1` mean one.
        if env.get("PET_NNODES").is_some_and(|pods| !matches!(pods, "1" | "1:1")) {
            present.push(Self::Kubeflow);
        }
        present
    }

    pub(super) fn names(self) -> Names {
        let torch = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
        match self {
            Self::Torchrun => names("torchrun", torch, &["TORCHELASTIC_RUN_ID"]),
            Self::Commctl => names("commctl run", torch, &[]),
            Self::Variables => names("RANK and WORLD_SIZE", torch, &[]),
            Self::OpenMpi => names(
                "Open MPI's mpirun",
                [
                    "OMPI_COMM_WORLD_RANK",
                    "OMPI_COMM_WORLD_SIZE",
                    "OMPI_COMM_WORLD_LOCAL_RANK",
                    "OMPI_COMM_WORLD_LOCAL_SIZE",
                ],
                &["PMIX_NAMESPACE"],
            ),
            Self::Hydra => names(
                "MPICH's mpiexec",
                ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
                &[],
            ),
            Self::Srun => names(
                "srun",
                [
                    "SLURM_PROCID",
                    "SLURM_STEP_NUM_TASKS",
                    "SLURM_LOCALID",
                    "SLURM_STEP_TASKS_PER_NODE",
                ],
                &["SLURM_JOB_ID", "SLURM_STEP_ID"],
            ),
            Self::Kubeflow => names("Kubeflow", ["PET_NODE_RANK", "PET_NNODES", "", ""], &[]),
            Self::Minor(names) => *names,
            Self::None => names("none", torch, &[]),
        }
    }

    pub fn name(self) -> &'static str {
        self.names().launcher
    }

    /// The launcher's name, with the rank and size that it gives, for an error's text.
    pub(super) fn describe(self, env: &Environment) -> String {
        let Names { launcher, rank, size, .. } = self.names();
        format!("{launcher} ({})", env.show([rank, size]))
    }

    /// Returns true for the launchers that follow torch's conventions, such as `RANK` and
    /// `WORLD_SIZE`. They tell MPI nothing about the job.
    pub fn is_torch_style(self) -> bool {
        matches!(self, Self::Torchrun | Self::Commctl | Self::Variables | Self::Kubeflow)
    }

    pub(super) fn is_minor(self) -> bool {
        matches!(self, Self::Minor(_))
    }

    pub(super) fn gives_size(self) -> bool {
        !self.names().size.is_empty()
    }

    /// Returns whether this launcher started more than one rank, or `None` if its variables do not
    /// tell.
    pub(super) fn has_several(self, env: &Environment) -> Option<bool> {
        let Names { rank, size, local_size, .. } = self.names();
        if let Some(size) = env.number(size) {
            return Some(size > 1);
        }
        // With no size, a rank above 0 or a local size above 1 still proves that there are others.
        let shows_others = env.number(rank).is_some_and(|rank| rank > 0)
            || env.number(local_size).is_some_and(|local_size| local_size > 1);
        if shows_others { Some(true) } else { None }
    }

    /// How this launcher tells MPI about the job, or `None` if it does not.
    pub(super) fn mpi_protocol(self, env: &Environment) -> Option<MpiProtocol> {
        match self {
            Self::OpenMpi => Some(MpiProtocol::Pmix),
            Self::Hydra => Some(MpiProtocol::Pmi),
            Self::Srun if env.has("PMIX_RANK") => Some(MpiProtocol::Pmix),
            // Cray's srun sets PMI_RANK too, but for a PMI of its own that does not use PMI_FD.
            Self::Srun if env.has("PMI_RANK") && env.has("PMI_FD") => Some(MpiProtocol::Pmi),
            Self::Minor(_) => Some(MpiProtocol::Native),
            _ => None,
        }
    }
}
