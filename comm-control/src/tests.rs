//! Jobs whose ranks are threads, on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Barrier, Mutex};
use std::thread;

use comm_core::backend::{
    Buffers, Call, Fingerprint, Link, Monitor, Pattern, Presence, Subgroup, Verdict, gather_records,
};
use comm_core::base::Settings;
use comm_core::wait::sleep_until;
use proptest::prelude::*;

use super::frame::{Decoder, Frame, Header, Kind, MAX_PAYLOAD_BYTES};
use super::group::{Group, WINDOW};
use super::handshake::HELLO_BYTES;
use super::mesh::MAX_STRANGERS;
use super::*;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const LIMIT: Duration = Duration::from_secs(60);

fn within(timeout: Duration) -> Wait<'static> {
    Wait::new(
        &"the call",
        0,
        &Settings { timeout: Some(timeout), warn_after: None, ..Settings::default() },
    )
}

#[track_caller]
fn eventually(done: impl FnMut() -> bool) {
    assert!(sleep_until(Some(LIMIT), done));
}

/// Runs `body` on each of `ranks` at once.
fn each<R: Send, T: Send>(
    ranks: impl IntoIterator<Item = R>,
    body: impl Fn(R) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|rank| scope.spawn(|| body(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn try_job(ips: Vec<Result<IpAddr>>, tuning: Tuning) -> Vec<Result<Control>> {
    let size = ips.len();
    let (records, barrier) = (Mutex::new(vec![Vec::new(); size]), Barrier::new(size));
    each(ips.into_iter().enumerate(), |(rank, ip)| {
        let mut all_gather = |record: &[u8]| {
            records.lock().unwrap()[rank] = record.to_vec();
            barrier.wait();
            Ok(records.lock().unwrap().concat())
        };
        connect_on(ip, tuning, rank, size, &mut all_gather, &within(LIMIT))
    })
}

fn job_with(size: usize, tuning: Tuning) -> Vec<Control> {
    try_job(vec![Ok(LOOPBACK); size], tuning).into_iter().map(Result::unwrap).collect()
}

fn job(size: usize) -> Vec<Control> {
    job_with(size, TUNING)
}

/// A collective that tells the peers of its failure, as the core does.
fn gather(rank: &mut (impl Backend + ?Sized), timeout: Duration) -> Result<Vec<u8>> {
    let record = [rank.rank() as u8];
    gather_records(rank, &record, &within(timeout))
        .inspect_err(|error| rank.monitor().fail(&ExitReason::of(error)))
}

#[test]
fn frames_that_come_while_a_rank_is_still_starting_are_kept() {
    let (listener, late_record) = listen(LOOPBACK).unwrap();
    let (sender, records) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let early = scope.spawn(move || {
            let mut all_gather = |record: &[u8]| {
                let both = [record, &late_record].concat();
                sender.send(both.clone()).unwrap();
                Ok(both)
            };
            let world = connect_on(Ok(LOOPBACK), TUNING, 0, 2, &mut all_gather, &within(LIMIT));
            gather(&mut world.unwrap(), LIMIT).unwrap()
        });
        let (addresses, secret) = read_records(&records.recv().unwrap(), 2).unwrap();
        let hub =
            Hub::start(Router::new(Mesh::new(listener, 1, addresses, secret, TUNING))).unwrap();
        hub.router().mesh.open(0);
        thread::sleep(Duration::from_millis(300));
        let mut late = Control::new(Membership::world(hub, 1, 2));
        assert_eq!(gather(&mut late, LIMIT).unwrap(), [0, 1]);
        assert_eq!(early.join().unwrap(), [0, 1]);
    });
}

fn split(ranks: &mut [Control], id: u64, members: &[usize]) -> Vec<Box<dyn Backend>> {
    let groups = each(ranks, |rank| {
        let members = if members.contains(&rank.rank()) { members } else { &[] };
        rank.split(&Subgroup { members, id, meeting: None }, &within(LIMIT)).unwrap()
    });
    let mut groups: Vec<_> = groups.into_iter().flatten().collect();
    groups.sort_by_key(|group| group.rank());
    groups
}

/// Closes a rank's sockets with no word to its peers, as its death would.
fn kill(rank: Control) {
    let mut router = rank.membership.hub.router();
    router.mesh.stop();
    router.mesh.disconnect();
}

fn send(link: &mut dyn Link, peer: usize, head: &[u8], body: &[u8]) {
    eventually(|| link.try_send(peer, head, body, false).unwrap());
}

fn recv(link: &mut dyn Link, peer: Option<usize>, takes: bool) -> (usize, Vec<u8>, Vec<u8>) {
    let mut frame = None;
    let mut take = |sender, head: &[u8], body: &[u8]| {
        frame = Some((sender, head.to_vec(), body.to_vec()));
        Ok(takes)
    };
    eventually(|| link.try_recv(peer, &mut take).unwrap());
    frame.unwrap()
}

fn lost(presence: &dyn Presence, peer: usize) -> ExitReason {
    eventually(|| presence.lost(peer, LIMIT).is_some());
    presence.lost(peer, LIMIT).unwrap()
}

#[test]
fn collectives_of_any_size_give_the_right_bytes() {
    let record = |rank: usize, len| {
        (0..251).map(|at| at ^ rank as u8).cycle().take(len).collect::<Vec<u8>>()
    };
    for (size, lens) in [(1, &[3][..]), (3, &[1, WINDOW as usize + 77]), (5, &[9, 100_001])] {
        let mut ranks = job(size);
        for &len in lens {
            let records: Vec<_> = (0..size).map(|rank| record(rank, len)).collect();
            let all = each(&mut ranks, |rank| {
                let own = &records[rank.rank()];
                gather_records(rank, own, &within(LIMIT)).unwrap()
            });
            assert!(all.iter().all(|all| *all == records.concat()), "{size} ranks, {len} bytes");
        }
        let verdicts = each(&mut ranks, |rank| {
            let call =
                Call::internal(Pattern::Barrier, Fingerprint::internal("test", rank.rank() / 2));
            rank.collective(&call, Buffers::default(), &within(LIMIT)).unwrap()
        });
        assert_eq!(verdicts, vec![if size == 1 { Verdict::Done } else { Verdict::Differ }; size]);
    }
}

#[test]
fn a_rank_connects_to_its_neighbours_and_to_those_that_it_messages() {
    let mut ranks = job(16);
    each(&mut ranks, |rank| gather(rank, LIMIT).unwrap());
    // These two are no neighbours, and dial each other at once.
    each(ranks.iter_mut().step_by(5).take(2), |rank| {
        let (own, mut link) = (rank.rank(), rank.transport().unwrap().link);
        send(&mut *link, 5 - own, &[own as u8], &[]);
        assert_eq!(recv(&mut *link, None, true), (5 - own, vec![5 - own as u8], vec![]));
    });
    let mut dialed = ranks[0].membership.hub.router().mesh.dialed();
    dialed.sort();
    assert_eq!(dialed, [1, 2, 4, 5, 8, 12, 14, 15]);
}

#[test]
fn unread_messages_hold_up_only_their_own_sender_and_group() {
    let mut ranks = job(3);
    let mut others = split(&mut ranks, 7, &[2, 0]);
    let mut links: Vec<_> = ranks.iter_mut().map(|rank| rank.transport().unwrap().link).collect();
    let body = vec![9; links[0].limits(2).frame];
    let count = (WINDOW as usize / body.len()) as u8;
    (0..count).for_each(|index| send(&mut *links[0], 2, &[index], &body));
    eventually(|| links[0].is_flushed(2).unwrap());
    assert!(!links[0].try_send(2, &[], &body, false).unwrap());

    assert_eq!(each(&mut ranks, |rank| gather(rank, LIMIT).unwrap())[2], [0, 1, 2]);
    send(&mut *others[1].transport().unwrap().link, 0, b"head", b"body");
    assert_eq!(
        recv(&mut *others[0].transport().unwrap().link, None, true),
        (1, b"head".into(), b"body".into())
    );
    send(&mut *links[1], 2, b"one", &[]);
    assert_eq!(recv(&mut *links[2], Some(1), false).1, b"one");
    assert_eq!([(); 3].map(|()| recv(&mut *links[2], None, false).0), [0, 1, 0]);

    for index in 0..count {
        assert!(recv(&mut *links[2], Some(0), true) == (0, vec![index], body.clone()), "{index}");
    }
    send(&mut *links[0], 2, &[], &body);
}

#[test]
fn what_a_rank_has_flushed_outlives_it() {
    let mut ranks = job(2);
    let (mut sender, receiver) = (ranks.remove(0), ranks[0].transport().unwrap());
    let (mut from, mut to) = (sender.transport().unwrap().link, receiver.link);
    // The receiver's thread cannot read, and the sender ends with data that it has not read.
    send(&mut *to, 0, b"unread", &[]);
    let stopped = ranks[0].membership.hub.router();
    (0..8).for_each(|index| send(&mut *from, 1, &[index], &[index; 4000]));
    eventually(|| from.is_flushed(1).unwrap());
    kill(sender);
    drop(stopped);
    assert_eq!(lost(&*receiver.presence, 0).reason, ExitReason::KILLED);
    for index in 0..8 {
        let take = &mut |_, head: &[u8], body: &[u8]| Ok(head == [index] && body == [index; 4000]);
        assert!(to.try_recv(Some(0), take).unwrap());
    }
    assert!(!to.try_recv(None, &mut |_, _, _| Ok(true)).unwrap());
}

/// With rank 1 absent, rank 0 waits for a live rank, and is no neighbour of rank 5.
fn fails_beside_a_late_rank(fault: impl FnOnce(Control), words: &str) -> Vec<Control> {
    let mut ranks = job(16);
    fault(ranks.remove(5));
    let calling = ranks.iter_mut().filter(|rank| rank.rank() != 1);
    for error in each(calling, |rank| gather(rank, LIMIT).unwrap_err()) {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[5][..]), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
    ranks
}

#[test]
fn every_survivor_names_a_killed_rank() {
    for rank in fails_beside_a_late_rank(kill, ExitReason::KILLED) {
        eventually(|| rank.membership.killed() == Some(5));
    }
}

#[test]
fn every_survivor_hears_of_an_abort() {
    let reason = ExitReason { aborts_work: true, ..ExitReason::new("out of memory") };
    for rank in fails_beside_a_late_rank(|rank| rank.membership.fail(&reason), "out of memory") {
        eventually(|| rank.membership.aborted() == [(5, reason.clone())]);
        assert_eq!(rank.membership.killed(), None);
    }
}

#[test]
fn ranks_that_leave_after_their_last_collective_fail_nobody() {
    let left = each(job(11), |mut rank| {
        (0..20).for_each(|_| assert_eq!(gather(&mut rank, LIMIT).unwrap().len(), 11));
        (rank.rank() == 0).then_some(rank)
    });
    let stayer = left.into_iter().flatten().next().unwrap();
    (1..11).for_each(|peer| _ = lost(&*stayer.membership, peer));
    assert_eq!(stayer.membership.killed(), None);
}

#[test]
fn a_dropped_group_is_forgotten_but_still_answers() {
    let mut ranks = job(3);
    let mut first = split(&mut ranks, 1, &[1, 2, 0]);
    first.pop();
    let presence = first[0].transport().unwrap().presence;
    assert_eq!(lost(&*presence, 2), ExitReason::dropped());
    let error = gather(&mut *first[1], LIMIT).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[2][..]));
    assert_eq!(ranks[0].membership.hub.router().groups.len(), 1);
    each(&mut ranks, |rank| gather(rank, LIMIT).unwrap());
}

