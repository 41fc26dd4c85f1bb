//! Rank programs that do more than `doctor` can. Each is this test program, run with `--rank NAME`.

use std::fs::File;
use std::net::UdpSocket;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

use comm_api::prelude::*;
use comm_api::{ErrorKind, Result};
use comm_tests::harness::expect_error;
use comm_tests::harness::job::Job;
use rustix::process::{Resource, Rlimit, Uid, setrlimit};

/// The README's program. It prints a failure with its kind.
pub const HELLO: &str = env!("CARGO_BIN_EXE_hello");

pub fn program(name: &str) -> Job {
    Job::command(std::env::current_exe().unwrap()).args(["--rank", name])
}

pub fn main(name: &str) -> Result<()> {
    match name {
        "spawn-on-0" => spawn_hello(|rank| rank == 0),
        "spawn-on-all" => spawn_hello(|_| true),
        "exec" => {
            comm_api::init()?.barrier()?;
            panic!("{}", Command::new(HELLO).exec())
        }
        "drop-and-abort" => drop_and_abort(),
        "no-descriptor" => with_free_descriptors(0),
        "one-descriptor" => with_free_descriptors(1),
        "silent-name-server" => with_a_silent_name_server(),
        "another-user" => {
            // There is one thread, so its user is the process's.
            rustix::thread::set_thread_uid(Uid::from_raw(4321)).unwrap();
            comm_api::init().map(drop)
        }
        "faulty-stores" => crate::stores::faulty_stores(),
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        _ if name.starts_with("ucx-") => crate::ucx_programs::main(name),
        "overlap" => crate::worlds::overlap(),
        "cycles" => crate::worlds::cycles(),
        "same-name" => crate::worlds::same_name(),
        "exit-at-once" => crate::worlds::exit_at_once(),
        "die-connecting" => crate::worlds::die_connecting(),
        "hang" => crate::interrupts::hang(),
        "own-handler" => crate::interrupts::own_handler(),
        "chained-handler" => crate::interrupts::chained_handler(),
        "stuck-report" => crate::interrupts::stuck_report(),
        "listen" => crate::rendezvous::listen(),
        "fill" => crate::rendezvous::fill(),
        "many-worlds" => crate::rendezvous::many_worlds(),
        "many-keys" => crate::rendezvous::many_keys(),
        "spawn-alone" => crate::schedulers::spawn_alone(),
        #[cfg(any(feature = "mpi", feature = "mpi-dynamic"))]
        "train" => crate::restarts::train(),
        _ => panic!("there is no program {name}"),
    }
}

fn spawn_hello(spawns: fn(usize) -> bool) -> Result<()> {
    let world = comm_api::init()?;
    if spawns(world.rank()) {
        // Through a shell that stays, as `system` would.
        let child = Command::new("sh").args(["-c", "$0; exit $?", HELLO]).status().unwrap();
        println!("the child's status is {:?}", child.code());
    }
    let mut ranks = 1u32;
    world.all_reduce(&mut ranks, ReduceOp::Sum)?;
    println!("the parents count {ranks}");
    Ok(())
}

fn drop_and_abort() -> Result<()> {
    drop(comm_api::init()?);
    let world = comm_api::init()?;
    world.barrier()?;
    world.abort("on purpose");
    drop(world);
    expect_error(comm_api::init()?.barrier(), ErrorKind::Backend, &["on purpose"]);
    Ok(())
}

fn with_free_descriptors(free: usize) -> Result<()> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - free);
    comm_api::init().map(drop)
}

/// For a network namespace of its own, whose name server is at 127.0.0.1.
fn with_a_silent_name_server() -> Result<()> {
    let server = UdpSocket::bind("127.0.0.1:53").unwrap();
    server.set_nonblocking(true).unwrap();
    let start = Instant::now();
    let outcome = comm_api::init();
    println!("{}", start.elapsed().as_secs_f64());
    server.recv(&mut [0; 512]).expect("the name server was asked");
    outcome.map(drop)
}
