//! The one list of what happens when the process exits.
//!
//! Hooks run newest first, which is the reverse of start-up: a rank finishes its calls and tells its
//! peers, and then each backend ends its library. They run no code of the user's, whose thread-locals
//! are gone by then, and one that panics does not stop the rest. After the last one, a failure that the
//! program has not seen turns a status of 0 into 1.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::sys::{ExitHandler, exit_at_once, flush_streams, on_exit};
use super::{Owner, panics, spawn, warn};
use crate::base::{lock, nonce};

/// How long a hook may hold up an exit with a failure. A launcher ends the job only once it sees that exit.
const FAILED_EXIT_LIMIT: Duration = Duration::from_secs(15);

struct Hook {
    owner: Owner,
    /// The library whose finalization runs it too.
    library: Option<&'static str>,
    /// That of the [`ExitHook`] which can remove it.
    id: Option<u64>,
    run: Box<dyn FnOnce(i32) + Send>,
}

/// One for each handler that the C library has. One that has run early, or been removed, leaves a gap.
static HOOKS: Mutex<Vec<Option<Hook>>> = Mutex::new(Vec::new());
/// The generations of the last process to add a hook, and of one that is exiting. They spare a forked
/// child the lock, which another of the parent's threads may have held.
static HOOKED: AtomicU64 = AtomicU64::new(0);
static EXITING: AtomicU64 = AtomicU64::new(0);

/// Gives the reason, if there is one, why the process must not exit with 0.
static LAST_CHECK: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// Has an exit with status 0 run `check` after the hooks, and end with status 1 if that gives a reason. The ranks
/// have left their jobs in good order by then, so their peers lose nothing. Only the first `check` is kept.
pub(crate) fn check_before_success(check: fn() -> Option<String>) {
    _ = LAST_CHECK.set(check);
}

/// Runs `hook` with the exit status when this process exits, before the exit handlers of the libraries
/// that have been started so far. A forked child does not run it.
pub fn at_exit(hook: impl FnOnce(i32) + Send + 'static) {
    at_exit_or_finalize(None, hook);
}

/// As [`at_exit`], for something that needs a `library` which the program may [`finalize`] earlier.
pub fn at_exit_or_finalize(library: Option<&'static str>, hook: impl FnOnce(i32) + Send + 'static) {
    add(Hook { owner: Owner::current(), library, id: None, run: Box::new(hook) });
}

/// A hook that is removed when this is dropped.
#[must_use]
pub struct ExitHook(u64);

impl ExitHook {
    /// As [`at_exit_or_finalize`].
    pub fn new(library: Option<&'static str>, hook: impl FnOnce(i32) + Send + 'static) -> Self {
        let id = nonce();
        add(Hook { owner: Owner::current(), library, id: Some(id), run: Box::new(hook) });
        Self(id)
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        let is_ours = |hook: &mut Hook| hook.id == Some(self.0) && hook.owner.is_current();
        take(|hooks| hooks.iter_mut().find_map(|hook| hook.take_if(is_ours)));
    }
}

/// The C library never gives a handler back, so a removable hook fills a gap if it can. The gap must be
/// newer than every permanent hook, each of which marks the start of a library that this one may need.
fn add(hook: Hook) {
    let (mut hooks, generation) = (lock(&HOOKS), hook.owner.generation);
    let is_removable = |known: &&Option<Hook>| known.as_ref().is_none_or(|it| it.id.is_some());
    let mut newest = hooks.iter().rev().take_while(is_removable);
    let gap = newest.position(Option::is_none).filter(|_| hook.id.is_some());
    if let Some(from_end) = gap {
        let index = hooks.len() - 1 - from_end;
        hooks.remove(index);
    }
    hooks.push(Some(hook));
    HOOKED.store(generation, SeqCst);
    drop(hooks);
    if gap.is_none() && !on_exit::<Hook>() {
        warn("cannot add an exit hook, so peers will take this rank's exit for a crash");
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
        if let Some(hook) = take(|hooks| hooks.pop().flatten()) {
            hook.call_at_exit(status);
        }
        let was_last =
            HOOKED.load(SeqCst) == Owner::current().generation && lock(&HOOKS).is_empty();
        if status == 0
            && was_last
            && let Some(reason) = LAST_CHECK.get().and_then(|check| check())
        {
            warn(&format!("exiting with status 1, as {reason}"));
            cut_exit_short(1);
        }
    }
}

impl Hook {
    fn call_at_exit(self, status: i32) {
        let (_running, finished) = channel::<()>();
        // The failure may be inside a library that the hook needs, with its locks held.
        if status != 0 {
            _ = spawn("exit-timer", move || {
                if finished.recv_timeout(FAILED_EXIT_LIMIT) == Err(RecvTimeoutError::Timeout) {
                    exit_at_once(status);
                }
            });
        }
        self.call(status);
    }

    fn call(self, status: i32) {
        match self.owner.is_current() {
            true => _ = panics(|| (self.run)(status)),
            false => std::mem::forget(self),
        }
    }
}

fn take(choose: impl FnOnce(&mut Vec<Option<Hook>>) -> Option<Hook>) -> Option<Hook> {
    (HOOKED.load(SeqCst) == Owner::current().generation).then(|| choose(&mut lock(&HOOKS)))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removed_hooks_give_their_handlers_back_and_the_order_is_kept() {
        let (sender, ran) = channel();
        let hook = |number| {
            let sender = sender.clone();
            ExitHook::new(Some("test"), move |_| sender.send(number).unwrap())
        };
        // Each is made before the oldest is dropped, as when a world replaces another.
        let mut live = std::collections::VecDeque::from([hook(0), hook(1)]);
        for number in 2..200 {
            live.push_back(hook(number));
            live.pop_front();
        }
        assert_eq!(lock(&HOOKS).len(), 3);
        at_exit(|_| ());
        live.push_back(hook(200));
        assert_eq!(lock(&HOOKS).len(), 5);
        finalize("test", 0);
        assert_eq!(Vec::from_iter(ran.try_iter()), [200, 199, 198]);
    }
}
