//! Data only: what was read, what was concluded, and the policy between the two.

mod card;
mod causes;
mod details;
mod device_name;
mod driver;
mod duration;
mod history;
mod host;
mod id_set;
mod ids;
mod numbering;
mod owners;
mod parse_error;
mod pci;
mod policy;
mod problem;
mod profile;
mod reading;
mod reason;
mod sample;
mod snapshot;
mod verdict;
mod xids;

pub use {
    card::*, causes::*, details::*, device_name::*, driver::*, duration::*, history::*, host::*,
    id_set::*, ids::*, numbering::*, owners::*, parse_error::*, pci::*, policy::*, problem::*,
    profile::*, reading::*, reason::*, sample::*, snapshot::*, verdict::*, xids::*,
};
