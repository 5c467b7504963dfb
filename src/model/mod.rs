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
mod inventory;
mod numbering;
mod owners;
mod parse_error;
mod pci;
mod policy;
mod problem;
mod profile;
mod rank;
mod reading;
mod reason;
mod remote;
mod sample;
mod snapshot;
mod verdict;
mod xids;

pub use {
    card::*, causes::*, details::*, device_name::*, driver::*, duration::*, history::*, host::*,
    id_set::*, ids::*, inventory::*, numbering::*, owners::*, parse_error::*, pci::*, policy::*,
    problem::*, profile::*, rank::*, reading::*, reason::*, remote::*, sample::*, snapshot::*,
    verdict::*, xids::*,
};
