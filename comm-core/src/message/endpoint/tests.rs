//! An endpoint whose peers send anything: it never panics, holds no more than its windows, and ends
//! every call.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::call::{CallId, Finish, NewCall, Outcome, Started};
use super::flow::Amount;
use super::frame::{Control, DATA_HEAD, Header, MORE_HEAD, Route};
use super::ledger::{Endpoint, EndpointSettings};
use super::losses::Departed;
use super::stalls::Clocks;
use super::unexpected::Data;
use crate::backend::{Limits, Link, Medium, Presence, Take, Transport};
use crate::base::limits::MAX_HEAD_BYTES;
use crate::base::{DType, Error, Result, lock};
use crate::buffer::{Layout, Placement};
use crate::message::transfer::Lent;
use crate::record::{Intent, Options, Record, Tick};
use crate::wait::{ExitReason, MissingRank, Pace, peer_lost};

/// So many that a pair has the least window: these messages, and these eager bytes.
const RANKS: usize = 1025;
const WINDOW: [usize; 2] = [1024, 512 << 10];

/// A frame's sender, head and body.
type Inbox = Arc<Mutex<VecDeque<(usize, Vec<u8>, Vec<u8>)>>>;

/// Delivers the frames in the order that they were added, and takes all that it is sent.
struct MockLink {
    inbox: Inbox,
    segment: usize,
}

impl Link for MockLink {
    fn limits(&self, _: usize) -> Limits {
        Limits { medium: Medium::Network, frame: 1024, least_frame: 1024, segment: self.segment }
    }

    fn try_send(&mut self, _: usize, head: &[u8], body: &[u8], _: bool) -> Result<bool> {
        assert!(head.len() <= MAX_HEAD_BYTES && body.len() <= 1024);
        Ok(true)
    }

    fn try_recv(&mut self, _: Option<usize>, take: Take<'_>) -> Result<bool> {
        let mut inbox = lock(&self.inbox);
        let Some((sender, head, body)) = inbox.front() else { return Ok(false) };
        if take(*sender, head, body)? {
            inbox.pop_front();
        }
        Ok(true)
    }

    unsafe fn start_send(&mut self, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn start_recv(&mut self, _: usize, _: &mut [u8]) -> Result<()> {
        Ok(())
    }
}

/// Only a wait asks after the peers, and an endpoint never waits.
struct Unasked;

impl Presence for Unasked {
    fn departure(&self, _: usize) -> Option<ExitReason> {
        unreachable!()
    }

    fn missing(&self, _: &[usize]) -> Vec<MissingRank> {
        unreachable!()
    }

    fn pace(&self) -> Pace {
        unreachable!()
    }

    fn wakes(&self) -> bool {
        unreachable!()
    }

    fn sleep_unless(&self, _: Duration, _: &mut dyn FnMut() -> bool) {
        unreachable!()
    }

    fn ring(&self) {
        unreachable!()
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// A peer sends a frame this many times: a head, and a body of this length.
    Frame {
        peer: usize,
        head: Vec<u8>,
        body: usize,
        times: usize,
    },
    /// A started call.
    Post {
        tag: u32,
        is_synchronous: bool,
        list: Vec<Posted>,
    },
    Withdraw(Index),
    /// Its handle is dropped. Its messages return with no data, so later receives wait for them
    /// until the end.
    Disown(Index),
    Probe(Option<usize>, u32),
    Poll,
    /// Reads all that has come, as a collective does.
    Drain,
    /// Looks for stranded calls, after this peer if any has left in good order.
    Review(Option<usize>),
    Close,
}

/// With a length, and a peer.
#[derive(Clone, Debug)]
enum Posted {
    Send(usize, usize),
    Recv(usize, Option<usize>),
    RecvTensor(Option<usize>),
}

fn intent(tag: u32) -> Intent {
    Intent { tag, ..Intent::default() }
}

fn header(tag: u32) -> Header {
    Header::new(&intent(tag), &Options::default())
}

fn message_head(tag: u32, route: Route, len: usize) -> Vec<u8> {
    let layout = Layout::new(DType::U8, len, None);
    header(tag).encode(route, &layout, false, &mut [0; MAX_HEAD_BYTES]).to_vec()
}

/// Counts the calls that have ended.
#[derive(Default)]
struct Ended(AtomicUsize);

impl Finish for Ended {
    fn finish(&self, _: Outcome, _: Tick) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// Rank 0.
struct Rank {
    endpoint: Endpoint,
    inbox: Inbox,
    calls: Vec<CallId>,
    disowned: BTreeSet<CallId>,
    departed: Departed,
    clocks: Clocks,
    ended: Arc<Ended>,
    /// Those of all calls so far.
    buffers: Vec<Vec<u8>>,
}

impl Rank {
    fn new(segment: usize) -> Self {
        let inbox = Inbox::default();
        let link = Box::new(MockLink { inbox: inbox.clone(), segment });
        let transport = Transport { link, presence: Arc::new(Unasked), device: None };
        let settings = EndpointSettings {
            rank: 0,
            size: RANKS,
            chunk_limit: 4096,
            placement: Placement::Host,
        };
        Self {
            endpoint: Endpoint::new(settings, transport),
            inbox,
            calls: Vec::new(),
            disowned: BTreeSet::new(),
            departed: Departed::new(),
            clocks: Clocks::default(),
            ended: Arc::default(),
            buffers: Vec::new(),
        }
    }

