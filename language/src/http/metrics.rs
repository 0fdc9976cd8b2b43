//! What `/metrics` shows.

use axum::http::StatusCode;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::Status;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    pub first_token: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let first_token = Histogram::new(exponential_buckets(0.01, 2.0, 15));
        Self { responses: Family::default(), first_token }
    }

    pub fn count(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn text(&self, status: &Status) -> String {
        let mut registry = Registry::with_prefix("hetr");
        for (name, help, value) in [
            ("ready", "1 unless a device is lost", status.failure.is_none().into()),
            ("replies_running", "Replies that are being made", status.running as f64),
            ("replies_waiting", "Replies in the queue", status.waiting as f64),
            ("cache_usage_ratio", "The share of the cache that replies hold", status.cache_usage),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        for (name, help, value) in [
            ("prompt_tokens", "Tokens of prompts", status.prompt_tokens),
            ("cached_tokens", "Tokens of prompts that were in the cache", status.cached_tokens),
            ("generated_tokens", "Tokens of replies", status.generated_tokens),
            ("preemptions", "Replies that a full cache sent back to the queue", status.preemptions),
            ("device_failures", "Times that the devices were lost", status.failures),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        registry.register("http_responses", "Responses by status", self.responses.clone());
        let help = "From a request to its first token";
        registry.register("time_to_first_token_seconds", help, self.first_token.clone());
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
