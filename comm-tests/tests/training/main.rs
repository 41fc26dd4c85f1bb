//! What training needs: the async form, metrics, `ndarray` buffers, compiler messages, `parallel`, and the examples.

mod arrays;
mod asynchronous;
mod compiler;
mod jobs;
mod mesh;
mod metrics;

use std::time::Duration;

use comm_api::{AnyCommunicator, Config, Result};

fn config() -> Config {
    Config::new().timeout(Duration::from_secs(60))
}

#[track_caller]
fn on_threads<T: Send>(ranks: usize, body: impl Fn(AnyCommunicator) -> Result<T> + Sync) -> Vec<T> {
    comm_api::launch_with(config(), ranks, body).unwrap()
}
