//! Pure: joins the sources by PCI address, and gives each GPU its locality and its verdict.

mod candidates;
mod card;
mod history;
mod links;
mod locality;
mod masks;
mod names;
mod owners;
mod problems;
mod roster;
mod snapshot;
mod verdict;

pub use {history::History, problems::problems, snapshot::assess};
