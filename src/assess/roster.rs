//! Which GPUs exist: NVML's list, joined with the bus and with the cards seen earlier.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::locality;
use crate::model::{
    Answer, Binding, DeviceFile, Gap, Identity, Locality, NvmlStatus, Readings, Sample,
    SliceReadings, XidCount,
};

/// The cards of earlier samples.
#[derive(Clone, Debug, Default)]
pub struct History(Vec<Known>);

#[derive(Clone, Debug, Default)]
struct Known {
    identity: Arc<Identity>,
    index: Option<u32>,
    locality: Locality,
    /// NVML has given it to us. Other cards are remembered only so that leaving the bus does not silence them.
    seen: bool,
    on_bus: bool,
}

#[derive(Clone, Debug)]
pub enum Presence {
    Read(Arc<Readings>),
    Silent(Duration),
    Unreadable,
    NeedsReset,
    Lost,
    Vfio,
    OtherDriver,
    /// There is no working driver to ask.
    Unasked,
}

#[derive(Debug)]
pub struct Card {
    pub identity: Arc<Identity>,
    pub index: Option<u32>,
    /// The index that masks go by. Without a driver it is the place on the bus, which is how NVML numbers.
    pub mask_index: Option<u32>,
    /// The same, but CUDA does not count the cards that NVML lists and withholds.
    pub cuda_index: Option<u32>,
    pub locality: Locality,
    pub presence: Presence,
}

impl Card {
    pub fn readings(&self) -> Option<&Arc<Readings>> {
        if let Presence::Read(readings) = &self.presence {
            Some(readings)
        } else {
            None
        }
    }

    pub fn slices(&self) -> &[SliceReadings] {
        self.readings().map_or(&[], |readings| readings.slices())
    }

    pub fn xids<'a>(&self, sample: &'a Sample) -> Option<&'a BTreeMap<u64, XidCount>> {
        sample.driver.xids.get(self.identity.uuid.as_ref()?)
    }

    pub fn has_other_driver(&self) -> bool {
        matches!(self.presence, Presence::Vfio | Presence::OtherDriver)
    }
}

pub struct Roster {
    /// By index, and then address.
    pub cards: Vec<Card>,
    pub unidentified: usize,
    pub history: History,
}

/// A card that may exist, with its entry in NVML's list.
struct Candidate {
    known: Known,
    binding: Option<Binding>,
    device_file: Option<DeviceFile>,
    slot: Option<usize>,
}

impl Roster {
    pub fn new(sample: &Sample, history: &History) -> Self {
        let mut candidates = candidates(sample, history);
        let unplaced = place_by_elimination(sample, &mut candidates);
        let may_be_unplaced = unplaced.iter().any(|slot| {
            !matches!(
                sample.driver.slots[*slot].answer,
                Answer::Refused(Gap::Lost | Gap::Unknown | Gap::Denied)
            )
        });
        number(&mut candidates);

        let (mut cards, mut history) = (Vec::new(), Vec::new());
        for candidate in candidates {
            let presence = presence(sample, &candidate, may_be_unplaced);
            let Candidate {
                mut known,
                binding,
                slot,
                ..
            } = candidate;
            let device = known
                .identity
                .address
                .and_then(|address| sample.bus.as_ref().ok()?.devices.get(&address));
            if device.is_some() || !known.on_bus {
                known.locality =
                    locality::locate(sample, device, known.identity.near_nodes.as_ref());
            }
            known.on_bus |= binding.is_some();
            let Some(presence) = presence else { continue };
            if known.seen
                || known.index.is_some()
                || slot.is_some()
                || matches!(presence, Presence::Lost)
            {
                history.push(known.clone());
            }
            let Known {
                identity,
                index,
                locality,
                ..
            } = known;
            cards.push(Card {
                identity,
                index,
                mask_index: index,
                cuda_index: None,
                locality,
                presence,
            });
        }
        cards.sort_by_key(|card| (card.index.is_none(), card.index, card.identity.address));
        if sample.driver.status != NvmlStatus::Ok && cards.iter().all(|card| card.index.is_none()) {
            cards
                .iter_mut()
                .filter(|card| !card.has_other_driver())
                .zip(0..)
                .for_each(|(card, n)| card.mask_index = Some(n));
        }
        let withheld = (0..)
            .zip(&sample.driver.slots)
            .filter(|(_, slot)| slot.identity.is_none() && is_withheld(&slot.answer));
        for card in &mut cards {
            card.cuda_index = card.mask_index.map(|index| {
                index - withheld.clone().filter(|(slot, _)| *slot < index).count() as u32
            });
        }
        let unidentified = unplaced
            .iter()
            .filter(|slot| !is_withheld(&sample.driver.slots[**slot].answer))
            .count();
        Self {
            cards,
            unidentified,
            history: History(history),
        }
    }
}

