//! This host's name, and which of its addresses others can reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use if_addrs::{Interface, get_if_addrs};

use crate::channel::Error;

/// The variable that lists the ports on which hetr may listen, such as `7000,7010-7019`.
const PORTS: &str = "HETR_SERVER_PORTS";

/// The variable that says that traffic between hosts need not be encrypted.
pub const TRUSTED: &str = "HETR_TRUSTED_NETWORK";

/// Whether the network is trusted: as `given`, or else as [`TRUSTED`] says.
pub fn is_trusted(given: Option<bool>) -> Result<bool, Error> {
    let value = std::env::var(TRUSTED).unwrap_or_default();
    match (given, &*value.trim().to_ascii_lowercase()) {
        (Some(given), _) => Ok(given),
        (None, "1" | "true") => Ok(true),
        (None, "" | "0" | "false") => Ok(false),
        _ => Err(Error::Setting(format!("{TRUSTED} is {value:?}, not 1 or 0"))),
    }
}

/// The name of this host.
pub fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

/// IPv4 first, which every MPI can use.
fn interfaces() -> Vec<Interface> {
    let mut all = get_if_addrs().unwrap_or_default();
    all.sort_by_key(|interface| interface.ip().is_ipv6());
    all
}

pub(crate) fn resolve(host: &str) -> impl Iterator<Item = IpAddr> {
    (host, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip())
}

/// Whether `host`, a name or an address, is this one.
pub fn is_this_host(host: &str) -> bool {
    let is_own =
        |ip: IpAddr| ip.is_loopback() || interfaces().iter().any(|interface| interface.ip() == ip);
    host == "localhost" || host.eq_ignore_ascii_case(&host_name()) || resolve(host).any(is_own)
}

/// The address of the interface with this name, such as `eth0`.
pub fn interface_address(name: &str) -> Result<IpAddr, Error> {
    let all = interfaces();
    all.iter().find(|interface| interface.name == name).map(Interface::ip).ok_or_else(|| {
        let known: std::collections::BTreeSet<_> =
            all.iter().map(|interface| &interface.name).collect();
        Error::Setting(format!("{} has no network interface {name:?}, only {known:?}", host_name()))
    })
}

/// Listens for `hosts`: on loopback if all are this one, or else on `interface`, or else on the
/// interface that leads to the first other.
pub fn bind_towards<'a>(
    hosts: impl IntoIterator<Item = &'a str>,
    interface: Option<&str>,
) -> Result<TcpListener, Error> {
    let chosen = interface.map(interface_address).transpose()?;
    let Some(other) = hosts.into_iter().find(|host| !is_this_host(host)) else {
        return bind(Ipv4Addr::LOCALHOST.into());
    };
    // Connecting a datagram socket sends nothing; it only looks up the route.
    let route = |ip: IpAddr| {
        let any: IpAddr =
            if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect((ip, 9)).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
    };
    // A name that does not resolve may still be one that ssh knows.
    let found = chosen.or_else(|| resolve(other).find_map(route)).or_else(first_outward);
    bind(found.ok_or_else(|| Error::Setting(format!("no network interface leads to {other}")))?)
}

fn first_outward() -> Option<IpAddr> {
    interfaces().iter().find(|interface| !interface.is_loopback()).map(Interface::ip)
}

/// A user's `HOST:PORT` as other hosts see it. Debian gives a host's own name a loopback address,
/// for which this takes that of `interface`, or else of the first that leads out.
pub fn as_others_see(address: &str, interface: Option<&str>) -> Result<String, Error> {
    let Some((host, Ok(port))) = address.rsplit_once(':').map(|(host, port)| (host, port.parse()))
    else {
        return Ok(address.into());
    };
    let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
    // Any other name for loopback was given to it on purpose.
    let is_own_name = short(host) == short(&host_name()) && short(host) != "localhost";
    if !is_own_name || !resolve(host).next().is_some_and(|ip| ip.is_loopback()) {
        return Ok(address.into());
    }
    let outward = interface.map(interface_address).transpose()?.or_else(first_outward);
    Ok(outward.map_or(address.into(), |ip| SocketAddr::new(ip, port).to_string()))
}

/// Listens on `ip`, on the first of the allowed ports that is free, or on any if none are listed.
pub fn bind(ip: IpAddr) -> Result<TcpListener, Error> {
    let Some(list) = std::env::var(PORTS).ok().filter(|list| !list.trim().is_empty()) else {
        return Ok(TcpListener::bind((ip, 0))?);
    };
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?).filter(|ports| !ports.is_empty())
    };
    let items = list.split([',', ' ']).filter(|item| !item.is_empty());
    let ranges = items.map(range).collect::<Option<Vec<_>>>();
    let ranges = ranges.ok_or_else(|| {
        Error::Setting(format!("{PORTS} is {list:?}, not a list such as 7000,7010-7019"))
    })?;
    let socket = ranges.into_iter().flatten().find_map(|port| TcpListener::bind((ip, port)).ok());
    socket.ok_or_else(|| Error::Setting(format!("none of {PORTS}={list} is free at {ip}")))
}
