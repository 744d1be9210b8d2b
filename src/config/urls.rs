//! The URLs of RabbitMQ and PostgreSQL. They hold passwords, so no error here quotes one.

use std::borrow::Cow;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;
use postgres::config::{Host, SslMode};
use url::Url;

use crate::support::net;

const ENCODE: &str = "percent-encode any / ? # @ or % in the password";

pub struct AmqpUrl {
    pub tls: bool,
    pub host: String,
    pub port: u16,
    pub username: String,
    pub password: String,
    pub virtual_host: String,
}

impl AmqpUrl {
    /// One URL a line.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        text.lines().map(str::trim).filter(|line| !line.is_empty()).map(Self::parse).collect()
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mend =
            || format!("write amqp://USER:PASSWORD@HOST:PORT/VHOST or amqps://…, with no ?options; {ENCODE}");
        let url = Url::parse(text).map_err(|_| mend())?;
        let tls = url.scheme() == "amqps";
        // A raw `/` in a password moves the rest of it into the path, and its start into the port.
        let stray = url.query().is_some() || url.fragment().is_some() || url.path().contains('@');
        if stray || !(tls || url.scheme() == "amqp") {
            return Err(mend());
        }
        let or = |text: &str, default: &str| {
            if text.is_empty() { default.into() } else { decoded(text).into_owned() }
        };
        let virtual_host = or(url.path().strip_prefix('/').unwrap_or_default(), "/");
        if virtual_host.len() > 255 {
            return Err("use a virtual host of at most 255 bytes".into());
        }
        Ok(Self {
            tls,
            host: url.host_str().ok_or_else(mend)?.into(),
            port: url.port().unwrap_or(if tls { 5671 } else { 5672 }),
            username: or(url.username(), "guest"),
            password: or(url.password().unwrap_or_default(), "guest"),
            virtual_host,
        })
    }
}

pub struct PostgresUrl {
    pub config: postgres::Config,
    /// False for `sslmode=verify-ca`, which checks who signed a certificate but not whom it names.
    pub verify_name: bool,
    pub root_certificate: Option<PathBuf>,
}

impl PostgresUrl {
    /// Takes over the TLS options that cloud consoles print and the `postgres` crate refuses.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mend = || format!("write postgres://USER:PASSWORD@HOST:PORT/DATABASE; {ENCODE}");
        let text = text.strip_prefix("jdbc:").unwrap_or(text);
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        if !(base.starts_with("postgres://") || base.starts_with("postgresql://"))
            || base.matches('@').count() > 1
        {
            return Err(mend());
        }
        let (mut mode, mut root_certificate, mut others) = (None, None, Vec::new());
        for option in query.split('&').filter(|option| !option.is_empty()) {
            match option.split_once('=').ok_or_else(mend)? {
                ("sslmode", value) => mode = Some(value),
                ("sslrootcert", "system") => {}
                ("sslrootcert", path) => root_certificate = Some(PathBuf::from(&*decoded(path))),
                ("sslcert" | "sslkey", _) => {
                    return Err("client certificates are not supported; use a password".into());
                }
                _ => others.push(option),
            }
        }
        let mut config: postgres::Config = base.parse().map_err(|_| mend())?;
        if !others.is_empty() {
            let unknown = "an option after the ? is unknown or has a bad value; keep sslmode and sslrootcert";
            config = format!("{base}?{}", others.join("&"))
                .parse()
                .map_err(|_| format!("{unknown}, and {ENCODE}"))?;
        }
        if config.get_hosts().is_empty() {
            return Err(mend());
        }
        let local =
            config.get_hosts().iter().all(|host| !matches!(host, Host::Tcp(name) if !net::is_loopback(name)));
        config.ssl_mode(match mode {
            None if local => SslMode::Disable,
            Some("disable") => SslMode::Disable,
            Some("allow" | "prefer") => SslMode::Prefer,
            None | Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => return Err("set sslmode to verify-full, verify-ca, require, prefer or disable".into()),
        });
        Ok(Self { config, verify_name: mode != Some("verify-ca"), root_certificate })
    }
}

fn decoded(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amqp_urls_are_decoded_and_have_defaults() {
        let urls =
            AmqpUrl::parse_all("amqps://app:p%40%2F@mq.example/prod\r\n\r\namqp://[::1]:1/%2f").unwrap();
        let parts: Vec<_> =
            urls.iter().map(|u| (u.tls, &*u.host, u.port, &*u.password, &*u.virtual_host)).collect();
        assert_eq!(parts, [(true, "mq.example", 5671, "p@/", "prod"), (false, "[::1]", 1, "guest", "/")]);
    }

    #[test]
    fn a_badly_written_password_is_refused_and_not_quoted() {
        for password in ["12/hunter2", "hunter2/x", "a?hunter2", "1#hunter2"] {
            let error = AmqpUrl::parse(&format!("amqp://app:{password}@host/")).err().unwrap();
            assert!(error.contains("percent-encode") && !error.contains("hunter2"));
        }
        for password in ["a@hunter2", "a?hunter2", "a?hunter2=b"] {
            let error = PostgresUrl::parse(&format!("postgres://app:{password}@host/db")).err().unwrap();
            assert!(error.contains("percent-encode") && !error.contains("hunter2"));
        }
    }

    #[test]
    fn postgres_needs_tls_off_loopback_unless_told_otherwise() {
        let mode = |url| PostgresUrl::parse(url).unwrap().config.get_ssl_mode();
        assert_eq!(mode("postgres://app@db.example/app"), SslMode::Require);
        assert_eq!(mode("postgres://app@db.example/app?sslmode=disable"), SslMode::Disable);
        assert_eq!(mode("jdbc:postgresql://127.0.0.1/app?user=app"), SslMode::Disable);
        assert_eq!(mode("postgres://app@%2Fvar%2Frun%2Fpostgresql/app"), SslMode::Disable);
    }
}
