//! Pure: the best N available GPUs and their CPUs.

use std::cmp::Reverse;

use bytesize::ByteSize;

use crate::model::{CpuSet, Gpu, Link, NodeSet, ParseError, Snapshot};

/// Up to this many choices, all are compared; 8 of 16 are 12,870.
const MAX_CHOICES: u64 = 50_000;

#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub gpus: usize,
    pub min_free_bytes: u64,
}

impl Wanted {
    pub fn parse_gpus(text: &str) -> Result<usize, ParseError> {
        text.trim()
            .parse()
            .ok()
            .filter(|gpus| *gpus > 0)
            .ok_or_else(|| ParseError::new(text, "a number of GPUs from 1 up"))
    }

    pub fn parse_size(text: &str) -> Result<u64, ParseError> {
        // A bare `20` means gigabytes to its writer, and as bytes it would be no floor at all.
        let lacks_unit = text
            .trim()
            .parse::<f64>()
            .is_ok_and(|bytes| bytes != 0.0 && !(1e6..1e18).contains(&bytes));
        let size = text.trim().parse::<ByteSize>().ok().filter(|_| !lacks_unit);
        size.map(|size| size.as_u64())
            .ok_or_else(|| ParseError::new(text, "a size with a unit, such as 20GiB"))
    }

    pub fn accepts(&self, gpu: &Gpu) -> bool {
        gpu.verdict.is_available()
            && gpu
                .memory()
                .is_some_and(|memory| memory.free_bytes >= self.min_free_bytes)
    }
}

pub struct Selection<'a> {
    pub gpus: Vec<&'a Gpu>,
    pub nodes: NodeSet,
    /// The accessible CPUs that are local to any of the GPUs.
    pub cpus: CpuSet,
}

/// The most available GPUs that one job can get within each scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Groups {
    /// With NVLink between every two of them.
    pub nvlink: usize,
    pub numa_node: usize,
}

pub fn largest_groups(snapshot: &Snapshot) -> Groups {
    groups(
        &snapshot.gpus,
        &positions(snapshot, |gpu| gpu.verdict.is_available()),
    )
}

/// The closest links, then the fewest NUMA nodes, then the largest groups left, then the lowest indices.
pub fn pick(snapshot: &Snapshot, wanted: Wanted) -> Option<Selection<'_>> {
    let gpus = &snapshot.gpus;
    let candidates = positions(snapshot, |gpu| wanted.accepts(gpu));
    let available = positions(snapshot, |gpu| gpu.verdict.is_available());
    let spare = candidates.len().checked_sub(wanted.gpus)?;
    let mut best: Option<(Closeness, Reverse<Groups>, Vec<usize>)> = None;
    let mut consider = |choice: &[usize]| {
        let closeness = closeness(gpus, choice);
        if best
            .as_ref()
            .is_none_or(|(closest, ..)| closeness <= *closest)
        {
            let left: Vec<usize> = available
                .iter()
                .copied()
                .filter(|gpu| !choice.contains(gpu))
                .collect();
            let score = (closeness, Reverse(groups(gpus, &left)), choice.to_vec());
            best = best.take().into_iter().chain([score]).min();
        }
    };
    if is_small(candidates.len(), spare.min(wanted.gpus)) {
        each_choice(&candidates, wanted.gpus, &mut Vec::new(), &mut consider);
    } else {
        candidates
            .iter()
            .for_each(|seed| consider(&grow(gpus, &candidates, *seed, wanted.gpus)));
    }
    let chosen: Vec<&Gpu> = best?.2.iter().map(|position| &gpus[*position]).collect();
    let local: CpuSet = chosen
        .iter()
        .flat_map(|gpu| gpu.locality.cpus.iter().flat_map(CpuSet::iter))
        .collect();
    let nodes = chosen
        .iter()
        .filter_map(|gpu| Some(gpu.locality.node?.0))
        .collect();
    Some(Selection {
        gpus: chosen,
        nodes,
        cpus: snapshot.accessible_among(&local).unwrap_or(local),
    })
}

