//! Seeded random programs of messages, which the [`model`] judges.
//!
//! All ranks draw one list of steps, and each takes its own as fast as it can. A rank blocks only in a receive
//! that the sends earlier in the list are sure to answer, so no program can deadlock.

use comm_api::ErrorKind::InvalidArgument;
use comm_api::prelude::*;
use comm_api::{Result, Scope};

use super::model::{self, End, Message, Receive};
use super::{LONG, SHORT, payload};
use crate::reference::array::Array;
use crate::soak::Dice;
use crate::suite::case::Ranks::AtLeast;
use crate::suite::cases::Cases;
use crate::suite::context::Context;

const SEEDS: u64 = 4;
const STEPS_A_RANK: usize = 40;
const TAGS: [u32; 3] = [0, 1, u32::MAX];

pub(super) fn add(cases: &mut Cases) {
    for (family, seeds) in [("usage", 0..SEEDS), ("long", SEEDS..6 * SEEDS)] {
        for seed in seeds {
            let run = move |cx: &mut Context| Program::draw(seed, cx.comm.size()).run(cx).map(drop);
            cases.add_closure(format!("{family}/messages/random/{seed}"), AtLeast(1), run);
        }
    }
}

#[derive(Clone, Copy)]
enum Step {
    Send {
        dst: usize,
        tag: u32,
    },
    Receive {
        src: Option<usize>,
        tag: u32,
        form: Form,
    },
    /// Each picks one of the started receives with its number.
    Wait(usize),
    Cancel(usize),
    /// All ranks take it.
    Collective,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Started,
    /// Blocking, if it is sure to match.
    Blocking,
    /// Blocking, if a probe has found its message.
    Probed,
}

struct Program {
    /// Each with the rank that takes it.
    steps: Vec<(usize, Step)>,
    /// Of the messages with each of `TAGS`, so that any receive with the tag fits.
    lengths: [usize; 3],
}

/// A started receive, from one rank or from any.
enum Pending<'scope> {
    Named(Work<&'scope mut Tensor, &'scope ()>),
    Any(Work<(&'scope mut Tensor, usize), &'scope ()>),
}

impl Pending<'_> {
    fn is_done(&self) -> bool {
        match self {
            Self::Named(work) => work.is_done(),
            Self::Any(work) => work.is_done(),
        }
    }

    /// Returns the sender, if the call names it.
    fn wait(self) -> Result<Option<usize>> {
        match self {
            Self::Named(work) => work.wait().map(|_| None),
            Self::Any(work) => work.wait().map(|(_, src)| Some(src)),
        }
    }

    /// Gives it back if it is too late.
    fn cancel(self) -> Option<Self> {
        match self {
            Self::Named(work) => work.cancel().err().map(Self::Named),
            Self::Any(work) => work.cancel().err().map(Self::Any),
        }
    }
}

impl Program {
    fn draw(seed: u64, ranks: usize) -> Self {
        let dice = &mut Dice::new(seed);
        let longest = if seed < SEEDS { 70_000 } else { LONG };
        let mut lengths = [SHORT, 5000, longest];
        lengths.rotate_left(dice.below(3));
        let mut step = || {
            // Most messages go to two ranks, and have two tags, so that they compete.
            let mut skewed = |bound| dice.below(bound).min(dice.below(bound));
            let (receiver, tag) = (skewed(ranks), TAGS[skewed(3)]);
            let src = Some(dice.below(ranks)).filter(|_| dice.below(5) < 3);
            match dice.below(20) {
                0..7 => (dice.below(ranks), Step::Send { dst: receiver, tag }),
                7..11 => (receiver, Step::Receive { src, tag, form: Form::Started }),
                11..13 => (receiver, Step::Receive { src, tag, form: Form::Blocking }),
                13 => (receiver, Step::Receive { src, tag, form: Form::Probed }),
                14..16 => (receiver, Step::Wait(dice.below(1000))),
                16..19 => (receiver, Step::Cancel(dice.below(1000))),
                _ => (0, Step::Collective),
            }
        };
        Self { steps: (0..STEPS_A_RANK * ranks).map(|_| step()).collect(), lengths }
    }

    fn len(&self, tag: u32) -> usize {
        self.lengths[TAGS.iter().position(|&it| it == tag).expect("one of the tags")]
    }

    /// The messages to `rank` in the steps before `end`. Each has its step's number.
    fn sent(&self, rank: usize, end: usize) -> Vec<Message> {
        let message = |(number, &(src, step))| match step {
            Step::Send { dst, tag } if dst == rank => Some(Message { src, tag, number }),
            _ => None,
        };
        self.steps[..end].iter().enumerate().filter_map(message).collect()
    }

    fn bytes(&self, message: Message) -> Array {
        let mut bytes = payload(message.src, message.number, self.len(message.tag));
        bytes.bytes[..8].copy_from_slice(&(message.number as u64).to_le_bytes());
        bytes
    }

    /// The message that a buffer holds, which must be whole; or else the buffer must be untouched.
    fn read(&self, cx: &mut Context, out: &Tensor) -> Result<Option<Message>> {
        let number = Array::from_tensor(out)?.bytes.first_chunk().map(|it| u64::from_le_bytes(*it));
        let sent = self.sent(cx.comm.rank(), self.steps.len());
        let message = sent.into_iter().find(|message| Some(message.number as u64) == number);
        match message {
            Some(message) => cx.expect_array(out, self.bytes(message))?,
            None => cx.expect_blank(out)?,
        }
        Ok(message)
    }

