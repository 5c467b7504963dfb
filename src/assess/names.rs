//! Resolves the names in masks and allocations to cards, and decides which cards are visible.

use std::collections::BTreeSet;

use super::roster::Card;
use crate::model::{CardName, DeviceName, GpuUuid, Mask, SliceReadings, Visibility};

/// A position in the roster, and one among that card's slices.
pub type Target = (usize, Option<usize>);

fn the_one<T>(mut matches: impl Iterator<Item = T>) -> Option<T> {
    matches.next().filter(|_| matches.next().is_none())
}

/// The one device that a name fits.
pub fn resolve(name: &DeviceName, cards: &[Card]) -> Option<Target> {
    the_one(matches(name, cards).into_iter())
}

/// A GPU instance may hold several compute instances, each of which is a slice.
pub fn matches(name: &DeviceName, cards: &[Card]) -> Vec<Target> {
    let named = |name: &CardName| {
        (0..cards.len())
            .filter(|n| is_named(&cards[*n], name))
            .collect::<Vec<_>>()
    };
    let slices = |among: Vec<usize>, fits: &dyn Fn(&SliceReadings) -> bool| {
        let all = among.into_iter().flat_map(|n| {
            cards[n]
                .slices()
                .iter()
                .enumerate()
                .map(move |(k, slice)| (n, k, slice))
        });
        all.filter(|(.., slice)| fits(slice))
            .map(|(n, k, _)| (n, Some(k)))
            .collect()
    };
    match name {
        DeviceName::Card(name) => named(name).into_iter().map(|n| (n, None)).collect(),
        DeviceName::Slice(prefix) => slices((0..cards.len()).collect(), &|slice| {
            slice.uuid.starts_with(prefix)
        }),
        DeviceName::Instance {
            card,
            gpu_instance,
            compute_instance,
        } => slices(named(card), &|slice| {
            slice.gpu_instance == Some(*gpu_instance)
                && compute_instance.is_none_or(|id| slice.compute_instance == Some(id))
        }),
    }
}

fn is_named(card: &Card, name: &CardName) -> bool {
    let identity = &card.identity;
    match name {
        CardName::Index(index) => card.mask_index == Some(*index),
        CardName::Minor(minor) => identity.minor == Some(*minor),
        CardName::IndexAndMinor(number) => {
            card.index == Some(*number) && identity.minor == Some(*number)
        }
        CardName::Address(address) => identity.address == Some(*address),
        CardName::Uuid(prefix) => identity
            .uuid
            .as_ref()
            .is_some_and(|uuid: &GpuUuid| uuid.starts_with(prefix)),
    }
}

/// The cards that a name may mean although it fits nothing, since they cannot say who they are or list their slices.
/// They are shown, so that a mask does not hide a failure. None of them can be available.
fn may_match(name: &DeviceName, cards: &[Card]) -> Vec<Target> {
    let may_be = |card: &Card| match name {
        DeviceName::Card(CardName::Uuid(_)) => card.identity.uuid.is_none(),
        DeviceName::Card(CardName::Index(_)) => card.mask_index.is_none(),
        DeviceName::Card(_) => false,
        DeviceName::Slice(_) => true,
        DeviceName::Instance { card: parent, .. } => {
            card.identity.uuid.is_none() || is_named(card, parent)
        }
    };
    let unread = (0..cards.len())
        .filter(|n| cards[*n].readings().is_none() && !cards[*n].has_other_driver());
    unread
        .filter(|n| may_be(&cards[*n]))
        .map(|n| (n, None))
        .collect()
}

/// How much of a visible card is shown.
#[derive(Clone)]
pub enum Shown {
    Whole,
    Slices(BTreeSet<usize>),
}

impl Shown {
    pub fn includes(&self, slice: usize) -> bool {
        match self {
            Self::Whole => true,
            Self::Slices(slices) => slices.contains(&slice),
        }
    }
}

/// CUDA's list ends at the first entry that names nothing, and a repeat before that empties it.
fn cuda_list(entries: &[DeviceName], cards: &[Card]) -> Vec<Target> {
    let (mut named, mut unsure) = (Vec::new(), Vec::new());
    for entry in entries {
        let target = match entry {
            DeviceName::Card(CardName::Index(index)) => cards
                .iter()
                .position(|card| card.cuda_index == Some(*index))
                .map(|n| (n, None)),
            entry => resolve(entry, cards),
        };
        match target {
            Some(target) if named.contains(&target) => return Vec::new(),
            Some(target) => named.push(target),
            None => match may_match(entry, cards) {
                maybe if maybe.is_empty() => break,
                maybe => unsure.extend(maybe),
            },
        }
    }
    [named, unsure].concat()
}

/// For each card of the roster.
pub fn visible(visibility: &Visibility, cards: &[Card]) -> Vec<Option<Shown>> {
    let everything = || (0..cards.len()).map(|n| (n, None)).collect();
    let targets: Vec<Target> = match &visibility.flag {
        Some(Mask::All) => everything(),
        Some(Mask::Only(names)) => names
            .iter()
            .flat_map(|name| {
                resolve(name, cards).map_or_else(|| may_match(name, cards), |t| vec![t])
            })
            .collect(),
        None => {
            let mut targets = visibility
                .cuda
                .as_ref()
                .map_or_else(everything, |entries| cuda_list(entries, cards));
            if let Some(indices) = &visibility.task_spooler {
                targets.retain(|(n, _)| {
                    cards[*n]
                        .mask_index
                        .is_some_and(|index| indices.contains(&index))
                });
            }
            targets
        }
    };
    let mut shown = vec![None; cards.len()];
    for (card, slice) in targets {
        match (
            shown[card].get_or_insert(Shown::Slices(BTreeSet::new())),
            slice,
        ) {
            (Shown::Slices(slices), Some(slice)) => drop(slices.insert(slice)),
            (shown, _) => *shown = Shown::Whole,
        }
    }
    shown
}

/// For each card of the roster. Without a mask this assumes bus order, which CUDA keeps among equal models.
pub fn cuda_numbers(visibility: &Visibility, cards: &[Card]) -> Vec<Option<usize>> {
    let mut order: Vec<usize> = match &visibility.cuda {
        Some(entries) => cuda_list(entries, cards)
            .into_iter()
            .map(|(card, _)| card)
            .collect(),
        None => (0..cards.len()).collect(),
    };
    order.retain(|card| cards[*card].readings().is_some());
    (0..cards.len())
        .map(|card| order.iter().position(|n| *n == card))
        .collect()
}

pub fn warnings(visibility: &Visibility, cards: &[Card]) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(Mask::Only(names)) = &visibility.flag {
        let unmatched = (1..).zip(names).filter(|(_, name)| {
            resolve(name, cards).is_none() && may_match(name, cards).is_empty()
        });
        warnings.extend(
            unmatched
                .map(|(n, _)| format!("entry {n} of --gpu.visible does not name exactly one GPU")),
        );
    }
    let by_index = visibility
        .cuda
        .iter()
        .flatten()
        .any(|entry| matches!(entry, DeviceName::Card(CardName::Index(_))));
    if by_index
        && visibility.flag.is_none()
        && visibility.cuda_may_renumber(cards.iter().map(|card| &*card.identity))
    {
        warnings.push(
            "CUDA_VISIBLE_DEVICES has indices and the GPUs are of mixed models, so CUDA may number them differently; \
             use UUIDs or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
                .into(),
        );
    }
    warnings
}
