//! Whether a card can take a job, and why not.

use std::{collections::BTreeSet, fmt};

use itertools::Itertools;
use strum::{Display, VariantArray};

use super::{Gap, NvmlStatus};

/// The most serious state comes first. A card's state is the most serious one of its reasons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Faulty,
    Disabled,
    Busy,
    Unknown,
    Available,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Lost,
    Hung,
    ResetRequired,
    MemoryFault,
    Xid,
    Fabric,
    Prohibited,
    Mig,
    Passthrough,
    OtherDriver,
    Unlicensed,
    Memory,
    Processes,
    Exclusive,
    UnattributedMemory,
    Allocated,
    Claimed,
    NoDriver,
    DriverMismatch,
    Denied,
    DriverHung,
    Unreadable,
    Unsupported,
    AllocationUnknown,
}

impl Reason {
    pub fn state(self) -> State {
        use Reason::*;
        match self {
            Lost | Hung | ResetRequired | MemoryFault | Xid | Fabric => State::Faulty,
            Prohibited | Mig | Passthrough | OtherDriver | Unlicensed => State::Disabled,
            Memory | Processes | Exclusive | UnattributedMemory | Allocated | Claimed => {
                State::Busy
            }
            NoDriver | DriverMismatch | Denied | DriverHung | Unreadable | Unsupported
            | AllocationUnknown => State::Unknown,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub reasons: BTreeSet<Reason>,
    /// Memory was read, and enough of it is free.
    pub free: bool,
}

impl Verdict {
    pub fn state(&self) -> State {
        self.reasons
            .iter()
            .map(|reason| reason.state())
            .min()
            .unwrap_or(State::Available)
    }

    pub fn is_available(&self) -> bool {
        self.reasons.is_empty()
    }

    pub fn has(&self, reason: Reason) -> bool {
        self.reasons.contains(&reason)
    }
}

/// Spells a verdict as `available` or as `busy (memory, processes)`.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.reasons.is_empty() {
            return self.state().fmt(f);
        }
        write!(f, "{} ({})", self.state(), self.reasons.iter().format(", "))
    }
}

/// Something that makes a health check fail.
#[derive(Clone, Debug, PartialEq)]
pub enum Problem {
    /// A GPU or a slice is faulty, or its health could not be read.
    Gpu {
        label: String,
        verdict: Verdict,
    },
    /// NVML lists this many failing GPUs that match no single card on the bus.
    UnidentifiedGpus(usize),
    MissingGpus {
        expected: usize,
        present: usize,
    },
    /// NVML does not work, and nothing else can tell whether the machine has GPUs.
    Driver {
        status: NvmlStatus,
        cause: Option<String>,
    },
    /// The PCI bus could not be read, so a card that NVML does not list would go unnoticed.
    Bus(Gap),
}
