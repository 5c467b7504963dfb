//! A card of the roster, before masks and verdicts are applied.

use std::sync::Arc;

use crate::model::{
    CudaIndex, Details, Evidence, GpuIndex, Identity, Locality, Sample, SliceReadings, XidCounts,
};

/// Whether a card was read in this sample, and if not, why.
#[derive(Clone, Debug)]
pub enum Presence {
    Read(Arc<Evidence>),
    Hung,
    /// Its evidence was late, failed or crashed the library.
    Unreadable,
    NeedsReset,
    Lost,
    Vfio,
    OtherDriver,
    /// There is no working driver to ask.
    NotAsked,
}

#[derive(Debug)]
pub struct Card {
    pub identity: Arc<Identity>,
    pub index: Option<GpuIndex>,
    /// The index that names it in `--gpu.visible` and `TS_VISIBLE_DEVICES`. Without a driver this
    /// is its position on the bus, because that is how NVML would number it.
    pub index_in_masks: Option<GpuIndex>,
    /// The index that names it in our own `CUDA_VISIBLE_DEVICES`. Like `index`, it stays with the
    /// card when a card is lost, so that the mask does not hide the loss.
    pub index_in_cuda_mask: Option<CudaIndex>,
    /// The index that CUDA would give it in a program that started now.
    pub cuda_index: Option<CudaIndex>,
    pub locality: Locality,
    pub presence: Presence,
    pub details: Details,
    pub is_awaited: bool,
}

impl Card {
    pub fn evidence(&self) -> Option<&Arc<Evidence>> {
        match &self.presence {
            Presence::Read(evidence) => Some(evidence),
            _ => None,
        }
    }

    pub fn slices(&self) -> &[SliceReadings] {
        match self.evidence() {
            Some(evidence) => evidence.slices(),
            None => &[],
        }
    }

    pub fn xids<'a>(&self, sample: &'a Sample) -> Option<&'a XidCounts> {
        sample.driver.xids.get(self.identity.uuid.as_ref()?)
    }

    pub fn has_other_driver(&self) -> bool {
        matches!(self.presence, Presence::Vfio | Presence::OtherDriver)
    }
}
