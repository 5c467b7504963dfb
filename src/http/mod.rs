//! The HTTP service.

mod config;
mod connections;
mod gate;
mod listen;
mod passwords;
mod routes;
mod server;

pub use {gate::Gate, listen::ListenAddress, server::serve};
