//! Stream capture and graphs, by the rules of CUDA's programming guide. As there, a call that breaks one
//! fails, and the capture then gives no graph.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::thread::ThreadId;

use super::streams::{Gpu, gpu};
use super::{Code, INVALID_VALUE};
use crate::control::{add, violation};

const ILLEGAL_STATE: Code = 401;
const UNSUPPORTED: Code = 900;
const INVALIDATED: Code = 901;
const MERGE: Code = 902;
const UNMATCHED: Code = 903;
const UNJOINED: Code = 904;
const ISOLATION: Code = 905;
const IMPLICIT: Code = 906;
const CAPTURED_EVENT: Code = 907;
const WRONG_THREAD: Code = 908;

/// `CUstreamCaptureMode`. The one between them is thread-local.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local! {
    pub static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// Queues work on the stream that it is given.
type Work = Box<dyn Fn(usize) + Send + Sync>;

enum Node {
    Work(Work),
    Record,
    /// For the record at this index.
    Wait(usize),
}

/// The nodes in the order of their capture, each with its stream.
struct Graph {
    origin: usize,
    nodes: Vec<(usize, Node)>,
}

/// The indices of the work that comes before some point of a capture.
type Ancestors = BTreeSet<usize>;

struct Capture {
    graph: Graph,
    mode: u32,
    thread: ThreadId,
    is_valid: bool,
    streams: HashMap<usize, Ancestors>,
}

#[derive(Default)]
pub struct Captures {
    handles: usize,
    open: HashMap<usize, Capture>,
    /// The events whose last record was captured: the capture, the record's index, and what precedes it.
    events: HashMap<usize, (usize, usize, Ancestors)>,
    /// Both graphs and their executable forms.
    graphs: HashMap<usize, Arc<Graph>>,
}

impl Captures {
    fn handle(&mut self) -> usize {
        self.handles += 1;
        0x6000_0000 + self.handles
    }

    /// The capture that `stream` has begun or joined.
    pub fn of(&self, stream: usize) -> Option<usize> {
        self.open.iter().find(|(_, it)| it.streams.contains_key(&stream)).map(|(&id, _)| id)
    }

    /// Fails with `code` if there are any such `captures`.
    fn spoil(&mut self, captures: impl IntoIterator<Item = usize>, code: Code) -> Result<(), Code> {
        let mut outcome = Ok(());
        for id in captures {
            self.open.entry(id).and_modify(|capture| capture.is_valid = false);
            outcome = Err(code);
        }
        outcome
    }

    /// For what CUDA's manual calls a potentially unsafe call.
    pub fn check_mode(&mut self) -> Result<(), Code> {
        let (mode, thread) = (MODE.get(), std::thread::current().id());
        let forbids = |capture: &Capture| match capture.thread == thread {
            true => mode != RELAXED && capture.mode != RELAXED,
            false => mode == GLOBAL && capture.mode == GLOBAL,
        };
        let ids: Vec<_> = self.open.iter().filter(|it| forbids(it.1)).map(|it| *it.0).collect();
        self.spoil(ids, UNSUPPORTED)
    }

    /// For a call that waits for, or asks about, an event.
    pub fn check_event(&mut self, event: usize) -> Result<(), Code> {
        self.spoil(self.events.get(&event).map(|it| it.0), CAPTURED_EVENT)
    }

    /// For a call that waits for every stream.
    pub fn check_none(&mut self) -> Result<(), Code> {
        self.spoil(self.open.keys().copied().collect::<Vec<_>>(), UNSUPPORTED)
    }
}

impl Gpu {
    /// The captures that work on `stream` would depend on with no event.
    fn implicit_captures(&self, stream: usize) -> Vec<usize> {
        self.blocking(stream).into_iter().filter_map(|other| self.captures.of(other)).collect()
    }

    /// The capture that takes the work for `stream`, if there is one.
    fn capture(&mut self, stream: usize) -> Result<Option<(usize, &mut Capture)>, Code> {
        let implicit = self.implicit_captures(stream);
        self.captures.spoil(implicit, IMPLICIT)?;
        let Some(id) = self.captures.of(stream) else { return Ok(None) };
        let capture = self.captures.open.get_mut(&id).filter(|capture| capture.is_valid);
        Ok(Some((id, capture.ok_or(INVALIDATED)?)))
    }

    /// For a call that waits for `stream`.
    pub fn check_uncaptured(&mut self, stream: usize) -> Result<(), Code> {
        let id = self.capture(stream)?.map(|(id, _)| id);
        self.captures.spoil(id, UNSUPPORTED)
    }

    /// A `CUstreamCaptureStatus`. Asking spoils nothing.
    pub fn capture_status(&self, stream: usize) -> Result<u32, Code> {
        if !self.implicit_captures(stream).is_empty() {
            return Err(IMPLICIT);
        }
        let capture = self.captures.of(stream).map(|id| &self.captures.open[&id]);
        Ok(capture.map_or(0, |capture| if capture.is_valid { 1 } else { 2 }))
    }

