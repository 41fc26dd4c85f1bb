//! A transport of the user's own, and a sample of the runs on the simulated network.

use std::io;
use std::time::Duration;

use comm_api::prelude::*;
use comm_api::transport::{Event, Transport};
use comm_api::{BackendKind, Config, ErrorKind};
use comm_tests::harness::job::Job;
use comm_tests::harness::{eventually, expect_error, is_full, shard};
use comm_tests::simulation::{Habits, Mishap, Network, Port, Run, on_each_rank};
use comm_tests::suite::Options;

fn simulate(args: &str) {
    let job = Job::command(env!("CARGO_BIN_EXE_simulate")).args(args.split_whitespace());
    job.limit(Duration::from_secs(600)).run().assert_success();
}

#[test]
fn random_programs_give_the_right_values_or_blame_the_right_rank() {
    simulate("runs 100");
}

#[test]
fn a_rank_that_dies_before_its_greetings_is_blamed() {
    for seed in [1451, 1503, 2407, 3501, 3597] {
        let run = Run::draw(seed);
        assert!(run.plot.is_some_and(|plot| plot.after <= 2), "{run:?}");
        assert_eq!(run.check(), Ok(Some(Mishap::Kill)));
    }
}

#[test]
fn changed_packets_cause_no_panic_or_hang() {
    simulate("garbled 30 --jobs 10");
}

#[test]
fn an_absent_rank_among_66_is_named_over_few_connections() {
    simulate("large 66");
}

#[test]
fn the_suite_passes_on_a_transport() {
    let network = Network::new(3, Habits { capacity: 2, hesitation: 10, ..Habits::PROMPT }, None);
    let sample = (shard("transport", 24), 24);
    let options = Options { shard: (!is_full()).then_some(sample), ..Options::default() };
    on_each_rank(&network, 3, &Config::new(), 0, |_, world| {
        let world = world.unwrap();
        assert_eq!((world.backend(), world.local_rank()), (BackendKind::Custom, 0));
        let report = comm_tests::check_conformance(&world, &options).unwrap();
        assert!(report.passed(), "{report}");
    });
    eventually("the transports to be dropped", || network.is_deserted().then_some(()));
}

/// Does something else with the packet that has this index, and with none of the others.
struct Faulty {
    port: Port,
    countdown: Option<usize>,
    fault: fn(&mut Port, usize, &[u8]) -> io::Result<bool>,
}

impl Transport for Faulty {
    fn try_send(&mut self, peer: usize, packet: &[u8]) -> io::Result<bool> {
        let is_due = self.countdown == Some(0);
        self.countdown = self.countdown.and_then(|left| left.checked_sub(1));
        if is_due {
            (self.fault)(&mut self.port, peer, packet)
        } else {
            self.port.try_send(peer, packet)
        }
    }

    fn try_recv(&mut self) -> io::Result<Option<Event>> {
        self.port.try_recv()
    }
}

/// The outcomes of rank 0, whose transport has the fault, and of rank 1, which it sends numbers.
fn send_numbers(
    fault: fn(&mut Port, usize, &[u8]) -> io::Result<bool>,
) -> [comm_api::Result<()>; 2] {
    let network = Network::new(2, Habits::PROMPT, None);
    let run = |rank: usize| {
        let countdown = (rank == 0).then_some(20);
        let transport = Faulty { port: network.port(rank, 0), countdown, fault };
        let world = comm_api::connect_over(transport, rank, 2, Config::new())?;
        for number in 0..40u32 {
            if rank == 0 {
                world.send(&number, 1)?;
            } else {
                let mut received = u32::MAX;
                world.recv(&mut received, 0)?;
                assert_eq!(received, number);
            }
        }
        world.barrier()
    };
    std::thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || run(rank))).map(|it| it.join().unwrap())
    })
}

#[test]
fn a_transport_that_loses_or_repeats_a_packet_causes_an_error() {
    let lose = send_numbers(|_, _, _| Ok(true));
    let repeat = send_numbers(|port, peer, packet| {
        port.try_send(peer, packet).and_then(|_| port.try_send(peer, packet))
    });
    for [_, receiver] in [lose, repeat] {
        expect_error(receiver, ErrorKind::PeerLost, &["lost rank 0", "out of order"]);
    }
}

#[test]
fn a_transport_that_fails_or_panics_ends_its_world() {
    let [sender, receiver] = send_numbers(|_, _, _| Err(io::Error::other("no carrier")));
    expect_error(sender, ErrorKind::Backend, &["the transport has failed: no carrier"]);
    expect_error(receiver, ErrorKind::PeerLost, &["lost rank 0", "no carrier"]);
    let [sender, _] = send_numbers(|_, _, _| panic!("on purpose"));
    expect_error(sender, ErrorKind::Backend, &["the transport has panicked"]);
}

#[test]
fn wrong_arguments_are_refused() {
    let connect = |rank, size, config| {
        comm_api::connect_over(Network::new(1, Habits::PROMPT, None).port(0, 0), rank, size, config)
    };
    let invalid = ErrorKind::InvalidArgument;
    expect_error(connect(1, 1, Config::new()), invalid, &["less than the size"]);
    expect_error(connect(0, 0, Config::new()), invalid, &["the size is 0"]);
    expect_error(
        connect(0, 1, Config::new().backend(BackendKind::Mpi)),
        invalid,
        &["cannot be mpi"],
    );
    assert_eq!(connect(0, 1, Config::new()).unwrap().duplicate().unwrap().size(), 1);
}
