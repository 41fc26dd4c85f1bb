//! Worlds from `connect`: several in a process, their ends, and their traces.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use comm_api::prelude::*;
use comm_api::{Config, ErrorKind, Rendezvous, Result, Store};
use comm_tests::harness::job::{Job, Launcher};
use comm_tests::harness::trials::Trial;
use comm_tests::harness::{eventually, expect_error};

use crate::programs::program;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        the_survivors_of_a_kill_connect_again_and_go_on,
        worlds_overlap_and_each_ends_with_its_last_handle,
        two_hundred_worlds_leave_nothing_behind,
        each_world_has_its_own_traces,
        an_exit_finishes_the_calls_of_a_world_that_is_still_held,
        a_rank_that_is_killed_while_connecting_is_lost,
    ]
}

const PATIENCE: Duration = Duration::from_secs(60);

fn the_survivors_of_a_kill_connect_again_and_go_on() {
    for victim in ["0", "2"] {
        let out = Job::command(env!("CARGO_BIN_EXE_recovery")).arg(victim).run();
        out.assert_success()
            .assert_prints_all(&["was killed", "3: the sum is right, as rank 2 of 3"]);
        assert_eq!(out.stdout.matches("the sum is right").count(), 3, "{out}");
    }
}

/// Runs `body` on a thread for each rank of the world `name`.
fn on_threads(
    store: &Rendezvous,
    name: &str,
    size: usize,
    body: impl Fn(AnyCommunicator) -> Result<()> + Sync,
) {
    let rank = |rank| body(comm_api::connect(store.clone(), rank, size, Config::new().name(name))?);
    thread::scope(|scope| (0..size).for_each(|it| _ = scope.spawn(move || rank(it).unwrap())));
}

fn sum(world: &AnyCommunicator) -> Result<usize> {
    world.start_all_reduce(vec![1 << world.rank()], ReduceOp::Sum).wait().map(|sum| sum[0])
}

fn worlds_overlap_and_each_ends_with_its_last_handle() {
    program("overlap").run().assert_success();
}

pub fn overlap() -> Result<()> {
    let store = Rendezvous::listen("127.0.0.1:0")?;
    on_threads(&store, "first", 3, |first| {
        let rank = first.rank();
        let second = comm_api::connect(store.clone(), 2 - rank, 3, Config::new().name("second"))?;
        assert_eq!((sum(&first)?, sum(&second)?, second.rank()), (7, 7, 2 - rank));
        let (clone, group) = (first.labeled("clone"), first.duplicate()?);
        drop(first);
        clone.barrier()?;
        if rank == 1 {
            drop(clone);
            group.barrier()?;
            drop(group);
        } else {
            group.barrier()?;
            for ended in [clone, group] {
                expect_error(ended.barrier(), ErrorKind::PeerLost, &["has dropped"]);
            }
        }
        sum(&second).map(|sum| assert_eq!(sum, 7))
    });
    Ok(())
}

fn two_hundred_worlds_leave_nothing_behind() {
    program("cycles").run().assert_success();
}

/// This process's threads, descriptors and mappings of shared memory.
fn holdings() -> [usize; 3] {
    let [threads, files] = ["task", "fd"].map(|it| fs::read_dir(format!("/proc/self/{it}")));
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [threads.unwrap().count(), files.unwrap().count(), maps.matches("/memfd:").count()]
}

pub fn cycles() -> Result<()> {
    let at_first = holdings();
    let server = Rendezvous::listen("127.0.0.1:0")?;
    let client = Rendezvous::connect(&server.address(), PATIENCE)?;
    let with_store = holdings();
    for cycle in 0..200 {
        // Some find an earlier world's keys.
        let name = format!("world-{}", if cycle % 20 == 0 { 0 } else { cycle });
        on_threads(if cycle % 2 == 0 { &client } else { &server }, &name, 2, |world| {
            let peer = 1 - world.rank();
            let received = world.start_recv(vec![0usize], peer);
            world.send(&cycle, peer)?;
            assert_eq!((received.wait()?, sum(&world.duplicate()?)?), (vec![cycle], 3));
            assert!(holdings()[2] > 0);
            Ok(())
        });
    }
    eventually("the worlds' threads to end", || (holdings() == with_store).then_some(()));
    drop((server, client));
    eventually("the store's thread to end", || (holdings() == at_first).then_some(()));
    Ok(())
}

