//! The paragraph that names the hardware and the versions.

use std::process::Command;

use crate::setup::Programs;

/// `round_trip` is a cache line's between the cores, in seconds, or NaN if no job measured it.
pub fn describe(programs: &Programs, round_trip: f64) -> String {
    let last_word = |command: &mut Command, line: usize| {
        let output = command.output().map(|output| output.stdout).unwrap_or_default();
        let text = String::from_utf8_lossy(&output).into_owned();
        text.lines()
            .nth(line)
            .and_then(|line| line.split(' ').next_back())
            .unwrap_or("?")
            .to_owned()
    };
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let field = |name: &str| {
        let line =
            cpus.lines().find(|line| line.split(':').next().is_some_and(|key| key.trim() == name));
        line.and_then(|line| line.split_once(": ")).map_or("?", |(_, value)| value)
    };
    let torch = programs.python.as_ref().map_or(String::new(), |python| {
        let version = last_word(
            Command::new(python).args(["-c", "import torch; print(torch.__version__)"]),
            0,
        );
        format!(", torch {version}")
    });
    let intel = programs.intel.as_ref().map_or(String::new(), |(prefix, _)| {
        let header = std::fs::read_to_string(prefix.join("include/mpi.h")).unwrap_or_default();
        let version = header.lines().find_map(|line| line.strip_prefix("#define I_MPI_VERSION"));
        format!(", Intel MPI {}", version.unwrap_or("?").trim().trim_matches('"'))
    });
    let ucx = programs.newest_ucx.as_ref().map_or(String::new(), |newest| {
        let debian = last_word(
            Command::new("dpkg-query").args(["-Wf", "${source:Upstream-Version}", "libucx0"]),
            0,
        );
        let newest = last_word(Command::new(newest.with_file_name("../bin/ucx_info")).arg("-v"), 0);
        format!(", UCX {debian} and {newest}")
    });
    let distance = if round_trip.is_nan() {
        String::new()
    } else {
        format!("A cache line's round trip between the cores took {:.0} ns.\n", round_trip * 1e9)
    };
    format!(
        "Measured on {} cores of an {} (family {}, model {}{}) with {} kernels; Open MPI {}, MPICH {}{intel}{ucx}{torch}.\n{distance}",
        std::thread::available_parallelism().map_or(0, usize::from),
        field("model name"),
        field("cpu family"),
        field("model"),
        if field("flags").contains("hypervisor") { ", in a virtual machine" } else { "" },
        comm_core::kernel::Isa::best(),
        last_word(Command::new("mpirun.openmpi").arg("--version"), 0),
        last_word(Command::new("mpiexec.mpich").arg("--version"), 1),
    )
}