fn is_withheld(answer: &Answer) -> bool {
    matches!(answer, Answer::Refused(Gap::Denied | Gap::Unsupported))
}

/// In bus order.
fn candidates(sample: &Sample, history: &History) -> Vec<Candidate> {
    let mut all: Vec<(Known, Option<usize>)> = history
        .0
        .iter()
        .map(|known| (known.clone(), None))
        .collect();
    for (slot, identity) in sample
        .driver
        .slots
        .iter()
        .enumerate()
        .filter_map(|(n, slot)| Some((n, slot.identity.as_ref()?)))
    {
        let by_uuid = all
            .iter()
            .position(|(known, _)| identity.uuid.is_some() && known.identity.uuid == identity.uuid);
        let earlier = by_uuid.or_else(|| {
            all.iter()
                .position(|(known, _)| known.identity.is_same_card(identity))
        });
        let known = earlier
            .map(|position| all.swap_remove(position).0)
            .unwrap_or_default();
        // A card that took another's address has replaced it.
        all.retain(|(other, _)| !other.identity.is_same_card(identity));
        all.push((
            Known {
                identity: merge(identity, &known.identity),
                seen: true,
                ..known
            },
            Some(slot),
        ));
    }
    let on_bus = sample.bus.as_ref().map(|bus| &bus.gpus);
    for address in on_bus
        .iter()
        .flat_map(|gpus| gpus.keys())
        .map(|address| Some(*address))
    {
        if all
            .iter()
            .all(|(known, _)| known.identity.address != address)
        {
            all.push((
                Known {
                    identity: Arc::new(Identity {
                        address,
                        ..Identity::default()
                    }),
                    ..Known::default()
                },
                None,
            ));
        }
    }
    all.sort_by_key(|(known, _)| known.identity.address);
    let candidate = |(known, slot): (Known, Option<usize>)| {
        let address = known.identity.address;
        let binding = address.and_then(|address| on_bus.ok()?.get(&address).cloned());
        let device_file =
            address.and_then(|address| sample.driver.device_files.get(&address).copied());
        Candidate {
            known,
            binding,
            device_file,
            slot,
        }
    };
    all.into_iter().map(candidate).collect()
}

/// A failing card may give only part of its identity; its labels must not change for that.
fn merge(now: &Arc<Identity>, then: &Arc<Identity>) -> Arc<Identity> {
    if Arc::ptr_eq(now, then) || (now.uuid.is_some() && now.uuid != then.uuid) {
        return now.clone();
    }
    let (now, then) = (Identity::clone(now), Identity::clone(then));
    Arc::new(Identity {
        uuid: now.uuid.or(then.uuid),
        address: now.address.or(then.address),
        minor: now.minor.or(then.minor),
        model: now.model.or(then.model),
        serial: now.serial.or(then.serial),
        near_nodes: now.near_nodes.or(then.near_nodes),
        memory_node: now.memory_node.or(then.memory_node),
    })
}

