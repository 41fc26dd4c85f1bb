//! How a worker is configured. A `UCX_*` variable that the user has set wins over each of these.

use std::ops::Range;
use std::path::Path;

use comm_control::Interface;
use comm_engine::MAX_PACKET_BYTES;

/// A UCX option's name, without the `UCX_` prefix, and its value.
pub type Setting = (String, String);

/// Over RDMA, a message of this length or more waits for its receive, and then moves with no copy.
/// A packet is shorter, and so needs no handshake.
const RDMA_RENDEZVOUS_BYTES: usize = 256 << 10;

/// Over TCP, a message of this length or more waits for its receive. That saves no copy and costs a
/// round trip, so it serves only to bound the memory that unexpected messages take. The pieces into
/// which a long collective or message is cut are just under this length.
const TCP_RENDEZVOUS_BYTES: usize = (2 << 20) + 1;

/// The length of UCX's TCP segments. Each segment costs system calls, so long ones are faster until
/// they outgrow the cache. This length holds 512 KiB and UCX's headers, so that a piece of 1 or
/// 2 MiB leaves no short segment at its end.
const TCP_SEGMENT_BYTES: usize = 528 << 10;
const _: () =
    assert!(MAX_PACKET_BYTES < TCP_SEGMENT_BYTES && MAX_PACKET_BYTES < RDMA_RENDEZVOUS_BYTES);

/// With no cache of registered memory, these versions crash when they abort a rendezvous whose
/// memory they have registered themselves.
const CRASH_WITH_NO_CACHE: Range<[u32; 3]> = [1, 16, 0]..[1, 22, 0];

pub struct WorkerSettings {
    /// The settings to give UCX.
    pub chosen: Vec<Setting>,
    /// If set, the worker must itself register each buffer of at least this length. See
    /// [`CRASH_WITH_NO_CACHE`].
    pub least_registered: Option<usize>,
    version: [u32; 3],
}

fn is_set_by_user(name: &str) -> bool {
    std::env::var_os(format!("UCX_{name}")).is_some()
}

fn is_tcp_set_by_user(name: &str) -> bool {
    is_set_by_user(name) || is_set_by_user(&format!("TCP_{name}"))
}

/// Returns true unless the user's `UCX_TLS` rules out TCP. A leading `^` in that variable makes it
/// a list of transports to exclude.
fn allows_tcp() -> bool {
    let Ok(list) = std::env::var("UCX_TLS") else { return true };
    let has_tcp = |names: &str| names.split(',').any(|name| name == "tcp" || name == "all");
    match list.strip_prefix('^') {
        Some(excluded) => !has_tcp(excluded),
        None => has_tcp(&list),
    }
}

impl WorkerSettings {
    /// Chooses the settings for a UCX of this `version`, whose TCP transport is to use `interface`.
    pub fn new(version: [u32; 3], interface: &Interface) -> Self {
        let mut settings = Self { chosen: Vec::new(), least_registered: None, version };
        let rdma_ports = rdma_ports(Path::new("/sys/class/infiniband"));

        // UCX connects only ranks that cannot share memory, and moves only host memory. Its own
        // shared memory would fail between containers on one host.
        settings.set("TLS", "^sm,cuda,rocm");
        // Left to itself, UCX would also use interfaces that reach no peer, such as Docker's
        // bridge.
        let mut devices = vec![interface.name.clone()];
        devices.extend_from_slice(&rdma_ports);
        settings.set("NET_DEVICES", &devices.join(","));
        // `TLS` and `NET_DEVICES` name transports and ports that this machine may not have, which
        // is no cause for a warning.
        settings.set("WARN_INVALID_CONFIG", "n");
        // A cache of registered memory needs hooks in the program's `munmap` and `free`.
        if version >= [1, 13, 0] {
            settings.set("RCACHE_ENABLE", "n");
        }
        // Without that cache, old versions would register all memory under one key. A failed call
        // could then not revoke a peer's access to its buffer.
        if version < [1, 15, 0] && !rdma_ports.is_empty() {
            settings.set("REG_METHODS", "direct");
        }

        // Without this, UCX 1.12 identifies an endpoint by its address in memory. A late
        // acknowledgement for a closed endpoint would then make it use freed memory.
        settings.set("PROTO_INDIRECT_ID", "on");

        let rendezvous_bytes =
            if rdma_ports.is_empty() { TCP_RENDEZVOUS_BYTES } else { RDMA_RENDEZVOUS_BYTES };
        settings.set("RNDV_THRESH", &rendezvous_bytes.to_string());
        if CRASH_WITH_NO_CACHE.contains(&version) {
            // With the user's own threshold, a buffer of any length may go by rendezvous.
            let least = if is_set_by_user("RNDV_THRESH") { 1 } else { rendezvous_bytes };
            settings.least_registered = Some(least);
        }
        // UCX warns of settings for a transport that it does not use.
        if allows_tcp() {
            settings.configure_tcp(interface);
        }
        settings
    }

