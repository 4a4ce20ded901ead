use std::fmt;
use std::time::Duration;

use http::StatusCode;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

type Labels = Vec<(&'static str, String)>;

pub(crate) struct Metrics {
    requests: Family<Labels, Counter>,
    latency: Family<Labels, Histogram, fn() -> Histogram>,
    retries: Family<Labels, Counter>,
    rejections: Family<Labels, Counter>,
}

/// One port's series, looked up once.
pub(crate) struct PortMetrics {
    by_status_class: [Counter; 5],
    latency: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            requests: Family::default(),
            latency: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.000_25, 2.0, 18))
            }),
            retries: Family::default(),
            rejections: Family::default(),
        }
    }
}

impl Metrics {
    pub(crate) fn port(&self, port: &str) -> PortMetrics {
        let requests = |class| self.requests.get_or_create(&labels(port, "code", class)).clone();
        PortMetrics {
            by_status_class: ["1xx", "2xx", "3xx", "4xx", "5xx"].map(requests),
            latency: self.latency.get_or_create(&vec![("port", port.into())]).clone(),
        }
    }

    pub(crate) fn retried(&self, port: &str, cause: &str) {
        self.retries.get_or_create(&labels(port, "cause", cause)).inc();
    }

    pub(crate) fn rejected(&self, port: &str, reason: &str) {
        self.rejections.get_or_create(&labels(port, "reason", reason)).inc();
    }

    /// `gauges` reads the number of clients, the number of held requests, and the load factor.
    pub(crate) fn register(
        &self,
        registry: &mut Registry,
        gauges: impl Fn() -> (u64, u64, f64) + Send + Sync + 'static,
    ) {
        let help = "Requests and TCP connections that came in at this member";
        registry.register("requests", help, self.requests.clone());
        let help = "Time to the head of the reply, with holding and retries";
        registry.register_with_unit("request_duration", help, Unit::Seconds, self.latency.clone());
        registry.register("retries", "Repeated attempts", self.retries.clone());
        let help = "Requests and connections that the proxy itself had to fail";
        registry.register("rejections", help, self.rejections.clone());
        registry.register_collector(Box::new(Gauges(Box::new(gauges))));
    }
}

impl PortMetrics {
    pub(crate) fn answered(&self, status: StatusCode, took: Duration) {
        self.by_status_class[usize::from(status.as_u16() / 100).min(5) - 1].inc();
        self.latency.observe(took.as_secs_f64());
    }
}

fn labels(port: &str, name: &'static str, value: &str) -> Labels {
    vec![("port", port.into()), (name, value.into())]
}

struct Gauges(Box<dyn Fn() -> (u64, u64, f64) + Send + Sync>);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (clients, held, load_factor) = self.0();
        for (name, help, value) in [
            ("connections", "Open client connections.", clients as f64),
            ("held_requests", "Requests and connections that wait for a primary.", held as f64),
            ("load_factor", "This member's load factor.", load_factor),
        ] {
            let gauge = ConstGauge::new(value);
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0().fmt(f)
    }
}
