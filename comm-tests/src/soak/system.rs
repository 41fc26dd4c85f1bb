//! Makes the kernel fork this process, or refuse it threads or descriptors.

use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};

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
pub(super) fn without_threads<T: Send>(body: impl FnOnce() -> T + Send) -> io::Result<T> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let op = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let restricted = || {
        let mut filter = [
            op(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            op(BPF_JMP | BPF_JEQ, libc::SYS_clone as u32, 2),
            op(BPF_JMP | BPF_JEQ, libc::SYS_clone3 as u32, 1),
            op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
            op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EAGAIN as u32, 0),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let (mode, [no, yes]) = (libc::SECCOMP_MODE_FILTER as libc::c_ulong, [0usize, 1]);
        // SAFETY: the kernel copies the program, and both calls affect only this thread.
        let is_set = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, yes, no, no, no) == 0
                && libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) == 0
        };
        is_set.then(body).ok_or_else(io::Error::last_os_error)
    };
    std::thread::scope(|scope| scope.spawn(restricted).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// While one of these lives, the process can open no descriptor.
pub(super) struct NoDescriptors(());

/// How many live, since ranks may be threads; the limit before the first; and the files that fill it.
static SHORTAGE: Mutex<(usize, Option<Rlimit>, Vec<File>)> = Mutex::new((0, None, Vec::new()));

impl NoDescriptors {
    pub fn begin() -> io::Result<Self> {
        let (holders, before, files) =
            &mut *SHORTAGE.lock().unwrap_or_else(PoisonError::into_inner);
        let limit = *before.get_or_insert_with(|| getrlimit(Resource::Nofile));
        // Not 0, since `poll` refuses to watch more descriptors than the limit.
        setrlimit(Resource::Nofile, Rlimit { current: Some(128), ..limit })?;
        files.extend(std::iter::from_fn(|| File::open("/dev/null").ok()));
        *holders += 1;
        Ok(Self(()))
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