    fn post(&mut self, intent: &Intent, options: &Options, list: &[Posted]) -> Result<()> {
        let first = self.buffers.len();
        self.buffers.resize(first + list.len(), vec![0; 5000]);
        let mut transfers = Vec::new();
        for (posted, buffer) in list.iter().zip(&mut self.buffers[first..]) {
            transfers.push(match *posted {
                Posted::Send(len, dst) => Lent::send(&buffer[..len], dst)?,
                Posted::Recv(len, src) => Lent::recv(&mut buffer[..len], src)?,
                Posted::RecvTensor(src) => Lent::RecvTensor(src),
            });
        }
        let mut call = NewCall::new(intent, options, &transfers);
        let record = Record { number: 0, start: Tick::default() };
        call.started = Some(Started { task: self.ended.clone(), record });
        call.keeps_receipts = true;
        let endpoint = &mut self.endpoint;
        // SAFETY: the buffers are on the heap, and are kept unused until the endpoint is dropped.
        let posted = unsafe {
            let sent = endpoint.post_sends(&mut call, &transfers);
            sent.and_then(|()| endpoint.post_receives(&mut call, &mut transfers, None))
        };
        if let Some(id) = call.id {
            endpoint.seal(id);
            self.calls.push(id);
        }
        posted
    }

    fn take(&mut self, step: Step) -> Result<()> {
        let endpoint = &mut self.endpoint;
        match step {
            Step::Frame { peer, head, body, times } => {
                lock(&self.inbox).extend(vec![(peer, head, vec![1; body]); times]);
            }
            Step::Post { tag, is_synchronous, list } => {
                self.post(&intent(tag), &Options { is_synchronous, ..Options::default() }, &list)?;
            }
            Step::Withdraw(_) | Step::Disown(_) if self.calls.is_empty() => {}
            Step::Disown(index) => {
                // A handle is dropped only once.
                let id = *index.get(&self.calls);
                if self.disowned.insert(id) {
                    endpoint.disown(id)?;
                }
            }
            Step::Withdraw(index) => endpoint.withdraw(*index.get(&self.calls)),
            Step::Probe(src, tag) => _ = endpoint.probe(src, header(tag))?,
            Step::Poll => _ = endpoint.poll()?,
            Step::Drain => while endpoint.drain(None)? && !lock(&self.inbox).is_empty() {},
            Step::Review(left) => {
                self.departed.extend(left.map(|peer| (peer, ExitReason::orderly("it has exited"))));
                endpoint.review(&mut self.clocks, Duration::from_secs(1));
                endpoint.read_last_frames(&self.departed)?;
                endpoint.end_stranded(&self.departed, |_, lost| peer_lost(Vec::from_iter(lost)))?;
            }
            Step::Close => endpoint.close(),
        }
        Ok(())
    }

    fn finish_calls(&mut self) {
        while let Some(finished) = self.endpoint.take_finished() {
            finished.started.task.finish(finished.outcome, Tick::default());
        }
    }

    /// The messages from `peer` that no receive has taken, and their eager bytes.
    fn held(&self, peer: usize) -> [usize; 2] {
        let all = self
            .endpoint
            .ledger
            .unexpected
            .iter()
            .filter(|(_, it)| it.source == peer && !it.is_returned);
        all.fold([0; 2], |[messages, bytes], (_, message)| match &message.data {
            Data::Host { bytes: data, .. } if message.route == Route::Eager => {
                [messages + 1, bytes + data.len()]
            }
            _ => [messages + 1, bytes],
        })
    }

