//! Builds `shim.c`, which gives a job an MPI with other habits than the installed one's.

use std::path::{Path, PathBuf};

use crate::harness::job::{Job, Launcher};

/// How the MPI differs.
#[derive(Clone, Debug)]
pub enum Shim {
    /// `MPI_TAG_UB` is this, and a larger tag ends the rank.
    MaxTag(u32),
    /// `MPI_Abort` calls `exit`.
    AbortExits,
    /// `MPI_Test` calls `exit`, in the first rank to find this file.
    TestExits(PathBuf),
    /// A rank stops where it would post a receive of 1 MiB or more.
    StopInLongReceive,
    /// A forked child ends with status 99 if it uses MPI, and its `MPI_Finalize` only runs callbacks.
    WatchForks,
    /// It grants only `MPI_THREAD_SINGLE`, and ends a rank that asks for `MPI_THREAD_MULTIPLE`.
    OneThread,
    /// A receive of 16 KiB or more succeeds, but its data goes elsewhere.
    LosesData,
    /// A rank stops where it would post a send of 1 MiB or more, and `MPI_Cancel` never returns.
    CancelBlocks,
    /// A receive from any rank ends the rank.
    NoAnySource,
}

impl Shim {
    /// Builds the library in `folder`, and preloads it into `job`.
    pub fn preload(&self, job: Job, folder: &Path) -> Job {
        let (source, library) = (folder.join("shim.c"), folder.join("shim.so"));
        std::fs::write(&source, include_str!("shim.c")).expect("a temporary file");
        let definition = match self {
            Self::MaxTag(tag) => format!("-DMAX_TAG={tag}"),
            Self::AbortExits => "-DABORT_EXITS".to_owned(),
            Self::TestExits(file) => format!("-DTEST_EXITS={file:?}"),
            Self::StopInLongReceive => "-DSTOP_IN_LONG_RECEIVE".to_owned(),
            Self::WatchForks => "-DWATCH_FORKS".to_owned(),
            Self::OneThread => "-DONE_THREAD".to_owned(),
            Self::LosesData => "-DLOSES_DATA".to_owned(),
            Self::CancelBlocks => "-DCANCEL_BLOCKS".to_owned(),
            Self::NoAnySource => "-DNO_ANY_SOURCE".to_owned(),
        };
        // The launcher loads it too, so it must not bring MPI along.
        let compiler = Job::command(Launcher::mpicc());
        let compiler = compiler.args(["-shared", "-fPIC", "-Wl,--as-needed", &definition]);
        compiler.arg(source).arg("-o").arg(&library).run().assert_success();
        job.env("LD_PRELOAD", library)
    }
}
