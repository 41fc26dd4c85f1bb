//! Joins a world: the ranks greet their neighbours, may add a fabric, and then find who shares a
//! machine.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use comm_core::backend::{Backend, gather_records};
use comm_core::base::{Settings, env_switch, env_var, nonce};
use comm_core::wait::{
    Awaited, ExitReason, MissingRank, Pace, Progress, Wait, peer_lost, sleep_until,
};
use comm_core::{BackendKind, Error, ErrorKind, Result};
use comm_local::Survey;

use crate::backend::{Directory, Membership, Spanning, Waiting};
use crate::bell::Bell;
use crate::hub::Hub;
use crate::network::{Fabric, Network, Transport};
use crate::protocol::{Loss, Router};

/// The pace of waiting on a network that moves only while it is polled. It spins very little,
/// because over TCP each poll is a system call.
const POLLING: Pace = Pace { spins: 8, patience: Duration::from_millis(10) };

/// The pace of waiting on a network that can wake a sleeping thread. A wake-up takes longer than a
/// packet does, so a wait polls at first. A longer wait sleeps, to leave the CPU to the program.
const POLLING_BRIEFLY: Pace = Pace { spins: 8, patience: Duration::from_millis(1) };

/// How long to wait for the network to say why a rank on this machine has gone. The wait needs a
/// limit because MPI never reports a killed rank.
const CAUSE_LIMIT: Duration = Duration::from_secs(2);

/// The network on which a world starts.
pub enum Carrier {
    /// A transport carries the status packets. It carries the data too, until a fabric is added.
    Transport(Box<dyn Transport>),
    /// A fabric carries both status and data.
    Fabric(Box<dyn Fabric>),
}

/// Who a rank is.
#[derive(Clone, Copy)]
pub struct Identity {
    /// The backend that the world's communicators report.
    pub kind: BackendKind,
    /// Its rank in the world.
    pub rank: usize,
    /// The size of the world.
    pub size: usize,
}

/// Which ranks share memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    /// The ranks on one machine share memory, as far as `COMM_MPI_SHM` and `COMM_MPI_MACHINES`
    /// allow.
    ByMachine,
    /// No two ranks share memory.
    Nothing,
}

/// A handle that keeps a world's network running, whether or not its groups have been dropped.
#[derive(Clone)]
pub struct World(Arc<Hub>);

impl World {
    /// Reads what has arrived, and answers it.
    pub fn poll(&self) {
        self.0.poll();
    }

    /// Closes the network at once, and tells no peer.
    pub fn close(&self) {
        _ = self.0.with(Router::close);
    }
}

/// A world that is being formed, in which each rank still counts as a machine of its own.
pub struct Forming {
    /// The world's backend. It is "flat" in that all its traffic goes over the network.
    flat: Spanning,
    world: World,
}

impl Forming {
    /// Starts this rank's end of a world. It must then [`meet`](Self::meet) the others.
    pub fn new(carrier: Carrier, identity: Identity, settings: &Settings) -> Result<Self> {
        let Identity { kind, rank, size } = identity;
        let bell = Arc::new(Bell::default());
        let mut network = Network::new(size);
        let mut is_woken = false;
        match carrier {
            Carrier::Transport(mut transport) => {
                is_woken = transport.set_waker(Waker::from(bell.clone()));
                network.add_transport(transport);
            }
            Carrier::Fabric(fabric) => network.add_fabric(fabric),
        }
        let router = Router::new(rank, size, network)?;
        let hub = Arc::new(Hub::start(router, bell, settings)?);
        let pace = if is_woken { Pace::default() } else { POLLING };
        let directory = Directory {
            membership: Arc::new(Membership::of_world(hub.clone(), rank, size)),
            // The group of all ranks has slot 0 on every rank.
            slots: vec![0; size].into(),
            // No ranks share memory until `into_backend` has set that up.
            nearby: vec![None; size].into(),
            waiting: Waiting { pace, is_woken },
        };
        let flat = Spanning::new(kind, directory, settings.chunk_limit);
        Ok(Self { flat, world: World(hub) })
    }