    /// The sends outlive the scope of the receives, since some are received only after it has failed.
    fn run(&self, cx: &mut Context) -> Result<Vec<Receive>> {
        let (comm, rank, _) = cx.parts();
        let (mut rooms, mut receives) = (Vec::new(), Vec::new());
        for &(_, step) in self.steps.iter().filter(|(actor, _)| *actor == rank) {
            if let Step::Receive { tag, .. } = step {
                rooms.push(cx.room(self.len(tag))?);
            }
        }
        comm.scope(|sends| {
            let ended = comm.scope(|scope| {
                self.take_steps(cx, (sends, scope), &mut rooms, &mut receives)?;
                comm.send(&0u8, 1001)
            });
            cx.expect_error(ended, InvalidArgument, &["1001"]);
            for (receive, out) in receives.iter_mut().zip(&rooms) {
                receive.got = self.read(cx, out)?;
            }
            let mut left = self.sent(rank, self.steps.len());
            if let Err(what) = model::judge(&left, &receives) {
                cx.fail(what);
            }
            left.retain(|&message| receives.iter().all(|it| it.got != Some(message)));
            left.sort_by_key(|message| (message.tag, message.src));
            left.into_iter().try_for_each(|message| {
                let out = comm.tagged(message.tag).recv_tensor(message.src)?;
                cx.expect_array(&out, self.bytes(message))
            })
        })?;
        for tag in TAGS {
            cx.expect_eq(comm.tagged(tag).probe(None)?, None);
        }
        comm.barrier().map(|()| receives)
    }

    fn take_steps<'scope>(
        &self,
        cx: &mut Context,
        (sends, scope): (&Scope, &Scope<'scope, '_>),
        rooms: &'scope mut [Tensor],
        receives: &mut Vec<Receive>,
    ) -> Result<()> {
        let (comm, rank, _) = cx.parts();
        let (mut rooms, mut pending) = (rooms.iter_mut(), Vec::<(usize, Pending)>::new());
        for (number, &(actor, step)) in self.steps.iter().enumerate() {
            let is_sure = |earlier: &[Receive], receive: &Receive| {
                model::is_sure(&self.sent(rank, number), earlier, receive)
            };
            match step {
                Step::Collective => cx.expect_usable()?,
                _ if actor != rank => {}
                Step::Send { dst, tag } => {
                    let bytes = self.bytes(Message { src: rank, tag, number });
                    sends.tagged(tag).start_send(bytes.to_tensor(cx.device)?, dst);
                }
                Step::Receive { src, tag, form } => {
                    let (comm, out) = (comm.tagged(tag), rooms.next().expect("a room for each"));
                    let mut receive = Receive { src, tag, got: None, told: None, end: End::Unseen };
                    if form == Form::Probed {
                        receive.told = comm.probe(src)?.map(|message| message.src);
                    }
                    let blocks = form == Form::Blocking && is_sure(receives, &receive);
                    if blocks || receive.told.is_some() {
                        let found = match src {
                            Some(src) => comm.recv(out, src).map(|()| src)?,
                            None => comm.recv_any(out)?,
                        };
                        cx.expect_eq(*receive.told.get_or_insert(found), found);
                        receive.end = End::Matched(number);
                    } else {
                        let work = match src {
                            Some(src) => Pending::Named(scope.tagged(tag).start_recv(out, src)),
                            None => Pending::Any(scope.tagged(tag).start_recv_any(out)),
                        };
                        pending.push((receives.len(), work));
                    }
                    receives.push(receive);
                }
                Step::Wait(_) | Step::Cancel(_) if pending.is_empty() => {}
                Step::Wait(pick) | Step::Cancel(pick) => {
                    let (index, work) = pending.remove(pick % pending.len());
                    let matched = match step {
                        Step::Cancel(_) => work.cancel(),
                        _ if is_sure(&receives[..index], &receives[index]) || work.is_done() => {
                            Some(work)
                        }
                        _ => {
                            pending.push((index, work));
                            continue;
                        }
                    };
                    let receive = &mut receives[index];
                    (receive.told, receive.end) = match matched {
                        Some(work) => (work.wait()?, End::Matched(number)),
                        None => (None, End::Cancelled(number)),
                    };
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::reference::Rounding;

    /// On one rank nothing races, so these counts are the same in every run.
    #[test]
    fn programs_reach_every_ending_and_a_swap_in_a_real_history_is_found() {
        let run = |comm: AnyCommunicator| {
            let mut cx = Context::new(comm, &Default::default(), Rounding::Cpu);
            let (mut all, mut swaps) = (Vec::new(), 0);
            for seed in 0..6 * SEEDS {
                let program = Program::draw(seed, 1);
                let mut receives = program.run(&mut cx)?;
                assert_eq!(cx.take_failure(), None);
                all.extend(receives.clone());
                let mut rivals = receives.iter_mut().filter(|it| it.tag == 0 && it.got.is_some());
                if let (Some(first), Some(second)) = (rivals.next(), rivals.next()) {
                    std::mem::swap(&mut first.got, &mut second.got);
                    let sent = program.sent(0, program.steps.len());
                    assert!(model::judge(&sent, &receives).is_err());
                    swaps += 1;
                }
            }
            let kinds: [fn(&Receive) -> bool; 5] = [
                |it| matches!(it.end, End::Cancelled(_)),
                |it| matches!((it.end, it.src), (End::Matched(_), None)),
                |it| matches!((it.end, it.src), (End::Matched(_), Some(_))),
                |it| it.end == End::Unseen && it.got.is_some(),
                |it| it.end == End::Unseen && it.got.is_none(),
            ];
            assert_eq!((kinds.map(|kind| all.iter().any(kind)), swaps > 0), ([true; 5], true));
            Result::Ok(())
        };
        comm_api::launch(1, run).unwrap();
    }
}
