//! The rank programs of `unlaunched` and `hosts`.

use std::fs;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::{BackendKind, Config, ErrorKind, Rendezvous, Result};
use comm_tests::harness::{eventually, expect_error, within};
use rustix::time::{ClockId, clock_gettime};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const PATIENCE: Duration = Duration::from_secs(60);

pub fn main(name: &str) -> Result<()> {
    match name {
        "ucx-unloaded" => unloaded(),
        "ucx-footprint" => footprint(),
        "ucx-join" => join_with_a_death(),
        "ucx-worlds" => many_worlds(),
        "ucx-first-contact" => first_contact(),
        "ucx-quota" => wait_under_a_quota(),
        _ => panic!("there is no program {name}"),
    }
}

fn number(name: &str) -> usize {
    std::env::var(name).unwrap().parse().unwrap()
}

fn unloaded() -> Result<()> {
    comm_api::init()?;
    println!("{}", comm_api::selection().unwrap().why_not(BackendKind::Ucx).unwrap());
    Ok(())
}

/// The standard signals' handlers, this thread's signal stack, and the first instructions of the functions that
/// UCX can hook.
fn process_state() -> impl PartialEq + std::fmt::Debug {
    // SAFETY: both calls only read, into locals that are valid as zeros. Each function has 16 bytes of code.
    unsafe {
        let handler = |signal| {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        let mut stack: libc::stack_t = std::mem::zeroed();
        libc::sigaltstack(std::ptr::null(), &mut stack);
        let code = [c"mmap", c"munmap", c"madvise", c"brk", c"free"]
            .map(|name| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<[u8; 16]>().read());
        (Vec::from_iter((1..32).map(handler)), stack.ss_sp, code)
    }
}

fn footprint() -> Result<()> {
    let before = process_state();
    let variables = Vec::from_iter(std::env::vars_os());
    let world = comm_api::init()?;
    world.all_reduce(&mut vec![1u8; 4 << 20], ReduceOp::Sum)?;
    assert_eq!(world.backend(), BackendKind::Ucx);
    assert_eq!(process_state(), before);
    assert!(std::env::vars_os().eq(variables), "the environment has changed");
    Ok(())
}

fn join_with_a_death() -> Result<()> {
    let rank = number("GUEST");
    let victim = number("VICTIM");
    let store = Rendezvous::connect(&std::env::var("STORE").unwrap(), PATIENCE)?;
    if rank == victim {
        die_on_joining();
    }
    let lost = comm_api::connect(store, rank, number("SIZE"), Config::new().timeout(PATIENCE));
    let error = expect_error(lost, ErrorKind::PeerLost, &[]);
    assert_eq!(error.ranks(), [victim], "{error}");
    Ok(())
}

/// Has the kernel kill this process when it makes the shared memory, or checks who is to hand it over.
fn die_on_joining() {
    let option = libc::SO_PEERCRED as u64;
    let asks_for_credentials =
        SeccompCondition::new(2, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, option);
    let rule = SeccompRule::new(vec![asks_for_credentials.unwrap()]).unwrap();
    let calls = [(libc::SYS_memfd_create, Vec::new()), (libc::SYS_getsockopt, vec![rule])];
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new(calls.into(), SeccompAction::Allow, SeccompAction::KillProcess, arch);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

/// Rank 0 keeps the store.
fn meet_at_store() -> Result<(Rendezvous, usize)> {
    let address = std::env::var("STORE").unwrap();
    let rank = number("GUEST");
    let store = if rank == 0 {
        Rendezvous::listen(&address)
    } else {
        Rendezvous::connect(&address, PATIENCE)
    };
    Ok((store?, rank))
}

fn threads_and_descriptors() -> [usize; 2] {
    ["task", "fd"].map(|folder| fs::read_dir(format!("/proc/self/{folder}")).unwrap().count())
}

/// The bytes that `malloc` has given out and not got back, to UCX and to Rust alike.
fn allocated_bytes() -> usize {
    // SAFETY: it takes nothing, and may be called at any time.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

fn mapped_regions() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// One world lasts throughout, and 200 others come and go beside it.
fn many_worlds() -> Result<()> {
    let (store, rank) = meet_at_store()?;
    let connect = |name: &str| comm_api::connect(store.clone(), rank, 2, Config::new().name(name));
    let use_world = |world: &AnyCommunicator, cycle: u32| {
        let mut data = vec![cycle + rank as u32; 100_000];
        world.all_reduce(&mut data, ReduceOp::Sum)?;
        assert_eq!(world.backend(), BackendKind::Ucx);
        assert!(data.iter().all(|&sum| sum == 2 * cycle + 1));
        Ok::<_, comm_api::Error>(())
    };
    let lasting = connect("lasting")?;
    use_world(&lasting, 0)?;
    // The store's thread of that first world ends a moment later.
    std::thread::sleep(Duration::from_millis(300));
    let with_one_world = threads_and_descriptors();
    let settle = || {
        let is_settled = || (threads_and_descriptors() == with_one_world).then_some(());
        within(PATIENCE, is_settled).unwrap_or_else(|| {
            panic!("{:?}, and not {with_one_world:?}", threads_and_descriptors())
        });
        (allocated_bytes(), mapped_regions())
    };

    let mut early = (0, 0);
    for cycle in 0..200 {
        use_world(&connect("passing")?, cycle)?;
        use_world(&lasting, cycle)?;
        if cycle == 19 {
            early = settle();
        }
    }
    let late = settle();
    println!("bytes and mappings after 20 worlds: {early:?}; after 200: {late:?}");
    assert!(late.0 < early.0 + (256 << 10) && late.1 < early.1 + 16);
    lasting.barrier()
}

/// Ranks 0 and 3 of 8 are no neighbours, and are on different machines. They first speak once `GO` exists.
fn first_contact() -> Result<()> {
    let world = comm_api::init()?;
    let go = std::env::var("GO").unwrap();
    println!("joined");
    eventually("the signal", || fs::exists(&go).unwrap().then_some(()));
    if let Some(index) = [0, 3].iter().position(|&rank| rank == world.rank()) {
        let peer = [3, 0][index];
        let mut received = vec![0u8; 1 << 20];
        world.send_recv(&mut received, peer, &vec![world.rank() as u8 + 1; 1 << 20], peer)?;
        assert!(received.iter().all(|&byte| byte == peer as u8 + 1));
    }
    world.barrier()
}

/// Rank 0 waits 100 times for rank 1. With no quota, each wait would poll for 1 ms before it slept.
/// This counts CPU time, to which a busy machine adds nothing by holding a rank up.
fn wait_under_a_quota() -> Result<()> {
    let world = comm_api::init()?;
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let mut costs = Vec::new();
    for _ in 0..100 {
        if world.rank() == 1 {
            std::thread::sleep(Duration::from_millis(3));
        }
        let before = cpu_time();
        world.barrier()?;
        costs.push(cpu_time() - before);
    }
    costs.sort();
    let median = costs[costs.len() / 2];
    assert!(median < Duration::from_micros(800), "a wait used {median:?} of CPU time");
    Ok(())
}
