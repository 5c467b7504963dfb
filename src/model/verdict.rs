//! Whether a card can take a job, and why not.

use std::collections::BTreeSet;

use strum::{Display, VariantArray};

/// In order of precedence.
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

impl std::fmt::Display for Verdict {
    /// `busy (memory, processes)`
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let reasons: Vec<String> = self.reasons.iter().map(Reason::to_string).collect();
        if reasons.is_empty() {
            self.state().fmt(f)
        } else {
            write!(f, "{} ({})", self.state(), reasons.join(", "))
        }
    }
}
