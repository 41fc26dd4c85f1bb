//! Ranks as threads on loopback, at rank 0's server and through a stand-in for torchrun's store.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use comm_core::base::Settings;
use comm_core::{Error, ErrorKind};
use proptest::prelude::*;

use super::protocol::{Dialect, greeting};
use super::*;

const PATIENT: Duration = Duration::from_secs(60);
const BRIEF: Duration = Duration::from_secs(2);

type Join = for<'a> fn(&Address, Claim, Wait<'a>) -> Result<Network<'a>>;

fn listen(host: &str) -> io::Result<(TcpListener, Address)> {
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), 0))?;
    let address = Address::new(host, listener.local_addr()?.port()).unwrap();
    Ok((listener, address))
}

/// A free port on a loopback address of its own, which no test running beside this one can take.
fn private_address() -> Address {
    let [a, b, c, ..] = comm_core::base::nonce().to_le_bytes();
    listen(&format!("127.{}.{b}.{}", a % 200 + 1, c % 200 + 1)).unwrap().1
}

fn claim(rank: usize, size: usize) -> Claim {
    Claim { job: 1, rank, size, host: Host::Rank(0) }
}

/// A rank that takes part in two rounds, and returns the second, of `tag` and its rank.
fn start(
    join: Join,
    address: &Address,
    claim: Claim,
    tag: u8,
    timeout: Duration,
) -> JoinHandle<Result<Vec<u8>>> {
    let address = address.clone();
    thread::spawn(move || {
        let settings = Settings { timeout: Some(timeout), ..Settings::default() };
        let mut network = join(&address, claim, Wait::new(&address, claim.rank, &settings))?;
        assert_eq!(network.all_gather(&[7])?.len(), claim.size);
        network.all_gather(&[tag, claim.rank as u8])
    })
}

#[track_caller]
fn all_met(ranks: Vec<JoinHandle<Result<Vec<u8>>>>, tag: u8) {
    let expected: Vec<u8> = (0..ranks.len() as u8).flat_map(|rank| [tag, rank]).collect();
    for rank in ranks {
        assert_eq!(rank.join().unwrap().unwrap(), expected);
    }
}

#[track_caller]
fn fails(rank: JoinHandle<Result<Vec<u8>>>, kind: ErrorKind, text: &str) -> Error {
    let error = rank.join().unwrap().unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    error
}

fn connect(address: &Address) -> TcpStream {
    (0..6000)
        .find_map(|_| {
            TcpStream::connect(address.to_string())
                .map_err(|_| thread::sleep(Duration::from_millis(10)))
                .ok()
        })
        .unwrap()
}

/// Serves the four requests that we use, as torch documents them in its source.
fn stand_in_store() -> Address {
    stand_in_store_of(false)
}

/// One that `is_old`, as in torch 2.1, has no `VALIDATE`, and its other opcodes are one less. It
/// takes a `VALIDATE` for a `SET` with an impossible length, and closes the connection.
fn stand_in_store_of(is_old: bool) -> Address {
    fn blob(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
        let len = u32::try_from(u64::from_ne_bytes(array(stream)?)).map_err(io::Error::other)?;
        let mut bytes = vec![0; len as usize];
        stream.read_exact(&mut bytes).map(|()| bytes)
    }
    fn array<const N: usize>(stream: &mut TcpStream) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        stream.read_exact(&mut bytes).map(|()| bytes)
    }
    fn serve(
        stream: &mut TcpStream,
        keys: &Mutex<HashMap<Vec<u8>, Vec<u8>>>,
        is_old: bool,
    ) -> io::Result<()> {
        if !is_old {
            assert_eq!((array(stream)?, u32::from_ne_bytes(array(stream)?)), ([0], 0x3C85_F7CE));
        }
        loop {
            let opcode = array::<1>(stream)?[0] + u8::from(is_old);
            assert!(opcode != 5 || u64::from_ne_bytes(array(stream)?) == 1);
            let key = blob(stream)?;
            assert!(key.len() <= 8192, "torch refuses longer keys");
            let value = keys.lock().unwrap().get(&key).cloned();
            match (opcode, value) {
                (1, _) => {
                    let value = blob(stream)?;
                    assert!(value.len() <= 8 << 20, "torch refuses longer values");
                    keys.lock().unwrap().insert(key, value);
                }
                (3, Some(value)) => {
                    stream.write_all(&[&value.len().to_ne_bytes(), &value[..]].concat())?
                }
                (5, value) => stream.write_all(&[u8::from(value.is_none())])?,
                other => panic!("unexpected request {other:?}"),
            }
        }
    }
    let (listener, address) = listen("127.0.0.1").unwrap();
    let keys = Arc::new(Mutex::default());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let keys = Arc::clone(&keys);
            thread::spawn(move || serve(&mut stream, &keys, is_old));
        }
    });
    address
}

