//! Chooses which of the slow cases a run of the tests takes.

use std::env;

use comm_core::base::hash_bytes;

/// Whether `COMM_TEST_FULL=1` asks for every case on every path.
pub fn is_full() -> bool {
    env::var_os("COMM_TEST_FULL").is_some_and(|value| value == "1")
}

/// The seed from `COMM_TEST_SEED`, which `scripts/test` draws and prints. Without it the seed is 0.
fn seed() -> u64 {
    env::var("COMM_TEST_SEED").map_or(0, |text| {
        text.parse().unwrap_or_else(|_| panic!("COMM_TEST_SEED must be a number, not {text:?}"))
    })
}

/// Which of `count` shards of the conformance suite the job called `name` runs. Jobs with different
/// names tend to get different shards, and `count` consecutive seeds give a job every shard.
pub fn shard(name: &str, count: u64) -> u64 {
    (hash_bytes(name.as_bytes()) % count + seed() % count) % count
}

/// That [`shard`], as an argument of the `conformance` program.
pub fn shard_argument(name: &str, count: u64) -> String {
    format!("--shard={}/{count}", shard(name, count))
}
