//! Where the rendezvous listens, and the limits on what it holds.

use std::fs;
use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::time::Duration;

use comm_api::{Config, Device, Rendezvous, Result, Store, connect};
use comm_tests::harness::eventually;
use comm_tests::harness::job::Job;
use comm_tests::harness::trials::{Skip, Trial, need, need_program};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::programs::{HELLO, program};
use crate::ranks::{all_succeed, hello, master};

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        it_listens_only_at_the_address_that_it_is_given,
        large_values_from_a_stray_client_are_not_kept,
        a_thousand_stray_connections_do_not_fail_the_start,
        a_full_rendezvous_says_so_and_still_makes_worlds,
        a_thousand_worlds_leave_it_no_larger,
        ten_times_the_keys_fit_in_ten_times_the_cap,
    ]
}

const PATIENCE: Duration = Duration::from_secs(60);
const MIB: usize = 1 << 20;
/// The five bytes with which a client of torch's store begins.
const VALIDATE: [u8; 5] = [0, 0xCE, 0xF7, 0x85, 0x3C];

/// A field of a process's status, in bytes.
fn memory(process: impl std::fmt::Display, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap() << 10
}

fn it_listens_only_at_the_address_that_it_is_given() -> std::result::Result<(), Skip> {
    need_program("ip")?;
    let setup = "ip link set lo up; ip address add 10.9.0.1 dev lo; ip address add 10.9.0.2 dev lo
        [ ! -d /var/run/nscd ] || mount -t tmpfs none /var/run/nscd
        mount --bind $HOSTS /etc/hosts; exec \"$@\"";
    let hosts = tempfile::NamedTempFile::new().unwrap();
    fs::write(&hosts, "10.9.0.1 head\n127.0.1.1 debian\n").unwrap();
    let job = program("listen").inside(Job::shell(setup).arg("sh")).env("HOSTS", hosts.path());
    job.unshared("--net --mount")?.run().assert_success();
    Ok(())
}

/// For a network namespace of its own, with the addresses and names above.
pub fn listen() -> Result<()> {
    // The last is an address that is translated on its way here, so no interface has it.
    for (host, expected) in [
        ("10.9.0.1", [true, false]),
        ("head", [true, false]),
        ("debian", [true, true]),
        ("0.0.0.0", [true, true]),
        ("10.9.0.3", [true, true]),
    ] {
        let _server = Rendezvous::listen(&format!("{host}:29500"))?;
        let answers = ["10.9.0.1", "10.9.0.2"].map(|ip| TcpStream::connect((ip, 29500)).is_ok());
        assert_eq!(answers, expected, "{host}");
    }
    Ok(())
}

/// The variables of a job of two ranks, and where its rank 0 listens.
fn job_at(host: &str) -> (String, String) {
    let master = master(host);
    let port = master.rsplit_once('=').unwrap().1;
    (format!("WORLD_SIZE=2 COMM_TIMEOUT=30 {master}"), format!("{host}:{port}"))
}

fn large_values_from_a_stray_client_are_not_kept() {
    let (job, address) = job_at("127.0.0.54");
    let first = hello(&job).vars("RANK=0").spawn();
    let stray = Rendezvous::connect(&address, PATIENCE).unwrap();
    let before = memory(first.id(), "VmHWM");
    let value = vec![7; 8 * MIB];
    for index in 0..16 {
        _ = stray.set(&format!("comm-api/2/job/{index}"), &value);
    }
    // The answer shows that the server has read all that came before.
    stray.wait("absent", Duration::ZERO).unwrap();
    let growth = memory(first.id(), "VmHWM") - before;
    assert!(growth < 4 * MIB, "rank 0 grew by {growth} bytes");
    all_succeed(vec![first, hello(&job).vars("RANK=1").spawn()]);
}

