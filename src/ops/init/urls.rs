//! The worker's two URLs, from Spring's properties. No error here quotes a value.

use anyhow::{bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use postgres::config::SslMode;

use super::settings::{Settings, Unknown};
use crate::config::amqp_url::AmqpUrl;
use crate::config::postgres_url::PostgresUrl;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

const TLS_NOTE: &str = "the worker requires TLS and a trusted certificate from this PostgreSQL, which the application \
                        does not; if `check` fails on that, add sslrootcert=FILE to the URL, or sslmode=disable on a \
                        network that you trust";

fn encoded(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// One item of `addresses`. Spring does not percent-decode it.
#[derive(Default)]
struct Address<'a> {
    tls: Option<bool>,
    username: Option<&'a str>,
    password: Option<&'a str>,
    server: &'a str,
    virtual_host: Option<&'a str>,
}

impl<'a> Address<'a> {
    fn parse(text: &'a str) -> Self {
        let (tls, rest) = match text.split_once("://") {
            Some((scheme @ ("amqp" | "amqps"), rest)) => (Some(scheme == "amqps"), rest),
            _ => (None, text),
        };
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(login, rest)| (Some(login), rest));
        let (username, password) = login.and_then(|login| login.split_once(':')).unzip();
        let (server, virtual_host) = rest.split_once('/').unzip();
        Self { tls, username: username.or(login), password, server: server.unwrap_or(rest), virtual_host }
    }
}

/// One URL a line. As in Spring, the first address gives the login, the virtual host and TLS for all.
pub fn rabbitmq(settings: &mut Settings) -> anyhow::Result<String> {
    let mut addresses = settings.list("spring.rabbitmq.addresses")?;
    if addresses.is_empty() {
        let (host, port) = (settings.word("spring.rabbitmq.host")?, settings.word("spring.rabbitmq.port")?);
        let is_set = host.is_some() || port.is_some() || settings.get("spring.rabbitmq.username")?.is_some();
        ensure!(is_set, Unknown("spring.rabbitmq names no broker".into()));
        let host = host.unwrap_or("localhost".into());
        let is_bare_ipv6 = host.parse::<std::net::Ipv6Addr>().is_ok();
        let host = if is_bare_ipv6 { format!("[{host}]") } else { host };
        addresses.push(port.map_or(host.clone(), |port| format!("{host}:{port}")));
    }
    let first = Address::parse(&addresses[0]);
    let tls = match first.tls {
        Some(tls) => tls,
        None => uses_tls(settings)?,
    };
    let mut part = |given: Option<&str>, name: &str, default: &str| {
        let value = match given {
            Some(given) => given.into(),
            None => settings.get(&format!("spring.rabbitmq.{name}"))?.unwrap_or(default.into()),
        };
        // In the worker's URL an empty login would mean `guest`.
        ensure!(
            !value.is_empty() || name == "virtual-host",
            Unknown(format!("the broker's {name} is empty"))
        );
        Ok(encoded(&value))
    };
    let (username, password) =
        (part(first.username, "username", "guest")?, part(first.password, "password", "guest")?);
    let virtual_host = part(first.virtual_host, "virtual-host", "/")?;

    let scheme = if tls { "amqps" } else { "amqp" };
    let mut urls = Vec::new();
    for Address { server, .. } in addresses.iter().map(|text| Address::parse(text)) {
        let url = format!("{scheme}://{username}:{password}@{server}/{virtual_host}");
        let is_valid = !server.contains(char::is_whitespace) && AmqpUrl::parse_all(&url).is_ok();
        ensure!(
            is_valid,
            Unknown("spring.rabbitmq has a host, port or virtual host that is not valid".into())
        );
        urls.push(url);
    }
    Ok(urls.join("\n"))
}

fn uses_tls(settings: &mut Settings) -> anyhow::Result<bool> {
    match settings.word("spring.rabbitmq.ssl.enabled")?.map(|word| word.to_lowercase()).as_deref() {
        Some("true" | "on" | "yes" | "1") => Ok(true),
        None | Some("false" | "off" | "no" | "0") => {
            Ok(settings.word("spring.rabbitmq.ssl.bundle")?.is_some())
        }
        Some(_) => bail!(Unknown("spring.rabbitmq.ssl.enabled is neither true nor false".into())),
    }
}

/// It stays a JDBC URL, which the worker reads, so its options keep their meaning.
pub fn postgres(settings: &mut Settings) -> anyhow::Result<String> {
    let primary = settings.word("spring.datasource.dynamic.primary")?.unwrap_or("master".into());
    // A pool's own keys replace the general ones.
    let pools = [&format!("dynamic.datasource.{primary}."), "druid.master.", "druid.", "hikari.", ""];
    let mut first_of = |names: &[&str]| {
        let keys = pools
            .iter()
            .flat_map(|pool| names.iter().map(move |name| format!("spring.datasource.{pool}{name}")));
        keys.map(|key| settings.get(&key)).find_map(Result::transpose).transpose()
    };
    let url = first_of(&["jdbc-url", "url"])?.unwrap_or_default().trim().replacen("jdbc:p6spy:", "jdbc:", 1);
    let mut url = match url.strip_prefix("jdbc:").and_then(|rest| rest.split_once(':')) {
        Some(("postgresql", rest)) if rest.starts_with("//") => url,
        Some(("postgresql", database)) => {
            format!("jdbc:postgresql://localhost/{}", database.trim_start_matches('/'))
        }
        Some((driver, _)) => {
            let kind = if driver == "mysql" { "MySQL" } else { "another database" };
            bail!(Unknown(format!("the application uses {kind}, but the table has to be in PostgreSQL")))
        }
        None => bail!(Unknown("spring.datasource has no JDBC URL".into())),
    };
    let has = |url: &str, option: &str| url.split(['?', '&']).skip(1).any(|given| given.starts_with(option));
    let decrypts = first_of(&["connection-properties"])?
        .is_some_and(|text| text.contains("config.decrypt=true"))
        || first_of(&["connect-properties.config.decrypt"])?.is_some_and(|flag| flag == "true");
    ensure!(!decrypts, Unknown("the password is encrypted for Druid".into()));
    for (option, names) in [
        ("user=", &["username"][..]),
        ("password=", &["password"]),
        ("currentSchema=", &["data-source-properties.currentSchema"]),
        ("sslmode=", &["data-source-properties.sslmode"]),
    ] {
        // The driver prefers what the URL says.
        if !has(&url, option)
            && let Some(value) = first_of(names)?.filter(|value| !value.is_empty())
        {
            url.extend([if url.contains('?') { "&" } else { "?" }, option, &encoded(&value)]);
        }
    }
    if !has(&url, "currentSchema=")
        && let Some(schema) = settings.word("spring.datasource.hikari.schema")?
    {
        url.extend([if url.contains('?') { "&" } else { "?" }, "currentSchema=", &encoded(&schema)]);
    }
    let needs_tls =
        PostgresUrl::parse(&url, 0).is_ok_and(|url| url.config.get_ssl_mode() == SslMode::Require);
    if needs_tls && !has(&url, "sslmode=verify") && !has(&url, "ssl=true") {
        settings.notes.insert(TLS_NOTE.into());
    }
    Ok(url)
}
