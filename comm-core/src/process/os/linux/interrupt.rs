//! Lets a call that has stalled say what it is waiting for, when the process gets a signal.
//!
//! The library handles a signal only while some call holds a [`Listener`], and only if the program
//! has left that signal at its default action. The one exception is [`linger_on_signals`].
//!
//! - `SIGINT` and `SIGTERM` are put off until each listener has reported, or has been dropped. The
//!   last listener sends the signal again, so the process ends as it would have. A timer kills the
//!   process if a listener is stuck.
//! - `SIGURG` only asks for the reports. Its default action is to do nothing, so it is harmless to
//!   a rank that is not waiting.
//!
//! There is no lock here, so neither the signal handler nor a forked child can deadlock. All
//! accesses are `SeqCst`. The handler sets `FATAL` and then reads `LISTENERS`, while the last
//! listener decrements `LISTENERS` and then reads `FATAL`. So at least one of the two sees that it
//! must end the process.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use super::signals::{die_of, handle_if_default, is_handled_by, kill_after, restore_default};
use crate::process::Owner;

const SIGNALS: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGURG];

/// How long the reports may put off the end of the process.
const REPORT_LIMIT: Duration = Duration::from_secs(3);

/// How long a rank of an MPI launcher lives on after a fatal signal. Open MPI kills the rank after
/// a second in any case.
const LINGER: Duration = Duration::from_millis(500);

/// The number of listeners in the low 32 bits, and the [generation](Owner) of the process that they
/// belong to in the high 32. A forked child has another generation, so it does not count its
/// parent's listeners.
static LISTENERS: AtomicU64 = AtomicU64::new(0);
/// The signal that is ending the process, or [`NO_SIGNAL`].
static FATAL: AtomicI32 = AtomicI32::new(NO_SIGNAL);
const NO_SIGNAL: c_int = 0;
/// How many times `SIGURG` has come.
static SIGURG_COUNT: AtomicU64 = AtomicU64::new(0);
/// The generation of the process that has called [`linger_on_signals`], or 0.
static LINGERING: AtomicU64 = AtomicU64::new(0);

/// Makes this process wait a moment before it dies of a signal. An MPI launcher kills all ranks as
/// soon as one has died, and the delay lets the others report first.
///
/// The delay is needed even while this rank is not waiting in a call, so the handler of `SIGTERM`
/// stays installed. The handler of `SIGINT` does not stay installed, because Python and other
/// runtimes install their own `SIGINT` handler only if the signal has its default action.
pub fn linger_on_signals() {
    LINGERING.store(Owner::current().generation, SeqCst);
    install(libc::SIGTERM);
}

fn lingers() -> bool {
    LINGERING.load(SeqCst) == Owner::current().generation
}

/// Ends the process with `signal`. This is safe to call in a signal handler.
fn die(signal: c_int) {
    if lingers() {
        std::thread::sleep(LINGER);
    }
    die_of(signal);
}

/// The position of the generation in a value of [`LISTENERS`]. The count is in the bits below it.
const GENERATION_SHIFT: u32 = 32;

/// Returns the generation whose listeners are counted in `word`, a value of [`LISTENERS`].
fn generation_in(word: u64) -> u64 {
    word >> GENERATION_SHIFT
}

/// Returns the number of this process's listeners, given a value of [`LISTENERS`].
fn count_in(word: u64) -> u64 {
    if generation_in(word) != Owner::current().generation {
        // The count is not this process's, as in a forked child.
        return 0;
    }
    word & u64::from(u32::MAX)
}

/// The signal handler. For `SIGURG`, it only counts the request. For a fatal signal, it ends the
/// process if no call is listening. Otherwise it leaves the listeners to report and end the
/// process, and starts a timer in case they do not.
extern "C" fn handler(signal: c_int) {
    // If the program has since installed a handler of its own, the program's handler may have
    // passed the signal on to this function. The signal is then the program's to deal with.
    if !is_handled_by(signal, handler) {
        return;
    }
    if signal == libc::SIGURG {
        SIGURG_COUNT.fetch_add(1, SeqCst);
        return;
    }
    let is_first = FATAL.compare_exchange(NO_SIGNAL, signal, SeqCst, SeqCst).is_ok();
    if count_in(LISTENERS.load(SeqCst)) == 0 {
        die(signal);
    } else if is_first {
        let has_timer = kill_after(REPORT_LIMIT);
        // Without the timer, a stuck listener could keep the process alive for ever.
        if !has_timer {
            die(signal);
        }
    }
}

