//! The exposition format, parsed apart from the product.

use std::collections::{BTreeMap, BTreeSet};

use super::address;

type Labels = BTreeMap<String, String>;

pub struct Scrape(pub Vec<(String, Labels, f64)>);

fn labels(mut text: &str) -> Labels {
    let mut labels = Labels::new();
    while let Some((name, rest)) = text.split_once("=\"") {
        let (mut value, mut characters) = (String::new(), rest.chars());
        loop {
            match characters.next().unwrap() {
                '"' => break,
                '\\' => value.push(
                    characters
                        .next()
                        .map(|c| if c == 'n' { '\n' } else { c })
                        .unwrap(),
                ),
                other => value.push(other),
            }
        }
        labels.insert(name.trim_start_matches(',').into(), value);
        text = characters.as_str();
    }
    labels
}

impl Scrape {
    /// Also holds every scrape to the rules that no series repeats and that each GPU series names
    /// its card.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let series = |line: &str| {
            assert!(line.starts_with("topo_") || line.starts_with("DCGM_FI_"));
            let (head, value) = line.trim_start_matches("topo_").rsplit_once(' ').unwrap();
            let (name, rest) = head.split_once('{').unwrap_or((head, ""));
            (name.to_owned(), labels(rest), value.parse().unwrap())
        };
        let all: Vec<_> = text
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(series)
            .collect();
        let mut seen = BTreeSet::new();
        for (name, labels, _) in &all {
            assert!(seen.insert((name, labels)), "{name} {labels:?} comes twice");
            assert!(
                labels
                    .get("uuid")
                    .is_none_or(|uuid| !uuid.is_empty() || !labels["pci_bus_id"].is_empty())
            );
        }
        Self(all)
    }

    /// `selector` is a name without the prefix, and then any `label=value`, separated by spaces.
    pub fn select(&self, selector: &str) -> impl Iterator<Item = (&Labels, f64)> {
        let fits = move |name: &str, labels: &Labels| {
            let mut words = selector.split(' ');
            words.next() == Some(name)
                && words
                    .map(|word| word.split_once('=').unwrap())
                    .all(|(key, value)| labels[key] == value)
        };
        self.0
            .iter()
            .filter(move |(name, labels, _)| fits(name, labels))
            .map(|(_, labels, value)| (labels, *value))
    }

    #[track_caller]
    pub fn get(&self, selector: &str) -> Option<f64> {
        let found: Vec<_> = self.select(selector).collect();
        assert!(found.len() <= 1, "{selector} is ambiguous: {found:?}");
        found.first().map(|(_, value)| *value)
    }

    /// For each series that is not 0, the values of some labels, separated by spaces.
    pub fn labels(&self, selector: &str, names: &str) -> Vec<String> {
        let values = |labels: &Labels| {
            names
                .split(' ')
                .map(|name| labels[name].as_str())
                .collect::<Vec<_>>()
                .join(" ")
        };
        self.select(selector)
            .filter(|(_, value)| *value != 0.0)
            .map(|(labels, _)| values(labels))
            .collect()
    }

    #[track_caller]
    pub fn of(&self, gpu: usize, selector: &str) -> Option<f64> {
        self.get(&format!("{selector} pci_bus_id={}", address(gpu)))
    }

    pub fn labels_of(&self, gpu: usize, selector: &str, names: &str) -> Vec<String> {
        self.labels(&format!("{selector} pci_bus_id={}", address(gpu)), names)
    }

    /// The state and then the reasons, as in `busy memory processes`; empty for a GPU that is not
    /// listed.
    pub fn verdict(&self, gpu: usize) -> String {
        let state = self.labels_of(gpu, "gpu_state", "state");
        assert_eq!(
            self.of(gpu, "gpu_available"),
            state.first().map(|state| f64::from(state == "available"))
        );
        [
            state,
            self.labels_of(gpu, "gpu_unavailable_reason", "reason"),
        ]
        .concat()
        .join(" ")
    }

    /// `healthy`, or the degradations and then the remedy, as in `ecc -> reset`. It is empty for a
    /// GPU without that series.
    pub fn health(&self, gpu: usize) -> String {
        let remedy = self.labels_of(gpu, "gpu_remedy_info", "remedy");
        let degraded = self.labels_of(gpu, "gpu_degraded_reason", "reason");
        let Some(healthy) = self.of(gpu, "gpu_healthy") else {
            return [degraded, remedy].concat().concat();
        };
        assert_eq!(remedy.len(), usize::from(healthy == 0.0));
        if healthy == 1.0 {
            assert!(degraded.is_empty());
            return "healthy".into();
        }
        [degraded, vec!["->".into()], remedy].concat().join(" ")
    }

    pub fn healths<const N: usize>(&self) -> [String; N] {
        std::array::from_fn(|gpu| self.health(gpu))
    }

    pub fn verdicts<const N: usize>(&self) -> [String; N] {
        std::array::from_fn(|gpu| self.verdict(gpu))
    }

    /// The GPUs that are listed, by their place on the bus.
    pub fn gpus(&self) -> Vec<usize> {
        (0..16)
            .filter(|gpu| self.of(*gpu, "gpu_info").is_some())
            .collect()
    }

    pub fn status(&self) -> String {
        self.labels("nvml_status", "status").join(" ")
    }

    pub fn sources_down(&self) -> Vec<&str> {
        self.select("source_up")
            .filter(|(_, up)| *up == 0.0)
            .map(|(labels, _)| labels["source"].as_str())
            .collect()
    }
}
