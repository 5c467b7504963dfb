//! Pure: the best N available GPUs and their CPUs.
//!
//! Within this module a GPU is named by its position in [`Snapshot::gpus`].

use std::cmp::Reverse;

use bytesize::ByteSize;
use itertools::Itertools;

use crate::model::{CpuSet, Gpu, Link, NodeSet, ParseError, Snapshot};

/// All choices are compared if there are at most this many. There are 12,870 of 8 GPUs out of 16.
const MAX_CHOICES: u64 = 50_000;

/// What a job asks for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub gpus: usize,
    /// The memory that must be free on each of the GPUs.
    pub min_free_bytes: u64,
}

impl Wanted {
    /// Parses a number of GPUs, which must be at least 1.
    pub fn parse_gpus(text: &str) -> Result<usize, ParseError> {
        match text.trim().parse() {
            Ok(gpus) if gpus > 0 => Ok(gpus),
            _ => Err(ParseError::new(text, "a number of GPUs from 1 up")),
        }
    }

    /// Parses a size such as `20GiB` into bytes.
    pub fn parse_size(text: &str) -> Result<u64, ParseError> {
        // Whoever writes a bare `20` means gigabytes, and 20 bytes would be no minimum at all. So a
        // number without a unit must be 0 or a plausible number of bytes.
        let lacks_unit = match text.trim().parse::<f64>() {
            Ok(bytes) => bytes != 0.0 && !(1e6..1e18).contains(&bytes),
            Err(_) => false,
        };
        match text.trim().parse::<ByteSize>() {
            Ok(size) if !lacks_unit => Ok(size.as_u64()),
            _ => Err(ParseError::new(text, "a size with a unit, such as 20GiB")),
        }
    }

    /// Returns whether a GPU is available and has enough free memory.
    pub fn accepts(&self, gpu: &Gpu) -> bool {
        let Some(memory) = gpu.memory() else {
            return false;
        };
        gpu.verdict.is_available() && memory.free_bytes >= self.min_free_bytes
    }
}

/// The GPUs that were picked, and what is next to them.
pub struct Selection<'a> {
    pub gpus: Vec<&'a Gpu>,
    /// The NUMA nodes of the GPUs.
    pub nodes: NodeSet,
    /// The accessible CPUs that are local to any of the GPUs.
    pub cpus: CpuSet,
}

impl<'a> Selection<'a> {
    fn new(snapshot: &'a Snapshot, choice: &[usize]) -> Self {
        let gpus: Vec<&Gpu> = choice.iter().map(|&gpu| &snapshot.gpus[gpu]).collect();
        let mut nodes = NodeSet::default();
        let mut local_cpus = CpuSet::default();
        for gpu in &gpus {
            if let Some(node) = gpu.locality.node {
                nodes.insert(node.0);
            }
            if let Some(cpus) = &gpu.locality.cpus {
                local_cpus.extend(cpus.iter());
            }
        }
        Self {
            gpus,
            nodes,
            cpus: snapshot.accessible_among(&local_cpus).unwrap_or(local_cpus),
        }
    }
}

/// The most available GPUs that one job can get within each scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Groups {
    /// The most that have NVLink between every two of them.
    pub nvlink: usize,
    /// The most that are on one NUMA node.
    pub numa_node: usize,
}

/// Returns the sizes of the largest groups of available GPUs.
pub fn largest_groups(snapshot: &Snapshot) -> Groups {
    groups(&snapshot.gpus, &available(&snapshot.gpus))
}

/// Returns the best GPUs for a job, or `None` if too few are acceptable.
///
/// The best choice has the fewest degraded cards, and then the closest links. Among equals it spans
/// the fewest NUMA nodes, then leaves the largest groups for later jobs, and then has the lowest
/// indices.
pub fn pick(snapshot: &Snapshot, wanted: Wanted) -> Option<Selection<'_>> {
    let gpus = &snapshot.gpus;
    let candidates: Vec<usize> = gpus.iter().positions(|gpu| wanted.accepts(gpu)).collect();
    if candidates.len() < wanted.gpus {
        return None;
    }
    let choice = if can_compare_all(candidates.len(), wanted.gpus) {
        best_of(gpus, candidates.into_iter().combinations(wanted.gpus))
    } else {
        let grow_from = |&first: &usize| grow_greedily(gpus, &candidates, first, wanted.gpus);
        best_of(gpus, candidates.iter().map(grow_from))
    };
    Some(Selection::new(snapshot, &choice?))
}

fn available(gpus: &[Gpu]) -> Vec<usize> {
    let is_available = |gpu: &Gpu| gpu.verdict.is_available();
    gpus.iter().positions(is_available).collect()
}

/// Returns whether there are at most [`MAX_CHOICES`] ways to choose `wanted` of `candidates` GPUs.
fn can_compare_all(candidates: usize, wanted: usize) -> bool {
    // This builds the binomial coefficient from its smaller side, so that it grows at every step.
    let n = candidates as u64;
    let k = wanted.min(candidates - wanted) as u64;
    let mut choices = 1;
    for i in 0..k {
        choices = choices * (n - i) / (i + 1);
        if choices > MAX_CHOICES {
            return false;
        }
    }
    true
}

/// How good a choice is. The fields are compared in order, and the smallest score is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    spread: Spread,
    groups_left: Reverse<Groups>,
    choice: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Soundness {
    Healthy,
    MayBeDegraded,
    Degraded,
}