#[test]
fn a_timeout_names_the_late_rank_and_what_it_is_doing() {
    for small_group in [0, 64] {
        let mut ranks = job_with(9, Tuning { small_group, ..TUNING });
        let late = ranks.remove(4);
        late.membership.report(Some("in recv from rank 2"));
        let (first, others) = ranks.split_first_mut().unwrap();
        let memberships: Vec<_> = others.iter().map(|rank| rank.membership.clone()).collect();
        thread::scope(|scope| {
            scope.spawn(|| each(others, |rank| gather(rank, LIMIT).unwrap_err()));
            let has_entered = |group: &mut Group, _: &mut Mesh| group.status.collectives == 1;
            memberships.iter().for_each(|rank| eventually(|| rank.with(has_entered).unwrap()));
            let error = gather(first, Duration::from_millis(300)).unwrap_err();
            drop(late);
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[4][..]), "{error}");
            assert!(error.to_string().contains("(it is in recv from rank 2)"), "{error}");
        });
    }
}

#[test]
fn a_stopped_rank_is_late_and_not_lost() {
    let mut ranks = job(2);
    let stopped = ranks.remove(1);
    let _router = stopped.membership.hub.router();
    let error = gather(&mut ranks[0], Duration::from_millis(100)).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
    assert!(error.to_string().contains("it is not answering at 127.0.0.1:"), "{error}");
}

