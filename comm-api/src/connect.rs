//! `connect` and `connect_over`: worlds with no launcher, which end when they are dropped.

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::communicator::{Handle, Sealed};
use comm_core::wait::Wait;
use comm_engine::{Carrier, Forming, Identity};

use crate::init::{Bootstrap, Choice, Meeting};
use crate::launcher::MAX_RANKS;
use crate::rendezvous::Seat;
use crate::transport::Transport;
use crate::{AnyCommunicator, BackendKind, Config, Error, Result, Store, rendezvous};

const MAX_NAME_BYTES: usize = 64;

/// Makes a world of the `size` ranks that call this with the same `store` and [name](Config::name).
/// It needs no launcher and no environment variable, and picks the backend as [`init`](crate::init)
/// does.
///
/// A process may have several worlds, and several of its threads may be ranks of the same world. A
/// world ends when the last handle on the world and on its groups is dropped, and all their
/// nonblocking calls have ended. Peers that still need this rank then get `PeerLost`. After a rank
/// is lost, the survivors drop their handles and connect again, with new ranks and a new name.
///
/// ```
/// use comm_api::{Config, Rendezvous, prelude::*};
///
/// let store = Rendezvous::listen("127.0.0.1:0")?;
/// let ranks = [0, 1, 2].map(|rank| {
///     let store = store.clone(); // in another process, `Rendezvous::connect`
///     std::thread::spawn(move || {
///         let world = comm_api::connect(store, rank, 3, Config::new().name("trainers"))?;
///         let mut sum = rank;
///         world.all_reduce(&mut sum, ReduceOp::Sum).map(|()| sum)
///     })
/// });
/// for rank in ranks {
///     assert_eq!(rank.join().unwrap()?, 3);
/// }
/// # comm_api::Result::Ok(())
/// ```
///
/// # Errors
///
/// The errors of `init`. Also `InvalidArgument` for a wrong rank, size or name; `Launch` if the
/// store fails or gives values that no rank has set; `Timeout` if the store hangs; and
/// `Unsupported` for several ranks on a system other than Linux.
pub fn connect(
    store: impl Store + 'static,
    rank: usize,
    size: usize,
    config: Config,
) -> Result<AnyCommunicator> {
    let name = config.name.as_deref().unwrap_or("world");
    let subject = format!("connect {name:?}");
    let settings = config.settings()?;
    let wait = Wait::new(&subject, rank, &settings);
    // These steps are in a closure so that `wait.explain` is applied to all their errors. `number`
    // is a random number that all ranks share, and that names this world's folder of traces.
    let meet = || {
        check_arguments(name, rank, size)?;
        if size > 1 {
            crate::os::require_processes(format_args!("the size is {size}"))?;
        }
        let (network, number) = rendezvous::through(store, name, Seat { rank, size }, wait)?;
        let meeting = Meeting::new(Bootstrap::Network(network, wait), rank, "a store".into())?;
        let choice = meeting.choose(&config, &settings, &wait)?;
        Ok((choice, number))
    };
    let (Choice { backend, local_rank, selection }, number) =
        meet().map_err(|error| wait.explain(error))?;
    if rank == 0 {
        tracing::info!(target: "comm", "{subject}: {selection}");
    }
    open(&subject, backend, local_rank, with_own_traces(settings, name, number))
}

/// Makes a world of the `size` ranks that each call this with their end of one [`Transport`].
///
/// The result is an ordinary communicator, whose backend is [`BackendKind::Custom`]. Each rank
/// counts as a machine of its own, so all data moves on the transport. The world ends in the same
/// way as a world from [`connect`]. The transport is dropped once it has taken this rank's last
/// packets.
///
/// ```
#[doc = include_str!("../examples/channels.rs")]
/// ```
///
/// # Errors
///
/// `InvalidArgument` for a wrong rank, size or name, or if `config` asks for another backend;
/// `Mismatch` if the ranks' settings differ; `PeerLost` if a rank is known to have gone; `Timeout`
/// if some ranks never arrive; and `Backend` if the transport fails.
pub fn connect_over(
    transport: impl Transport,
    rank: usize,
    size: usize,
    config: Config,
) -> Result<AnyCommunicator> {
    let name = config.name.as_deref().unwrap_or("world");
    let subject = "connect_over";
    let settings = config.settings()?;
    let wait = Wait::new(&subject, rank, &settings);
    // These steps are in a closure so that `wait.explain` is applied to all their errors.
    let meet = || {
        check_arguments(name, rank, size)?;
        // `COMM_BACKEND` chooses the backend of a launched job, so it is not read here.
        if let Some(other) = config.backend
            && other != BackendKind::Custom
        {
            return Err(Error::invalid(format!(
                "the backend is the transport, and cannot be {other}"
            )));
        }
        // Start the collective engine on the transport, and wait for the neighbouring ranks.
        let identity = Identity { kind: BackendKind::Custom, rank, size };
        let mut forming =
            Forming::new(Carrier::Transport(Box::new(transport)), identity, &settings)?;
        forming.meet(&wait)?;
        // All ranks get the same random number, which names this world's folder of traces.
        let number = forming.draw_nonce(&wait)?;
        Ok((forming.into_flat_backend(), number))
    };
    let (backend, number) = meet().map_err(|error| wait.explain(error))?;
    // Each rank counts as a machine of its own.
    let local_rank = 0;
    open(subject, backend, local_rank, with_own_traces(settings, name, number))
}

/// If tracing is on, gives the world its own subfolder for traces. The subfolder is named after the
/// world's `name` and unique `number`.
fn with_own_traces(mut settings: Settings, name: &str, number: u64) -> Settings {
    if let Some(folder) = &mut settings.trace_dir {
        folder.push(format!("{name}-{number:016x}"));
    }
    settings
}

/// Wraps a backend as a world that ends when its last handle is dropped.
fn open(
    subject: &str,
    backend: Box<dyn Backend>,
    local_rank: usize,
    settings: Settings,
) -> Result<AnyCommunicator> {
    let handle = Handle::world_of(&subject, backend, local_rank, settings)?;
    handle.leave_when_dropped();
    Ok(AnyCommunicator::from_handle(handle))
}

/// Checks the arguments of `connect` and `connect_over`.
fn check_arguments(name: &str, rank: usize, size: usize) -> Result<()> {
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::invalid(format!(
            "the size is {size}, but must be from 1 to {MAX_RANKS}"
        )));
    }
    if rank >= size {
        return Err(Error::invalid(format!(
            "the rank must be less than the size, which is {size}"
        )));
    }
    // The name becomes part of the store's keys and of a folder's name.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_valid = name.len() <= MAX_NAME_BYTES
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(is_plain);
    if !is_valid {
        return Err(Error::invalid(format!(
            "a name is a letter or digit, and then up to {} of those, `-`, `_` and `.`",
            MAX_NAME_BYTES - 1
        )));
    }
    Ok(())
}
