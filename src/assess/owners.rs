//! Ties schedulers' allocations and users' processes to cards.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    names::{self, Target},
    roster::Card,
};
use crate::model::{CardName, DeviceName, Sample, Workload};

/// Users past this many on one card share a series.
const MAX_USERS: usize = 32;
const OTHER_USERS: &str = "(others)";

pub struct Owners {
    workloads: BTreeMap<Target, BTreeSet<Workload>>,
    /// Some GPU may be allocated without our knowing which.
    pub incomplete: bool,
}

impl Owners {
    pub fn new(sample: &Sample, cards: &[Card]) -> Self {
        let mut owners = Self {
            workloads: BTreeMap::new(),
            incomplete: sample.allocations.values().any(Result::is_err),
        };
        for allocation in sample.allocations.values().flatten().flatten() {
            let targets = allocation
                .device
                .as_ref()
                .map(|name| names::matches(name, cards))
                .unwrap_or_default();
            owners.incomplete |= targets.is_empty()
                && allocation
                    .device
                    .as_ref()
                    .is_none_or(|name| may_be_ours(name, cards));
            for target in targets {
                owners
                    .workloads
                    .entry(target)
                    .or_default()
                    .insert(allocation.workload.clone());
            }
        }
        owners
    }

    pub fn workloads(&self, card: usize, slice: Option<usize>) -> BTreeSet<Workload> {
        self.workloads
            .get(&(card, slice))
            .cloned()
            .unwrap_or_default()
    }

    pub fn is_allocated(&self, card: usize, slice: Option<usize>) -> bool {
        self.workloads.contains_key(&(card, slice))
    }
}

/// A name that fits nothing usually belongs to a card that we were not given, or that is gone.
fn may_be_ours(name: &DeviceName, cards: &[Card]) -> bool {
    let mut read = cards.iter().filter(|card| card.readings().is_some());
    match name {
        DeviceName::Card(CardName::IndexAndMinor(_)) => true,
        DeviceName::Card(CardName::Minor(_)) => read.any(|card| card.identity.minor.is_none()),
        DeviceName::Card(CardName::Address(_)) => read.any(|card| card.identity.address.is_none()),
        DeviceName::Instance { .. } => read
            .flat_map(Card::slices)
            .any(|slice| slice.gpu_instance.is_none()),
        DeviceName::Card(_) | DeviceName::Slice(_) => false,
    }
}

/// Largest first.
pub fn memory_by_user(sample: &Sample, card: &Card) -> Vec<(String, u64)> {
    let (Some(names), Some(readings)) = (&sample.user_names, card.readings()) else {
        return Vec::new();
    };
    let usages = if card.slices().is_empty() {
        vec![&readings.usage]
    } else {
        card.slices().iter().map(|s| &s.usage).collect()
    };
    let mut by_user: BTreeMap<String, u64> = BTreeMap::new();
    for usage in usages {
        // A process that both computes and draws is listed twice, with the same memory.
        let mut counted = BTreeSet::new();
        for (process, bytes) in usage
            .processes()
            .filter_map(|process| Some((process, process.memory_bytes?)))
        {
            if counted.insert(process.pid) {
                let user = process
                    .uid
                    .map(|uid| names.get(&uid).cloned().unwrap_or_else(|| uid.to_string()));
                let sum = by_user.entry(user.unwrap_or_default()).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
    }
    let mut users: Vec<(String, u64)> = by_user.into_iter().collect();
    users.sort_by_key(|(_, bytes)| std::cmp::Reverse(*bytes));
    if users.len() > MAX_USERS {
        let rest = users
            .drain(MAX_USERS..)
            .map(|(_, bytes)| bytes)
            .fold(0, u64::saturating_add);
        users.push((OTHER_USERS.into(), rest));
    }
    users
}
