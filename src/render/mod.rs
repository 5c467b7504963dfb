//! Pure: a snapshot as metrics, JSON, a page, or text for a terminal.

mod catalogue;
pub mod causes;
pub mod check;
pub mod dcgm;
mod encoder;
mod family;
pub mod gres;
pub mod json;
pub mod metrics;
pub mod nfd;
pub mod page;
pub mod pick;
pub mod status;
mod text;
pub mod whereami;

pub use text::{plain, uuids};