/// Gives nameless entries of NVML's list to the cards that are left over, and returns those that fit no one card.
/// NVML lists in bus order, so equal numbers pair off, in the whole list or between two neighbours that are known.
fn place_by_elimination(sample: &Sample, candidates: &mut [Candidate]) -> Vec<usize> {
    let slots = &sample.driver.slots;
    let mut nameless: Vec<usize> = (0..slots.len())
        .filter(|slot| slots[*slot].identity.is_none())
        .collect();
    let place = |slots: &[usize], candidates: &mut [Candidate]| {
        let tests: [fn(&Candidate) -> bool; 4] = [
            |_| true,
            |card| card.binding.is_some(),
            |card| {
                card.binding == Some(Binding::Usual) && card.device_file != Some(DeviceFile::Dead)
            },
            |card| {
                card.known.seen
                    || card.binding == Some(Binding::Unresponsive)
                    || card.device_file.is_some_and(|f| f != DeviceFile::NotGiven)
            },
        ];
        let is_left = |card: &Candidate| {
            card.slot.is_none()
                && !matches!(card.binding, Some(Binding::Vfio | Binding::OtherDriver))
        };
        let fitting = tests.into_iter().find(|test| {
            candidates.iter().filter(|c| is_left(c) && test(c)).count() == slots.len()
        });
        let Some(test) = fitting else { return false };
        candidates
            .iter_mut()
            .filter(|c| is_left(c) && test(c))
            .zip(slots)
            .for_each(|(card, slot)| card.slot = Some(*slot));
        true
    };
    if nameless.is_empty() || place(&nameless, candidates) {
        return Vec::new();
    }
    for run in nameless.clone().chunk_by(|a, b| a + 1 == *b) {
        let position = |slot: Option<usize>| {
            candidates
                .iter()
                .position(|card| slot.is_some() && card.slot == slot)
        };
        let start = position(run[0].checked_sub(1)).map_or(0, |before| before + 1);
        let end = position(Some(run[run.len() - 1] + 1)).unwrap_or(candidates.len());
        if candidates
            .get_mut(start..end)
            .is_some_and(|between| place(run, between))
        {
            nameless.retain(|slot| !run.contains(slot));
        }
    }
    nameless
}

/// An index stays with the card that it first named; a newcomer whose index is taken gets the next unused one.
fn number(candidates: &mut [Candidate]) {
    let mut taken: Vec<u32> = candidates
        .iter()
        .filter_map(|card| card.known.index)
        .collect();
    let mut unused = candidates
        .iter()
        .flat_map(|c| [c.known.index, c.slot.map(|s| s as u32)])
        .flatten()
        .max()
        .unwrap_or(0)
        + 1..;
    for card in candidates
        .iter_mut()
        .filter(|card| card.known.index.is_none())
    {
        let Some(slot) = card.slot.map(|slot| slot as u32) else {
            continue;
        };
        card.known.index = if taken.contains(&slot) {
            unused.next()
        } else {
            Some(slot)
        };
        taken.extend(card.known.index);
    }
}

/// `None` for a card that was not given to this container or job.
fn presence(sample: &Sample, card: &Candidate, may_be_unplaced: bool) -> Option<Presence> {
    let answer = card.slot.map(|slot| &sample.driver.slots[slot].answer);
    let left_the_bus = card.known.on_bus && sample.bus.is_ok() && card.binding.is_none();
    let dead = left_the_bus
        || card.binding == Some(Binding::Unresponsive)
        || card.device_file == Some(DeviceFile::Dead);
    Some(match (answer, &card.binding) {
        (Some(Answer::Read(readings)), _) => Presence::Read(readings.clone()),
        (_, Some(Binding::Vfio)) => Presence::Vfio,
        (_, Some(Binding::OtherDriver)) => Presence::OtherDriver,
        (Some(Answer::Refused(Gap::Lost | Gap::Unknown)), _) => Presence::Lost,
        _ if dead => Presence::Lost,
        (Some(Answer::Refused(Gap::NeedsReset)), _) => Presence::NeedsReset,
        (Some(Answer::Silent(time)), _) => Presence::Silent(*time),
        (Some(answer), _) if !is_withheld(answer) => Presence::Unreadable,
        _ if sample.driver.status != NvmlStatus::Ok => Presence::Unasked,
        (None, _) if card.known.seen && may_be_unplaced => Presence::Unreadable,
        _ if card.known.seen => Presence::Lost,
        _ => return None,
    })
}
