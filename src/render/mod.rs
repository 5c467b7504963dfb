//! Pure: a snapshot as metrics, JSON, a page, or text for a terminal.

mod catalogue;
pub mod causes;
pub mod check;
pub mod dcgm;
mod encoder;
mod family;
mod findings;
pub mod gres;
mod holders;
pub mod hosts;
pub mod json;
pub mod metrics;
pub mod nfd;
pub mod page;
pub mod pick;
pub mod refusal;
pub mod status;
mod summary;
pub mod terminal;
mod text;
pub mod whereami;

pub use text::{plain, uuids};