fn install(signal: c_int) {
    // In the first process of a container, the default action of `SIGINT` and `SIGTERM` is to do
    // nothing. So there is no exit to delay, and those two signals need no handler.
    let is_first_process = std::process::id() == 1;
    if signal == libc::SIGURG || !is_first_process {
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
pub(crate) enum Interrupt {
    /// `SIGINT` or `SIGTERM`, which will end the process.
    Fatal(c_int),
    /// `SIGURG`, which only asks what the call is waiting for.
    Question,
}

impl Interrupt {
    /// The `reason` of the trace that is written in answer to this signal.
    pub fn trace_reason(self) -> &'static str {
        match self {
            Self::Fatal(_) => "interrupt",
            Self::Question => "request",
        }
    }

    /// Prints the answer. The answer goes straight to stderr, because a `tracing` subscriber might
    /// buffer it for too long.
    pub fn print(self, answer: &str) {
        let cause = match self {
            Self::Fatal(libc::SIGINT) => "interrupted by SIGINT",
            Self::Fatal(_) => "interrupted by SIGTERM",
            Self::Question => "asked by SIGURG",
        };
        // If stderr cannot be written, there is nowhere left to report that.
        _ = std::io::stderr().write_all(format!("comm: {cause}: {answer}\n").as_bytes());
    }
}

/// Lets a stalled call report what it is waiting for when a signal comes. While the call holds a
/// listener, `SIGINT` and `SIGTERM` are put off, so the call must poll [`answer`](Self::answer)
/// several times a second.
pub(crate) struct Listener {
    owner: Owner,
    /// The value of [`SIGURG_COUNT`] when this listener last answered.
    answered: u64,
    /// True while this listener is counted in [`LISTENERS`], and so puts off the end of the
    /// process.
    is_counted: bool,
}

impl Listener {
    /// Counts a new listener. The first listener installs the signal handlers.
    pub fn new() -> Self {
        let owner = Owner::current();
        let answered = SIGURG_COUNT.load(SeqCst);
        let with_one_more =
            |word| Some(owner.generation << GENERATION_SHIFT | (count_in(word) + 1));
        // The update cannot fail, and either variant holds the previous value.
        let (Ok(before) | Err(before)) = LISTENERS.fetch_update(SeqCst, SeqCst, with_one_more);
        // In a forked child, forget any signal that was ending the parent at the time of the fork.
        let is_inherited = before != 0 && generation_in(before) != owner.generation;
        if is_inherited {
            FATAL.store(NO_SIGNAL, SeqCst);
        }
        if count_in(before) == 0 {
            install_all();
        }
        Self { owner, answered, is_counted: true }
    }

    /// Calls `report` if a signal has come. After a fatal signal, the process may end before this
    /// method returns.
    pub fn answer(&mut self, report: impl FnOnce(Interrupt)) {
        let signal = FATAL.load(SeqCst);
        let sigurg_count = SIGURG_COUNT.load(SeqCst);
        if signal != NO_SIGNAL && self.is_counted {
            report(Interrupt::Fatal(signal));
            self.leave();
        } else if sigurg_count != self.answered {
            self.answered = sigurg_count;
            report(Interrupt::Question);
        }
    }

    /// Stops listening. The last listener removes the handlers, and ends the process if a fatal
    /// signal has come.
    fn leave(&mut self) {
        let was_counted = std::mem::replace(&mut self.is_counted, false);
        if !was_counted || !self.owner.is_current() {
            return;
        }
        let listeners_before = count_in(LISTENERS.fetch_sub(1, SeqCst));
        if listeners_before > 1 {
            return;
        }
        for signal in SIGNALS {
            let stays_installed = signal == libc::SIGTERM && lingers();
            if !stays_installed {
                restore_default(signal, handler);
            }
        }
        let fatal_signal = FATAL.load(SeqCst);
        if fatal_signal != NO_SIGNAL {
            die(fatal_signal);
        } else if count_in(LISTENERS.load(SeqCst)) > 0 {
            // Another call has stalled meanwhile, and the handlers that it relies on have just been
            // removed.
            install_all();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.leave();
    }
}
