//! Makes the kernel fork this process, or refuse it threads or descriptors.

use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::harness::within;

/// Runs `child` in a forked process, which then calls `exit`. Fails unless it returned true.
pub fn in_forked_child(child: impl FnOnce() -> bool) -> Result<(), String> {
    // SAFETY: the child allocates, which glibc allows, and otherwise runs only the code under test.
    let Some(pid) = Pid::from_raw(match unsafe { libc::fork() } {
        ..0 => return Err(format!("cannot fork: {}", io::Error::last_os_error())),
        pid => pid,
    }) else {
        let passed = catch_unwind(AssertUnwindSafe(child)).unwrap_or(false);
        // SAFETY: this is the process's only thread. Rust's own `exit` takes locks of the parent's.
        unsafe { libc::exit(i32::from(!passed)) }
    };
    let status = |options| waitpid(Some(pid), options).ok().flatten().map(|(_, status)| status);
    match within(Duration::from_secs(30), || status(WaitOptions::NOHANG)) {
        Some(status) if status.exit_status() == Some(0) => Ok(()),
        Some(status) => Err(format!("a forked child has ended with {status:?}")),
        None => {
            _ = kill_process(pid, Signal::KILL).map(|()| status(WaitOptions::empty()));
            Err("a forked child has hung".to_owned())
        }
    }
}

/// Runs `body` on a thread whose `clone` fails with `EAGAIN`, as at `ulimit -u`. That limit itself does
/// not bind root, and would bind the other ranks of a `launch` too.
pub(super) fn without_threads<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    let calls = [libc::SYS_clone, libc::SYS_clone3].map(|call| (call, Vec::new())).into();
    let architecture = std::env::consts::ARCH.try_into().expect("an architecture with seccomp");
    let refusal = SeccompAction::Errno(libc::EAGAIN as u32);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, architecture);
    let filter = filter.and_then(BpfProgram::try_from).expect("a valid filter");
    let restricted = || {
        seccompiler::apply_filter(&filter).expect("a kernel with seccomp");
        body()
    };
    std::thread::scope(|scope| scope.spawn(restricted).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// While one of these lives, the process can open no descriptor.
pub(super) struct NoDescriptors(());

/// How many live, since ranks may be threads; the limit before the first; and the files that fill it.
static SHORTAGE: Mutex<(usize, Option<Rlimit>, Vec<File>)> = Mutex::new((0, None, Vec::new()));

impl NoDescriptors {
    pub fn begin() -> Self {
        let (holders, before, files) =
            &mut *SHORTAGE.lock().unwrap_or_else(PoisonError::into_inner);
        let limit = *before.get_or_insert_with(|| getrlimit(Resource::Nofile));
        // Not 0, since `poll` refuses to watch more descriptors than the limit.
        setrlimit(Resource::Nofile, Rlimit { current: Some(128), ..limit }).expect("a lower limit");
        files.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
        *holders += 1;
        Self(())
    }
}

impl Drop for NoDescriptors {
    fn drop(&mut self) {
        let (holders, before, files) =
            &mut *SHORTAGE.lock().unwrap_or_else(PoisonError::into_inner);
        *holders -= 1;
        if let Some(limit) = before.take_if(|_| *holders == 0) {
            files.clear();
            setrlimit(Resource::Nofile, limit).expect("the earlier limit is allowed");
        }
    }
}
