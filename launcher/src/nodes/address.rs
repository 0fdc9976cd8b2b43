//! The addresses of nodes, as users write them.

use std::net::{IpAddr, SocketAddr};

use hetr_graph::check_host;

use crate::MAX_DEVICES;

/// What stands in a list of nodes for the client's own machine.
pub const LOCAL: &str = "local";

/// The nodes in a list with commas or spaces, each in one spelling.
pub fn parse_list(text: &str) -> Result<Vec<String>, String> {
    let text = text.replace(['\u{feff}', '\u{200b}'], "");
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let mut nodes = Vec::new();
    for node in words.map(parse) {
        match node? {
            node if nodes.contains(&node) => {
                return Err(format!("the node {node} is listed twice"));
            }
            _ if nodes.len() == MAX_DEVICES => {
                return Err(format!("a job may have at most {MAX_DEVICES} nodes"));
            }
            node => nodes.push(node),
        }
    }
    if nodes.is_empty() { Err("the list of nodes is empty".into()) } else { Ok(nodes) }
}

fn parse(word: &str) -> Result<String, String> {
    let named = || {
        let (host, port) = word.rsplit_once(':')?;
        let port = port.parse::<u16>().ok().filter(|&port| port > 0)?;
        (check_host(host).is_ok() && !host.contains('@')).then(|| format!("{host}:{port}"))
    };
    let node = match word.parse::<SocketAddr>() {
        _ if word.eq_ignore_ascii_case(LOCAL) => Some(LOCAL.into()),
        Ok(address) if address.port() > 0 => Some(address.to_string()),
        _ => named(),
    };
    node.map(|node| node.to_ascii_lowercase()).ok_or_else(|| {
        format!("{word:?} is no node; write HOST:PORT, [IPV6]:PORT, or `{LOCAL}` for this machine")
    })
}

/// A node's address without its port.
pub fn host(node: &str) -> &str {
    node.rsplit_once(':').map_or("localhost", |(host, _)| host.trim_matches(['[', ']']))
}

/// Whether the address means another place to each machine.
pub fn is_loopback(node: &str) -> bool {
    host(node) == "localhost" || host(node).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_as_people_type_them_and_a_mistake_is_named() {
        for text in [
            "local,b.lab:7000,[::1]:80",
            "\u{feff} Local, B.lab:7000\r\n[0:0::1]:080,\n",
            "LOCAL\u{a0}b.lab:7000\t[::1]:80",
        ] {
            assert_eq!(parse_list(text).unwrap(), ["local", "b.lab:7000", "[::1]:80"], "{text:?}");
        }
        for (text, problem) in [
            (" , ", "is empty"),
            ("b", "\"b\" is no node"),
            ("b:0", "is no node"),
            ("b:70000", "is no node"),
            ("::1:7000", "[IPV6]:PORT"),
            ("me@b:7000", "is no node"),
            ("http://b:7000", "is no node"),
            ("b:7000,B:7000", "b:7000 is listed twice"),
        ] {
            let error = parse_list(text).unwrap_err();
            assert!(error.contains(problem), "{error}");
        }
    }
}
