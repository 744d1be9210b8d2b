//! What the worker tells people and their tools: the log, metrics and health.

mod event;
pub mod http;
pub mod logger;
pub mod metrics;
pub mod outage;
pub mod reading;
mod spool;
pub mod vitals;
