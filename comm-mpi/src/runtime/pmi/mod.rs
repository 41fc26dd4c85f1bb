//! MPI with no launcher. MPICH's family starts from any process manager that answers PMI-1 on a socket,
//! so each rank is its own: a thread runs its `server`, and its `supervisor` deals with failures and exits.

mod server;
mod supervisor;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use comm_core::backend::Backend;
use comm_core::base::Settings;
use comm_core::process::spawn;
use comm_core::wait::{Awaited, ExitReason, Progress, Wait};
use comm_core::{Error, Result};
use comm_local::Survey;

use super::{Library, Wanted, ffi, lifecycle, load};
use server::{Response, Server};
pub(super) use supervisor::{Supervisor, consequence, supervisor};

/// How the names begin of the variables through which a launcher speaks to MPICH's family. This job may run
/// inside one's.
const LAUNCHER_VARIABLES: [&str; 4] = ["PMI_", "PMIX_", "MPI_LOCAL", "I_MPI_PMI"];

/// MPI carries data only between ranks that cannot share memory. UCX would try to between containers on one
/// host, and abort if they are different users.
const UCX_TRANSPORTS: (&str, &str) = ("UCX_TLS", "^sm");

/// A barrier's error names the late rank, so it gets this long to come before `MPI_Init`'s own.
const BARRIER_LEAD: Duration = Duration::from_secs(2);

/// Whether there is a [`Startable`], or one has been started. The flag guards no data.
static IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// A library that can start with no launcher. A process has one at a time, and starts only one.
pub struct Startable(Library);

impl Startable {
    /// Loads the library, or says why MPI cannot start in this process.
    pub fn new() -> std::result::Result<Self, String> {
        let library = load(Wanted::Mpich)?;
        if ffi::is_initialized() || IS_TAKEN.swap(true, Relaxed) {
            return Err("MPI can start only once in a process, and this one has started it".into());
        }
        Ok(Self(library))
    }

    /// Starts MPI on the ranks of `survey`, and gives the backend of them all. It calls `all_gather` once.
    pub fn start(
        self,
        rank: usize,
        survey: &Survey,
        all_gather: server::AllGather<'_>,
        settings: &Settings,
        wait: &Wait<'_>,
    ) -> Result<Box<dyn Backend>> {
        let link = comm_control::connect(rank, survey.size(), all_gather, wait)?;
        let supervisor = Supervisor::start(link, wait)?;
        let world = lifecycle::start_with(|| initialize(supervisor, rank, survey, settings))
            .and_then(|()| {
                if ffi::Comm::world().rank_and_size()? != (rank, survey.size()) {
                    let cause = format!("{} has not used PMI-1, so it needs its launcher", self.0);
                    return Err(Error::launch(cause));
                }
                super::connect(ffi::Comm::world(), Some(supervisor), settings, wait)
            });
        let world = world.map_err(|error| supervisor.explain(error));
        Ok(world.inspect_err(|error| supervisor.fail(ExitReason::of(error)))?.0)
    }
}

impl Drop for Startable {
    fn drop(&mut self) {
        IS_TAKEN.store(supervisor().is_some(), Relaxed);
    }
}

/// What the threads of a start tell its caller.
enum Event {
    Request,
    Ended(Result<ffi::Started>),
}

/// Runs `MPI_Init` on a thread of its own, since nothing can interrupt it. After an error it is left there.
fn initialize(
    supervisor: &'static Supervisor,
    rank: usize,
    survey: &Survey,
    settings: &Settings,
) -> Result<ffi::Started> {
    let (ours, theirs) = UnixStream::pair().map_err(|cause| {
        Error::backend(format!("cannot make a socket for MPI: {cause}")).with_source(cause)
    })?;
    let timeout = settings.timeout.map(lifecycle::start_limit);
    let (sender, events) = channel();
    let (server, reports) =
        (Server::new(survey.memory_name("pmi", 0), &survey.leaders()), sender.clone());
    spawn("pmi", move || serve(ours, server, supervisor, (rank, timeout), &reports))?;

    // The socket closes at `exec`, and the variables are put back, so that children get neither.
    let own = [
        ("PMI_FD", theirs.into_raw_fd() as usize),
        ("PMI_RANK", rank),
        ("PMI_SIZE", survey.size()),
    ];
    let mut own = Vec::from(own.map(|(name, value)| (name.into(), value.to_string().into())));
    let default = Some(UCX_TRANSPORTS).filter(|(name, _)| std::env::var_os(name).is_none());
    own.extend(default.map(|(name, value)| (name.into(), value.into())));
    let is_replaced = |name: &OsStr| {
        default.is_some_and(|(ours, _)| name == ours)
            || LAUNCHER_VARIABLES
                .iter()
                .any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
    };
    ffi::prepare_for_pid_namespace();
    let outer = ffi::replace_variables(is_replaced, own);
    let mut starting = Starting { events, supervisor, has_asked: false, started: None };
    let timeout = timeout.map(|timeout| timeout.saturating_add(BARRIER_LEAD));
    let wait = Wait::new(&"init", rank, &Settings { timeout, ..settings.clone() });
    let outcome = spawn("mpi-init", move || _ = sender.send(Event::Ended(lifecycle::initialize())))
        .and_then(|_| wait.until(&mut starting));
    ffi::replace_variables(is_replaced, outer);
    outcome.and_then(|()| starting.started.ok_or_else(|| Error::backend("the wait ended early")))
}

/// Answers MPI for as long as the process lives.
fn serve(
    socket: UnixStream,
    mut server: Server,
    supervisor: &Supervisor,
    (rank, timeout): (usize, Option<Duration>),
    events: &Sender<Event>,
) {
    let settings = Settings { timeout, warn_after: None, ..Settings::default() };
    let wait = Wait::new(&"init", rank, &settings);
    for request in BufReader::new(&socket).split(b'\n').map_while(std::io::Result::ok) {
        _ = events.send(Event::Request);
        let all_gather = &mut |record: &[u8]| supervisor.all_gather(record, &wait);
        match server.respond(&String::from_utf8_lossy(&request), all_gather) {
            Ok(Response::Reply(line)) => _ = (&socket).write_all(line.as_bytes()),
            Ok(Response::Abort(status)) => {
                supervisor.announce(ExitReason::new("its MPI library has aborted it"));
                ffi::exit_at_once(status);
            }
            // It gets no answer, since at a refusal it would end the process.
            Err(error) => _ = events.send(Event::Ended(Err(error))),
        }
    }
}

/// The wait for `MPI_Init`. Each of its requests counts as progress.
struct Starting {
    events: Receiver<Event>,
    supervisor: &'static Supervisor,
    has_asked: bool,
    started: Option<ffi::Started>,
}

impl Awaited for Starting {
    fn poll(&mut self) -> Result<Progress> {
        match self.events.try_recv() {
            Ok(Event::Request) => self.has_asked = true,
            Ok(Event::Ended(started)) => self.started = Some(started?),
            Err(_) => return Ok(Progress::Blocked),
        }
        Ok(Progress::of(self.started.is_some(), true))
    }

    /// Not before MPI has read its variables.
    fn lost(&mut self, _stalled: Duration) -> Vec<(usize, ExitReason)> {
        if self.has_asked { self.supervisor.culprits().to_vec() } else { Vec::new() }
    }

    fn stall(&self) -> String {
        "MPI_Init has not returned".into()
    }

    fn note(&self) -> Option<String> {
        Some("UCX_NET_DEVICES or FI_TCP_IFACE chooses the network that MPI uses".into())
    }
}
