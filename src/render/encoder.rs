//! Writes series in Prometheus's text format, for every catalogue.

use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Gauge,
    Counter,
}

pub fn series<'a>(
    kind: Kind,
    labels: impl Iterator<Item = (&'a str, String)>,
    value: f64,
) -> Metric {
    let mut metric = Metric::from_label(labels.map(label_pair).collect());
    match kind {
        Kind::Gauge => {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        Kind::Counter => {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        }
    }
    metric
}

fn label_pair((name, value): (&str, String)) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(value);
    pair
}

/// A family without series is left out.
pub fn append_family(text: &mut String, name: String, help: &str, kind: Kind, series: Vec<Metric>) {
    if series.is_empty() {
        return;
    }
    let mut family = MetricFamily::default();
    family.set_name(name);
    family.set_help(help.into());
    family.set_field_type(match kind {
        Kind::Gauge => MetricType::GAUGE,
        Kind::Counter => MetricType::COUNTER,
    });
    family.set_metric(series);
    TextEncoder
        .encode_utf8(&[family], text)
        .expect("the family has a name and a series");
}