#[test]
fn loopback_connects_by_name_and_by_address() {
    // The launch tests have IPv6, and can skip it.
    for host in ["localhost", "127.0.0.1"] {
        let address = listen(host).unwrap().1;
        all_met(
            (0..3).map(|rank| start(at_server, &address, claim(rank, 3), 9, PATIENT)).collect(),
            9,
        );
    }
}

#[test]
fn clients_wait_for_a_late_server_and_the_port_serves_again() {
    let address = private_address();
    for tag in [1, 2] {
        let mut ranks: Vec<_> =
            (1..5).map(|rank| start(at_server, &address, claim(rank, 5), tag, PATIENT)).collect();
        thread::sleep(Duration::from_millis(100));
        ranks.insert(0, start(at_server, &address, claim(0, 5), tag, PATIENT));
        all_met(ranks, tag);
    }
}

#[test]
fn every_rank_names_the_absent_whoever_runs_out_of_time() {
    thread::scope(|scope| {
        for impatient in [0, 2] {
            scope.spawn(move || {
                let address = private_address();
                let timeout = |rank| if rank == impatient { BRIEF } else { PATIENT };
                for rank in [0, 2, 3]
                    .map(|rank| start(at_server, &address, claim(rank, 5), 0, timeout(rank)))
                {
                    assert_eq!(
                        fails(rank, ErrorKind::Timeout, "ranks 1, 4 have not arrived").ranks(),
                        [1, 4]
                    );
                }
            });
        }
        let address = stand_in_store();
        for rank in [0, 2, 3].map(|rank| start(at_store, &address, claim(rank, 5), 0, BRIEF)) {
            assert_eq!(
                fails(rank, ErrorKind::Timeout, "ranks 1, 4 have not arrived").ranks(),
                [1, 4]
            );
        }
    });
}

#[test]
fn an_absent_rank_0_is_named() {
    let brief = Duration::from_millis(200);
    for (join, address) in [(at_server as Join, private_address()), (at_store, stand_in_store())] {
        let error = fails(
            start(join, &address, claim(1, 2), 0, brief),
            ErrorKind::Timeout,
            "rank 0 has not",
        );
        assert_eq!(error.ranks(), [0]);
    }
}

#[test]
fn a_rank_that_leaves_is_reported_at_once() {
    for (join, address) in [(at_server as Join, private_address()), (at_store, stand_in_store())] {
        let ranks = [0, 1].map(|rank| start(join, &address, claim(rank, 3), 0, PATIENT));
        let wait = Wait::new(&address, 2, &Settings::default());
        join(&address, claim(2, 3), wait).unwrap().all_gather(&[7]).unwrap();
        for rank in ranks {
            assert_eq!(fails(rank, ErrorKind::PeerLost, "rank 2").ranks(), [2]);
        }
    }
}

