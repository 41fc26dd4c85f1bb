//! The one list of what happens when the process exits.
//!
//! Hooks run newest first, which is the reverse of start-up: a rank finishes its calls and tells
//! its peers, and then each backend ends its library. Hooks run none of the user's code, because
//! the user's thread-locals are gone by then. A hook that panics does not stop the other hooks.
//! After the last hook, a failure that the program has not seen turns a status of 0 into 1.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::exiting::note_exit;
use super::os::{ExitHandler, exit_at_once, flush_streams, on_exit};
use super::{Owner, panics, spawn, warn};
use crate::base::{lock, nonce};

/// How long each hook may run when the process is exiting with a failure. There is a limit because
/// a launcher ends the rest of the job only once this process has exited.
const FAILED_EXIT_LIMIT: Duration = Duration::from_secs(15);

struct Hook {
    owner: Owner,
    /// The name of a library that the hook needs, such as MPI. If the program finalizes that
    /// library before it exits, the hook runs then instead.
    library: Option<&'static str>,
    /// The id of the [`ExitHook`] that can remove this hook, or `None` if the hook is permanent.
    id: Option<u64>,
    run: Box<dyn FnOnce(i32) + Send>,
}

/// The hooks, oldest first. There is one entry for each exit handler registered with the C library.
/// A hook that has run early or been removed leaves `None`, a gap.
static HOOKS: Mutex<Vec<Option<Hook>>> = Mutex::new(Vec::new());
/// Identifies the last process that added a hook, by its [generation](Owner).
///
/// A forked child has a different generation, and so knows that `HOOKS` is its parent's list. The
/// child must not lock that list, because one of the parent's other threads may have held the lock
/// at the time of the fork.
static HOOKED: AtomicU64 = AtomicU64::new(0);

/// Gives the reason, if there is one, why the process must not exit with 0.
static LAST_CHECK: OnceLock<fn() -> Option<String>> = OnceLock::new();

/// Makes an exit with status 0 run `check` after the hooks. If `check` returns a reason, the
/// process prints it and ends with status 1. The rank has left its job in good order by then, so
/// its peers are not affected. Only the first `check` is kept.
pub(crate) fn check_before_success(check: fn() -> Option<String>) {
    _ = LAST_CHECK.set(check);
}

/// Runs `hook` with the exit status when this process exits, before the exit handlers of the
/// libraries that have been started so far. A forked child does not run it.
pub fn at_exit(hook: impl FnOnce(i32) + Send + 'static) {
    at_exit_or_finalize(None, hook);
}

/// As [`at_exit`], for a hook that needs `library`. If the program finalizes that library before it
/// exits, [`finalize`] runs the hook then.
pub fn at_exit_or_finalize(library: Option<&'static str>, hook: impl FnOnce(i32) + Send + 'static) {
    add(Hook { owner: Owner::current(), library, id: None, run: Box::new(hook) });
}

/// A hook that is removed when this is dropped.
#[must_use]
pub struct ExitHook(u64);

impl ExitHook {
    /// Adds a hook as [`at_exit_or_finalize`] does.
    pub fn new(library: Option<&'static str>, hook: impl FnOnce(i32) + Send + 'static) -> Self {
        let id = nonce();
        add(Hook { owner: Owner::current(), library, id: Some(id), run: Box::new(hook) });
        Self(id)
    }
}

impl Drop for ExitHook {
    fn drop(&mut self) {
        let id = self.0;
        // Take this hook out of the list, and drop it after the list has been unlocked.
        let removed = take_hook(|hooks| {
            for place in hooks {
                if let Some(hook) = place
                    && hook.id == Some(id)
                    && hook.owner.is_current()
                {
                    return place.take();
                }
            }
            None
        });
        drop(removed);
    }
}

/// Adds `hook` as the newest.
fn add(hook: Hook) {
    let mut hooks = lock(&HOOKS);
    // Each entry of the list has an exit handler in the C library, which cannot be unregistered. A
    // program that keeps joining and leaving jobs would pile up such handlers. So a removable hook
    // takes over the handler of an empty entry (a gap), if it can.
    let gap = if hook.id.is_some() { reusable_gap(&hooks) } else { None };
    if let Some(index) = gap {
        hooks.remove(index);
    }
    HOOKED.store(hook.owner.generation, SeqCst);
    hooks.push(Some(hook));
    drop(hooks);
    if gap.is_none() {
        let is_registered = on_exit::<Hook>();
        if !is_registered {
            warn("cannot add an exit hook, so peers will take this rank's exit for a crash");
        }
    }
}