/// Rank 0's error in a job of 3, whose other ranks are said to be at `address`.
fn join_ranks_at(address: SocketAddr, tuning: Tuning) -> Error {
    let IpAddr::V4(ip) = address.ip() else { panic!("{address} is not IPv4") };
    let other =
        [&ip.to_ipv6_mapped().octets()[..], &address.port().to_le_bytes(), &[0; 32]].concat();
    let mut all_gather = |record: &[u8]| Ok([record, &other, &other].concat());
    connect_on(Ok(LOOPBACK), tuning, 0, 3, &mut all_gather, &within(LIMIT)).err().unwrap()
}

#[test]
fn a_silent_machine_is_lost_with_all_its_ranks() {
    // The kernel does not answer for a listener whose backlog is full.
    let listener = TcpListener::bind("127.0.0.2:0").unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let address = listener.local_addr().unwrap();
    let _backlog = TcpStream::connect(address).unwrap();
    let error = join_ranks_at(address, Tuning { silence: Duration::from_millis(200), ..TUNING });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[1, 2][..]), "{error}");
    assert!(error.to_string().contains("its machine, at 127.0.0.2, does not answer"), "{error}");
}

#[test]
fn a_listener_that_does_not_know_the_secret_gets_no_frame() {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let answers = thread::spawn(move || {
        each(listener.incoming().take(2), |stream| {
            let (mut stream, mut got) = (stream.unwrap(), Vec::new());
            stream.write_all(&[0; 64]).unwrap();
            stream.read_to_end(&mut got).unwrap()
        })
    });
    let error = join_ranks_at(address, TUNING).to_string();
    assert!(
        error.contains("is not part of this job") && error.contains("COMM_SOCKET_IFNAME"),
        "{error}"
    );
    assert_eq!(answers.join().unwrap(), [HELLO_BYTES; 2]);
}