    pub fn begin_capture(&mut self, stream: usize, mode: u32) -> Result<(), Code> {
        if self.is_legacy(stream) {
            return Err(UNSUPPORTED);
        } else if self.captures.of(stream).is_some() {
            return Err(ILLEGAL_STATE);
        }
        let (id, thread) = (self.captures.handle(), std::thread::current().id());
        let graph = Graph { origin: stream, nodes: Vec::new() };
        let streams = [(stream, Ancestors::new())].into();
        self.captures.open.insert(id, Capture { graph, mode, thread, is_valid: true, streams });
        Ok(())
    }

    /// Whether the record has been captured, and so is not to be queued.
    pub fn captures_record(&mut self, event: usize, stream: usize) -> Result<bool, Code> {
        let Some((id, capture)) = self.capture(stream)? else {
            self.captures.events.remove(&event);
            return Ok(false);
        };
        let record = (id, capture.graph.nodes.len(), capture.streams[&stream].clone());
        capture.graph.nodes.push((stream, Node::Record));
        self.captures.events.insert(event, record);
        Ok(true)
    }

    /// As `captures_record`. A wait for a captured event brings its stream into the capture.
    pub fn captures_wait(&mut self, event: usize, stream: usize) -> Result<bool, Code> {
        let own = self.capture(stream)?.map(|(id, _)| id);
        let Some((id, record, before)) = self.captures.events.get(&event).cloned() else {
            let has_work = self.events.get(&event).is_some_and(|it| it.recorded.is_some());
            return self
                .captures
                .spoil(own.filter(|_| has_work), ISOLATION)
                .map(|()| own.is_some());
        };
        if !self.captures.open.contains_key(&id) {
            return Err(INVALID_VALUE);
        } else if self.is_legacy(stream) {
            self.captures.spoil([id], IMPLICIT)?;
        } else if let Some(own) = own.filter(|&own| own != id) {
            self.captures.spoil([id, own], MERGE)?;
        }
        let capture = self.captures.open.get_mut(&id).unwrap();
        capture.streams.entry(stream).or_default().extend(before);
        capture.graph.nodes.push((stream, Node::Wait(record)));
        Ok(true)
    }
}

/// Does `work` now or, if `stream` is capturing, at each launch of the graph, which then owns it.
pub fn submit(stream: usize, work: impl Fn(usize) + Send + Sync + 'static) -> Result<(), Code> {
    let mut state = gpu();
    if let Some((_, Capture { graph, streams, .. })) = state.capture(stream)? {
        streams.entry(stream).or_default().insert(graph.nodes.len());
        graph.nodes.push((stream, Node::Work(Box::new(work))));
        return Ok(());
    }
    drop(state);
    work(stream);
    Ok(())
}

/// Returns the graph's handle.
pub fn end(stream: usize) -> Result<usize, Code> {
    let captures = &mut gpu().captures;
    let id = captures.of(stream).ok_or(ILLEGAL_STATE)?;
    if captures.open[&id].graph.origin != stream {
        captures.spoil([id], UNMATCHED)?;
    }
    let Capture { graph, mode, thread, is_valid, streams } = captures.open.remove(&id).unwrap();
    if mode != RELAXED && thread != std::thread::current().id() {
        return Err(WRONG_THREAD);
    } else if !is_valid {
        return Err(INVALIDATED);
    } else if !streams.values().all(|work| work.is_subset(&streams[&stream])) {
        return Err(UNJOINED);
    }
    Ok(register(captures, Arc::new(graph)))
}

fn register(captures: &mut Captures, graph: Arc<Graph>) -> usize {
    let handle = captures.handle();
    captures.graphs.insert(handle, graph);
    add("graphs", 1);
    handle
}

fn find(handle: usize) -> Arc<Graph> {
    let found = gpu().captures.graphs.get(&handle).cloned();
    found.unwrap_or_else(|| violation("use of a destroyed graph"))
}

pub fn instantiate(handle: usize) -> usize {
    let graph = find(handle);
    register(&mut gpu().captures, graph)
}

pub fn destroy(handle: usize) {
    // The nodes are dropped with this, once the lock is free.
    let _graph = find(handle);
    gpu().captures.graphs.remove(&handle);
    add("graphs", -1);
}

/// Each branch gets a stream of its own, so an edge that the capture left out shows as a race.
pub fn launch(handle: usize, stream: usize) -> Result<(), Code> {
    let graph = find(handle);
    gpu().check_uncaptured(stream)?;
    let (mut branches, mut records) = (HashMap::from([(graph.origin, stream)]), HashMap::new());
    for (index, (captured, node)) in graph.nodes.iter().enumerate() {
        let mut state = gpu();
        let device = state.device_of(stream);
        let branch = *branches.entry(*captured).or_insert_with(|| state.spawn(device));
        match node {
            Node::Record => {
                _ = records.insert(index, state.launch(("an edge", branch), &[], &[], drop))
            }
            Node::Wait(record) => state.wait(branch, &records[record]),
            Node::Work(work) => {
                drop(state);
                work(branch);
            }
        }
    }
    let mut state = gpu();
    branches.into_values().filter(|&it| it != stream).for_each(|it| state.destroy_stream(it));
    Ok(())
}
