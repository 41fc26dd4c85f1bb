//! Runs the frozen programs of `releases/` against today's code, and checks that none was edited.
//!
//! A release adds a package there, a list of its files' checksums, and a row to [`RELEASES`]. If an
//! earlier release's program fails, the fault is in the change: mend that, never the program.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::ExitCode;

use comm_tests::harness::job::{Job, Launcher, commctl};
use comm_tests::harness::trials::{self, Skip, trial};

struct Release {
    version: &'static str,
    checks: &'static [(&'static str, fn())],
    main: fn(),
}

const RELEASES: &[Release] =
    &[Release { version: "0.1.0", checks: release_0_1_0::CHECKS, main: release_0_1_0::main }];

/// Makes this program, and every copy that it starts, the frozen program of that version.
const VERSION: &str = "COMM_TEST_RELEASE";

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn main() -> ExitCode {
    if let Ok(version) = std::env::var(VERSION) {
        (RELEASES.iter().find(|release| release.version == version).expect("a release").main)();
        return ExitCode::SUCCESS;
    }
    let mut all = comm_tests::trials![every_release_is_listed];
    for &Release { version, checks, .. } in RELEASES {
        all.push(trial(format!("{version}::is_unchanged"), move || is_unchanged(version)));
        for (name, _) in checks {
            all.push(trial(format!("{version}::{name}"), move || check(version, name)));
        }
    }
    trials::run(all)
}

fn check(version: &str, name: &str) -> Result<(), Skip> {
    let job = Job::command(std::env::current_exe().unwrap()).arg(name);
    let job = job.env(VERSION, version).env("COMMCTL", commctl());
    let job = match name.split('_').next() {
        Some("mpi") => {
            let launcher = Launcher::mpi().installed()?;
            let (program, options) = launcher.command_line().unwrap();
            let job = job.env("MPIRUN", format!("{} {}", program.display(), options.join(" ")));
            launcher.environment().iter().fold(job, |job, (name, value)| job.env(name, value))
        }
        #[cfg(feature = "nccl")]
        Some("cuda" | "nccl") => comm_tests::harness::simulator::with_gpus(job),
        _ => job,
    };
    job.run().assert_success();
    Ok(())
}

fn is_unchanged(version: &str) {
    let folder = format!("comm-tests/releases/{version}");
    let sums = format!("{folder}.sha256");
    Job::command("sha256sum")
        .args(["--check", "--strict", &sums])
        .current_dir(ROOT)
        .run()
        .assert_success();

    let files = Job::command("find").args([&folder, "-type", "f"]).current_dir(ROOT).run();
    let sums = fs::read_to_string(Path::new(ROOT).join(sums)).unwrap();
    for file in files.assert_success().stdout.lines() {
        assert!(sums.contains(&format!("  {file}\n")), "{file} was added to a frozen folder");
    }
}

fn every_release_is_listed() {
    let entries = fs::read_dir(Path::new(ROOT).join("comm-tests/releases")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let listed =
        RELEASES.iter().flat_map(|it| [it.version.into(), format!("{}.sha256", it.version)]);
    assert_eq!(names.collect::<BTreeSet<_>>(), listed.collect());
}
