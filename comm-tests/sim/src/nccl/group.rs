//! Groups. A call only takes note of its arguments; nothing reaches a stream before the
//! outermost `ncclGroupEnd`, or in non-blocking mode before some time after it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use super::Code;
use super::communicator::Communicator;
use super::kernel::{self, Call, Kind};
use super::mesh::Lane;
use super::{INVALID_USAGE, UNHANDLED_CUDA_ERROR, communicator::fail};
use crate::control::{add as count, fires, setting, violation};
use crate::driver::streams::{Mark, gpu};
use crate::driver::{capture, contention};

#[derive(Default)]
struct Group {
    depth: usize,
    target: Option<(Arc<Communicator>, usize)>,
    calls: Vec<Call>,
    error: Option<Code>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

pub fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

/// Adds a call on a communicator and stream. One that was refused spoils its whole group.
pub fn add(call: Result<(Arc<Communicator>, usize, Call), Code>) -> Result<(), Code> {
    start();
    let refused = call.as_ref().err().copied();
    GROUP.with_borrow_mut(|group| match call {
        Ok((communicator, stream, call)) => {
            let (first, on) = group.target.get_or_insert((communicator.clone(), stream));
            if !Arc::ptr_eq(first, &communicator) || *on != stream {
                violation("a group over several communicators or streams is not simulated");
            }
            group.calls.push(call);
        }
        Err(code) => group.error = Some(code),
    });
    end().and(refused.map_or(Ok(()), Err))
}

pub fn end() -> Result<(), Code> {
    let mut group = GROUP.take();
    if group.depth == 0 {
        return Err(fail(INVALID_USAGE, "ncclGroupEnd: not in a group call".into()));
    }
    group.depth -= 1;
    if group.depth > 0 {
        GROUP.set(group);
        return Ok(());
    }
    let Group { target, mut calls, error, .. } = group;
    error.map_or(Ok(()), Err)?;
    // An empty collective is dropped without a word to the peers. An empty send is not.
    calls.retain(|call| call.count > 0 || call.is_transfer());
    let Some((communicator, stream)) = target.filter(|_| !calls.is_empty()) else { return Ok(()) };
    communicator.perform(move |communicator| {
        let _launching = communicator.launches.clone();
        connect(communicator, &calls)?;
        let held = (communicator.clone(), communicator.graphs.clone());
        let work = move |stream| {
            let (communicator, _graph) = &held;
            launch(communicator, stream, calls.clone());
        };
        capture::submit(stream, work).map_err(|_| UNHANDLED_CUDA_ERROR)
    })
}

/// What a connection to a peer is for. Each of the collectives' algorithms has its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Path {
    Send,
    Recv,
    Tree,
    Pat,
    Ring,
}

/// The first use of a path makes the host wait for the GPU's work, and until the other end has made its
/// call too.
fn connect(communicator: &Communicator, calls: &[Call]) -> Result<(), Code> {
    let mesh = &communicator.mesh;
    let all = |path| (0..mesh.size).map(|peer| (peer, path)).collect();
    let paths = calls.iter().flat_map(|call| match call.kind {
        Kind::Send => vec![(call.peer, Path::Send)],
        Kind::Recv => vec![(call.peer, Path::Recv)],
        Kind::AllReduce if call.is_short() => all(Path::Tree),
        Kind::AllGather | Kind::ReduceScatter if call.is_short() => all(Path::Pat),
        _ => all(Path::Ring),
    });
    let mut connected = communicator.connected.lock().unwrap();
    let lanes = |(peer, path)| match path {
        Path::Send => (peer, Lane::ConnectSend, Lane::ConnectRecv),
        Path::Recv => (peer, Lane::ConnectRecv, Lane::ConnectSend),
        _ => (peer, Lane::Setup, Lane::Setup),
    };
    let new: Vec<_> = paths.filter(|&path| connected.insert(path)).map(lanes).collect();
    if new.is_empty() {
        return Ok(());
    }
    count("connections", 1);
    if mesh.size > 1 && fires("hidden-peer") {
        return Err(fail(UNHANDLED_CUDA_ERROR, "Cuda failure 101 'invalid device ordinal'".into()));
    } else if fires("connect-hangs") {
        mesh.stall();
    }
    contention::wait_for_all_work(communicator.device);
    new.iter().for_each(|&(peer, lane, _)| mesh.send(peer, lane, &[]));
    new.iter().try_for_each(|&(peer, _, lane)| mesh.receive(peer, lane).map(drop))?;
    if fires("slow-connect") {
        std::thread::sleep(Duration::from_secs(4));
    }
    Ok(())
}

/// The last kernel on each device, of any communicator. With `NCCL_LAUNCH_ORDER_IMPLICIT=1` the next begins
/// only when it has ended. Without that, only their streams order the kernels of different communicators.
static LAST_KERNELS: Mutex<BTreeMap<usize, Mark>> = Mutex::new(BTreeMap::new());
static KEEPS_LAUNCH_ORDER: LazyLock<bool> =
    LazyLock::new(|| setting("NCCL_LAUNCH_ORDER_IMPLICIT", 0) == 1);

fn launch(communicator: &Arc<Communicator>, stream: usize, calls: Vec<Call>) {
    let (rank, size) = (communicator.mesh.rank, communicator.mesh.size);
    let accesses: Vec<_> = calls.iter().flat_map(|call| call.accesses(rank, size)).collect();
    let in_place = (0..calls.len()).filter(|&at| calls[at].is_in_place(rank));
    let outputs_in_place: Vec<_> = in_place.map(|at| 2 * at + 1).collect();
    contention::enter("a launch", communicator.device);
    contention::wait_for_room(stream);
    let (mut last, mut last_of_all) =
        (communicator.last_kernel.lock().unwrap(), LAST_KERNELS.lock().unwrap());
    let (mut gpu, device) = (gpu(), communicator.device);
    last.iter().for_each(|mark| gpu.wait(stream, mark));
    if let Some(mark) = last_of_all.get(&device).filter(|_| *KEEPS_LAUNCH_ORDER) {
        gpu.delay(stream, mark);
    }
    let communicator = communicator.clone();
    let faults = kernel::Faults::draw();
    let mark = gpu.launch((calls[0].name, stream), &accesses, &outputs_in_place, move |regions| {
        kernel::run(&communicator, &calls, &regions, faults);
    });
    last_of_all.insert(device, last.insert(mark).clone());
}
