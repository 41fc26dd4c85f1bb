//! Picks the network interface that a rank listens on.
//!
//! A machine often has several interfaces, and only some of them reach the other machines. The
//! interface through which a rank has reached the store is known to work. A rank on the store's own
//! machine has reached the store through loopback, which is of no use to other machines. Such a
//! rank takes the interface that leads to one of the other ranks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use comm_core::base::env_var;
use comm_core::wait::sleep_until;
use comm_core::{Error, ErrorKind, Result};

/// An all-gather: it takes this rank's record, and returns all ranks' records in rank order. All
/// the records must have the same length.
pub type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

pub const ADVICE: &str =
    "COMM_SOCKET_IFNAME chooses the network interface, which all ranks must be able to reach";

pub const IP_BYTES: usize = 16;

/// The address that a rank sends to the others if it cannot choose an interface by itself.
const UNKNOWN: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// How long a rank waits for Linux to report a new link as running, which usually takes under 1 s.
const NEW_LINK_LIMIT: Duration = Duration::from_secs(3);

/// What a rank knows that helps it to choose an interface.
#[derive(Clone, Debug, Default)]
pub struct Preference {
    /// This rank's own address on its connection to the store.
    pub route: Option<IpAddr>,
    /// Whether all ranks are in one network namespace, so that loopback will do.
    pub is_one_machine: bool,
    /// Whether `GLOO_SOCKET_IFNAME` counts, as it does in a torch program.
    pub follows_gloo: bool,
}

/// A network interface that is up, with one of its addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
}

/// An environment variable that chooses interfaces, and its value.
struct Setting {
    variable: &'static str,
    /// The variable's value, in NCCL's syntax. See `allows`.
    filter: String,
}

pub fn encode_ip(ip: IpAddr) -> [u8; IP_BYTES] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

pub fn decode_ip(bytes: [u8; IP_BYTES]) -> IpAddr {
    Ipv6Addr::from(bytes).to_canonical()
}

/// Picks this rank's interface, in one round of `all_gather`.
///
/// The outer error means that the round failed. The inner one means that this rank has no usable
/// interface, which the caller must still tell the other ranks.
pub fn agree(preference: &Preference, all_gather: AllGather<'_>) -> Result<Result<Interface>> {
    let own = choose_alone(preference);
    let own_ip = match &own {
        Ok(Some(interface)) => interface.ip,
        _ => UNKNOWN,
    };
    let all = all_gather(&encode_ip(own_ip))?;
    let (records, _) = all.as_chunks::<IP_BYTES>();
    let others: Vec<IpAddr> = records.iter().copied().map(decode_ip).collect();
    Ok(match own {
        Ok(Some(interface)) => Ok(interface),
        Ok(None) => choose_by(&others, preference),
        Err(error) => Err(error),
    })
}

/// Chooses an interface without help from other ranks. That is the interface which an environment
/// variable names, or else the one through which this rank has reached a store on another machine.
/// Returns `None` if there is neither.
fn choose_alone(preference: &Preference) -> Result<Option<Interface>> {
    let route = preference.route.map(|ip| ip.to_canonical());
    let up = interfaces(route)?;
    if let Some(setting) = setting(preference)? {
        return pick(&up, Some(&setting)).map(Some);
    }
    let Some(route) = route else { return Ok(None) };
    if route.is_loopback() {
        return Ok(None);
    }
    Ok(up.into_iter().find(|interface| interface.ip == route))
}

/// Chooses an interface with the help of `others`, the addresses that the other ranks have chosen.
///
/// It takes the interface that leads to the first of those addresses that is neither unknown nor
/// loopback. If there is no such address and all ranks are on one machine, it takes loopback. In
/// any other case it falls back on `pick`.
fn choose_by(others: &[IpAddr], preference: &Preference) -> Result<Interface> {
    let outside = others.iter().find(|ip| **ip != UNKNOWN && !ip.is_loopback());
    let source = match outside {
        Some(&ip) => source_address(ip),
        None if preference.is_one_machine => Some(Ipv4Addr::LOCALHOST.into()),
        None => None,
    };
    let up = interfaces(source)?;
    match up.iter().find(|interface| Some(interface.ip) == source) {
        Some(interface) => Ok(interface.clone()),
        None => pick(&up, None),
    }
}

