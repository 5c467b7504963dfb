//! What one sample passes on to the next.

use std::{collections::BTreeMap, sync::Arc};

use crate::model::{Binding, DeviceFile, GpuIndex, Identity, Locality, PciAddress, Sample};

#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) cards: Vec<KnownCard>,
    /// The GPUs on the bus, if it could be read.
    bindings: Option<BTreeMap<PciAddress, Binding>>,
    device_files: BTreeMap<PciAddress, DeviceFile>,
}

/// A card of an earlier sample.
#[derive(Clone, Debug, Default)]
pub(super) struct KnownCard {
    pub identity: Arc<Identity>,
    pub index: Option<GpuIndex>,
    pub locality: Locality,
    /// NVML has given us this card's identity. Other cards are remembered only so that they stay
    /// listed if they leave the bus.
    pub was_identified: bool,
    pub was_on_bus: bool,
}

impl History {
    pub(super) fn new(sample: &Sample, cards: Vec<KnownCard>) -> Self {
        Self {
            cards,
            bindings: sample.bus.as_ref().ok().map(|bus| bus.gpus.clone()),
            device_files: sample.driver.device_files.clone(),
        }
    }

    /// Whether a card has come, gone or changed its driver between this history and the sample.
    pub(super) fn gpus_changed_in(&self, sample: &Sample) -> bool {
        if let (Some(before), Ok(bus)) = (&self.bindings, &sample.bus)
            && *before != bus.gpus
        {
            return true;
        }
        // A device file that has begun to open belongs to a card that came after NVML's start.
        sample.driver.device_files.iter().any(|(address, file)| {
            let before = self.device_files.get(address);
            *file == DeviceFile::Opens
                && matches!(before, Some(DeviceFile::Dead | DeviceFile::NotGiven))
        })
    }
}