#[test]
fn strays_and_other_jobs_are_turned_away_and_the_job_goes_on() {
    let address = private_address();
    let server = start(at_server, &address, claim(0, 3), 5, PATIENT);
    let _silent: Vec<_> = (0..100).map(|_| connect(&address)).collect();
    connect(&address).write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let mut slow = connect(&address);
    slow.write_all(&[greeting("a"), Dialect::Ours.set("a", b"b")].concat()[..1100]).unwrap();
    let turned_away =
        |claim, why| fails(start(at_server, &address, claim, 0, PATIENT), ErrorKind::Launch, why);
    turned_away(Claim { job: 2, ..claim(1, 3) }, "another job");
    turned_away(claim(1, 4), "world size of 4");
    turned_away(Claim { job: 2, ..claim(0, 3) }, "set MASTER_PORT to a free port");
    let clients = [1, 2].map(|rank| start(at_server, &address, claim(rank, 3), 5, PATIENT));
    all_met([server].into_iter().chain(clients).collect(), 5);
}

#[test]
fn a_rank_claimed_twice_fails_both_claims_and_the_server() {
    let address = private_address();
    for rank in [0, 1, 1].map(|rank| start(at_server, &address, claim(rank, 3), 5, PATIENT)) {
        assert_eq!(fails(rank, ErrorKind::Launch, "two processes claim to be rank 1").ranks(), [1]);
    }
}

#[test]
fn restarted_workers_ignore_what_earlier_attempts_left_in_the_store() {
    let address = stand_in_store();
    let attempt = |size, tag| {
        // Rank 0 comes last, so the others first find the attempt before.
        let mut ranks: Vec<_> = (1..size)
            .map(|rank| start(at_store, &address, claim(rank, size), tag, PATIENT))
            .collect();
        thread::sleep(Duration::from_millis(100));
        ranks.insert(0, start(at_store, &address, claim(0, size), tag, PATIENT));
        all_met(ranks, tag);
    };
    attempt(3, 1);
    attempt(3, 2);
    fails(
        start(at_store, &address, claim(0, 3), 0, Duration::from_millis(50)),
        ErrorKind::Timeout,
        "ranks 1-2",
    );
    attempt(3, 3);
    attempt(5, 4);
}

#[test]
fn a_timeout_on_rank_0_says_who_was_turned_away() {
    let address = private_address();
    let ranks = [claim(0, 2), claim(1, 3)].map(|claim| start(at_server, &address, claim, 0, BRIEF));
    for (rank, kind) in ranks.into_iter().zip([ErrorKind::Timeout, ErrorKind::Launch]) {
        fails(rank, kind, "rank 1 was turned away: its world size of 3");
    }
}

#[test]
fn a_rendezvous_carries_any_value_to_our_server_and_to_torchs() {
    let server = Rendezvous::listen("localhost:0").unwrap();
    for (address, longest) in
        [(server.address(), 20 << 20), (stand_in_store().to_string(), 8 << 20)]
    {
        let client = Rendezvous::connect(&address, PATIENT).unwrap();
        assert_eq!(client.wait("key", Duration::ZERO).unwrap(), None);
        for len in [0, 1, longest] {
            let value = b"distinct!"[..].repeat(len / 9 + 1)[..len].to_vec();
            client.set("key", &value).unwrap();
            assert!(client.wait("key", Duration::MAX).unwrap() == Some(value));
        }
    }
    let client = Rendezvous::connect(&server.address(), PATIENT).unwrap();
    drop(server);
    assert!(client.wait("key", PATIENT).is_err());
}

#[test]
fn keys_and_limits_on_torchs_store_are_torchs_own() {
    let address = stand_in_store();
    let client = Rendezvous::connect(&address.to_string(), PATIENT).unwrap();
    // This is what Python's `store.set("epoch", "7")` sends.
    let set = [&[1][..], &6usize.to_ne_bytes(), b"/epoch", &1usize.to_ne_bytes(), b"7"].concat();
    let mut python = connect(&address);
    python.write_all(&[&[0][..], &protocol::VALIDATION, &set].concat()).unwrap();
    assert_eq!(client.wait("epoch", 5 * BRIEF).unwrap(), Some(b"7".to_vec()));

    let error = client.set("long", &vec![0; (8 << 20) + 1]).unwrap_err();
    assert_eq!(error.to_string(), "a value has 8388609 bytes, over 8388608");
    let error = client.set(&"k".repeat(8192), &[]).unwrap_err();
    assert_eq!(error.to_string(), "a key has 8192 bytes, over 8191");
    client.set(&"k".repeat(8191), &[]).unwrap();
}

