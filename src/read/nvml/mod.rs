//! NVIDIA's driver. A child process loads it, since it can hang or crash, and reports card by card.

mod calls;
mod card;
mod child;
mod pages;
mod protocol;
mod slots;
mod supervisor;
pub mod worker;
mod xids;

pub use {protocol::Options, supervisor::Supervisor};
