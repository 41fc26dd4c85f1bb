//! The doctor's report as text.

use comm_core::base::RankList;
use indicatif::HumanBytes;

use super::Report;

pub(super) fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    let mut row = |name: &str, value: &str| {
        lines.push(format!("{name:<10}{}", value.replace('\n', "\n          ")))
    };

    row("commctl", report.version);
    if let Some(launcher) = &report.launcher {
        row(
            "launcher",
            &format!("{} (rank {} of {})", launcher.name, launcher.rank, launcher.size),
        );
        for (name, value) in &launcher.variables {
            row("", &format!("{name}={}", value.escape_debug()));
        }
        launcher.warning.iter().for_each(|warning| row("warning", warning));
    }
    report.channel.iter().for_each(|channel| row("channel", channel));
    for backend in &report.backends {
        let state =
            if report.backend.as_ref() == Some(&backend.name) { "in use" } else { "usable" };
        row(
            &backend.name,
            &backend.reason.map_or(state.into(), |why| format!("not usable: {why}")),
        );
    }

    let (system, gpu_side) = (&report.system, &report.system.gpu_side);
    let versions = [
        ("MPI", &system.mpi_version),
        ("NCCL", &gpu_side.nccl_version),
        ("driver", &gpu_side.driver_version),
    ];
    for (name, version) in versions {
        row(name, version.as_deref().unwrap_or("not loaded"));
    }
    row(
        "GPUs",
        &if gpu_side.gpus.is_empty() { "none seen".into() } else { gpu_side.gpus.join("\n") },
    );
    row(
        "CPU",
        &format!("cores: {}; vector instructions: {}", system.cores, system.vector_instructions),
    );
    let limits = &system.limits;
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