/// Returns the local address from which the kernel would send to `ip`. Connecting a UDP socket
/// makes the kernel choose a route, but sends nothing.
fn source_address(ip: IpAddr) -> Option<IpAddr> {
    let any = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { UNKNOWN };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    let any_port = 1;
    socket.connect((ip, any_port)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Returns the first of these variables that is set: `COMM_SOCKET_IFNAME`, `GLOO_SOCKET_IFNAME`
/// (only if `preference.follows_gloo`), and `NCCL_SOCKET_IFNAME`.
fn setting(preference: &Preference) -> Result<Option<Setting>> {
    let read = |variable, filter: fn(&str) -> String| {
        env_var(variable, "a list of interfaces", |text| {
            Some(Setting { variable, filter: filter(text) })
        })
    };
    let ours = read("COMM_SOCKET_IFNAME", str::to_owned)?;
    // Gloo's variable lists exact names, which NCCL's syntax marks with a leading `=`.
    let gloo = read("GLOO_SOCKET_IFNAME", |names| format!("={names}"))?;
    let nccl = read("NCCL_SOCKET_IFNAME", str::to_owned)?;
    if preference.follows_gloo { Ok(ours.or(gloo).or(nccl)) } else { Ok(ours.or(nccl)) }
}

/// Lists the interfaces that are up. `route` is a local address that is known to lead to other
/// ranks, so its interface always counts as up.
///
/// A new link carries packets for a moment before Linux reports it as running, and UCX ignores it
/// until then. So this first waits for that report about `route`'s interface.
fn interfaces(route: Option<IpAddr>) -> Result<Vec<Interface>> {
    let is_route = |interface: &if_addrs::Interface| Some(interface.ip()) == route;
    let is_awaited =
        |interface: &if_addrs::Interface| is_route(interface) && !interface.is_oper_up();
    let mut listing = Ok(Vec::new());
    sleep_until(Some(NEW_LINK_LIMIT), || {
        listing = if_addrs::get_if_addrs();
        !listing.iter().flatten().any(is_awaited)
    });

    let all = listing.map_err(|cause| {
        Error::backend(format!("cannot list the network interfaces: {cause}")).with_source(cause)
    })?;
    let up = all.into_iter().filter(|interface| interface.is_oper_up() || is_route(interface));
    Ok(up.map(|interface| Interface { ip: interface.ip(), name: interface.name }).collect())
}

/// Picks an interface from `up` that `setting` allows. With no setting, all but Docker's are
/// allowed. Loopback is the last resort, IPv4 comes before IPv6, and otherwise the first wins.
fn pick(up: &[Interface], setting: Option<&Setting>) -> Result<Interface> {
    let all_but_docker = "^docker";
    let filter = setting.map_or(all_but_docker, |setting| &setting.filter);
    let allowed = up.iter().filter(|interface| allows(filter, &interface.name));
    let first = allowed.min_by_key(|interface| {
        let is_loopback = interface.name == "lo" || interface.ip.is_loopback();
        // `false` sorts before `true`.
        (is_loopback, interface.ip.is_ipv6())
    });
    if let Some(first) = first {
        return Ok(first.clone());
    }
    let Some(Setting { variable, filter }) = setting else {
        return Err(Error::new(ErrorKind::Launch, "no network interface is up").with_note(ADVICE));
    };
    let up: Vec<_> = up.iter().map(|Interface { name, ip }| format!("{name} {ip}")).collect();
    let up = up.join(", ");
    let cause = format!("{variable} is {filter:?}, which matches no interface that is up ({up})");
    Err(Error::new(ErrorKind::Launch, cause))
}

/// Returns true if `filter` allows the interface `name`. As in NCCL, a filter is a comma-separated
/// list of name prefixes. A leading `^` makes it a list of interfaces to exclude. A leading `=`,
/// after any `^`, means that the entries are whole names and not prefixes.
fn allows(filter: &str, name: &str) -> bool {
    let excludes = filter.starts_with('^');
    let list = filter.strip_prefix('^').unwrap_or(filter);
    let is_exact = list.starts_with('=');
    let list = list.strip_prefix('=').unwrap_or(list);
    let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let is_listed =
        entries.any(|entry| if is_exact { name == entry } else { name.starts_with(entry) });
    if excludes { !is_listed } else { is_listed }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_has_nccls_syntax() {
        let up = [
            ("lo", "127.0.0.1"),
            ("docker0", "192.0.2.1"),
            ("eth10", "2001:db8::2"),
            ("eth10", "192.0.2.2"),
            ("eth1", "192.0.2.3"),
            ("ib0", "2001:db8::4"),
        ];
        let up = up.map(|(name, ip)| Interface { name: name.into(), ip: ip.parse().unwrap() });
        let with =
            |filter: &str| pick(&up, Some(&Setting { variable: "VAR", filter: filter.into() }));
        for (filter, index) in [
            ("lo", 0),
            ("docker", 1),
            ("eth1", 3),
            ("=eth1", 4),
            ("wl,ib", 5),
            ("^docker,eth", 5),
            ("^=docker0,eth10", 4),
            ("^d,e,i", 0),
        ] {
            assert_eq!(with(filter).unwrap(), up[index], "{filter}");
        }
        assert_eq!(pick(&up, None).unwrap(), up[3]);
        assert_eq!(pick(&up[..2], None).unwrap(), up[0]);
        let error = with("=eth").unwrap_err().to_string();
        assert!(error.contains(r#"VAR is "=eth""#) && error.contains("eth1 192.0.2.3"), "{error}");
    }
}
