//! The configuration file as it is written: its keys, their defaults and their ranges.

use serde::Deserialize;

use super::values::{Expanded, Lines, Number, Word};

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub worker: Worker,
    pub rabbitmq: RabbitMq,
    pub retry: Retry,
    pub postgres: Postgres,
    pub table: Table,
    pub store: Vec<Store>,
    pub upload: Upload,
    pub outbox: Outbox,
    pub retention: Retention,
    pub encryption: Encryption,
    pub tls: Tls,
    pub http: Http,
    pub log: Log,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Worker {
    pub threads: Number<1, 32, 4096>,
    pub max_message_bytes: Number<1024, { 16 << 20 }, { 256 << 20 }>,
    pub max_memory_mb: Number<1, 256, 1_000_000>,
    pub shutdown_grace_ms: Number<0, 25_000, 600_000>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct RabbitMq {
    pub url: Option<Lines>,
    pub url_file: Option<Expanded>,
    pub queue_type: Word<QueueType>,
    pub delivery_limit: Number<1, 20, 1_000_000>,
    pub declare: Option<bool>,
    pub exchange: Option<Expanded>,
    pub queue: Option<Expanded>,
    pub routing_key: Option<Expanded>,
    pub retry_queue: Option<Expanded>,
    pub retry_routing_key: Option<Expanded>,
    pub dead_letter_queue: Option<Expanded>,
    pub dead_letter_routing_key: Option<Expanded>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QueueType {
    #[default]
    Classic,
    Quorum,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    pub max_retries: Number<0, 3, 1_000_000>,
    pub delay_ms: Number<1, 10_000, 86_400_000>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Postgres {
    pub url: Option<Expanded>,
    pub url_file: Option<Expanded>,
    pub timeout_ms: Number<1000, 10_000, 60_000>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Table {
    pub schema: Option<Expanded>,
    pub name: Option<Expanded>,
    pub id_column: Option<Expanded>,
    pub username_column: Option<Expanded>,
    pub url_column: Option<Expanded>,
    pub updated_at_column: Option<Expanded>,
    pub created_at_column: Option<Expanded>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub material_days: Option<Number<1, 1, 36_500>>,
    pub dead_letter_days: Option<Number<1, 1, 36_500>>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Encryption {
    pub identity_file: Option<Lines>,
    pub recipients: Option<Lines>,
    pub encrypt: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Cos,
    Oss,
    S3,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Store {
    pub name: Expanded,
    pub kind: Option<Word<Kind>>,
    pub bucket: Expanded,
    pub region: Option<Expanded>,
    pub endpoint: Option<Expanded>,
    pub internal: bool,
    pub custom_domain: Option<Expanded>,
    pub public_url: Option<Expanded>,
    pub other_urls: Option<Lines>,
    pub referer: Option<Expanded>,
    pub cdn_asks_for_signature: bool,
    pub virtual_host: bool,
    pub allow_http: bool,
    pub encrypt: Option<bool>,
    pub kms_key: Option<Expanded>,
    pub credentials: Word<Credentials>,
    pub metadata_url: Option<Expanded>,
    pub access_key: Option<Expanded>,
    pub access_key_file: Option<Expanded>,
    pub secret_key: Option<Expanded>,
    pub secret_key_file: Option<Expanded>,
    pub session_token: Option<Expanded>,
    pub session_token_file: Option<Expanded>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credentials {
    #[default]
    Keys,
    InstanceRole,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Upload {
    pub key_prefix: Option<Expanded>,
    pub timeout_ms: Number<100, 20_000, 120_000>,
    pub max_failures: Number<1, 10, 1_000_000>,
    pub probe_interval_ms: Number<100, 3_600_000, 86_400_000>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Outbox {
    pub class_type: Option<Expanded>,
    pub keep_days: Number<0, 7, 36_500>,
    pub max_queue_depth: Number<1, 100_000, 1_000_000_000>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    pub ca_file: Option<Expanded>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    pub listen: Option<Expanded>,
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: Option<Expanded>,
    pub format: Word<LogFormat>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}