    /// Returns the error that ended the steps, if one did.
    fn play(&mut self, steps: Vec<Step>) -> Result<()> {
        let played = steps.into_iter().try_for_each(|step| {
            let taken = self.take(step);
            for held in [self.held(1), self.held(2)] {
                assert!(held[0] <= WINDOW[0] && held[1] <= WINDOW[1], "{held:?}");
            }
            taken.map(|()| self.finish_calls())
        });
        self.endpoint.shut(&Error::backend("the test is over"));
        self.finish_calls();
        assert_eq!((self.ended.0.load(Relaxed), self.endpoint.is_idle()), (self.calls.len(), true));
        played
    }
}

/// Few lengths, so that many messages fit their receives.
fn length() -> impl Strategy<Value = usize> {
    select(&[0, 8, 8, 8, 1024, 5000][..])
}

fn control() -> impl Strategy<Value = Control> {
    let number = || prop_oneof![4 => 0..3u64, 1 => any::<u64>()];
    prop_oneof![
        3 => number().prop_map(|number| Control::Clear { number }),
        1 => number().prop_map(|number| Control::ClearDirect { number, is_whole: true, timestamp: [1; 3] }),
        1 => number().prop_map(|number| Control::Commit { number, timestamp: [1; 3] }),
        3 => (number(), number()).prop_map(|(messages, bytes)| Control::Credit(Amount { messages, bytes })),
        1 => (number(), number()).prop_map(|(messages, bytes)| Control::SegmentCredit(Amount { messages, bytes })),
        4 => Just(Control::Closing),
        4 => Just(Control::Closed),
    ]
}

/// A head and the length of a body. Most are whole messages and offers, so that a run gets far.
fn frame() -> impl Strategy<Value = (Vec<u8>, usize)> {
    let eager = |tag, len, body| (message_head(tag, Route::Eager, len), body);
    let routes = select(&[Route::Rendezvous, Route::Direct { is_whole: true }][..]);
    prop_oneof![
        10 => (0..2u32, length()).prop_map(move |(tag, len)| eager(tag, len, len)),
        6 => (0..2u32, routes, length()).prop_map(|(tag, route, len)| (message_head(tag, route, len), 0)),
        1 => (0..2u32, length(), length()).prop_map(move |(tag, len, body)| eager(tag, len, body)),
        1 => (select(&[MORE_HEAD, DATA_HEAD][..]), length()).prop_map(|(head, body)| (head.to_vec(), body)),
        3 => control().prop_map(|control| (control.encode().concat(), 0)),
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let (peer, source) = (|| 1..3usize, || prop::option::of(0..3usize));
    let damage = (frame(), prop::collection::vec(any::<(Index, u8)>(), 1..3), any::<Index>());
    let damaged = damage.prop_map(|((mut head, body), changes, cut)| {
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut head) = byte);
        head.truncate(cut.index(4 * head.len()));
        (head, body)
    });
    let noise = (prop::collection::vec(any::<u8>(), 0..100), length());
    let frames = prop_oneof![40 => frame(), 3 => damaged, 1 => noise];
    let senders = prop_oneof![100 => peer(), 1 => select(&[0, RANKS, usize::MAX][..])];
    let times = prop_oneof![40 => Just(1), 1 => select(&[100, 600][..])];
    let posted = prop_oneof![
        (length(), 0..3usize).prop_map(|(len, dst)| Posted::Send(len, dst)),
        (length(), source()).prop_map(|(len, src)| Posted::Recv(len, src)),
        source().prop_map(Posted::RecvTensor),
    ];
    prop_oneof![
        12 => (senders, frames, times).prop_map(|(peer, (head, body), times)| Step::Frame { peer, head, body, times }),
        8 => (0..2u32, prop::bool::weighted(0.2), prop::collection::vec(posted, 1..3))
            .prop_map(|(tag, is_synchronous, list)| Step::Post { tag, is_synchronous, list }),
        2 => any::<Index>().prop_map(Step::Withdraw),
        3 => any::<Index>().prop_map(Step::Disown),
        1 => (source(), 0..2u32).prop_map(|(src, tag)| Step::Probe(src, tag)),
        4 => Just(Step::Poll),
        4 => Just(Step::Drain),
        2 => prop::option::weighted(0.2, peer()).prop_map(Step::Review),
        1 => Just(Step::Close),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_frames_are_taken_or_refused_within_the_window(
        segment in select(&[0, 3000][..]),
        steps in prop::collection::vec(step(), 0..60),
    ) {
        _ = Rank::new(segment).play(steps);
    }
}

#[test]
fn a_full_window_is_held_and_one_more_message_is_refused() {
    for (route, len, times) in [
        (Route::Eager, 0, WINDOW[0]),
        (Route::Rendezvous, 5000, WINDOW[0]),
        (Route::Eager, 4096, 128),
    ] {
        let (mut rank, body) = (Rank::new(0), if route == Route::Eager { len } else { 0 });
        let flood = |times| Step::Frame { peer: 1, head: message_head(0, route, len), body, times };
        rank.take(flood(times)).and_then(|()| rank.take(Step::Drain)).unwrap();
        assert_eq!(rank.held(1), [times, times * body]);
        let error = rank.play(vec![flood(1), Step::Drain]).unwrap_err();
        assert!(error.to_string().contains("rank 1 sent more than it had room for"), "{error}");
    }
}

/// The mock link takes every segment at once, as a network library does that sends them eagerly.
#[test]
fn segments_run_at_most_16_ahead_of_their_credits() {
    let mut rank = Rank::new(100);
    rank.post(&intent(0), &Options::default(), &[Posted::Send(5000, 1)]).unwrap();
    let mut sent_after = |control: Control| {
        let head = control.encode().as_flattened().to_vec();
        rank.take(Step::Frame { peer: 1, head, body: 0, times: 1 })?;
        while rank.endpoint.poll()? {}
        let (_, request) = rank.endpoint.ledger.requests.iter().next().unwrap();
        Result::Ok(request.cursor.moved)
    };
    let credit = |messages, bytes| Control::SegmentCredit(Amount { messages, bytes });
    assert_eq!(sent_after(Control::Clear { number: 0 }).unwrap(), 1600);
    assert_eq!(sent_after(credit(4, 400)).unwrap(), 2000);
    let error = sent_after(credit(20, 2001)).unwrap_err();
    assert!(error.to_string().contains("rank 1 sent a malformed answer"), "{error}");
}