    /// Waits until a greeting has arrived from each of this rank's neighbours.
    pub fn meet(&self, wait: &Wait<'_>) -> Result<()> {
        let mut greetings = Greetings { hub: &self.world.0, unheard: self.flat.size() };
        self.tell_peers(wait.until(&mut greetings))
    }

    /// Passes through `outcome`. If `outcome` is an error, this rank first leaves the group of all
    /// ranks with that error as its reason, so that its peers do not wait for it.
    pub fn tell_peers<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome {
            self.flat.monitor().fail(&ExitReason::of(error));
        }
        outcome
    }

    /// Returns every rank's `record`, concatenated in rank order. All records must have the same
    /// length.
    pub fn all_gather(&mut self, record: &[u8], wait: &Wait<'_>) -> Result<Vec<u8>> {
        let records = gather_records(&mut self.flat, record, wait);
        self.tell_peers(records)
    }

    /// Returns a random number that is the same on all ranks. Every rank draws a number, and all
    /// use rank 0's.
    pub fn draw_nonce(&mut self, wait: &Wait<'_>) -> Result<u64> {
        let all = self.all_gather(&nonce().to_le_bytes(), wait)?;
        // A world has at least one rank, so the fallback of 0 is never used.
        Ok(all.first_chunk().map_or(0, |&of_rank_0| u64::from_le_bytes(of_rank_0)))
    }

    /// Moves the world's data to `fabric`. Every rank must do so between the same two collectives.
    pub fn add_fabric(&mut self, mut fabric: Box<dyn Fabric>) -> Result<()> {
        let is_woken = self.tell_peers(fabric.set_waker(self.world.0.waker()))?;
        let pace = if is_woken { POLLING_BRIEFLY } else { POLLING };
        self.flat.directory().waiting = Waiting { pace, is_woken };
        self.world.0.with(|router| router.network.add_fabric(fabric))
    }

    /// A handle that keeps the network running.
    pub fn world(&self) -> World {
        self.world.clone()
    }

    /// The world's backend, in which no ranks share memory.
    pub fn into_flat_backend(self) -> Box<dyn Backend> {
        Box::new(self.flat)
    }

    /// Finishes forming the world. The ranks survey which of them share a machine, and those that
    /// do set up shared memory. Returns the world's backend, and the survey.
    pub fn into_backend(
        mut self,
        sharing: Sharing,
        wait: &Wait<'_>,
    ) -> Result<(Box<dyn Backend>, Survey)> {
        let rank = self.flat.rank();
        let partition = match sharing {
            Sharing::ByMachine => self.tell_peers(partition(rank, self.flat.size()))?,
            Sharing::Nothing => None,
        };
        let survey = Survey::take(rank, partition, |record| self.all_gather(record, wait));
        let survey = self.tell_peers(survey)?;
        // `engine` runs the collectives among the ranks on this machine, in shared memory.
        let mut engine = None;
        if survey.shares_memory() {
            let joined = survey.join(wait).map_err(|error| self.explain_join(error, wait));
            engine = Some(self.tell_peers(joined)?);
        }

        self.choose_pace(engine.is_some(), &survey);
        match engine {
            // All ranks share memory, so the world's communicator does not need the network.
            Some(engine) if engine.size() == self.flat.size() => {
                Ok((Box::new(engine.serving(self.flat.kind())), survey))
            }
            engine => {
                // Threads must sleep on one wake-up signal (`Bell`) that both the ranks on this
                // machine and the network can trigger.
                if let Some(engine) = &engine {
                    _ = self.world.0.bell().shared.set(engine.bell());
                }
                self.flat.lay_out(survey.leaders(), engine);
                Ok((Box::new(self.flat), survey))
            }
        }
    }

    /// Chooses how eagerly this rank's waits poll before they sleep. That depends on whether the
    /// rank shares memory with others, and on any CPU quota that `survey` has found.
    fn choose_pace(&mut self, shares_memory: bool, survey: &Survey) {
        let waiting = &mut self.flat.directory().waiting;
        if shares_memory && waiting.is_woken {
            waiting.pace = POLLING_BRIEFLY;
        }
        if let Some(pace) = survey.pace_under_quota() {
            waiting.pace = pace;
        }
    }

    /// Improves an error from joining this machine's shared memory. For a lost peer, the result
    /// names the rank that was lost first. A timeout is left as it is, and any other error gets
    /// advice on turning shared memory off.
    fn explain_join(&mut self, error: Error, wait: &Wait<'_>) -> Error {
        match error.kind() {
            ErrorKind::Timeout => error,
            ErrorKind::PeerLost => self.find_first_loss(error, wait),
            _ => error.with_note("COMM_MPI_SHM=0 does without shared memory"),
        }
    }

    /// Waits up to `CAUSE_LIMIT` for the network to say which rank was lost first, and returns an
    /// error that names that rank. The ranks that `error` names may have left only as a result. If
    /// the network names no rank, this returns `error` unchanged.
    fn find_first_loss(&mut self, error: Error, wait: &Wait<'_>) -> Error {
        let membership = &self.flat.directory().membership;
        let start = Instant::now();
        let mut lost = Vec::new();
        sleep_until(Some(CAUSE_LIMIT), || {
            lost = membership.lost_to_collective(error.ranks(), Vec::new(), start.elapsed());
            !lost.is_empty()
        });
        if lost.is_empty() { error } else { wait.explain(peer_lost(lost)) }
    }
}