    fn configure_tcp(&mut self, interface: &Interface) {
        // A blocking connect would ignore the call's deadline.
        self.set_tcp("CONN_NB", "y");
        // Keep-alives are turned off, because the control link already finds a machine that has
        // gone silent, and names all its ranks.
        self.set_tcp("KEEPIDLE", "inf");
        if interface.ip.is_ipv6() {
            self.set_tcp("AF_PRIO", "inet6,inet");
        }
        if self.version >= [1, 16, 0] {
            self.set_tcp("BRIDGE_ENABLE", "y");
        }
        // With `PUT` enabled, a sender writes straight to the receive's address, even after the
        // receiver has given that buffer back.
        self.set_tcp("PUT_ENABLE", "n");
        // UCX refuses a receive size below the send size. So if the user has set either, both are
        // left alone.
        let sizes = ["TX_SEG_SIZE", "RX_SEG_SIZE"];
        if !sizes.into_iter().any(is_tcp_set_by_user) {
            for name in sizes {
                self.set_tcp(name, &TCP_SEGMENT_BYTES.to_string());
            }
        }
    }

    /// Sets a UCX option, unless the user has set its environment variable.
    fn set(&mut self, name: &str, value: &str) {
        if !is_set_by_user(name) {
            self.chosen.push((name.to_owned(), value.to_owned()));
        }
    }

    /// Sets an option of the TCP transport. Before 1.17, UCX's API takes its name without the
    /// `TCP_` prefix.
    fn set_tcp(&mut self, name: &str, value: &str) {
        if !is_tcp_set_by_user(name) {
            let prefix = if self.version >= [1, 17, 0] { "TCP_" } else { "" };
            self.chosen.push((format!("{prefix}{name}"), value.to_owned()));
        }
    }
}

/// The machine's RDMA ports as UCX names them, such as `mlx5_0:1`.
fn rdma_ports(devices: &Path) -> Vec<String> {
    let names_in = |folder: &Path| {
        // A machine without RDMA has no such folder.
        let Ok(entries) = folder.read_dir() else { return Vec::new() };
        let readable = entries.filter_map(Result::ok);
        readable.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    };
    let mut ports = Vec::new();
    for device in names_in(devices) {
        for port in names_in(&devices.join(&device).join("ports")) {
            ports.push(format!("{device}:{port}"));
        }
    }
    ports.sort();
    ports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rdma_port_is_found() {
        let devices = tempfile::tempdir().unwrap();
        for port in ["mlx5_1/ports/1", "mlx5_0/ports/2", "mlx5_0/ports/1", "broken"] {
            std::fs::create_dir_all(devices.path().join(port)).unwrap();
        }
        assert_eq!(rdma_ports(devices.path()), ["mlx5_0:1", "mlx5_0:2", "mlx5_1:1"]);
        assert_eq!(rdma_ports(&devices.path().join("none")), [""; 0]);
    }
}
