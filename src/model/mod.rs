//! Data only: what was read, what was concluded, and the policy between the two.

mod driver;
mod host;
mod id_set;
mod ids;
mod owners;
mod pci;
mod policy;
mod sample;
mod snapshot;
mod verdict;

pub use {
    driver::*, host::*, id_set::*, ids::*, owners::*, pci::*, policy::*, sample::*, snapshot::*,
    verdict::*,
};
