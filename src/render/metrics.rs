//! The exposition and its reference page, both from the catalogue.

use std::fmt::{Display, Write};

use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

use super::{catalogue::CATALOGUE, text::or_empty};
use crate::model::{Gpu, Node, Readings, Slice, Snapshot};

/// Prometheus 3 refuses a scrape without a content type that it knows.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) struct Family {
    /// Without the prefix. It is a counter if this ends in `_total`.
    pub name: &'static str,
    /// Besides those of the scope.
    pub labels: &'static [&'static str],
    pub help: &'static str,
    pub scope: Scope,
}

/// What a family has series for, and how to get them.
pub(super) enum Scope {
    Machine(fn(&Snapshot, &mut Series)),
    Node(fn(&Snapshot, &Node, &mut Series)),
    Gpu(fn(&Snapshot, &Gpu, &mut Series)),
    /// The GPUs that were read in this sample.
    Readings(fn(&Readings, &mut Series)),
    Slice(fn(&Slice, &mut Series)),
}

impl Family {
    fn full_name(&self) -> String {
        format!("topo_{}", self.name)
    }

    fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }

    fn all_labels(&self) -> impl Iterator<Item = &'static str> {
        let of_scope: &[&str] = match self.scope {
            Scope::Machine(_) => &[],
            Scope::Node(_) => &["numa_node"],
            Scope::Gpu(_) | Scope::Readings(_) => &["uuid", "pci_bus_id"],
            Scope::Slice(_) => &["uuid", "pci_bus_id", "mig_uuid"],
        };
        of_scope.iter().chain(self.labels).copied()
    }
}

pub(super) trait Number {
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($kind:ty),*) => {$(impl Number for $kind {
        fn value(self) -> f64 {
            self as f64
        }
    })*};
}
numbers!(f64, u32, u64, usize);

impl Number for bool {
    fn value(self) -> f64 {
        self.into()
    }
}

impl<T: Number + Copy> Number for &T {
    fn value(self) -> f64 {
        (*self).value()
    }
}

/// Collects the series of one family.
pub(super) struct Series<'a> {
    family: &'a Family,
    scope_labels: &'a [String],
    metrics: Vec<Metric>,
}

impl Series<'_> {
    pub fn add(&mut self, labels: &[&dyn Display], value: impl Number) {
        debug_assert_eq!(
            labels.len(),
            self.family.labels.len(),
            "{}",
            self.family.name
        );
        let values = self
            .scope_labels
            .iter()
            .cloned()
            .chain(labels.iter().map(|label| label.to_string()));
        let pair = |(name, value): (&str, String)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value);
            pair
        };
        let mut metric =
            Metric::from_label(self.family.all_labels().zip(values).map(pair).collect());
        if self.family.is_counter() {
            let mut counter = Counter::default();
            counter.set_value(value.value());
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value.value());
            metric.set_gauge(gauge);
        }
        self.metrics.push(metric);
    }

    /// A series only if the value was read: this takes an option or a reading.
    pub fn add_if(
        &mut self,
        labels: &[&dyn Display],
        value: impl IntoIterator<Item = impl Number>,
    ) {
        value.into_iter().for_each(|value| self.add(labels, value));
    }

    pub fn set(&mut self, value: impl IntoIterator<Item = impl Number>) {
        self.add_if(&[], value);
    }

    pub fn info(&mut self, labels: &[&dyn Display]) {
        self.add(labels, true);
    }
}

pub fn render(snapshot: &Snapshot) -> String {
    let nodes: Vec<_> = snapshot
        .sample
        .nodes()
        .iter()
        .map(|node| (node, [node.id.to_string()]))
        .collect();
    let identify = |gpu: &Gpu| {
        [
            or_empty(gpu.identity.uuid.as_ref()),
            or_empty(gpu.identity.address),
        ]
    };
    let gpus: Vec<_> = snapshot
        .gpus
        .iter()
        .map(|gpu| (gpu, identify(gpu)))
        .collect();
    let mut text = String::new();
    for family in CATALOGUE {
        let mut metrics = Vec::new();
        let mut collect = |scope_labels: &[String], extract: &dyn Fn(&mut Series)| {
            let mut series = Series {
                family,
                scope_labels,
                metrics: std::mem::take(&mut metrics),
            };
            extract(&mut series);
            metrics = series.metrics;
        };
        match family.scope {
            Scope::Machine(extract) => collect(&[], &|out| extract(snapshot, out)),
            Scope::Node(extract) => nodes
                .iter()
                .for_each(|(node, id)| collect(id, &|out| extract(snapshot, node, out))),
            Scope::Gpu(extract) => gpus
                .iter()
                .for_each(|(gpu, id)| collect(id, &|out| extract(snapshot, gpu, out))),
            Scope::Readings(extract) => {
                gpus.iter().for_each(|(gpu, id)| {
                    collect(id, &|out| {
                        gpu.readings.iter().for_each(|read| extract(read, out))
                    })
                });
            }
            Scope::Slice(extract) => {
                for (slice, [uuid, address]) in gpus
                    .iter()
                    .flat_map(|(gpu, id)| gpu.slices.iter().map(move |slice| (slice, id)))
                {
                    collect(
                        &[
                            uuid.clone(),
                            address.clone(),
                            slice.readings.uuid.to_string(),
                        ],
                        &|out| extract(slice, out),
                    );
                }
            }
        }
        if !metrics.is_empty() {
            let mut encoded = MetricFamily::default();
            encoded.set_name(family.full_name());
            encoded.set_help(family.help.into());
            encoded.set_field_type(if family.is_counter() {
                MetricType::COUNTER
            } else {
                MetricType::GAUGE
            });
            encoded.set_metric(metrics);
            TextEncoder
                .encode_utf8(&[encoded], &mut text)
                .expect("the family has a name and a series");
        }
    }
    text
}

/// The text of `docs/metrics.md`.
pub fn reference() -> String {
    let mut page = String::from(
        "# Metrics\n\n<!-- Generated from src/render/catalogue.rs by `make docs`. -->\n\n\
         A value that was not read in this sample has no series, and a label whose value is unknown is empty.\n\
         Join GPU series on `pci_bus_id`, which is known even when the driver is not.\n\
         A PU is a hardware thread, and a cpulist is spelled as the kernel does: `0-15,64-79`.\n\n\
         | Metric | Type | Labels | Meaning |\n|---|---|---|---|\n",
    );
    for family in CATALOGUE {
        let labels: Vec<String> = family
            .all_labels()
            .map(|label| format!("`{label}`"))
            .collect();
        let kind = if family.is_counter() {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(
            page,
            "| `{}` | {kind} | {} | {} |",
            family.full_name(),
            labels.join(", "),
            family.help
        );
    }
    page
}
