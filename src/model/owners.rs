//! What was read about who holds a card.

use std::ops::RangeInclusive;

use super::{DeviceName, GpuUuid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Scheduler {
    Kubernetes,
    Slurm,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    pub scheduler: Scheduler,
    /// A pod's namespace, or a job's user.
    pub namespace: String,
    /// A pod's name, or a job's id.
    pub name: String,
    pub container: String,
}

#[derive(Clone, Debug)]
pub struct Allocation {
    pub workload: Workload,
    /// `None` for a GPU that the scheduler named in a way that we cannot read.
    pub device: Option<DeviceName>,
}

/// The claim keys that are held.
#[derive(Clone, Debug, Default)]
pub struct Claims(pub Vec<RangeInclusive<i64>>);

impl Claims {
    /// The byte whose lock claims a card: 62 bits of FNV-1a. Every version on a machine must agree on it.
    pub fn key(uuid: &GpuUuid) -> i64 {
        let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
        (uuid.0.bytes().fold(0xcbf2_9ce4_8422_2325, step) & (u64::MAX >> 2)) as i64
    }

    pub fn holds(&self, uuid: &GpuUuid) -> bool {
        let key = Self::key(uuid);
        self.0.iter().any(|range| range.contains(&key))
    }
}
