//! Jobs whose ranks are threads, on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use comm_core::BackendKind;
use comm_core::backend::{
    Backend, Buffers, Call, Fingerprint, Link as Frames, Pattern, Presence, Subgroup, Verdict,
    gather_records,
};
use comm_core::wait::{ExitReason, sleep_until};
use comm_engine::{Event, MAX_PACKET_BYTES, Transport};
use proptest::prelude::*;

use super::frame::{Decoder, prefix};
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

/// One rank: its world on the engine, and its sockets.
struct Control {
    world: Box<dyn Backend>,
    mesh: Arc<Mutex<Mesh>>,
}

impl Deref for Control {
    type Target = dyn Backend;

    fn deref(&self) -> &Self::Target {
        &*self.world
    }
}

impl DerefMut for Control {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut *self.world
    }
}

fn join(link: Link, rank: usize) -> Result<Control> {
    let mesh = link.mesh.clone();
    let size = lock(&mesh).addresses.len();
    let identity = Identity { kind: BackendKind::Nccl, rank, size };
    let forming = meet(link, identity, &Settings::default(), &within(LIMIT))?;
    Ok(Control { world: forming.into_flat_backend(), mesh })
}

/// Each rank's link, and the records that they have swapped.
fn try_links(ips: Vec<Result<IpAddr>>, tuning: Tuning) -> (Vec<Result<Link>>, Vec<u8>) {
    let records = Mutex::new(vec![Vec::new(); ips.len()]);
    let barrier = Barrier::new(ips.len());
    let links = each(ips.into_iter().enumerate(), |(rank, ip)| {
        open(ip, tuning, rank, &mut |record: &[u8]| {
            records.lock().unwrap()[rank] = record.to_vec();
            barrier.wait();
            Ok(records.lock().unwrap().concat())
        })
    });
    (links, records.into_inner().unwrap().concat())
}

fn links(size: usize, tuning: Tuning) -> Vec<Link> {
    try_links(vec![Ok(LOOPBACK); size], tuning).0.into_iter().map(Result::unwrap).collect()
}

fn job_with(size: usize, tuning: Tuning) -> Vec<Control> {
    each(links(size, tuning).into_iter().enumerate(), |(rank, link)| join(link, rank).unwrap())
}

fn job(size: usize) -> Vec<Control> {
    job_with(size, TUNING)
}

/// A collective that tells the peers of its failure, as the core does.
fn gather(rank: &mut dyn Backend, timeout: Duration) -> Result<Vec<u8>> {
    let outcome = gather_records(rank, &[rank.rank() as u8], &within(timeout));
    if let Err(error) = &outcome {
        rank.monitor().fail(&ExitReason::of(error));
    }
    outcome
}

fn next_event(link: &mut Link) -> Event {
    let mut event = None;
    eventually(|| {
        event = link.try_recv().unwrap();
        event.is_some()
    });
    event.unwrap()
}

#[test]
fn packets_that_come_while_a_rank_is_still_starting_are_kept() {
    let gathered = each(links(2, TUNING).into_iter().enumerate(), |(rank, link)| {
        thread::sleep(Duration::from_millis(300) * rank as u32);
        gather(&mut *join(link, rank).unwrap(), LIMIT).unwrap()
    });
    assert_eq!(gathered, [[0, 1], [0, 1]]);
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
    lock(&rank.mesh).shut();
}

fn send(link: &mut dyn Frames, peer: usize, head: &[u8], body: &[u8]) {
    eventually(|| link.try_send(peer, head, body, false).unwrap());
}

