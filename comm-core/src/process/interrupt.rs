//! Lets a call that has stalled say what it waits for, when a signal ends the process or asks.
//!
//! The library handles a signal only while some call holds a [`Listener`], and only if the signal has its
//! default action. At any other time the process is as the program made it, unless it is to [`linger_on_signals`].
//!
//! - `SIGINT` and `SIGTERM` are put off until each listener has reported, or has been dropped. The last one
//!   sends the signal again, so the process ends as it would have. A timer kills it if one is stuck.
//! - `SIGURG` only asks. Its default action is to do nothing, so it is harmless to a rank that is not waiting.
//!
//! There is no lock here, so the handler and a forked child are safe. All accesses are `SeqCst`: the handler
//! sets `FATAL` and then reads `LISTENERS`, the last listener does the reverse, and so one sees the other.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use super::Owner;
use super::signal_sys::{die_of, handle_if_default, is_handled_by, kill_after, restore_default};

const SIGNALS: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGURG];

/// How long the reports may put off the end of the process.
const REPORT_LIMIT: Duration = Duration::from_secs(3);

/// How long a rank of an MPI launcher outlives its signal. Open MPI kills it after a second in any case.
const LINGER: Duration = Duration::from_millis(500);

/// The generation of a process in the high half, and its number of listeners in the low half. A forked
/// child has another generation, and so counts none of its parent's.
static LISTENERS: AtomicU64 = AtomicU64::new(0);
/// The signal that is ending the process, or 0.
static FATAL: AtomicI32 = AtomicI32::new(0);
/// How many times `SIGURG` has come.
static QUESTIONS: AtomicU64 = AtomicU64::new(0);
/// The generation of the process that lingers, if one does.
static LINGERING: AtomicU64 = AtomicU64::new(0);

/// For a rank of an MPI launcher, which kills all ranks once one has died. This one then dies a moment after
/// its signal, so that the others can report. That must hold while it is not waiting too, so it keeps the
/// handler of `SIGTERM`. It does not keep that of `SIGINT`, which Python and others install only over the default.
pub fn linger_on_signals() {
    LINGERING.store(Owner::current().generation, SeqCst);
    install(libc::SIGTERM);
}

fn lingers() -> bool {
    LINGERING.load(SeqCst) == Owner::current().generation
}

/// A signal handler may call it.
fn die(signal: c_int) {
    if lingers() {
        std::thread::sleep(LINGER);
    }
    die_of(signal);
}

/// This process's part of a value of `LISTENERS`.
fn count_in(word: u64) -> u64 {
    if word >> 32 == Owner::current().generation { word & u64::from(u32::MAX) } else { 0 }
}

extern "C" fn handler(signal: c_int) {
    // A handler that the program has installed since may call the one that it found. The signal is then
    // the program's.
    if !is_handled_by(signal, handler) {
        return;
    }
    if signal == libc::SIGURG {
        QUESTIONS.fetch_add(1, SeqCst);
        return;
    }
    let is_first = FATAL.compare_exchange(0, signal, SeqCst, SeqCst).is_ok();
    if count_in(LISTENERS.load(SeqCst)) == 0 || (is_first && !kill_after(REPORT_LIMIT)) {
        die(signal);
    }
}

fn install(signal: c_int) {
    // The first process of a container dies of no such signal, so it has nothing to put off.
    if signal == libc::SIGURG || std::process::id() != 1 {
        handle_if_default(signal, handler);
    }
}

fn install_all() {
    for signal in SIGNALS {
        install(signal);
    }
}

/// A signal that a listener has yet to answer.
#[derive(Clone, Copy)]
pub(crate) enum Request {
    Fatal(c_int),
    Question,
}

impl Request {
    /// The `reason` of the trace that answers it.
    pub fn trace_reason(self) -> &'static str {
        match self {
            Self::Fatal(_) => "interrupt",
            Self::Question => "request",
        }
    }

    /// Prints the answer. It does not go through `tracing`, whose subscriber may hold it back for too long.
    pub fn print(self, answer: &str) {
        let cause = match self {
            Self::Fatal(libc::SIGINT) => "interrupted by SIGINT",
            Self::Fatal(_) => "interrupted by SIGTERM",
            Self::Question => "asked by SIGURG",
        };
        _ = std::io::stderr().write_all(format!("comm: {cause}: {answer}\n").as_bytes());
    }
}

/// A stalled call's promise to [`answer`](Self::answer) several times a second.
pub(crate) struct Listener {
    owner: Owner,
    /// The value of `QUESTIONS` that it has answered.
    answered: u64,
    /// False once it no longer puts off the end of the process.
    is_counted: bool,
}

impl Listener {
    pub fn new() -> Self {
        let owner = Owner::current();
        let answered = QUESTIONS.load(SeqCst);
        let add = |word| Some(owner.generation << 32 | (count_in(word) + 1));
        let (Ok(before) | Err(before)) = LISTENERS.fetch_update(SeqCst, SeqCst, add);
        // A signal that was ending the parent at the fork is not this process's.
        if before != 0 && before >> 32 != owner.generation {
            FATAL.store(0, SeqCst);
        }
        if count_in(before) == 0 {
            install_all();
        }
        Self { owner, answered, is_counted: true }
    }

    /// Calls `report` if a signal has come. After a fatal one, the process may end in here.
    pub fn answer(&mut self, report: impl FnOnce(Request)) {
        let signal = FATAL.load(SeqCst);
        let questions = QUESTIONS.load(SeqCst);
        if signal != 0 && self.is_counted {
            report(Request::Fatal(signal));
            self.leave();
        } else if questions != self.answered {
            self.answered = questions;
            report(Request::Question);
        }
    }

    fn leave(&mut self) {
        if !std::mem::take(&mut self.is_counted) || !self.owner.is_current() {
            return;
        }
        if count_in(LISTENERS.fetch_sub(1, SeqCst)) > 1 {
            return;
        }
        for signal in SIGNALS {
            if signal != libc::SIGTERM || !lingers() {
                restore_default(signal, handler);
            }
        }
        match FATAL.load(SeqCst) {
            // Another call has stalled meanwhile, and may have found the handler still in place.
            0 if count_in(LISTENERS.load(SeqCst)) > 0 => install_all(),
            0 => {}
            signal => die(signal),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.leave();
    }
}