#[test]
fn a_rank_that_cannot_listen_leaves_nobody_waiting() {
    let ips = vec![Ok(LOOPBACK), Err(Error::invalid("no such interface")), Ok(LOOPBACK)];
    let errors: Vec<_> = try_job(ips, TUNING).into_iter().map(|rank| rank.err().unwrap()).collect();
    assert_eq!((errors[0].ranks(), errors[2].ranks()), (&[1][..], &[1][..]));
    assert_eq!(errors[1].to_string(), "no such interface");
}

#[test]
fn strays_are_dropped_and_harm_nothing() {
    let mut ranks = job_with(16, Tuning { handshake: Duration::from_secs(1), ..TUNING });
    let address = ranks[0].membership.hub.router().mesh.addresses[0];
    let stray = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(LIMIT)).unwrap();
        _ = stream.write_all(bytes);
        stream
    };
    // This one has the right form, and claims a rank that has yet to connect.
    let hello = [&[1; 32][..], &5u64.to_le_bytes(), &[2; 32]].concat();
    let mut strays =
        vec![stray(&hello), stray(b"GET / HTTP/1.0\r\n\r\n"), stray(&vec![0xff; 1 << 20])];
    strays.extend((0..MAX_STRANGERS + 8).map(|_| stray(&[])));

    send(&mut *ranks[5].transport().unwrap().link, 0, b"real", &[]);
    assert_eq!(recv(&mut *ranks[0].transport().unwrap().link, None, true).1, b"real");
    for mut stray in strays {
        let mut got = Vec::new();
        let ending = stray.read_to_end(&mut got).map_err(|error| error.kind());
        assert!(matches!(ending, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ending:?}");
        assert!(got.len() <= 32, "it got more than the nonce");
    }
    each(&mut ranks, |rank| gather(rank, LIMIT).unwrap());
}

