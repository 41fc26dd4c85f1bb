//! Another user of the machine can neither join a job nor read its shared memory.
//!
//! An outsider is a child process that tries one way in. Each is tried as the job's own user too, to
//! show that it is the user that makes the difference.

use std::fs;
use std::io::{ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Command, ExitCode};

use comm_api::prelude::*;
use comm_api::{Config, Result};
use comm_tests::harness::path::Path;
use comm_tests::harness::process::{descriptors_of, is_shared_memory};
use rustix::net::{RecvAncillaryBuffer, RecvFlags, recvmsg};
use rustix::process::{Gid, Pid, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::marks::{Marks, PATIENCE, eventually};
use crate::scenario::{DEADLINE, Rank, Scenario};

const NOBODY: u32 = 65534;

pub const SCENARIOS: &[Scenario] = &[
    Scenario::new("another_user_cannot_join", 2, sum_the_ranks)
        .on(&[Path::Local])
        .needing_root()
        .prepared(try_to_join),
    Scenario::new("another_user_cannot_read", 2, try_to_read)
        .on(&[Path::Local, Path::Mpi])
        .needing_root(),
];

/// The `main` of an outsider. It prints what it got.
pub fn outsider(user: &str, action: &str, target: &str) -> ExitCode {
    if user == "nobody" {
        // There is one thread, so its user is the process's.
        set_thread_groups(&[]).unwrap();
        set_thread_gid(Gid::from_raw(NOBODY)).unwrap();
        set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
    }
    match action {
        "init" => match comm_api::init_with(Config::new().timeout(DEADLINE)) {
            Ok(_) => print!("joined"),
            Err(error) => print!("{error:?}"),
        },
        "call" => print!("{} descriptors", descriptors_from(target)),
        "open" => match fs::File::open(target) {
            Ok(_) => print!("opened"),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => print!("denied"),
            Err(error) => print!("{error}"),
        },
        _ => panic!("no action {action}"),
    }
    ExitCode::SUCCESS
}

/// Runs an outsider, which has this rank's whole environment, and returns what it printed.
fn attempt(user: &str, action: &str, target: &str) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--outsider", user, action, target]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Calls the job's socket as a rank would, and counts the descriptors that it sends.
fn descriptors_from(name: &str) -> usize {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut bytes, mut space) = ([0; 64], [MaybeUninit::uninit(); 256]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::empty()).unwrap();
    control.drain().count()
}

/// The abstract name on which this very process listens, if it does.
fn listening_name(pid: Pid) -> Option<String> {
    const LISTENING: &str = "00010000";
    let descriptors = descriptors_of(pid);
    fs::read_to_string("/proc/net/unix").unwrap().lines().find_map(|line| {
        let [_, _, _, LISTENING, _, _, inode, name] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let is_its = descriptors.iter().any(|(_, target)| *target == format!("socket:[{inode}]"));
        name.strip_prefix('@').filter(|_| is_its).map(str::to_owned)
    })
}

/// While rank 0 waits for rank 1, outsiders come in its place.
fn try_to_join(marks: &Marks, rank: usize) -> Config {
    if rank == 1 {
        let name = eventually(|| listening_name(marks.pid(0))).expect("rank 0 listens");
        assert_eq!(attempt("root", "call", &name), "1 descriptors");
        assert_eq!(attempt("nobody", "call", &name), "0 descriptors");
        let joined = attempt("nobody", "init", "");
        assert!(joined.starts_with("Timeout") && joined.contains("rank 0 has not"), "{joined}");
    }
    Config::new()
}

fn sum_the_ranks(rank: &Rank) -> Result<()> {
    let mut sum = [rank.rank() as u8 + 1];
    rank.all_reduce(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum, [3]);
    Ok(())
}

/// The memory has no name, so the only ways to it lead through a rank's folder in /proc.
fn try_to_read(rank: &Rank) -> Result<()> {
    sum_the_ranks(rank)?;
    let pid = rank.marks.pid(rank.rank());
    let mut files = descriptors_of(pid);
    files.retain(|(_, target)| is_shared_memory(target));
    assert!(!files.is_empty());
    for path in files.iter().map(|(path, _)| path.display().to_string()) {
        assert_eq!(attempt("root", "open", &path), "opened");
        assert_eq!(attempt("nobody", "open", &path), "denied");
    }
    assert_eq!(attempt("nobody", "open", &format!("/proc/{pid}/mem")), "denied");
    assert_eq!(listening_name(pid), None, "the socket is still open after start-up");
    rank.barrier()
}
