//! Keeps a panic in the user's code from leaving peers waiting in an operation of several calls.

use crate::Communicator;

/// Runs `action`, and aborts `comm` if `action` panics. `what` names the user's code in the error
/// that the peers get.
pub(crate) fn aborting_on_panic<T>(
    comm: &impl Communicator,
    what: &str,
    action: impl FnOnce() -> T,
) -> T {
    struct Guard<'a, C: Communicator> {
        comm: &'a C,
        what: &'a str,
    }

    impl<C: Communicator> Drop for Guard<'_, C> {
        fn drop(&mut self) {
            self.comm.abort(format_args!("{} panicked", self.what));
        }
    }

    let guard = Guard { comm, what };
    let value = action();
    // `action` has returned, so the guard must not abort.
    std::mem::forget(guard);
    value
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::time::Duration;

    use crate::prelude::*;
    use crate::{ErrorKind, Result};

    /// Rank 0 survives the panic in its `call` and goes on, so only the library can tell the peers.
    fn peers_are_told(words: &str, call: fn(&AnyCommunicator) -> Result<()>) {
        let outcomes = crate::launch(3, |world| {
            let world = world.to_any().with_timeout(Duration::from_secs(60));
            let comm = world.duplicate()?;
            let outcome = catch_unwind(AssertUnwindSafe(|| call(&comm))).ok();
            world.barrier().map(|()| outcome)
        });
        let mut outcomes = outcomes.unwrap().into_iter();
        assert!(outcomes.next().unwrap().is_none());
        for error in outcomes.map(|outcome| outcome.unwrap().unwrap_err()) {
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            assert!(error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn a_panic_in_a_reduction() {
        peers_are_told("the function of a reduction panicked", |comm| {
            let add = |a: u64, b| if comm.rank() == 0 { panic!("on purpose") } else { a + b };
            comm.all_reduce_with(&mut vec![1u64; 4096], add)
        });
    }

    #[cfg(feature = "serde")]
    #[test]
    fn a_panic_in_serialize() {
        #[derive(serde::Serialize, serde::Deserialize)]
        struct Rank(#[serde(serialize_with = "unless_0")] usize);

        fn unless_0<S: serde::Serializer>(
            rank: &usize,
            to: S,
        ) -> std::result::Result<S::Ok, S::Error> {
            assert_ne!(*rank, 0, "on purpose");
            to.serialize_u64(*rank as u64)
        }

        peers_are_told("the serialization of an object panicked", |comm| {
            comm.all_gather_object(&Rank(comm.rank())).map(drop)
        });
    }
}