fn folders(dir: &Path) -> Vec<String> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir()).map(|path| path.display().to_string()).collect()
}

fn each_world_has_its_own_traces() {
    let dir = tempfile::tempdir().unwrap();
    let job = program("same-name").under(Launcher::Commctl, 1);
    job.env("COMM_TRACE_DIR", dir.path()).run().assert_success();
    let trace = |dir: &str| Job::commctl("trace").arg(dir).run();
    let (all, mut sizes) = (trace(dir.path().to_str().unwrap()), Vec::new());
    for folder in folders(dir.path()) {
        all.assert_success().assert_prints_all(&["Traces of 1 of 1 ranks", &folder]);
        let out = trace(&folder);
        out.assert_success().assert_prints("No divergence");
        sizes.extend(out.stdout.lines().next().map(String::from));
    }
    sizes.sort();
    assert_eq!(sizes, ["Traces of 2 of 2 ranks.", "Traces of 3 of 3 ranks."]);
}

pub fn same_name() -> Result<()> {
    let store = Rendezvous::listen("127.0.0.1:0")?;
    for size in [3, 2] {
        on_threads(&store, "same", size, |world| world.barrier());
    }
    comm_api::init()?.barrier()
}

/// The store's rank 1 is this program, run as `name`.
fn with_guest(name: &str) -> (Rendezvous, Job) {
    let store = Rendezvous::listen("127.0.0.1:0").unwrap();
    let guest = program(name).env("STORE", store.address());
    (store, guest)
}

fn config() -> Config {
    Config::new().timeout(PATIENCE).device(comm_api::Device::Cpu)
}

fn an_exit_finishes_the_calls_of_a_world_that_is_still_held() {
    let (store, guest) = with_guest("exit-at-once");
    let guest = guest.spawn();
    let world = comm_api::connect(store.clone(), 0, 2, config()).unwrap();
    store.wait("exiting", PATIENCE).unwrap().unwrap();
    thread::sleep(Duration::from_millis(200));
    assert_eq!(sum(&world).unwrap(), 3);
    expect_error(world.barrier(), ErrorKind::PeerLost, &["it has exited"]);
    guest.wait().assert_success();
}

fn guest_store() -> Result<Rendezvous> {
    Rendezvous::connect(&std::env::var("STORE").unwrap(), PATIENCE)
}

pub fn exit_at_once() -> Result<()> {
    let store = guest_store()?;
    let world = comm_api::connect(store.clone(), 1, 2, config())?;
    drop(world.start_all_reduce(vec![2usize], ReduceOp::Sum));
    store.set("exiting", &[]).unwrap();
    std::process::exit(0)
}

/// Rank 2 never comes, so without the news rank 0 would wait for its deadline.
fn a_rank_that_is_killed_while_connecting_is_lost() {
    let (store, guest) = with_guest("die-connecting");
    let guest = guest.spawn();
    let lost = comm_api::connect(store, 0, 3, config());
    expect_error(lost, ErrorKind::PeerLost, &["rank 1 came and then left"]);
    guest.wait().assert_failure();
}

pub fn die_connecting() -> Result<()> {
    /// Kills the process once it has set its first part.
    struct Fatal(Rendezvous);
    impl Store for Fatal {
        fn set(&self, key: &str, value: &[u8]) -> std::io::Result<()> {
            self.0.set(key, value)?;
            if key.ends_with("/0/1") {
                use rustix::process::{Signal, getpid, kill_process};
                kill_process(getpid(), Signal::KILL)?;
            }
            Ok(())
        }

        fn wait(&self, key: &str, timeout: Duration) -> std::io::Result<Option<Vec<u8>>> {
            self.0.wait(key, timeout)
        }
    }
    comm_api::connect(Fatal(guest_store()?), 1, 3, config()).map(drop)
}
