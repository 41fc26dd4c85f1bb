//! A setup's running job, which sleeps until it is given a case. `worker.rs` has the protocol.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use comm_tests::harness::job::{Job, Running};
use comm_tests::harness::within;
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::TempDir;

use crate::placement;

/// Names the folder that has each rank's pipe, and the probe's file if there is one.
pub const VARIABLE: &str = "COMPARE_FOLDER";

const LIMIT: Duration = Duration::from_secs(600);

/// What one run of a case gave.
pub struct Reading {
    pub figure: f64,
    /// Between the ranks' cores, before and after. Empty for a job that has no probe.
    pub round_trips: Vec<f64>,
}

pub struct Standby {
    running: Running,
    pipes: Vec<File>,
    /// How much of the job's output has been used.
    read: usize,
    _folder: TempDir,
}

impl Standby {
    pub fn start(job: Job, ranks: usize, probes: bool) -> Self {
        let folder = TempDir::new().expect("a temporary folder");
        let pipe = |rank: usize| {
            let path = folder.path().join(rank.to_string());
            mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).expect("a pipe");
            // For reading too, so that opening it does not wait for the rank.
            File::options().read(true).write(true).open(path).expect("the pipe")
        };
        let pipes = (0..ranks).map(pipe).collect();
        if probes {
            let zeros = [0; placement::FILE_BYTES];
            std::fs::write(folder.path().join(placement::FILE), zeros).expect("the probe's file");
        }
        let running = job.env(VARIABLE, folder.path()).limit(6 * LIMIT).spawn();
        let mut job = Self { running, pipes, read: 0, _folder: folder };
        job.line_after("ready");
        job
    }

    pub fn run(&mut self, spec: &str) -> Reading {
        for pipe in &mut self.pipes {
            pipe.write_all(format!("{spec}\n").as_bytes()).expect("room in the pipe");
        }
        let line = self.line_after(&format!("{spec} "));
        let mut numbers = line.split_whitespace().map(|number| number.parse().expect("a number"));
        Reading { figure: numbers.next().expect("a figure"), round_trips: numbers.collect() }
    }

    pub fn finish(self) {
        drop(self.pipes);
        self.running.wait().assert_success();
    }

    /// Waits for a new line of output with `start` in it, and returns the rest of that line.
    fn line_after(&mut self, start: &str) -> String {
        let found = within(LIMIT, || {
            let (has_ended, output) = (self.running.has_ended(), self.running.stdout());
            let line = output[self.read..].split_once(start).and_then(|(_, s)| s.split_once('\n'));
            let Some((line, rest)) = line else { return has_ended.then_some(None) };
            self.read = output.len() - rest.len();
            Some(Some(line.to_owned()))
        });
        found.flatten().unwrap_or_else(|| panic!("no line {start:?}: {}", self.running.stderr()))
    }
}
