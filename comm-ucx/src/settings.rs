//! How a worker is configured. A `UCX_*` variable that the user has set wins over each of these.

use std::path::Path;

use comm_control::Interface;

/// A name without `UCX_`, and its value.
pub type Setting = (String, String);

struct Settings {
    version: [u32; 3],
    chosen: Vec<Setting>,
}

fn is_set_by_user(name: &str) -> bool {
    std::env::var_os(format!("UCX_{name}")).is_some()
}

impl Settings {
    fn set(&mut self, name: &str, value: &str) {
        if !is_set_by_user(name) {
            self.chosen.push((name.to_owned(), value.to_owned()));
        }
    }

    /// Sets something of the TCP transport's. Before 1.17, the API takes its name without the prefix.
    fn set_tcp(&mut self, name: &str, value: &str) {
        let prefixed = format!("TCP_{name}");
        if !is_set_by_user(name) && !is_set_by_user(&prefixed) {
            let name = if self.version >= [1, 17, 0] { &prefixed } else { name };
            self.chosen.push((name.to_owned(), value.to_owned()));
        }
    }
}

/// The settings for a UCX of this `version`, whose TCP is to use `interface`.
pub fn for_worker(version: [u32; 3], interface: &Interface) -> Vec<Setting> {
    let mut settings = Settings { version, chosen: Vec::new() };
    let rdma_ports = rdma_ports(Path::new("/sys/class/infiniband"));

    // UCX connects only ranks that cannot share memory, and moves only host memory. Its own shared memory
    // would fail between containers on one host.
    settings.set("TLS", "^sm,cuda,rocm");
    // Left to itself, UCX would also use interfaces that reach no peer, such as Docker's bridge.
    let devices = [std::slice::from_ref(&interface.name), &rdma_ports].concat().join(",");
    settings.set("NET_DEVICES", &devices);
    // Those two lists name transports and ports that a machine may not have.
    settings.set("WARN_INVALID_CONFIG", "n");
    // A cache of registered memory needs hooks in the program's `munmap` and `free`.
    settings.set("RCACHE_ENABLE", "n");

    if settings.has_tcp() {
        // A connect that blocks would keep no deadline.
        settings.set_tcp("CONN_NB", "y");
        // The control link finds a machine that has gone silent, and names all its ranks.
        settings.set_tcp("KEEPIDLE", "inf");
        if interface.ip.is_ipv6() {
            settings.set_tcp("AF_PRIO", "inet6,inet");
        }
        if version >= [1, 16, 0] {
            settings.set_tcp("BRIDGE_ENABLE", "y");
        }
        // With this on, a peer names an address in this process, and UCX writes there unchecked.
        settings.set_tcp("PUT_ENABLE", "n");
        settings.set_tcp("TX_SEG_SIZE", "160k");
        settings.set_tcp("RX_SEG_SIZE", "160k");
    }
    if rdma_ports.is_empty() {
        settings.set("RNDV_THRESH", "256k");
    }
    settings.chosen
}

impl Settings {
    /// UCX warns of settings for a transport that it does not use.
    fn has_tcp(&self) -> bool {
        let Ok(list) = std::env::var("UCX_TLS") else { return true };
        let is_excluding = list.starts_with('^');
        is_excluding
            != list.trim_start_matches('^').split(',').any(|it| ["tcp", "all"].contains(&it))
    }
}

/// The machine's RDMA ports as UCX names them, such as `mlx5_0:1`.
fn rdma_ports(devices: &Path) -> Vec<String> {
    let names_in = |folder: &Path| {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect::<Vec<_>>()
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
