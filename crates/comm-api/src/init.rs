//! Joins the job that a launcher started.

use std::sync::Mutex;

use comm_core::{Handle, Sealed, Wait, at_exit, env_var, lock};

use crate::{AnyCommunicator, BackendKind, Config, Error, ErrorKind, Result};

static WORLD: Mutex<Option<AnyCommunicator>> = Mutex::new(None);

/// Joins this process's job, and returns the communicator of all its ranks. With no launcher, that is
/// a world of one. A second call returns the same world.
pub fn init() -> Result<AnyCommunicator> {
    init_with(Config::new())
}

/// As [`init`], with options.
pub fn init_with(config: Config) -> Result<AnyCommunicator> {
    let mut world = lock(&WORLD);
    if let Some(world) = &*world {
        return Ok(world.clone());
    }
    let settings = config.settings()?;
    if let Some(other) = config.forced_backend()?.filter(|&kind| kind != BackendKind::Local) {
        return Err(Error::new(ErrorKind::Unsupported, format!("this build has no {other}")));
    }
    let number = |name| env_var(name, "a number", |text| text.parse::<usize>().ok());
    let (rank, size) = (number("RANK")?.unwrap_or(0), number("WORLD_SIZE")?.unwrap_or(1));
    let job = std::env::var("COMM_JOB_ID").unwrap_or_default();
    let backend = comm_local::join(&job, rank, size, &Wait::new(&"init", rank, &settings))?;
    let handle = Handle::world(backend, rank, settings)?;
    let member = handle.member();
    at_exit(move |status| member.leave(status == 0));
    Ok(world.insert(AnyCommunicator::from_handle(handle)).clone())
}
