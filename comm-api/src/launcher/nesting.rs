//! Which launcher counts, when a process has the variables of several.

use comm_core::{Error, Result};

use super::ancestry::Ancestor;
use super::environment::Environment;
use super::kind::Kind;

/// The launchers that this process runs under. There may be several, as when srun starts torchrun.
pub(super) struct Nesting<'a> {
    pub env: &'a Environment,
    pub ancestors: &'a [Ancestor],
    /// The launchers whose variables are present, in their usual order from the innermost to the
    /// outermost.
    pub present: Vec<Kind>,
}

impl<'a> Nesting<'a> {
    pub fn new(env: &'a Environment, ancestors: &'a [Ancestor]) -> Self {
        Self { env, ancestors, present: Kind::present(env) }
    }

    /// The launcher that is nearest to this process in the process tree. In a tie, the first of
    /// `present` wins.
    pub fn innermost(&self) -> Option<Kind> {
        self.distinct().min_by_key(|&kind| self.depth(kind))
    }

    /// The process that set the variables of `kind`, if `/proc` shows it.
    pub fn starter(&self, kind: Kind) -> Option<&'a Ancestor> {
        self.ancestors.get(self.depth(kind))
    }

    /// Finds the launcher whose rank a wrapper script has copied into `RANK`. That is assumed of a
    /// launcher whose own variables give the same `rank` and `size`.
    pub fn source_of_copied_rank(&self, rank: usize, size: usize) -> Option<Kind> {
        let is_copied = |outer: &Kind| {
            let names = outer.names();
            let rank_matches = self.env.number(names.rank) == Some(rank);
            let size_matches = !outer.gives_size() || self.env.number(names.size) == Some(size);
            !outer.is_torch_style() && rank_matches && size_matches
        };
        // If several match, prefer a well-known launcher, and then one that has set up MPI. The
        // least key wins, and `false` is less than `true`.
        let preference = |outer: &Kind| (outer.is_minor(), outer.mpi_protocol(self.env).is_none());
        self.present.iter().copied().filter(is_copied).min_by_key(preference)
    }

    /// Call this when the launcher `kind` gives a world of one. It checks for another launcher that
    /// may have started several ranks:
    ///
    /// - If there is none, returns `None`.
    /// - If that launcher certainly started several ranks, and the process tree does not show
    ///   `kind` running inside its job, fails. The variables of `kind` are then probably stale.
    /// - Otherwise, returns a warning.
    pub fn check_world_of_one(&self, kind: Kind) -> Result<Option<String>> {
        let others = self.distinct().filter(|&other| other != kind);
        let maybe_larger = others.filter(|other| other.has_several(self.env) != Some(false));
        let Some(other) = maybe_larger.min_by_key(|&other| self.depth(other)) else {
            return Ok(None);
        };
        let inner = kind.describe(self.env);
        let outer = other.describe(self.env);
        let is_surely_larger = other.has_several(self.env) == Some(true);
        let was_started_within = self.depth(kind) < self.depth(other);
        if is_surely_larger && !was_started_within {
            return Err(Error::launch(format!(
                "{outer} started several ranks, but the variables of {inner} make this a world of \
                 one; unset those to join the ranks, or keep them apart with `commctl run --nnodes 1 -n 1`"
            )));
        }
        Ok(Some(format!("this process is a world of one, from {inner}, inside a job of {outer}")))
    }

    /// The launchers that are present, except for false matches of a less common launcher
    /// (`Kind::Minor`). For example, srun also sets the rank variables of PMIx and PALS, although
    /// neither of those has started the process.
    fn distinct(&self) -> impl Iterator<Item = Kind> {
        // These variables show that prterun or Hydra really has started this process. Both may
        // start their daemons with srun, so a rank that equals srun's is then only a coincidence.
        let minor_starts_own_ranks =
            self.env.has("PRTE_LAUNCHED") || self.env.has("MPI_LOCALRANKID");
        let is_repeat = move |kind: Kind| {
            kind.is_minor()
                && !minor_starts_own_ranks
                && self.present.iter().any(|&major| self.repeats(kind, major))
        };
        self.present.iter().copied().filter(move |&kind| !is_repeat(kind))
    }

    /// Returns true if the variables of the less common launcher `minor` only repeat the rank and
    /// size that the well-known launcher `major` gives.
    fn repeats(&self, minor: Kind, major: Kind) -> bool {
        let env = self.env;
        let has_same_rank = env.get(minor.names().rank) == env.get(major.names().rank);
        let has_same_size =
            !minor.gives_size() || env.get(minor.names().size) == env.get(major.names().size);
        if major.is_minor() || !has_same_rank || !has_same_size {
            return false;
        }
        // In a job of one rank, equal values prove little, since `minor` may have started a larger
        // job inside it. The exception is srun, if no process below srun has set the variables of
        // `minor`.
        let is_set_by_srun = major == Kind::Srun && self.depth(major) <= self.depth(minor);
        major.has_several(env) == Some(true) || is_set_by_srun
    }

    /// Counts the processes, such as wrapper scripts, that stand between the launcher `kind` and
    /// this process. An ancestor counts if it has the same values as this process for that
    /// launcher's variables.
    pub fn depth(&self, kind: Kind) -> usize {
        let shares = |ancestor: &&Ancestor| {
            kind.names()
                .identifying()
                .all(|name| ancestor.environment.get(name) == self.env.get(name))
        };
        self.ancestors.iter().take_while(shares).count()
    }
}
