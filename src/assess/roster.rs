//! Decides which GPUs exist, how each is numbered, and whether it was read.

use super::{
    candidates::{self, Candidate},
    card::{Card, Presence},
    history::History,
    locality,
};
use crate::model::{
    Answer, Binding, CudaIndex, Details, DeviceFile, Driver, Gap, GpuIndex, NvmlIndex, NvmlStatus,
    Sample,
};

pub struct Roster {
    /// The cards are sorted by index, and then by address.
    pub cards: Vec<Card>,
    /// How many entries of NVML's list are failing and match no single card.
    pub unidentified: usize,
    pub history: History,
}

impl Roster {
    pub fn new(sample: &Sample, history: &History) -> Self {
        let mut candidates = candidates::collect(sample, history);
        let unmatched: Vec<&Answer> = candidates::match_by_elimination(sample, &mut candidates)
            .into_iter()
            .map(|index| &sample.driver.slot(index).answer)
            .collect();
        let unmatched_may_work = unmatched
            .iter()
            .any(|answer| !answer.is_lost() && !matches!(answer, Answer::Refused(Gap::Denied)));
        assign_indices(&mut candidates);

        let mut cards = Vec::new();
        let mut remembered = Vec::new();
        for mut candidate in candidates {
            let Some(presence) = presence(sample, &candidate, unmatched_may_work) else {
                continue;
            };
            update_locality(sample, &mut candidate);
            let is_lost = matches!(presence, Presence::Lost);
            cards.push(card(&sample.driver, &candidate, presence));
            if candidate.known.was_identified || candidate.known.index.is_some() || is_lost {
                remembered.push(candidate.known);
            }
        }
        cards.sort_by_key(|card| (card.index.is_none(), card.index, card.identity.address));
        assign_mask_indices(&sample.driver, &mut cards);
        Self {
            cards,
            unidentified: unmatched
                .iter()
                .filter(|answer| !answer.is_withheld())
                .count(),
            history: History::new(sample, remembered),
        }
    }
}

fn card(driver: &Driver, candidate: &Candidate, presence: Presence) -> Card {
    let mut card = Card {
        identity: candidate.known.identity.clone(),
        index: candidate.known.index,
        index_in_masks: candidate.known.index,
        index_in_cuda_mask: None,
        cuda_index: None,
        locality: candidate.known.locality.clone(),
        presence,
        details: Details::default(),
        is_awaited: false,
    };
    if let Some(nvml_index) = candidate.nvml_index {
        let slot = driver.slot(nvml_index);
        card.details = slot.details.clone();
        card.is_awaited = slot.is_awaited;
        card.cuda_index = cuda_index(driver, nvml_index);
    }
    card
}

/// A card that has left the bus keeps the locality that it last had.
fn update_locality(sample: &Sample, candidate: &mut Candidate) {
    let known = &mut candidate.known;
    let device = match (&sample.bus, known.identity.address) {
        (Ok(bus), Some(address)) => bus.devices.get(&address),
        _ => None,
    };
    if device.is_some() || !known.was_on_bus {
        known.locality = locality::locate(sample, device, known.identity.near_nodes.as_ref());
    }
    known.was_on_bus |= candidate.binding.is_some();
}

/// An index stays with the card that it first named. A new card gets NVML's index, or the next
/// unused one if another card has that.
fn assign_indices(candidates: &mut [Candidate]) {
    let mut taken: Vec<GpuIndex> = candidates
        .iter()
        .filter_map(|card| card.known.index)
        .collect();
    let listed = candidates.iter().filter_map(|card| card.nvml_index);
    let in_use = taken
        .iter()
        .map(|index| index.0)
        .chain(listed.map(|index| index.0));
    let mut highest = in_use.max().unwrap_or(0);
    for card in candidates {
        let (None, Some(nvml_index)) = (card.known.index, card.nvml_index) else {
            continue;
        };
        let mut index = GpuIndex(nvml_index.0);
        if taken.contains(&index) {
            highest += 1;
            index = GpuIndex(highest);
        }
        taken.push(index);
        card.known.index = Some(index);
    }
}

fn assign_mask_indices(driver: &Driver, cards: &mut [Card]) {
    if driver.status != NvmlStatus::Ok && cards.iter().all(|card| card.index.is_none()) {
        let on_nvidia_driver = cards.iter_mut().filter(|card| !card.has_other_driver());
        for (position, card) in (0..).zip(on_nvidia_driver) {
            card.index_in_masks = Some(GpuIndex(position));
        }
    }
    for card in cards {
        let Some(GpuIndex(index)) = card.index_in_masks else {
            continue;
        };
        let before = driver.slots.iter().take(index as usize);
        let withheld = before.filter(|slot| slot.identity.is_none() && slot.answer.is_withheld());
        card.index_in_cuda_mask = Some(CudaIndex(index - withheld.count() as u32));
    }
}

/// CUDA counts only the cards that it can open, which leaves out withheld and lost ones.
fn cuda_index(driver: &Driver, index: NvmlIndex) -> Option<CudaIndex> {
    let mut counted = driver
        .indexed_slots()
        .filter(|(_, slot)| !slot.answer.is_withheld() && !slot.answer.is_lost());
    let position = counted.position(|(other, _)| other == index)?;
    Some(CudaIndex(position as u32))
}

/// Returns `None` for a card that was not given to this container or job. `unmatched_may_work`
/// tells whether NVML has an unmatched entry that may be a working card.
fn presence(sample: &Sample, card: &Candidate, unmatched_may_work: bool) -> Option<Presence> {
    let answer = card
        .nvml_index
        .map(|index| &sample.driver.slot(index).answer);
    if let Some(Answer::Read(evidence)) = answer {
        return Some(Presence::Read(evidence.clone()));
    }
    match card.binding {
        Some(Binding::Vfio) => return Some(Presence::Vfio),
        Some(Binding::OtherDriver) => return Some(Presence::OtherDriver),
        Some(Binding::Unresponsive) => return Some(Presence::Lost),
        Some(Binding::Usual) | None => {}
    }
    let has_left_the_bus = card.known.was_on_bus && sample.bus.is_ok() && card.binding.is_none();
    if has_left_the_bus || card.device_file == Some(DeviceFile::Dead) {
        return Some(Presence::Lost);
    }
    match answer {
        Some(answer) if answer.is_lost() => Some(Presence::Lost),
        Some(Answer::Refused(Gap::NeedsReset)) => Some(Presence::NeedsReset),
        Some(Answer::Hung) => Some(Presence::Hung),
        Some(answer) if !answer.is_withheld() => Some(Presence::Unreadable),
        _ if sample.driver.status != NvmlStatus::Ok => Some(Presence::NotAsked),
        None if card.known.was_identified && unmatched_may_work => Some(Presence::Unreadable),
        _ if card.known.was_identified => Some(Presence::Lost),
        None if card.device_file == Some(DeviceFile::Late) => Some(Presence::Unreadable),
        _ => None,
    }
}
