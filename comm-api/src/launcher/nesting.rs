//! Which launcher counts, when a process has the variables of several.

use comm_core::{Error, Result};

use super::{Ancestor, Environment, Kind};

pub(super) struct Nesting<'a> {
    pub env: &'a Environment,
    pub ancestors: &'a [Ancestor],
    /// In their usual order from the inside out.
    pub present: Vec<Kind>,
}

impl<'a> Nesting<'a> {
    pub fn new(env: &'a Environment, ancestors: &'a [Ancestor]) -> Self {
        Self { env, ancestors, present: Kind::present(env) }
    }

    /// Of launchers at the same depth, the first is taken.
    pub fn innermost(&self) -> Option<Kind> {
        self.distinct().min_by_key(|&kind| self.depth(kind))
    }

    /// The process that set the variables of `kind`, if `/proc` shows it.
    pub fn starter(&self, kind: Kind) -> Option<&'a Ancestor> {
        self.ancestors.get(self.depth(kind))
    }

    /// The launcher whose rank a wrapper script has copied into `RANK`.
    pub fn copied(&self, rank: usize, size: usize) -> Option<Kind> {
        let is_copied = |outer: &Kind| {
            let names = outer.names();
            let has_size = !outer.gives_size() || self.env.number(names.size) == Some(size);
            !outer.sets_rank() && self.env.number(names.rank) == Some(rank) && has_size
        };
        // One that is known to serve MPI comes first.
        let preference = |outer: &Kind| (outer.is_minor(), outer.mpi_protocol(self.env).is_none());
        self.present.iter().copied().filter(is_copied).min_by_key(preference)
    }

    /// Checks a world of one from `kind` inside a job that may be larger. It gives a warning if the
    /// process tree shows that `kind` was started within that job, and otherwise an error.
    pub fn check_world_of_one(&self, kind: Kind) -> Result<Option<String>> {
        let others = self.distinct().filter(|&other| other != kind);
        let larger = others.filter(|other| other.has_several(self.env) != Some(false));
        let Some(other) = larger.min_by_key(|&other| self.depth(other)) else { return Ok(None) };
        let (inner, outer) = (kind.describe(self.env), other.describe(self.env));
        if other.has_several(self.env).is_some() && self.depth(other) <= self.depth(kind) {
            return Err(Error::launch(format!(
                "{outer} started several ranks, but the variables of {inner} make this a world of \
                 one; unset those to join the ranks, or keep them apart with `commctl run --nnodes 1 -n 1`"
            )));
        }
        Ok(Some(format!("this process is a world of one, from {inner}, inside a job of {outer}")))
    }

    /// The launchers that are present, less one whose variables only repeat another's rank. srun sets
    /// those of PMIx and PALS, and so do wrapper scripts.
    fn distinct(&self) -> impl Iterator<Item = Kind> {
        let env = self.env;
        let repeats = move |minor: Kind, major: Kind| {
            let (its, theirs) = (minor.names(), major.names());
            let is_same = env.get(its.rank) == env.get(theirs.rank)
                && (!minor.gives_size() || env.get(its.size) == env.get(theirs.size));
            let is_set_with_it = major == Kind::Srun && self.depth(major) <= self.depth(minor);
            !major.is_minor() && is_same && (major.has_several(env) == Some(true) || is_set_with_it)
        };
        // prterun and Hydra start their daemons with srun, whose rank may equal theirs by chance.
        let starts_own_ranks = env.has("PRTE_LAUNCHED") || env.has("MPI_LOCALRANKID");
        self.present.iter().copied().filter(move |&kind| {
            !kind.is_minor()
                || starts_own_ranks
                || !self.present.iter().any(|&major| repeats(kind, major))
        })
    }

    /// How many processes, such as wrapper scripts, stand between the launcher `kind` and this one:
    /// the ancestors that share this rank's variables from it.
    pub fn depth(&self, kind: Kind) -> usize {
        let shares = |ancestor: &&Ancestor| {
            kind.names()
                .identifying()
                .all(|name| ancestor.environment.get(name) == self.env.get(name))
        };
        self.ancestors.iter().take_while(shares).count()
    }
}