fn a_thousand_stray_connections_do_not_fail_the_start() -> std::result::Result<(), Skip> {
    let limit = getrlimit(Resource::Nofile);
    need(limit.maximum.is_none_or(|files| files >= 4096), "it needs 4,096 open files")?;
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let (job, address) = job_at("127.0.0.55");
    let first = Job::shell("ulimit -n 1024; exec $0").arg(HELLO).vars(&job).vars("RANK=0").spawn();
    let mut strays = vec![eventually("rank 0", || TcpStream::connect(&address).ok())];
    for index in 0..1100 {
        let Ok(mut stray) = TcpStream::connect(&address) else { break };
        _ = stray.write_all(&VALIDATE);
        strays.push(stray);
        // A full queue of connections would cost a second each time.
        if index % 32 == 0 {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    all_succeed(vec![first, hello(&job).vars("RANK=1").spawn()]);
    Ok(())
}

/// Makes a world of two, of which rank 1 reaches the store over TCP.
fn make_a_world(server: &Rendezvous, client: &Rendezvous, name: &str) -> Result<()> {
    let config = || Config::new().name(name).timeout(PATIENCE).device(Device::Cpu);
    std::thread::scope(|scope| {
        let second = scope.spawn(|| connect(client.clone(), 1, 2, config()));
        connect(server.clone(), 0, 2, config())?;
        second.join().unwrap().map(drop)
    })
}

/// The program, with `mib` for its data and `seconds` of CPU time.
fn capped(name: &str, mib: usize, seconds: usize) -> Job {
    let caps = format!("ulimit -d {}; ulimit -t {seconds}; exec \"$@\"", mib << 10);
    program(name).inside(Job::shell(&caps).arg("sh")).vars("MALLOC_ARENA_MAX=1")
}

fn a_full_rendezvous_says_so_and_still_makes_worlds() {
    capped("fill", 400, 20).run().assert_success();
}

pub fn fill() -> Result<()> {
    let server = Rendezvous::listen("127.0.0.1:0")?;
    let client = Rendezvous::connect(&server.address(), PATIENCE)?;
    let error = client.set("long", &vec![0; 64 * MIB + 1]).unwrap_err();
    assert_eq!(error.to_string(), "a value has 67108865 bytes, over 67108864");

    let value = vec![7; 8 * MIB];
    let stored = (0..64).take_while(|index| client.set(&index.to_string(), &value).is_ok()).count();
    assert_eq!(stored, 31);
    for store in [&client, &server] {
        let error = store.set("more", &value).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StorageFull);
        assert!(error.to_string().contains("256 MiB"), "{error}");
    }
    assert!(client.wait("30", PATIENCE).unwrap().unwrap() == value);
    make_a_world(&server, &client, "world")?;

    client.set("0", &[]).unwrap();
    client.set("more", &value).unwrap();
    Ok(())
}

fn a_thousand_worlds_leave_it_no_larger() {
    // glibc's caches of freed memory would take thousands of worlds to fill.
    program("many-worlds")
        .vars("MALLOC_ARENA_MAX=1 GLIBC_TUNABLES=glibc.malloc.tcache_count=0")
        .run()
        .assert_success();
}

pub fn many_worlds() -> Result<()> {
    let server = Rendezvous::listen("127.0.0.1:0")?;
    let client = Rendezvous::connect(&server.address(), PATIENCE)?;
    let make_worlds = |numbers: std::ops::Range<usize>| -> Result<usize> {
        for number in numbers {
            let name = format!("world-{number}");
            let config = Config::new().name(&name).device(Device::Cpu);
            match number % 10 {
                0 => make_a_world(&server, &client, &name)?,
                1..5 => drop(connect(client.clone(), 0, 1, config)?),
                _ => drop(connect(server.clone(), 0, 1, config)?),
            }
        }
        Ok(memory("self", "RssAnon"))
    };
    let before = make_worlds(0..100)?;
    let growth = make_worlds(100..1100)?.saturating_sub(before);
    println!("it grew by {growth} bytes");
    assert!(growth < 100 << 10);
    Ok(())
}

fn ten_times_the_keys_fit_in_ten_times_the_cap() {
    for scale in [1, 10] {
        let job = capped("many-keys", 16 + 4 * scale, scale);
        job.env("KEYS", (2000 * scale).to_string()).run().assert_success();
    }
}

pub fn many_keys() -> Result<()> {
    let server = Rendezvous::listen("127.0.0.1:0")?;
    let client = Rendezvous::connect(&server.address(), PATIENCE)?;
    let keys: usize = std::env::var("KEYS").unwrap().parse().unwrap();
    let value = |key: usize| key.to_le_bytes().repeat(128);
    for key in 0..keys {
        client.set(&key.to_string(), &value(key)).unwrap();
    }
    for key in 0..keys {
        assert_eq!(client.wait(&key.to_string(), PATIENCE).unwrap(), Some(value(key)));
    }
    Ok(())
}
