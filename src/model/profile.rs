//! What a card's profiling counters say of the work that it has done over a window of time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray, Serialize, Deserialize,
)]
pub enum ProfileMetric {
    Graphics,
    Sm,
    Tensor,
    Dram,
    Fp64,
    Fp32,
    Fp16,
    Occupancy,
    PcieTransmit,
    PcieReceive,
    NvlinkTransmit,
    NvlinkReceive,
}

impl ProfileMetric {
    /// Whether it is in bytes a second, and of the whole card only. All others are ratios.
    pub fn is_traffic(self) -> bool {
        self.is_about_nvlinks() || matches!(self, Self::PcieTransmit | Self::PcieReceive)
    }

    pub fn is_about_nvlinks(self) -> bool {
        matches!(self, Self::NvlinkTransmit | Self::NvlinkReceive)
    }
}

/// The averages that could be read.
pub type Activity = BTreeMap<ProfileMetric, f64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Profile {
    pub card: Activity,
    /// The GPU instances of a split card, by their ids.
    pub instances: BTreeMap<u32, Activity>,
}