impl Soundness {
    /// The GPU must be available.
    fn of(gpu: &Gpu) -> Self {
        if gpu.verdict.causes.is_empty() {
            Self::Healthy
        } else if gpu.verdict.degradations().is_empty() {
            Self::MayBeDegraded
        } else {
            Self::Degraded
        }
    }
}

/// How sound and how far apart the GPUs of a choice are.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Spread {
    /// The [`Soundness`] of each GPU. The worst comes first.
    soundness: Vec<Soundness>,
    /// The distance of each pair. The farthest comes first, since the slowest link paces a job.
    distances: Vec<u16>,
    nodes: usize,
}

/// Returns the choice with the smallest [`Score`].
fn best_of(gpus: &[Gpu], choices: impl Iterator<Item = Vec<usize>>) -> Option<Vec<usize>> {
    let available = available(gpus);
    let mut best: Option<Score> = None;
    for choice in choices {
        let spread = spread(gpus, &choice);
        // The groups are costly to find, and matter only for a choice that can still win.
        if best.as_ref().is_some_and(|best| spread > best.spread) {
            continue;
        }
        let mut left = available.clone();
        left.retain(|gpu| !choice.contains(gpu));
        let score = Score {
            spread,
            groups_left: Reverse(groups(gpus, &left)),
            choice,
        };
        if best.as_ref().is_none_or(|best| score < *best) {
            best = Some(score);
        }
    }
    Some(best?.choice)
}

fn spread(gpus: &[Gpu], choice: &[usize]) -> Spread {
    let mut distances = Vec::new();
    let mut nodes = 0;
    for (count, &gpu) in choice.iter().enumerate() {
        let earlier = &choice[..count];
        distances.extend(earlier.iter().map(|&other| distance(gpus, gpu, other)));
        if !earlier.iter().any(|&other| same_node(gpus, gpu, other)) {
            nodes += 1;
        }
    }
    distances.sort_unstable_by_key(|&distance| Reverse(distance));
    let soundness = choice.iter().map(|&gpu| Soundness::of(&gpus[gpu]));
    Spread {
        soundness: soundness.sorted().rev().collect(),
        distances,
        nodes,
    }
}

/// A GPU's distance from those chosen so far. The fields are compared in order, and the smallest
/// value is the closest GPU.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Remaining {
    soundness: Soundness,
    farthest_distance: u16,
    total_distance: u32,
    adds_node: bool,
    gpu: usize,
}

/// Returns `count` GPUs: `first`, and then each time the one that is closest to those chosen.
fn grow_greedily(gpus: &[Gpu], candidates: &[usize], first: usize, count: usize) -> Vec<usize> {
    let unmeasured = |&gpu: &usize| Remaining {
        soundness: Soundness::of(&gpus[gpu]),
        farthest_distance: 0,
        total_distance: 0,
        adds_node: true,
        gpu,
    };
    let mut remaining: Vec<Remaining> = candidates.iter().map(unmeasured).collect();
    let mut chosen = vec![first];
    let mut newest = first;
    while chosen.len() < count {
        remaining.retain(|other| other.gpu != newest);
        for other in &mut remaining {
            let distance = distance(gpus, newest, other.gpu);
            other.farthest_distance = other.farthest_distance.max(distance);
            other.total_distance += u32::from(distance);
            if same_node(gpus, newest, other.gpu) {
                other.adds_node = false;
            }
        }
        let Some(closest) = remaining.iter().min() else {
            break;
        };
        newest = closest.gpu;
        chosen.push(newest);
    }
    chosen.sort_unstable();
    chosen
}

/// Returns the distance between two GPUs. An unknown path counts as the farthest.
fn distance(gpus: &[Gpu], a: usize, b: usize) -> u16 {
    gpus[a].links[b].map_or(u16::MAX, Link::distance)
}

/// Returns whether two GPUs share a node. A GPU whose node is unknown shares it only with itself.
fn same_node(gpus: &[Gpu], a: usize, b: usize) -> bool {
    let node = gpus[a].locality.node;
    a == b || (node.is_some() && node == gpus[b].locality.node)
}

fn has_nvlink(gpus: &[Gpu], a: usize, b: usize) -> bool {
    matches!(gpus[a].links[b], Some(Link::NvLink(_)))
}

/// Returns the sizes of the largest groups among some of the GPUs.
fn groups(gpus: &[Gpu], among: &[usize]) -> Groups {
    let mut numa_node = 0;
    for &gpu in among {
        let on_its_node = among.iter().filter(|&&other| same_node(gpus, gpu, other));
        numa_node = numa_node.max(on_its_node.count());
    }
    Groups {
        nvlink: largest_clique(gpus, among, 0, 0),
        numa_node,
    }
}

/// Returns the size of the largest set with NVLink between every two GPUs, or `to_beat` if no set
/// is larger. The set has `members` GPUs so far, and each candidate is linked to all of those.
fn largest_clique(gpus: &[Gpu], candidates: &[usize], members: usize, to_beat: usize) -> usize {
    let mut largest = to_beat.max(members);
    for (tried, &gpu) in candidates.iter().enumerate() {
        let rest = &candidates[tried + 1..];
        if members + 1 + rest.len() <= largest {
            break;
        }
        let mut linked = rest.to_vec();
        linked.retain(|&other| has_nvlink(gpus, gpu, other));
        largest = largest_clique(gpus, &linked, members + 1, largest);
        // No set without a GPU that is linked to all the rest can be larger than one with it.
        // Stopping here keeps the search short on a machine with NVSwitches.
        if linked.len() == rest.len() {
            break;
        }
    }
    largest
}