fn recv(link: &mut dyn Frames, peer: Option<usize>, takes: bool) -> (usize, Vec<u8>, Vec<u8>) {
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
    for (size, lens) in [(1, &[3][..]), (3, &[1, (5 << 20) + 77]), (5, &[9, 100_001])] {
        let mut ranks = job(size);
        for &len in lens {
            let records: Vec<_> = (0..size).map(|rank| record(rank, len)).collect();
            let all = each(&mut ranks, |rank| {
                let own = &records[rank.rank()];
                gather_records(&mut **rank, own, &within(LIMIT)).unwrap()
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
    each(&mut ranks, |rank| gather(&mut **rank, LIMIT).unwrap());
    // These two are no neighbours, and dial each other at once.
    each(ranks.iter_mut().step_by(5).take(2), |rank| {
        let (own, mut link) = (rank.rank(), rank.transport().unwrap().link);
        send(&mut *link, 5 - own, &[own as u8], &[]);
        assert_eq!(recv(&mut *link, None, true), (5 - own, vec![5 - own as u8], vec![]));
    });
    let dialed = lock(&ranks[0].mesh).dialed();
    assert_eq!(dialed, [1, 2, 4, 5, 8, 12, 14, 15]);
}

#[test]
fn unread_messages_hold_up_only_their_own_sender_and_group() {
    let mut ranks = job(3);
    let mut others = split(&mut ranks, 7, &[2, 0]);
    let mut links: Vec<_> = ranks.iter_mut().map(|rank| rank.transport().unwrap().link).collect();
    let body = vec![9; links[0].limits(2).frame];
    // With what each packet costs beside its body, one more would pass the window of 16 MiB.
    let count = ((16 << 20) / body.len() - 1) as u8;
    (0..count).for_each(|index| send(&mut *links[0], 2, &[index], &body));
    eventually(|| links[0].is_flushed(2).unwrap());
    assert!(!links[0].try_send(2, &[], &body, false).unwrap());

    assert_eq!(each(&mut ranks, |rank| gather(&mut **rank, LIMIT).unwrap())[2], [0, 1, 2]);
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
    let stopped = lock(&ranks[0].mesh);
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
    for error in each(calling, |rank| gather(&mut **rank, LIMIT).unwrap_err()) {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::PeerLost, &[5][..]), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
    ranks
}

#[test]
fn every_survivor_names_a_killed_rank() {
    for rank in fails_beside_a_late_rank(kill, ExitReason::KILLED) {
        eventually(|| rank.monitor().killed() == Some(5));
    }
}

#[test]
fn every_survivor_hears_of_an_abort() {
    let reason = ExitReason { aborts_work: true, ..ExitReason::new("out of memory") };
    for rank in fails_beside_a_late_rank(|rank| rank.monitor().fail(&reason), "out of memory") {
        eventually(|| rank.monitor().aborted() == [(5, reason.clone())]);
        assert_eq!(rank.monitor().killed(), None);
    }
}

#[test]
fn facts_reach_every_rank_in_order_even_when_its_neighbours_have_let_go() {
    let mut ranks = job(11);
    let monitors: Vec<_> = ranks.iter().map(|rank| rank.monitor()).collect();
    monitors[5].fail(&ExitReason::new("enough"));
    monitors[5].share(&[3, 1]);
    monitors[5].share(&[1, 2]);
    for monitor in &monitors {
        eventually(|| monitor.facts() == [3, 1, 2]);
    }
    assert!(!monitors[0].has_let_go(5));

    // Ranks 0 and 4 are not neighbours.
    let [first, second] = [0, 4].map(|rank| monitors[rank].clone());
    drop(monitors);
    ranks.retain(|rank| [0, 4].contains(&rank.rank()));
    second.share(&[7]);
    for peer in 1..11 {
        eventually(|| first.has_let_go(peer) == (peer != 4));
    }
    eventually(|| first.facts() == [3, 1, 2, 7]);
}

#[test]
fn ranks_that_leave_after_their_last_collective_fail_nobody() {
    let left = each(job(11), |mut rank| {
        (0..20).for_each(|_| assert_eq!(gather(&mut *rank, LIMIT).unwrap().len(), 11));
        (rank.rank() == 0).then_some(rank)
    });
    let mut stayer = left.into_iter().flatten().next().unwrap();
    let presence = stayer.transport().unwrap().presence;
    (1..11).for_each(|peer| assert!(lost(&*presence, peer).is_orderly));
    assert_eq!(stayer.monitor().killed(), None);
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
    each(&mut ranks, |rank| gather(&mut **rank, LIMIT).unwrap());
}

#[test]
fn a_timeout_names_the_late_rank_and_what_it_is_doing() {
    // The larger group holds a roll call.
    for size in [9, 20] {
        let mut ranks = job(size);
        let late = ranks.remove(4);
        late.monitor().report(Some("in recv from rank 2"));
        for error in
            each(&mut ranks, |rank| gather(&mut **rank, Duration::from_secs(2)).unwrap_err())
        {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[4][..]), "{error}");
            assert!(error.to_string().contains("(it is in recv from rank 2)"), "{error}");
        }
    }
}

#[test]
fn a_stopped_rank_is_late_and_not_lost() {
    for size in [2, 20] {
        let mut ranks = job(size);
        let stopped = ranks.remove(1);
        let _sockets = lock(&stopped.mesh);
        for error in
            each(&mut ranks, |rank| gather(&mut **rank, Duration::from_secs(2)).unwrap_err())
        {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
            assert!(error.to_string().contains("it is not answering at 127.0.0.1:"), "{error}");
        }
    }
}

/// Rank 0's error in a job of 3, whose other ranks are said to be at `address`.
fn join_ranks_at(address: SocketAddr, tuning: Tuning) -> Error {
    let IpAddr::V4(ip) = address.ip() else { panic!("{address} is not IPv4") };
    let other =
        [&ip.to_ipv6_mapped().octets()[..], &address.port().to_le_bytes(), &[0; 32]].concat();
    let mut all_gather = |record: &[u8]| Ok([record, &other, &other].concat());
    join(open(Ok(LOOPBACK), tuning, 0, &mut all_gather).unwrap(), 0).err().unwrap()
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
    let errors: Vec<_> =
        try_links(ips, TUNING).0.into_iter().map(|rank| rank.err().unwrap()).collect();
    assert_eq!((errors[0].ranks(), errors[2].ranks()), (&[1][..], &[1][..]));
    assert_eq!(errors[1].to_string(), "no such interface");
}

#[test]
fn strays_are_dropped_and_harm_nothing() {
    let mut ranks = job_with(16, Tuning { handshake: Duration::from_secs(1), ..TUNING });
    let address = lock(&ranks[0].mesh).addresses[0];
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
    each(&mut ranks, |rank| gather(&mut **rank, LIMIT).unwrap());
}

#[test]
fn the_secret_in_the_store_lets_nobody_in_once_the_ranks_have_met() {
    let (links, in_store) = try_links(vec![Ok(LOOPBACK); 16], TUNING);
    let mut ranks =
        each(links.into_iter().enumerate(), |(rank, link)| join(link.unwrap(), rank).unwrap());

    // Rank 5 has not connected to rank 0, so nothing but the secret stands in the way of one that claims to be it.
    let (addresses, secret) = read_records(&in_store).unwrap();
    let mesh = Mesh::new(Listener::bind(LOOPBACK).unwrap(), 5, addresses, secret, TUNING);
    let mut stranger = Link::start(mesh).unwrap();
    assert!(stranger.try_send(0, b"nonsense").unwrap());
    assert_eq!(next_event(&mut stranger), Event::Closed { peer: 0 });

    send(&mut *ranks[5].transport().unwrap().link, 0, b"real", &[]);
    assert_eq!(recv(&mut *ranks[0].transport().unwrap().link, None, true).1, b"real");
}

#[test]
fn a_rank_that_sends_a_malformed_frame_is_lost() {
    for (len, words) in [(MAX_PACKET_BYTES + 1, "malformed frame"), (9, "packets are malformed")] {
        let mut ranks = job(2);
        assert!(lock(&ranks[1].mesh).try_send(0, &vec![0xff; len]));
        assert!(lost(&*ranks[0].transport().unwrap().presence, 1).reason.contains(words));
    }
}

/// Bytes that often begin with valid frames.
fn stream() -> impl Strategy<Value = Vec<u8>> {
    let bytes = || prop::collection::vec(any::<u8>(), 0..50);
    let frame = bytes().prop_map(|packet| [&prefix(&packet)[..], &packet].concat());
    (prop::collection::vec(frame, 0..12), bytes())
        .prop_map(|(frames, rest)| [frames.concat(), rest].concat())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_bytes_give_the_same_packets_however_they_are_cut(bytes in stream(), piece in 1usize..100) {
        let decode = |piece| {
            let (mut decoder, mut packets) = (Decoder::default(), Vec::new());
            (bytes.chunks(piece).all(|bytes| decoder.feed(bytes, |packet| packets.push(packet))), packets)
        };
        let (is_valid, packets) = decode(usize::MAX);
        prop_assert_eq!(&(is_valid, packets.clone()), &decode(piece));
        let encode = |packet: &Vec<u8>| [&prefix(packet)[..], packet].concat();
        prop_assert!(bytes.starts_with(&packets.iter().flat_map(encode).collect::<Vec<u8>>()));
    }
}