#[test]
fn a_rank_that_sends_a_malformed_frame_is_lost() {
    let header = Header { kind: Kind::Collective, group: WORLD, rank: 1, count: 0, code: 0 };
    for (header, len) in [(header, MAX_PAYLOAD_BYTES + 1), (Header { rank: 2, ..header }, 0)] {
        let ranks = job(2);
        ranks[1].membership.hub.router().mesh.send(0, header, [&vec![0; len], &[]]);
        assert!(lost(&*ranks[0].membership, 1).reason.contains("malformed frame"));
    }
}

/// Bytes that often begin with valid frames.
fn stream() -> impl Strategy<Value = Vec<u8>> {
    let word = || prop_oneof![4 => 0u64..4, 1 => any::<u64>(), 1 => Just(u64::MAX)];
    let bytes = || prop::collection::vec(any::<u8>(), 0..50);
    let frame =
        (0u64..8, [word(), word(), word(), word()], bytes()).prop_map(|(kind, words, payload)| {
            let words = std::iter::once(kind << 32 | payload.len() as u64).chain(words);
            words.flat_map(u64::to_le_bytes).chain(payload).collect::<Vec<u8>>()
        });
    (prop::collection::vec(frame, 0..12), bytes())
        .prop_map(|(frames, rest)| [frames.concat(), rest].concat())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_bytes_give_the_same_frames_however_they_are_cut(bytes in stream(), piece in 1usize..100) {
        let decode = |piece| {
            let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
            (bytes.chunks(piece).all(|bytes| decoder.feed(bytes, |frame| frames.push(frame))), frames)
        };
        let (is_valid, frames) = decode(usize::MAX);
        prop_assert_eq!(&(is_valid, frames.clone()), &decode(piece));
        let encode = |frame: &Frame| [&frame.header.encode(frame.payload.len()), frame.parts().0, frame.parts().1].concat();
        prop_assert!(bytes.starts_with(&frames.iter().flat_map(encode).collect::<Vec<u8>>()));

        // Nor do they lead a group to a rank that it does not have. A mesh that has stopped dials nobody.
        let (listener, addresses) = (Listener::bind(LOOPBACK).unwrap(), vec![SocketAddr::new(LOOPBACK, 0); 3]);
        let (mut mesh, mut group) = (Mesh::new(listener, 0, addresses, Secret([0; 32]), TUNING), Group::new(0, 0, vec![0, 1, 2]));
        mesh.stop();
        frames.into_iter().for_each(|frame| _ = group.receive(&mut mesh, 1, frame));
        prop_assert!(group.exits.keys().all(|rank| [1, 2].contains(rank)));
        prop_assert!(group.next_sender(0).is_none_or(|sender| sender == 1));
        prop_assert!(group.status_of(1).is_none_or(|status| status.awaited < 3));
    }
}