#[test]
fn the_parts_of_a_round_may_add_up_to_more_than_torchs_limit() {
    let address = stand_in_store();
    let part = |rank: usize| vec![rank as u8 + 1; 3 << 20];
    thread::scope(|scope| {
        for rank in 0..3 {
            let address = &address;
            scope.spawn(move || {
                let settings = Settings { timeout: Some(10 * BRIEF), ..Settings::default() };
                let wait = Wait::new(address, rank, &settings);
                let mut network = at_store(address, claim(rank, 3), wait).unwrap();
                assert!(network.all_gather(&part(rank)).unwrap() == [0, 1, 2].map(part).concat());
            });
        }
    });
}

#[test]
fn the_store_of_torch_2_1_serves_too() {
    let address = stand_in_store_of(true);
    all_met((0..3).map(|rank| start(at_store, &address, claim(rank, 3), 6, PATIENT)).collect(), 6);
}

#[test]
fn a_store_that_takes_neither_set_of_opcodes_names_the_versions() {
    let (listener, address) = listen("127.0.0.1").unwrap();
    thread::spawn(move || listener.incoming().for_each(drop));
    fails(
        start(at_store, &address, claim(0, 2), 0, PATIENT),
        ErrorKind::Launch,
        "torch 2.1 or later",
    );
}

/// Bytes that often mean something in the protocol.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        prop::collection::vec(any::<u8>(), 0..12),
        prop::sample::select(b"\0\0\x01\x03\x05".as_slice()).prop_map(|byte| vec![byte]),
        prop::sample::select(&[1, 8, 24, 1 << 40, u64::MAX])
            .prop_map(|len| len.to_ne_bytes().to_vec()),
    ];
    prop::collection::vec(piece, 0..6).prop_map(|pieces| pieces.concat())
}

/// Writes `bytes` and no more, then reads until the peer is done.
fn babble(mut stream: TcpStream, bytes: &[u8]) {
    let _ = stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write));
    let _ = io::copy(&mut stream, &mut io::sink());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn a_client_survives_any_server(through_store: bool, accepted: bool, rank in 0..3usize, bytes in noise()) {
        let (listener, address) = listen("127.0.0.1").unwrap();
        let (join, rank) = if through_store { (at_store as Join, rank) } else { (at_server as Join, rank.max(1)) };
        let opening = if accepted { &b"\0\0"[..] } else { b"" };
        let client = start(join, &address, claim(rank, 3), 0, Duration::from_millis(30));
        babble(listener.accept().unwrap().0, &[opening, &bytes].concat());
        match client.join().unwrap() {
            Ok(all) => prop_assert_eq!(all.len(), 6),
            Err(error) => prop_assert!(error.ranks().iter().all(|&rank| rank < 3)),
        }
    }

    #[test]
    fn the_server_survives_any_stray_connection(greets: bool, bytes in noise()) {
        let address = private_address();
        let server = start(at_server, &address, claim(0, 2), 3, PATIENT);
        babble(connect(&address), &[if greets { greeting("a") } else { Vec::new() }, bytes].concat());
        all_met(vec![server, start(at_server, &address, claim(1, 2), 3, PATIENT)], 3);
    }

    #[test]
    fn a_failure_names_only_ranks_of_the_world(letter in "[MLTx]", ranks in prop::collection::vec(0..5u32, 0..3), rest in noise()) {
        let bytes = [letter.as_bytes(), bytemuck::cast_slice(&ranks), &rest].concat();
        let error = failure::Failure::decode(&bytes, 3).map(failure::Failure::into_error);
        prop_assert!(error.is_none_or(|it| !it.ranks().is_empty() && it.ranks().iter().all(|&rank| rank < 3)));
    }
}
