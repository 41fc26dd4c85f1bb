//! The doctor's report as text.

use comm_core::base::RankList;
use indicatif::HumanBytes;

use super::{Candidate, Launch, Report, System};

pub(super) fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    let mut row = |name: &str, value: &str| {
        lines.push(format!("{name:<10}{}", value.replace('\n', "\n          ")))
    };

    row("commctl", report.version);
    if let Some(Launch { name, rank, size, variables, warning }) = &report.launcher {
        row("launcher", &format!("{name} (rank {rank} of {size})"));
        for (name, value) in variables {
            row("", &format!("{name}={}", value.escape_debug()));
        }
        warning.iter().for_each(|warning| row("warning", warning));
    }
    report.channel.iter().for_each(|channel| row("channel", channel));
    for Candidate { name, reason, .. } in &report.backends {
        match reason {
            Some(why) => row(name, &format!("not usable: {why}")),
            None if report.backend.as_ref() == Some(name) => row(name, "in use"),
            None => row(name, "usable"),
        }
    }

    let System { cores, vector_instructions, mpi_version, gpu, limits, .. } = &report.system;
    for (name, version) in
        [("MPI", mpi_version), ("NCCL", &gpu.nccl_version), ("driver", &gpu.driver_version)]
    {
        row(name, version.as_deref().unwrap_or("not loaded"));
    }
    row("GPUs", &if gpu.gpus.is_empty() { "none seen".into() } else { gpu.gpus.join("\n") });
    row("CPU", &format!("cores: {cores}; vector instructions: {vector_instructions}"));
    let sizes = [
        ("free in /dev/shm", limits.dev_shm_free),
        ("memory", limits.memory),
        ("address space", limits.address_space),
        ("file size", limits.file_size),
        ("locked memory", limits.locked_memory),
    ];
    let sizes = sizes
        .into_iter()
        .filter_map(|(name, bytes)| Some(format!("{name}: {}", HumanBytes(bytes?))));
    let files = limits.open_files.map(|count| format!("open files: {count}"));
    row("limits", &sizes.chain(files).collect::<Vec<_>>().join("; "));

    for machine in &report.machines {
        row("machine", &format!("{}: {}", machine.host, RankList(&machine.ranks)));
    }
    let ranks: usize = report.machines.iter().map(|machine| machine.ranks.len()).sum();
    let passed = format!("all_reduce passed on {ranks} rank{}", if ranks == 1 { "" } else { "s" });
    row("check", &report.error.as_ref().map_or(passed, |error| format!("FAILED: {error}")));
    lines.join("\n")
}
