//! The one thread that looks after the work queued on every communicator, and the hook that ends
//! them all at exit.

use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use comm_core::backend::Monitor;
use comm_core::base::lock;
use comm_core::process::at_exit;
use comm_core::wait::{ExitReason, sleep_until};
use comm_core::{Error, Result};

use crate::link::{GRACE, Link};

const ROUND: Duration = Duration::from_millis(50);

static LINKS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());

fn links() -> Vec<Arc<Link>> {
    let mut links = lock(&LINKS);
    links.retain(|link| link.strong_count() > 0);
    links.iter().filter_map(Weak::upgrade).collect()
}

pub fn watch(link: &Arc<Link>) -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    lock(&LINKS).push(Arc::downgrade(link));
    STARTED.get_or_init(start).clone()
}

fn start() -> Result<()> {
    at_exit(end_all);
    let rounds = || {
        loop {
            std::thread::sleep(ROUND);
            links().iter().for_each(|link| link.inspect());
        }
    };
    let thread = std::thread::Builder::new().name("comm-watchdog".to_owned()).spawn(rounds);
    thread.map(drop).map_err(|cause| Error::backend(format!("cannot start the watchdog: {cause}")))
}

/// Covers the communicators that were dropped with work still queued, too. A destroy may wait for a
/// peer that goes on working, so the endings get only so long.
fn end_all(status: i32) {
    let links = links();
    for link in &links {
        match status {
            0 => link.finish(),
            _ => _ = link.give_up(Error::backend(ExitReason::FAILED)),
        }
    }
    sleep_until(Some(GRACE), || links.iter().all(|link| link.has_ended()));
}