/// Returns the index of the newest gap, or `None` if a permanent hook was added after that gap.
///
/// A permanent hook marks the start of a library. A hook added later must run before that library's
/// own exit handlers, so it cannot reuse a handler that was registered before the library started.
fn reusable_gap(hooks: &[Option<Hook>]) -> Option<usize> {
    for (index, hook) in hooks.iter().enumerate().rev() {
        match hook {
            None => return Some(index),
            Some(hook) if hook.id.is_none() => return None,
            Some(_) => {}
        }
    }
    None
}

/// Runs the hooks that need `library`, as for an exit with `status`.
pub fn finalize(library: &'static str, status: i32) {
    while let Some(hook) = take_newest_that_needs(library) {
        hook.call(status);
    }
}

/// Takes the newest hook that needs `library` out of the list, and leaves a gap in its place.
fn take_newest_that_needs(library: &'static str) -> Option<Hook> {
    take_hook(|hooks| {
        for place in hooks.iter_mut().rev() {
            if let Some(hook) = place
                && hook.library == Some(library)
            {
                return place.take();
            }
        }
        None
    })
}

/// Changes the status of an exit that is under way. It runs the remaining hooks with `status`, and
/// then ends the process. The remaining exit handlers of the program and of other libraries do not
/// run.
pub fn cut_exit_short(status: i32) -> ! {
    flush_streams();
    while !lock(&HOOKS).is_empty() {
        Hook::run(status);
    }
    exit_at_once(status)
}

/// Each of the C library's handlers runs one hook. So exit handlers that the program registered
/// between two hooks keep their place in the order.
impl ExitHandler for Hook {
    fn run(status: i32) {
        note_exit();
        // Each handler accounts for exactly one entry. So this handler removes the newest entry
        // even if that entry is a gap, in which case no hook runs.
        if let Some(hook) = take_hook(|hooks| hooks.pop().flatten()) {
            hook.call_at_exit(status);
        }
        // After the last hook, a failure that the program has not seen overrides a status of 0.
        let was_last = has_added_hooks() && lock(&HOOKS).is_empty();
        if status == 0
            && was_last
            && let Some(last_check) = LAST_CHECK.get()
            && let Some(reason) = last_check()
        {
            warn(&format!("exiting with status 1, as {reason}"));
            cut_exit_short(1);
        }
    }
}

impl Hook {
    /// Runs the hook. If `status` is a failure and the hook runs for longer than
    /// [`FAILED_EXIT_LIMIT`], a timer thread ends the process. The hook could otherwise hang,
    /// because the failure may have happened inside a library that the hook needs, with that
    /// library's locks held.
    fn call_at_exit(self, status: i32) {
        // Dropping `_running` at the end of this function stops the timer.
        let (_running, finished) = channel::<()>();
        if status != 0 {
            // If the thread cannot be started, the hook runs with no time limit.
            _ = spawn("exit-timer", move || {
                if finished.recv_timeout(FAILED_EXIT_LIMIT) == Err(RecvTimeoutError::Timeout) {
                    exit_at_once(status);
                }
            });
        }
        self.call(status);
    }

    /// Runs the hook, unless this process is a forked child of the one that added it.
    fn call(self, status: i32) {
        if self.owner.is_current() {
            // A hook that panics must not stop the others.
            _ = panics(|| (self.run)(status));
        } else {
            // A forked child must neither run its parent's hook nor drop the values that the hook
            // holds.
            std::mem::forget(self);
        }
    }
}

/// Whether this process has ever added a hook. Hooks that a forked child inherits do not count.
fn has_added_hooks() -> bool {
    HOOKED.load(SeqCst) == Owner::current().generation
}

/// Locks the list and lets `choose` take a hook out. If this process has never added a hook,
/// returns `None` without locking (see `HOOKED`).
fn take_hook(choose: impl FnOnce(&mut Vec<Option<Hook>>) -> Option<Hook>) -> Option<Hook> {
    if !has_added_hooks() {
        return None;
    }
    choose(&mut lock(&HOOKS))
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
