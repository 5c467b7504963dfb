//! The ways to number a card. They agree on most machines and differ on the bad days, so each is a
//! type of its own.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! numbering {
    ($(#[$description:meta])* $name:ident) => {
        $(#[$description])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

numbering! {
    /// A card's position in NVML's present list. It changes when another card leaves the list.
    NvmlIndex
}

numbering! {
    /// The index that users see. It is the first [`NvmlIndex`] that the card had, and stays with
    /// the card when NVML renumbers.
    GpuIndex
}

numbering! {
    /// The number in the name of a card's device file, `/dev/nvidia<minor>`.
    Minor
}

numbering! {
    /// The number that names a card in `CUDA_VISIBLE_DEVICES`. CUDA counts only the cards that it
    /// can open.
    CudaIndex
}

numbering! {
    /// A card's number inside a CUDA program: its position in `CUDA_VISIBLE_DEVICES`, or its
    /// [`CudaIndex`] if that variable is not set.
    RuntimeIndex
}

numbering! {
    /// A card's position among all the cards of NVIDIA's driver on the bus, including those that
    /// this job or container was not given.
    MachineIndex
}
