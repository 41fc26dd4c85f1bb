//! MPI's matching rules, as a judge of what one rank saw.
//!
//! Messages from different ranks race, and so do a message and a cancellation. So the model predicts no one
//! outcome: it takes the senders that the receives got, and everything else must follow from them.

/// A message to this rank. Those of one sender are listed in the order sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Message {
    pub src: usize,
    pub tag: u32,
    /// No other message has it.
    pub number: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Receive {
    /// `None` is any rank.
    pub src: Option<usize>,
    pub tag: u32,
    /// What its buffer held in the end; `None` if that was untouched.
    pub got: Option<Message>,
    /// The sender that the call itself or a probe before it named.
    pub told: Option<usize>,
    pub end: End,
}

/// What the program learnt of a receive, and at which of its steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Matched(usize),
    Cancelled(usize),
    /// Nothing: it was left to a scope that failed after the last step.
    Unseen,
}

impl Receive {
    fn accepts(&self, message: Message) -> bool {
        self.tag == message.tag && self.src.is_none_or(|src| src == message.src)
    }

    fn could_take_from(&self, src: Option<usize>, tag: u32) -> bool {
        let own = self.src.or(self.told);
        let is_cancelled = matches!(self.end, End::Cancelled(_));
        self.tag == tag && !is_cancelled && own.zip(src).is_none_or(|(own, src)| own == src)
    }
}

/// Whether a receive that is made after `earlier` must match one of `sent`, however the races end.
pub(super) fn is_sure(sent: &[Message], earlier: &[Receive], receive: &Receive) -> bool {
    let rivals = earlier.iter().filter(|it| it.could_take_from(receive.src, receive.tag));
    sent.iter().filter(|&&message| receive.accepts(message)).count() > rivals.count()
}

/// Checks receives, in the order made, and returns the messages that they have left.
pub(super) fn judge(sent: &[Message], receives: &[Receive]) -> Result<Vec<Message>, String> {
    let mut waiting = sent.to_vec();
    for (index, receive) in receives.iter().enumerate() {
        let broken = |rule: &str| Err(format!("receive {index} {rule}: {receive:?}"));
        let message = match (receive.got, receive.end) {
            (Some(_), End::Cancelled(_)) => return broken("was cancelled, yet written"),
            (None, End::Matched(_)) => return broken("matched, yet was not written"),
            (None, _) => continue,
            (Some(message), _) => message,
        };
        if !receive.accepts(message) {
            return broken("took a message of another sender or tag");
        } else if receive.told.is_some_and(|told| told != message.src) {
            return broken("named another sender");
        }
        let first = waiting.iter().position(|it| (it.src, it.tag) == (message.src, message.tag));
        match first.filter(|&first| waiting[first] == message) {
            Some(first) => _ = waiting.remove(first),
            None => return broken("took a message out of turn"),
        }
        let was_still_posted = |earlier: &Receive| match (receive.end, earlier.end) {
            (End::Matched(matched), End::Cancelled(cancelled)) => matched < cancelled,
            (End::Matched(_), End::Unseen) => earlier.got.is_none(),
            _ => false,
        };
        if receives[..index].iter().any(|it| it.accepts(message) && was_still_posted(it)) {
            return broken("overtook an earlier receive");
        }
    }
    Ok(waiting)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Spoil = fn(&mut [Receive; 4]);

    const fn message(src: usize, tag: u32, number: usize) -> Message {
        Message { src, tag, number }
    }

    const SENT: [Message; 4] =
        [message(1, 0, 0), message(1, 0, 1), message(2, 0, 2), message(1, 7, 3)];

    fn lawful() -> [Receive; 4] {
        let receive = |src, got: Option<Message>, end| Receive {
            src,
            tag: 0,
            got,
            told: got.map(|it| it.src),
            end,
        };
        [
            receive(Some(1), None, End::Cancelled(1)),
            receive(None, Some(SENT[0]), End::Matched(3)),
            receive(Some(1), Some(SENT[1]), End::Matched(2)),
            receive(None, None, End::Unseen),
        ]
    }

    #[test]
    fn each_broken_rule_is_found() {
        assert_eq!(judge(&SENT, &lawful()), Ok(SENT[2..].to_vec()));
        let breaks: [(&str, Spoil); 9] = [
            ("out of turn", |all| (all[1].got, all[2].got) = (all[2].got, all[1].got)),
            ("out of turn", |all| all[2].got = all[1].got),
            ("another sender or tag", |all| all[2].got = Some(SENT[2])),
            ("another sender or tag", |all| all[2].got = Some(SENT[3])),
            ("named another sender", |all| all[1].told = Some(2)),
            ("yet written", |all| all[0].got = Some(SENT[0])),
            ("not written", |all| all[2].got = None),
            ("overtook", |all| all[0].end = End::Cancelled(4)),
            ("overtook", |all| all[0].end = End::Unseen),
        ];
        for (words, spoil) in breaks {
            let mut receives = lawful();
            spoil(&mut receives);
            let verdict = judge(&SENT, &receives).unwrap_err();
            assert!(verdict.contains(words), "{verdict}");
        }
    }

    #[test]
    fn a_receive_is_sure_only_if_no_rival_can_leave_it_without() {
        let [cancelled, any, named, unseen] = lawful();
        assert!(is_sure(&SENT, &[cancelled, any], &named));
        assert!(!is_sure(&SENT, &[any, unseen], &named));
        assert!(is_sure(&SENT, &[any, named], &unseen));
        assert!(!is_sure(&SENT[..2], &[any, named], &unseen));
    }
}
