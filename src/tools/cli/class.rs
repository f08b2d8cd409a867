//! `zurau demo --class`: its flags, the address that students call, and what the terminal shows them.

use std::io::{self, IsTerminal};
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, bail, ensure};
use itertools::Itertools;
use qrcode::render::unicode::Dense1x2;
use serde_json::json;

use crate::console::{Class, Language};

/// How the interfaces of containers, virtual machines and tunnels are named. No student is on those.
const VIRTUAL: [&str; 12] = [
    "br-", "cni", "docker", "lxc", "lxd", "podman", "tap", "tun", "vboxnet", "virbr", "vmnet", "wg",
];

#[derive(clap::Args)]
pub struct ClassArgs {
    /// Serve the local network, so that students can watch, vote and use their own clients
    // A directory that is kept would keep the students' records, and another ZooKeeper might be
    // open to them.
    #[arg(long, conflicts_with_all = ["dir", "zookeeper", "listen", "password_file", "read_only"])]
    class: bool,
    /// This machine's address in the students' network [default: its only private address]
    #[arg(long, value_name = "IP", requires = "class")]
    class_address: Option<Ipv4Addr>,
}

impl ClassArgs {
    /// `None` without `--class`.
    pub fn address(&self) -> anyhow::Result<Option<Ipv4Addr>> {
        let Some(address) = self.class_address else {
            return self.class.then(|| choose(interfaces()?)).transpose();
        };
        ensure!(
            !address.is_unspecified() && !address.is_multicast() && !address.is_broadcast(),
            "Students cannot call {address}; give --class-address one address of this machine"
        );
        Ok(Some(address))
    }
}

/// The IPv4 addresses of the interfaces that are connected, each with its interface's name.
fn interfaces() -> anyhow::Result<Vec<(String, Ipv4Addr)>> {
    let all = if_addrs::get_if_addrs().context("Cannot list this machine's network interfaces")?;
    let connected = all.into_iter().filter(|it| it.is_oper_up() && !it.is_p2p());
    let addresses = connected.filter_map(|interface| match interface.ip() {
        IpAddr::V4(address) => Some((interface.name, address)),
        IpAddr::V6(_) => None,
    });
    Ok(addresses.collect())
}

/// Never guesses, and never takes a public address, which would serve the whole internet.
fn choose(mut interfaces: Vec<(String, Ipv4Addr)>) -> anyhow::Result<Ipv4Addr> {
    interfaces.retain(|(name, address)| {
        address.is_private() && !VIRTUAL.iter().any(|prefix| name.starts_with(prefix))
    });
    match &interfaces[..] {
        [(_, only)] => Ok(*only),
        [] => bail!(
            "This machine is on no private IPv4 network; connect it to the students' one, or name \
             its address with --class-address"
        ),
        several => bail!(
            "This machine is on several networks; name its address in the students' one with \
             --class-address: {}",
            several.iter().map(|(name, address)| format!("{address} ({name})")).join(", ")
        ),
    }
}

/// The join link, and its QR code.
pub fn invitation(class: &Class, language: Language) -> String {
    let picture = class.qr_code().render::<Dense1x2>().build();
    // A camera expects black on white, whatever the terminal's colours are.
    let (paint, reset) =
        if io::stdout().is_terminal() { ("\x1b[30;107m", "\x1b[0m") } else { ("", "") };
    let picture = picture.lines().map(|line| format!("{paint}{line}{reset}")).join("\n");
    format!("\n{picture}\njoin={}\n{}", class.link(), language.phrase("class", json!({})))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_only_private_address_of_a_real_interface_is_chosen() {
        let chosen = |more: &[(&str, &str)]| {
            let usual = [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("eth9", "203.0.113.7")];
            let all = usual.iter().chain(more).map(|it| (it.0.to_owned(), it.1.parse().unwrap()));
            choose(all.collect()).map_or_else(|error| error.to_string(), |it| it.to_string())
        };
        assert!(chosen(&[]).contains("no private IPv4 network"));
        assert_eq!(chosen(&[("wlan0", "192.168.1.5")]), "192.168.1.5");
        let both = chosen(&[("wlan0", "192.168.1.5"), ("eth0", "10.0.0.2")]);
        assert!(both.ends_with("192.168.1.5 (wlan0), 10.0.0.2 (eth0)"));
    }
}