/// Returns this rank's partition for [`Survey::take`]. Ranks of one machine share memory only if
/// their partitions are equal. `COMM_MPI_MACHINES` can give them different ones, and with
/// `COMM_MPI_SHM=0` a rank has none.
fn partition(rank: usize, size: usize) -> Result<Option<u64>> {
    /// The partition of every rank if `COMM_MPI_MACHINES` is not set. It is too large to be one of
    /// that variable's machine numbers.
    const WHOLE_MACHINE: u64 = u64::MAX;

    let expected = format!("{size} machine numbers, one for each rank, such as 0,0,1,1");
    let simulated_machine = env_var("COMM_MPI_MACHINES", &expected, |text| {
        let mut numbers: Vec<u32> = Vec::new();
        for number in text.split(',') {
            numbers.push(number.trim().parse().ok()?);
        }
        if numbers.len() == size { Some(numbers[rank]) } else { None }
    })?;
    if !env_switch("COMM_MPI_SHM")? {
        return Ok(None);
    }
    Ok(Some(simulated_machine.map_or(WHOLE_MACHINE, u64::from)))
}

/// The wait for the neighbours' greetings.
struct Greetings<'a> {
    hub: &'a Hub,
    /// How many greetings were still missing at the last poll.
    unheard: usize,
}

impl Awaited for Greetings<'_> {
    /// Reads the network. The wait is over when no greeting is missing, and has made progress if
    /// fewer are missing than at the last poll.
    fn poll(&mut self) -> Result<Progress> {
        let unheard = self.hub.try_with(|router| {
            router.poll();
            router.check_usable()?;
            Ok(router.ungreeted.len())
        })?;
        let before = std::mem::replace(&mut self.unheard, unheard);
        Ok(Progress::of(unheard == 0, unheard < before))
    }

    /// Returns the neighbours that have gone without sending their greeting.
    fn lost(&mut self, _stalled: Duration) -> Vec<Loss> {
        let ask = |router: &mut Router| {
            let mut lost = Vec::new();
            for &peer in &router.ungreeted {
                if let Some(news) = router.fates.departure(peer) {
                    lost.push((peer, news.reason.clone()));
                }
            }
            lost
        };
        // `with` fails only in a forked child or a re-entrant call. No rank is named then.
        self.hub.with(ask).unwrap_or_default()
    }

    /// Returns the neighbours whose greeting has not come, for a timeout's message.
    fn missing(&mut self) -> Vec<MissingRank> {
        let ask = |router: &mut Router| {
            let mut missing = Vec::new();
            for rank in router.ungreeted.clone() {
                missing.push(MissingRank { rank, doing: Some(router.not_answering(rank)) });
            }
            missing
        };
        // `with` fails only in a forked child or a re-entrant call. No rank is named then.
        self.hub.with(ask).unwrap_or_default()
    }
}
