//! Sets of CPU or node ids, in the kernel's list (`0-3,8`) and mask (`ff,0000000f`) spellings.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::ParseError;

/// Eight times the kernel's largest `NR_CPUS`; it keeps a corrupt range from filling memory.
const ID_LIMIT: u32 = 65_536;

pub type CpuSet = IdSet;
pub type NodeSet = IdSet;

/// A bitmap without trailing zero words, so that equal sets compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdSet(Vec<u64>);

impl IdSet {
    pub fn from_words(mut words: Vec<u64>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self(words)
    }

    pub fn from_mask(text: &str) -> Result<Self, ParseError> {
        let mut set = Self::default();
        for (position, group) in (0..).step_by(32).zip(text.trim().rsplit(',')) {
            let bits = u32::from_str_radix(group, 16)
                .ok()
                .filter(|_| position < ID_LIMIT);
            let bits = bits.ok_or_else(|| ParseError::new(text, "a hexadecimal CPU mask"))?;
            set.extend(
                (0..32)
                    .filter(|bit| bits >> bit & 1 == 1)
                    .map(|bit| position + bit),
            );
        }
        Ok(set)
    }

    /// The bitmap as the kernel's affinity and memory policy calls take it.
    pub fn words(&self) -> &[u64] {
        &self.0
    }

    pub fn contains(&self, id: u32) -> bool {
        self.0
            .get(id as usize / 64)
            .is_some_and(|word| word >> (id % 64) & 1 == 1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        let words = (0..)
            .step_by(64)
            .zip(&self.0)
            .filter(|(_, word)| **word != 0);
        words.flat_map(|(base, word)| {
            (0..64)
                .filter(move |bit| word >> bit & 1 == 1)
                .map(move |bit| base + bit)
        })
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self::from_words(self.0.iter().zip(&other.0).map(|(a, b)| a & b).collect())
    }

    /// Returns the ids that are in this set and not in `other`.
    pub fn difference(&self, other: &Self) -> Self {
        let mut words = self.0.clone();
        for (word, other_word) in words.iter_mut().zip(&other.0) {
            *word &= !other_word;
        }
        Self::from_words(words)
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(a, b)| a & b != 0)
    }

    fn insert_range(&mut self, first: u32, last: u32) {
        let words = first as usize / 64..=last as usize / 64;
        self.0.resize(self.0.len().max(words.end() + 1), 0);
        for word in words.clone() {
            let low = if word == *words.start() {
                first % 64
            } else {
                0
            };
            let high = if word == *words.end() { last % 64 } else { 63 };
            self.0[word] |= (u64::MAX << low) & (u64::MAX >> (63 - high));
        }
    }
}

impl Extend<u32> for IdSet {
    fn extend<I: IntoIterator<Item = u32>>(&mut self, ids: I) {
        for id in ids.into_iter().filter(|id| *id < ID_LIMIT) {
            self.insert_range(id, id);
        }
    }
}

impl FromIterator<u32> for IdSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        let mut set = Self::default();
        set.extend(ids);
        set
    }
}

impl FromStr for IdSet {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut set = Self::default();
        let list = text.trim();
        for range in list.split(',').filter(|_| !list.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first), Ok(last)) if first <= last && last < ID_LIMIT => {
                    set.insert_range(first, last)
                }
                _ => {
                    return Err(ParseError::new(
                        range,
                        "an id or a range of ids below 65536",
                    ));
                }
            }
        }
        Ok(set)
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut ids = self.iter().peekable();
        while let Some(first) = ids.next() {
            let mut last = first;
            while ids.next_if_eq(&(last + 1)).is_some() {
                last += 1;
            }
            write!(f, "{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            if ids.peek().is_some() {
                f.write_str(",")?;
            }
        }
        Ok(())
    }
}
