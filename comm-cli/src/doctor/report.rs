//! What `doctor` reports, and its form as JSON.

use std::collections::BTreeMap;

use comm_api::{BackendKind, Launcher, Selection};
use serde_json::json;

use super::system::System;

/// What `doctor` has found. If the job failed to start, some of it is missing.
pub struct Report {
    pub system: System,
    pub launcher: Option<Launcher>,
    /// The backend in use, and how it was chosen.
    pub world: Option<(BackendKind, &'static Selection)>,
    /// Each machine's host name and ranks.
    pub machines: Vec<(String, Vec<usize>)>,
    /// `None` if the job started and the checked collective passed.
    pub error: Option<String>,
}

pub fn json(Report { system, launcher, world, machines, error }: &Report) -> String {
    let launcher = launcher.as_ref().map(|it| {
        json!({
            "name": it.name, "rank": it.place.rank, "size": it.place.size,
            "variables": it.variables, "warning": it.warning,
        })
    });
    let mut backends = Vec::new();
    if let Some((_, selection)) = world {
        for kind in BackendKind::ALL {
            let why = selection.why_not(kind);
            backends
                .push(json!({"name": kind.to_string(), "usable": why.is_none(), "reason": why}));
        }
    }
    let machines = machines.iter().map(|(host, ranks)| json!({"host": host, "ranks": ranks}));
    let interfaces =
        system.interfaces.iter().map(|(name, ip)| json!({"name": name, "address": ip}));
    let limits = BTreeMap::from_iter(system.limits.iter().map(|limit| (limit.key, limit.value)));
    let system = json!({
        "host": system.host, "cores": system.cores, "vector_instructions": system.vector_instructions,
        "mpi_version": system.mpi_version, "mpi_path": system.mpi_path,
        "mpi_reason": system.mpi_reason, "ucx": system.ucx, "nccl_version": system.nccl_version,
        "driver_version": system.driver_version, "gpus": system.gpus, "limits": limits,
        "interfaces": Vec::from_iter(interfaces),
    });
    let report = json!({
        "version": env!("CARGO_PKG_VERSION"), "system": system, "launcher": launcher, "error": error,
        "channel": world.map(|(_, selection)| &selection.channel),
        "backend": world.map(|(backend, _)| backend.to_string()),
        "backends": backends, "machines": Vec::from_iter(machines),
    });
    format!("{report:#}")
}
