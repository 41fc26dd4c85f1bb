//! The one list of what happens when the process exits.
//!
//! Hooks run newest first, which is the reverse of start-up: a rank finishes its calls and tells its
//! peers, and then each backend ends its library. They run no code of the user's, whose thread-locals
//! are gone by then, and one that panics does not stop the rest.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::sys::{ExitHandler, exit_at_once, flush_streams, on_exit};
use super::{Owner, spawn};
use crate::base::lock;

/// How long a hook may hold up an exit with a failure. A launcher ends the job only once it sees that exit.
const FAILED_EXIT_LIMIT: Duration = Duration::from_secs(15);

struct Hook {
    owner: Owner,
    /// The library whose finalization runs it too.
    library: Option<&'static str>,
    run: Box<dyn FnOnce(i32) + Send>,
}

/// One for each handler that the C library has. One that has run early leaves a gap.
static HOOKS: Mutex<Vec<Option<Hook>>> = Mutex::new(Vec::new());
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
    lock(&HOOKS).push(Some(Hook { owner, library, run: Box::new(hook) }));
    HOOKED.store(owner.generation, SeqCst);
    if !on_exit::<Hook>() {
        super::warn("cannot add an exit hook, so peers will take this rank's exit for a crash");
    }
}

/// Runs the hooks that need `library`, as for an exit with `status`.
pub fn finalize(library: &'static str, status: i32) {
    let is_due = |hook: &mut Hook| hook.library == Some(library);
    while let Some(hook) =
        take(|hooks| hooks.iter_mut().rev().find_map(|hook| hook.take_if(is_due)))
    {
        hook.call(status);
    }
}

/// For a hook: runs the remaining hooks as for an exit with `status`, and ends the process with that. The
/// remaining handlers of the program and of other libraries do not run.
pub fn cut_exit_short(status: i32) -> ! {
    flush_streams();
    while !lock(&HOOKS).is_empty() {
        Hook::run(status);
    }
    exit_at_once(status)
}

/// Whether the exit hooks have begun.
pub fn is_exiting() -> bool {
    EXITING.load(SeqCst) == Owner::current().generation
}

/// Each handler runs one hook, so the program's own handlers keep their places between them.
impl ExitHandler for Hook {
    fn run(status: i32) {
        EXITING.store(Owner::current().generation, SeqCst);
        let Some(hook) = take(|hooks| hooks.pop().flatten()) else { return };
        let (_running, finished) = channel::<()>();
        // The failure may be inside a library that the hook needs, with its locks held.
        if status != 0 {
            _ = spawn("exit-timer", move || {
                if finished.recv_timeout(FAILED_EXIT_LIMIT) == Err(RecvTimeoutError::Timeout) {
                    exit_at_once(status);
                }
            });
        }
        hook.call(status);
    }
}

impl Hook {
    fn call(self, status: i32) {
        match self.owner.is_current() {
            true => _ = catch_unwind(AssertUnwindSafe(|| (self.run)(status))),
            false => std::mem::forget(self),
        }
    }
}

fn take(choose: impl FnOnce(&mut Vec<Option<Hook>>) -> Option<Hook>) -> Option<Hook> {
    (HOOKED.load(SeqCst) == Owner::current().generation).then(|| choose(&mut lock(&HOOKS)))?
}
