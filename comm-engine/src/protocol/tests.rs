//! One router, fed what its peers might send: valid packets in any order, nearly valid ones, and noise.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use comm_core::wait::ExitReason;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::packet::{DataHeader, Exit, MessageCounts, Notice, Origin, Packet, RollCallId, Status};
use super::{Roster, Router, Traffic, WORLD};
use crate::network::{Event, MAX_BODY_BYTES, Network, Transport};

const SIZE: usize = 5;

/// A transport that gives out what a test has queued, and never has room.
#[derive(Clone, Default)]
struct Script(Arc<Mutex<VecDeque<Event>>>);

impl Transport for Script {
    fn try_send(&mut self, _: usize, _: &[u8]) -> io::Result<bool> {
        Ok(false)
    }

    fn try_recv(&mut self) -> io::Result<Option<Event>> {
        Ok(self.0.lock().unwrap().pop_front())
    }
}

/// Rank 0 of a world, which is also in group 1.
struct Subject {
    router: Router,
    script: Script,
    sent: [u32; SIZE],
}

impl Subject {
    fn new() -> Self {
        let script = Script::default();
        let mut network = Network::new(SIZE);
        network.add_transport(Box::new(script.clone()));
        let mut router = Router::new(0, SIZE, network).unwrap();
        router.enter(Roster { id: 1, rank: 1, members: vec![2, 0, 1] }).unwrap();
        Self { router, script, sent: [0; SIZE] }
    }

    /// Gives the packet its right number, so that it reaches the protocol.
    fn feed(&mut self, peer: usize, packet: &[u8]) {
        let bytes = [&self.sent[peer].to_le_bytes(), packet].concat();
        self.sent[peer] += 1;
        self.script.0.lock().unwrap().push_back(Event::Packet { peer, bytes });
        self.router.poll();
    }

    fn why_gone(&mut self, peer: usize) -> Option<String> {
        self.router.view(WORLD).departure(peer).map(|reason| reason.reason)
    }
}

fn from(sender: usize) -> Origin {
    Origin { group: WORLD, sender }
}

#[test]
fn a_peer_that_sends_past_its_credit_is_lost_and_takes_no_more_memory() {
    for body_len in [0, MAX_BODY_BYTES] {
        let mut subject = Subject::new();
        let header = DataHeader { origin: from(1), traffic: Traffic::Collectives, head_len: 0 };
        let packet = [&header.encode()[..], &vec![0; body_len]].concat();
        for _ in 0..2 * (4 << 20) / (body_len + 64) {
            subject.feed(1, &packet);
        }
        assert!(subject.why_gone(1).unwrap().contains("malformed"));
        let mut view = subject.router.view(WORLD);
        let held = std::iter::from_fn(|| view.take_frame(1, Traffic::Collectives)).count();
        assert_eq!(held, (4 << 20) / (body_len + 64));
    }
}

#[test]
fn questions_that_cannot_be_answered_do_not_pile_up() {
    let mut subject = Subject::new();
    for number in 1..20_000 {
        let roll_call = RollCallId { number, collectives: 0 };
        let absence = Notice::Absence { id: roll_call, rank: 3, status: None };
        for notice in [Notice::Query { rank: 0 }, Notice::RollCall(roll_call), absence] {
            subject.feed(1, &Packet::Notice(from(1), notice).encode());
        }
    }
    assert!((1..SIZE).all(|peer| subject.router.network.backlog(peer) < 5000));
}

#[test]
fn a_world_of_another_size_is_named() {
    let mut subject = Subject::new();
    subject.feed(1, &Packet::Greeting { size: 4 }.encode());
    assert_eq!(subject.why_gone(1).unwrap(), "its world has 4 ranks, and this rank's has 5");
}

