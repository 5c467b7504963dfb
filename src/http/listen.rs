//! Listening addresses as Prometheus exporters spell them.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    str::FromStr,
};

use anyhow::Context;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

use crate::model::ParseError;

#[derive(Clone, Debug)]
pub struct ListenAddress {
    /// Empty for every interface.
    host: String,
    port: u16,
}

impl FromStr for ListenAddress {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parts = text
            .trim()
            .rsplit_once(':')
            .filter(|(host, _)| !host.contains(':') || host.starts_with('['));
        let address = parts.and_then(|(host, port)| {
            Some(Self {
                host: host.into(),
                port: port.parse().ok()?,
            })
        });
        address.ok_or_else(|| {
            ParseError::new(
                text,
                "an address such as :10074, 127.0.0.1:10074 or [::1]:10074",
            )
        })
    }
}

impl ListenAddress {
    pub fn bind(&self) -> anyhow::Result<TcpListener> {
        let Self { host, port } = self;
        let bound = if host.is_empty() {
            bind((Ipv6Addr::UNSPECIFIED, *port).into(), true).or_else(|error| {
                match error.raw_os_error() {
                    // This kernel has no IPv6.
                    Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL) => {
                        bind((Ipv4Addr::UNSPECIFIED, *port).into(), false)
                    }
                    _ => Err(error),
                }
            })
        } else {
            // Like Go's exporters, a name that has both kinds of address means its IPv4 one.
            let addresses = format!("{host}:{port}").to_socket_addrs();
            addresses.and_then(|all| {
                bind(
                    all.min_by_key(SocketAddr::is_ipv6)
                        .ok_or(io::ErrorKind::NotFound)?,
                    false,
                )
            })
        };
        bound.with_context(|| format!("cannot listen on {host}:{port}"))
    }
}

fn bind(address: SocketAddr, dual_stack: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(!dual_stack)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    // Accepted sockets inherit these. The kernel would otherwise buffer megabytes for a client that does not read.
    socket.set_send_buffer_size(64 * 1024)?;
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}
