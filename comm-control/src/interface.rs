//! Picks the network interface that a rank listens on.

use std::net::IpAddr;

use comm_core::base::env_var;
use comm_core::{Error, ErrorKind, Result};

pub const ADVICE: &str =
    "COMM_SOCKET_IFNAME chooses the network interface, which all ranks must be able to reach";

/// The first that is set holds.
const VARIABLES: [&str; 2] = ["COMM_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];

pub fn choose() -> Result<IpAddr> {
    let mut setting = None;
    for name in VARIABLES.into_iter().rev() {
        let filter = env_var(name, "a list of interfaces", |text| Some(text.to_owned()))?;
        setting = filter.map(|filter| (name, filter)).or(setting);
    }
    let interfaces = if_addrs::get_if_addrs().map_err(|cause| {
        Error::backend(format!("cannot list the network interfaces: {cause}")).with_source(cause)
    })?;
    let up = interfaces.iter().filter(|interface| interface.is_oper_up());
    let up: Vec<_> = up.map(|interface| (&*interface.name, interface.ip())).collect();
    pick(&up, setting.as_ref().map(|(name, filter)| (*name, &**filter)))
}

/// The first of the interfaces that the variable in `setting` allows. Loopback is the last resort, and
/// IPv4 comes before IPv6.
fn pick(up: &[(&str, IpAddr)], setting: Option<(&str, &str)>) -> Result<IpAddr> {
    let filter = setting.map_or("^docker", |(_, filter)| filter);
    let allowed = up.iter().filter(|(name, _)| allows(filter, name));
    let first = allowed.min_by_key(|(name, ip)| (*name == "lo" || ip.is_loopback(), ip.is_ipv6()));
    first.map(|(_, ip)| *ip).ok_or_else(|| {
        let Some((variable, filter)) = setting else {
            return Error::new(ErrorKind::Launch, "no network interface is up").with_note(ADVICE);
        };
        let up: Vec<_> = up.iter().map(|(name, ip)| format!("{name} {ip}")).collect();
        let up = up.join(", ");
        let cause =
            format!("{variable} is {filter:?}, which matches no interface that is up ({up})");
        Error::new(ErrorKind::Launch, cause)
    })
}

/// NCCL's syntax: prefixes with commas between, after `^` to exclude them, and `=` for whole names.
fn allows(filter: &str, name: &str) -> bool {
    let (excludes, list) = filter.strip_prefix('^').map_or((false, filter), |list| (true, list));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
    let mut entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    excludes != entries.any(|entry| if is_exact { name == entry } else { name.starts_with(entry) })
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
        let up = up.map(|(name, ip)| (name, ip.parse().unwrap()));
        let with = |filter| pick(&up, Some(("VAR", filter)));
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
            assert_eq!(with(filter).unwrap(), up[index].1, "{filter}");
        }
        assert_eq!(pick(&up, None).unwrap(), up[3].1);
        assert_eq!(pick(&up[..2], None).unwrap(), up[0].1);
        let error = with("=eth").unwrap_err().to_string();
        assert!(error.contains(r#"VAR is "=eth""#) && error.contains("eth1 192.0.2.3"), "{error}");
    }
}