#[test]
fn a_rank_that_has_left_because_of_a_kill_is_not_blamed() {
    let mut subject = Subject::new();
    let killed = ExitReason::new(ExitReason::KILLED);
    let reason = ExitReason { hops: 1, ..ExitReason::new("lost rank 3") };
    let exit = Exit { collectives: 1, message_counts: Some(MessageCounts::default()), reason };
    subject.feed(1, &Packet::Killed { rank: 3, reason: killed.clone() }.encode());
    subject.feed(1, &Packet::Notice(from(1), Notice::Left { rank: 1, exit }).encode());
    let mut view = subject.router.view(WORLD);
    let reason = view.departure_once_drained(1).unwrap();
    assert_eq!(view.with_culprits(1, reason).culprits, [(3, killed)]);
}

fn word() -> impl Strategy<Value = u64> {
    prop_oneof![8 => 0u64..6, 1 => any::<u64>(), 1 => Just(u64::MAX)]
}

fn packet() -> impl Strategy<Value = Packet> {
    (0..13, [word(), word(), word(), word(), word()], "[a-z]{0,20}").prop_map(
        |(kind, words, text)| {
            let [group, sender, a, b, c] = words;
            let origin = Origin { group: group % 3, sender: sender as usize };
            let rank = a as usize;
            let traffic = if b % 2 == 0 { Traffic::Collectives } else { Traffic::Messages };
            let reason = ExitReason::from_code(c as u32 & 0xff0f | 1, || text.clone()).unwrap();
            let status = Status { collectives: c, activity: text };
            let id = RollCallId { number: b, collectives: c };
            let message_counts =
                (b % 2 == 0).then_some(MessageCounts { sent: b, segments_received: c });
            let notice = match kind {
                0 => return Packet::Greeting { size: rank },
                1 => return Packet::Ended(reason),
                2 => return Packet::Killed { rank, reason },
                3 => return Packet::Broken(reason),
                4 => return Packet::Data(DataHeader { origin, traffic, head_len: 0 }),
                5 => return Packet::Credit { origin, traffic, amount: c },
                6 => Notice::Query { rank },
                7 => Notice::Reply(status),
                8 => Notice::Left { rank, exit: Exit { collectives: b, message_counts, reason } },
                9 => Notice::RollCall(id),
                10 => Notice::Facts(vec![a, b, c]),
                11 => Notice::DroppedGroup,
                _ => Notice::Absence { id, rank, status: (c % 2 == 0).then_some(status) },
            };
            Packet::Notice(origin, notice)
        },
    )
}

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    let changed =
        (packet(), any::<prop::sample::Index>(), any::<u8>()).prop_map(|(packet, at, byte)| {
            let mut bytes = packet.encode();
            let at = at.index(bytes.len());
            if byte < 64 {
                bytes.truncate(at)
            } else {
                bytes[at] = byte
            }
            bytes
        });
    prop_oneof![
        8 => packet().prop_map(|packet| packet.encode()),
        2 => changed,
        1 => prop::collection::vec(any::<u8>(), 0..100),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn a_packet_survives_its_encoding(packet in packet()) {
        prop_assert_eq!(Packet::decode(&packet.encode()), Some(packet));
    }

    #[test]
    fn no_packets_lead_to_a_rank_that_does_not_exist(packets in prop::collection::vec((1..SIZE, bytes()), 0..30)) {
        let mut subject = Subject::new();
        for (peer, packet) in packets {
            subject.feed(peer, &packet);
        }
        for (id, size) in [(WORLD, SIZE), (1, 3)] {
            let mut view = subject.router.view(id);
            view.enter_collective();
            let mut named = view.lost_to_collective(&[2], Vec::new(), std::time::Duration::MAX);
            named.extend(view.killed().into_iter().chain(view.aborted()));
            prop_assert!(named.iter().all(|(rank, _)| *rank < size));
            prop_assert!(view.absent().iter().all(|missing| missing.rank < size));
            prop_assert!(view.next_sender(0).is_none_or(|sender| sender < size));
        }
        subject.router.end(&ExitReason::dropped(), None);
    }
}
