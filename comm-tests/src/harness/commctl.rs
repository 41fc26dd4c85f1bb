//! Finds a `commctl` that was built from today's sources, with this build's features.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// This package's copy of `commctl`.
const COPY: &str = "test_commctl";

/// The path of `commctl`. It is never a leftover of an earlier build.
pub fn commctl() -> PathBuf {
    // Cargo names the programs that it has just built for a test or a benchmark.
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let built = |name| env::var_os(format!("CARGO_BIN_EXE_{name}"));
        built("commctl").or_else(|| built(COPY)).map_or_else(build, PathBuf::from)
    });
    PATH.clone()
}

/// For a program that `cargo test` or `cargo bench` did not start.
fn build() -> PathBuf {
    let mut folder = env::current_exe().expect("the path of this program");
    folder.pop();
    if folder.ends_with("deps") || folder.ends_with("examples") {
        folder.pop();
    }
    let profile = folder.file_name().filter(|name| *name != "debug");
    let features = [
        ("mpi", cfg!(feature = "mpi")),
        ("mpi-dynamic", cfg!(feature = "mpi-dynamic")),
        ("nccl", cfg!(feature = "nccl")),
    ];
    let built = Command::new(env!("CARGO"))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(["build", "--quiet", "--no-default-features", "--bin", COPY, "--profile"])
        .arg(profile.unwrap_or("dev".as_ref()))
        .args(features.iter().filter(|(_, on)| *on).flat_map(|(name, _)| ["--features", name]))
        .arg("--target-dir")
        .arg(folder.parent().expect("a target folder"))
        .envs(option_env!("MPICC").map(|compiler| ("MPICC", compiler)))
        .status();
    assert!(built.is_ok_and(|status| status.success()), "could not build {COPY} in {folder:?}");
    folder.join(COPY)
}