fn positions(snapshot: &Snapshot, test: impl Fn(&Gpu) -> bool) -> Vec<usize> {
    (0..snapshot.gpus.len())
        .filter(|position| test(&snapshot.gpus[*position]))
        .collect()
}

fn is_small(n: usize, k: usize) -> bool {
    let step = |choices: u64, i: u64| {
        Some(choices * (n as u64 - i) / (i + 1)).filter(|choices| *choices <= MAX_CHOICES)
    };
    (0..k as u64).try_fold(1, step).is_some()
}

fn each_choice(
    from: &[usize],
    more: usize,
    chosen: &mut Vec<usize>,
    visit: &mut impl FnMut(&[usize]),
) {
    if more == 0 {
        return visit(chosen);
    }
    for skip in 0..=from.len() - more {
        chosen.push(from[skip]);
        each_choice(&from[skip + 1..], more - 1, chosen, visit);
        chosen.pop();
    }
}

/// Adds the card that is closest to those chosen, until there are enough.
fn grow(gpus: &[Gpu], candidates: &[usize], seed: usize, count: usize) -> Vec<usize> {
    // For each card left: its farthest and summed distance to the chosen, and whether it adds a node.
    let mut left: Vec<((u16, u32, bool), usize)> =
        candidates.iter().map(|gpu| ((0, 0, true), *gpu)).collect();
    let (mut chosen, mut next) = (Vec::new(), Some(seed));
    while let Some(added) = next.filter(|_| chosen.len() < count) {
        chosen.push(added);
        left.retain(|(_, gpu)| *gpu != added);
        for ((farthest, sum, adds_node), gpu) in &mut left {
            let distance = distance(gpus, added, *gpu);
            (*farthest, *sum) = (distance.max(*farthest), *sum + u32::from(distance));
            *adds_node &= !same_node(gpus, added, *gpu);
        }
        next = left.iter().min().map(|(_, gpu)| *gpu);
    }
    chosen.sort_unstable();
    chosen
}

/// The distances of all pairs, farthest first, as the slowest link paces a job; and the number of nodes.
type Closeness = (Vec<u16>, usize);

fn closeness(gpus: &[Gpu], choice: &[usize]) -> Closeness {
    let pairs = choice
        .iter()
        .enumerate()
        .flat_map(|(n, a)| choice[..n].iter().map(move |b| (*a, *b)));
    let mut distances: Vec<u16> = pairs.map(|(a, b)| distance(gpus, a, b)).collect();
    distances.sort_unstable_by(|a, b| b.cmp(a));
    let nodes = choice
        .iter()
        .enumerate()
        .filter(|(n, a)| !choice[..*n].iter().any(|b| same_node(gpus, **a, *b)));
    (distances, nodes.count())
}

fn distance(gpus: &[Gpu], a: usize, b: usize) -> u16 {
    gpus[a].links[b].map_or(u16::MAX, Link::distance)
}

fn same_node(gpus: &[Gpu], a: usize, b: usize) -> bool {
    a == b || (gpus[a].locality.node.is_some() && gpus[a].locality.node == gpus[b].locality.node)
}

fn groups(gpus: &[Gpu], among: &[usize]) -> Groups {
    let on_node = |a: &usize| among.iter().filter(|b| same_node(gpus, *a, **b)).count();
    let mut nvlink = 0;
    largest_clique(gpus, among, 0, &mut nvlink);
    Groups {
        nvlink,
        numa_node: among.iter().map(on_node).max().unwrap_or(0),
    }
}

fn largest_clique(gpus: &[Gpu], mut candidates: &[usize], size: usize, largest: &mut usize) {
    *largest = size.max(*largest);
    while let Some((first, rest)) = candidates
        .split_first()
        .filter(|_| size + candidates.len() > *largest)
    {
        let linked: Vec<usize> = rest
            .iter()
            .copied()
            .filter(|gpu| matches!(gpus[*first].links[*gpu], Some(Link::NvLink(_))))
            .collect();
        largest_clique(gpus, &linked, size + 1, largest);
        // A card that is linked to all the rest is in the largest clique; this keeps a switched fabric from branching.
        if linked.len() == rest.len() {
            return;
        }
        candidates = rest;
    }
}
