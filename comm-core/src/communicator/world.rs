//! The start and the end of a job's first communicator.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::handle::Handle;
use crate::backend::{Backend, gather_records};
use crate::base::{Result, Settings, nonce};
use crate::process::{ExitHook, at_exit_or_finalize};
use crate::record::{Group, Writer};
use crate::session::description;
use crate::state::{Member, Shared};
use crate::wait::Wait;

/// How long a failing rank delays its exit if it has lost a peer. A launcher blames the first rank
/// to exit. The rank that really failed tells its peers just before it exits, so without this delay
/// a peer could exit first and be blamed.
const EXIT_DELAY: Duration = Duration::from_millis(100);

impl Handle {
    /// Makes a job's world communicator. Every rank must call this, and the ranks compare their
    /// settings.
    ///
    /// The caller must make the rank leave: with [`leave_at_exit`](Self::leave_at_exit) or
    /// [`leave_when_dropped`](Self::leave_when_dropped), or through its `member`.
    pub fn world(backend: Box<dyn Backend>, local_rank: usize, settings: Settings) -> Result<Self> {
        Self::world_of(&"init", backend, local_rank, settings)
    }

    /// As [`world`](Self::world), with errors that name `call`.
    pub fn world_of(
        call: &dyn Display,
        mut backend: Box<dyn Backend>,
        local_rank: usize,
        settings: Settings,
    ) -> Result<Self> {
        let rank = backend.rank();
        let size = backend.size();
        let wait = Wait::new(call, rank, &settings);
        compare_settings(&settings, &mut *backend, &wait).map_err(|error| wait.explain(error))?;
        let job = draw_job_id(&mut *backend, &wait).map_err(|error| wait.explain(error))?;
        let writer = Writer { job, rank, size };
        let member = Arc::new(Member::new(writer, local_rank, settings.trace_dir.clone()));
        let group = Group { id: 0, backend: backend.kind(), world_ranks: (0..size).collect() };
        Ok(Self::new(Shared::new(backend, group, member, settings)?))
    }

    /// The state that this rank shares among all its communicators.
    pub fn member(&self) -> Arc<Member> {
        self.shared.member.clone()
    }

    /// Has this rank leave its job when the process exits, or when the program finalizes `library`.
    pub fn leave_at_exit(&self, library: Option<&'static str>) {
        let member = self.member();
        member.unseen.decide_the_status();
        at_exit_or_finalize(library, move |status| exit(&member, status));
    }

    /// As [`leave_at_exit`](Self::leave_at_exit), but the rank leaves earlier if its last
    /// communicator is dropped.
    pub fn leave_when_dropped(&self) {
        self.shared.member.unseen.decide_the_status();
        let member = Arc::downgrade(&self.shared.member);
        let leave = move |status| {
            if let Some(member) = member.upgrade() {
                exit(&member, status);
                // Dropping the member would write its trace a second time.
                std::mem::forget(member);
            }
        };
        // `set` fails only if this rank already has an exit hook, and one is enough.
        _ = self.shared.member.exit_hook.set(ExitHook::new(None, leave));
    }
}

fn exit(member: &Member, status: i32) {
    member.leave(status == 0);
    if status != 0 && member.has_lost_a_peer() {
        std::thread::sleep(EXIT_DELAY);
    }
}

/// A random number that is the same on every rank. It tells this job's traces from those of other
/// jobs.
fn draw_job_id(backend: &mut dyn Backend, wait: &Wait<'_>) -> Result<u64> {
    let draws = gather_records(backend, &nonce().to_le_bytes(), wait)?;
    Ok(draws.first_chunk().map_or(0, |&of_rank_0| u64::from_le_bytes(of_rank_0)))
}

/// Fails on every rank unless all agree on the settings that shape the protocol.
fn compare_settings(settings: &Settings, backend: &mut dyn Backend, wait: &Wait<'_>) -> Result<()> {
    const NAMES: [&str; 4] =
        ["the library's version", "`reproducible`", "`check`", "COMM_CHUNK_BYTES"];
    let record = description::encode(&[
        env!("CARGO_PKG_VERSION").to_owned(),
        settings.reproducible.to_string(),
        settings.check.to_string(),
        if settings.chunk_limit == usize::MAX {
            "none".into()
        } else {
            settings.chunk_limit.to_string()
        },
    ]);
    let records = gather_records(backend, &record, wait)?;
    description::compare(&records, &NAMES, 0..NAMES.len()).map_or(Ok(()), Err)
}
