//! The doctor's report as text.

use comm_api::{BackendKind, Launcher};
use comm_core::base::RankList;
use indicatif::HumanBytes;

use super::report::Report;
use super::system::{Limit, System};

pub(super) fn render(report: &Report) -> String {
    let mut lines = Vec::new();
    let mut row = |name: &str, value: &str| {
        lines.push(format!("{name:<10}{}", value.replace('\n', "\n          ")))
    };

    row("commctl", env!("CARGO_PKG_VERSION"));
    if let Some(Launcher { name, place, variables, warning, .. }) = &report.launcher {
        row("launcher", &format!("{name} (rank {} of {})", place.rank, place.size));
        for (name, value) in variables {
            row("", &format!("{name}={}", value.escape_debug()));
        }
        if let Some(warning) = warning {
            row("warning", warning);
        }
    }
    if let Some((in_use, selection)) = report.world {
        row("channel", &selection.channel);
        for kind in BackendKind::ALL {
            let state = match selection.why_not(kind) {
                Some(why) => format!("not usable: {why}"),
                None if kind == in_use => "in use".to_owned(),
                None => "usable".to_owned(),
            };
            row(&kind.to_string(), &state);
        }
    }

    let system = &report.system;
    let System { cores, vector_instructions, gpus, interfaces, limits, .. } = system;
    row("MPI", system.mpi_version.as_deref().unwrap_or("not loaded"));
    for line in [&system.mpi_path, &system.mpi_reason].into_iter().flatten() {
        row("", line);
    }
    row("UCX", system.ucx.as_deref().unwrap_or("not loaded"));
    row("NCCL", system.nccl_version.as_deref().unwrap_or("not loaded"));
    row("driver", system.driver_version.as_deref().unwrap_or("not loaded"));
    row("GPUs", &if gpus.is_empty() { "none seen".into() } else { gpus.join("\n") });
    row("CPU", &format!("cores: {cores}; vector instructions: {vector_instructions}"));
    let interfaces: Vec<_> = interfaces.iter().map(|(name, ip)| format!("{name} {ip}")).collect();
    row("network", &if interfaces.is_empty() { "none seen".into() } else { interfaces.join("\n") });
    let mut shown_limits = Vec::new();
    for &Limit { key, name, value } in limits {
        match value {
            Some(count) if key == "open_files" => shown_limits.push(format!("{name}: {count}")),
            Some(bytes) => shown_limits.push(format!("{name}: {}", HumanBytes(bytes))),
            None => {}
        }
    }
    row("limits", &shown_limits.join("; "));

    for (host, ranks) in &report.machines {
        row("machine", &format!("{host}: {}", RankList(ranks)));
    }
    let ranks: usize = report.machines.iter().map(|(_, ranks)| ranks.len()).sum();
    let passed = format!("all_reduce passed on {ranks} rank{}", if ranks == 1 { "" } else { "s" });
    match &report.error {
        Some(error) => row("check", &format!("FAILED: {error}")),
        None => row("check", &passed),
    }
    lines.join("\n")
}
