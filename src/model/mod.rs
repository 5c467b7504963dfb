//! Data only: what was read, what was concluded, and the policy between the two.

mod card;
mod device_name;
mod driver;
mod host;
mod id_set;
mod ids;
mod numbering;
mod owners;
mod parse_error;
mod pci;
mod policy;
mod reading;
mod sample;
mod snapshot;
mod verdict;

pub use {
    card::*, device_name::*, driver::*, host::*, id_set::*, ids::*, numbering::*, owners::*,
    parse_error::*, pci::*, policy::*, reading::*, sample::*, snapshot::*, verdict::*,
};
