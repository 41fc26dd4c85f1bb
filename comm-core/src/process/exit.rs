//! The one list of what happens when the process exits.
//!
//! Hooks run newest first, which is the reverse of start-up: a rank finishes its calls and tells its
//! peers, and then each backend ends its library. They run no code of the user's, whose thread-locals
//! are gone by then, and one that panics does not stop the rest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::Owner;
use super::sys::{ExitHandler, on_exit};
use crate::base::lock;

struct Hook {
    owner: Owner,
    /// The library whose finalization runs it too.
    library: Option<&'static str>,
    run: Box<dyn FnOnce(i32) + Send>,
}

static HOOKS: Mutex<Vec<Hook>> = Mutex::new(Vec::new());
/// The generations of the last process to add a hook, and of one that is exiting. They spare a forked
/// child the lock, which another of the parent's threads may have held.
static HOOKED: AtomicU64 = AtomicU64::new(0);
static EXITING: AtomicU64 = AtomicU64::new(0);

/// Runs `hook` with the exit status when this process exits, before the exit handlers of the libraries
/// that have been started so far. A forked child does not run it.
pub fn at_exit(hook: impl FnOnce(i32) + Send + 'static) {
    at_exit_or_finalize(None, hook);
}

/// As [`at_exit`], for something that needs a `library` which the program may [`finalize`] earlier.
pub fn at_exit_or_finalize(library: Option<&'static str>, hook: impl FnOnce(i32) + Send + 'static) {
    let owner = Owner::current();
    lock(&HOOKS).push(Hook { owner, library, run: Box::new(hook) });
    HOOKED.store(owner.generation, SeqCst);
    // Each time, to come before a library that has registered a handler since.
    if !on_exit::<Hook>() {
        super::warn("cannot add an exit hook, so peers will take this rank's exit for a crash");
    }
}

/// Runs the hooks that need `library`, as for an exit with `status`.
pub fn finalize(library: &'static str, status: i32) {
    run_hooks(status, |hook| hook.library == Some(library));
}

/// Whether the exit hooks have begun.
pub fn is_exiting() -> bool {
    EXITING.load(SeqCst) == Owner::current().generation
}

impl ExitHandler for Hook {
    fn run(status: i32) {
        EXITING.store(Owner::current().generation, SeqCst);
        run_hooks(status, |_| true);
    }
}

fn run_hooks(status: i32, is_due: impl Fn(&Hook) -> bool) {
    let newest = || {
        let mut hooks = lock(&HOOKS);
        let index = hooks.iter().rposition(|hook| hook.owner.is_current() && is_due(hook))?;
        Some(hooks.remove(index))
    };
    if HOOKED.load(SeqCst) == Owner::current().generation {
        while let Some(Hook { run, .. }) = newest() {
            _ = catch_unwind(AssertUnwindSafe(|| run(status)));
        }
    }
}
