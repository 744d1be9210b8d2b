//! A gauge that is read from another system, and is absent while that fails.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;

/// A poll that hangs does not report its failure, so a reading also ends by itself.
const GOOD_FOR: Duration = Duration::from_secs(20);

type Series = (Option<(&'static str, String)>, i64);

#[derive(Clone, Debug, Default)]
pub struct Reading(Arc<Mutex<Option<Sample>>>);

#[derive(Debug)]
struct Sample {
    taken: Instant,
    series: Vec<Series>,
}

impl Reading {
    pub fn set(&self, value: Option<i64>) {
        self.replace(value.map(|value| (None, value)));
    }

    /// One series for each value of `label`.
    pub fn set_each<'a>(&self, label: &'static str, values: impl Iterator<Item = (&'a str, i64)>) {
        self.replace(values.map(|(name, value)| (Some((label, name.into())), value)));
    }

    fn replace(&self, series: impl IntoIterator<Item = Series>) {
        *self.0.lock() = Some(Sample { taken: Instant::now(), series: series.into_iter().collect() });
    }
}

impl EncodeMetric for Reading {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let sample = self.0.lock();
        let mut series = sample
            .iter()
            .filter(|sample| sample.taken.elapsed() < GOOD_FOR)
            .flat_map(|sample| &sample.series);
        series.try_for_each(|(label, value)| match label {
            Some(label) => encoder.encode_family(&std::slice::from_ref(label))?.encode_gauge(value),
            None => encoder.encode_gauge(value),
        })
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }
}
