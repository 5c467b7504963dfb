//! The parts of topo-exporter. This library serves the binary and its tests; it is no public API.
#![doc(hidden)]

pub mod assess;
pub mod claims;
pub mod cli;
pub mod http;
pub mod model;
pub mod read;
pub mod render;
pub mod sampler;
pub mod select;
pub mod store;
