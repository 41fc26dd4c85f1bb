//! `connect` with wrong arguments, with stale keys, and on stores that fail.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{io, thread};

use comm_api::prelude::*;
use comm_api::{Config, Device, ErrorKind, Rendezvous, Result, Store, connect};
use comm_tests::harness::expect_error;
use comm_tests::harness::trials::Trial;

use crate::programs::program;

pub fn trials() -> Vec<Trial> {
    comm_tests::trials![
        bad_arguments_are_named,
        stale_keys_are_named_and_then_passed_over,
        a_rank_claimed_twice_fails_the_world,
        a_store_may_go_wrong_at_any_call,
    ]
}

const BRIEF: Duration = Duration::from_millis(500);
const PATIENT: Duration = Duration::from_secs(60);

fn config(timeout: Duration) -> Config {
    Config::new().timeout(timeout).device(Device::Cpu)
}

fn store() -> Rendezvous {
    Rendezvous::listen("127.0.0.1:0").unwrap()
}

fn bad_arguments_are_named() {
    let (store, long) = (store(), "n".repeat(65));
    for (rank, size, name, expected) in [
        (0, 0, "a", "the size is 0"),
        (0, usize::MAX, "a", "from 1 to 131072"),
        (2, 2, "a", "less than the size"),
        (0, 1, "", "a name is"),
        (0, 1, "..", "a name is"),
        (0, 1, "a/b", "a name is"),
        (0, 1, &long, "a name is"),
    ] {
        let outcome = connect(store.clone(), rank, size, config(BRIEF).name(name));
        expect_error(outcome, ErrorKind::InvalidArgument, &[expected]);
    }
    for address in ["127.0.0.1", "127.0.0.1:65536", ":1", "a b:1"] {
        expect_error(Rendezvous::listen(address), ErrorKind::InvalidArgument, &["HOST:PORT"]);
    }
    expect_error(Rendezvous::listen(&store.address()), ErrorKind::Launch, &["in use"]);
    let error = store.set(&"k".repeat(9000), &[]).unwrap_err();
    assert_eq!(error.to_string(), "a key has 9000 bytes, over 8192");

    let silent = TcpListener::bind("127.0.0.21:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    expect_error(Rendezvous::connect(&address, BRIEF), ErrorKind::Timeout, &["does not answer"]);
    drop(silent);
    expect_error(Rendezvous::connect(&address, BRIEF), ErrorKind::Timeout, &["refused"]);
}

/// Starts the ranks a little apart, in this order.
fn in_turn(store: &Rendezvous, ranks: &[usize], size: usize) -> Vec<Result<()>> {
    let start = |&rank: &usize| {
        let store = store.clone();
        thread::sleep(Duration::from_millis(50));
        thread::spawn(move || connect(store, rank, size, config(PATIENT))?.barrier())
    };
    let ranks: Vec<_> = ranks.iter().map(start).collect();
    ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
}

fn stale_keys_are_named_and_then_passed_over() {
    let store = store();
    let all_meet = |ranks: &[usize]| {
        in_turn(&store, ranks, ranks.len()).into_iter().for_each(Result::unwrap);
    };
    let times_out = |rank, size, expected: &[&str]| {
        expect_error(
            connect(store.clone(), rank, size, config(BRIEF)),
            ErrorKind::Timeout,
            expected,
        )
    };
    all_meet(&[0, 1, 2]);
    times_out(1, 3, &["rank 0 has not arrived", "an earlier world's"]);
    times_out(1, 2, &["rank 0 has not arrived", "a world size of 3, not 2"]);
    all_meet(&[1, 0]);
    times_out(0, 3, &["ranks 1-2 have not arrived"]);
    all_meet(&[2, 1, 0]);
}

fn a_rank_claimed_twice_fails_the_world() {
    for outcome in in_turn(&store(), &[0, 1, 1], 3) {
        expect_error(outcome, ErrorKind::Launch, &["two processes claim to be rank 1"]);
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Fail,
    Hang,
    Panic,
    Garbage,
    FlippedBit,
}

/// Sound for the first so many calls that find or set a value, and faulty from then on.
struct Faulty(Rendezvous, Fault, AtomicUsize);

impl Faulty {
    fn spoil(&self, mut value: Vec<u8>) -> io::Result<Vec<u8>> {
        if self.2.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            return Ok(value);
        }
        match self.1 {
            Fault::Fail => return Err(io::Error::other("the disk is full")),
            Fault::Hang => thread::sleep(Duration::from_secs(1000)),
            Fault::Panic => panic!("on purpose"),
            Fault::Garbage => value = b"<html>".into(),
            Fault::FlippedBit => value.iter_mut().take(1).for_each(|byte| *byte ^= 1),
        }
        Ok(value)
    }
}

impl Store for Faulty {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.spoil(Vec::new()).and_then(|_| self.0.set(key, value))
    }

    fn wait(&self, key: &str, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
        self.0.wait(key, timeout)?.map(|value| self.spoil(value)).transpose()
    }
}

fn a_store_may_go_wrong_at_any_call() {
    program("faulty-stores").run().assert_success();
}

pub fn faulty_stores() -> Result<()> {
    let faults = [
        (Fault::Fail, ErrorKind::Launch, "the disk is full"),
        (Fault::Hang, ErrorKind::Timeout, "a call to the store has not returned"),
        (Fault::Panic, ErrorKind::Launch, "the store has panicked"),
        (Fault::Garbage, ErrorKind::Launch, "no rank of this world has set"),
        (Fault::FlippedBit, ErrorKind::Launch, "no rank of this world has set"),
    ];
    // The sound rank's deadline is the later, so that the faulty one meets its fault first.
    let case = |(fault, kind, expected): (_, _, &str), rank: usize, sound_calls| {
        let store = store();
        let faulty: Arc<dyn Store> =
            Arc::new(Faulty(store.clone(), fault, AtomicUsize::new(sound_calls)));
        let peer = thread::spawn(move || connect(store, 1 - rank, 2, config(6 * BRIEF)));
        expect_error(connect(faulty, rank, 2, config(4 * BRIEF)), kind, &[expected]);
        assert_eq!(peer.join().unwrap().unwrap_err().ranks(), [rank], "{fault:?} {sound_calls}");
    };
    thread::scope(|scope| {
        for (fault, index) in
            faults.into_iter().flat_map(|it| (0..16).map(move |index| (it, index)))
        {
            scope.spawn(move || case(fault, index % 2, index / 2));
        }
    });
    Ok(())
}
