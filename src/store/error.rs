//! Why a request to a store failed, and whose problem that is.

use std::io;

use super::answer::Answer;
use crate::message::keyring;
use crate::support::net::NotPermitted;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    pub class: Class,
    /// The store's own word for it, such as `AccessDenied`. Empty if it gave none.
    pub code: String,
    /// Its message blames KMS.
    pub is_about_kms: bool,
    text: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// The network or the store failed, and may work again soon.
    Transient,
    /// The request made no progress.
    TimedOut,
    /// A 503 that gives no reason: the store has too many requests, or is down.
    Busy,
    /// The store says that it has too many requests.
    SlowDown,
    /// Credentials, rights or settings are wrong, and stay so until an operator acts.
    Operator,
    /// The store objects to this one key or body.
    Object,
    /// The store says that it has no such object. A missing bucket or a proxy answers 404 too, but not this.
    Absent,
    /// The object exists, and must be restored before it can be read.
    Archived,
    /// The object exists, and a retention policy forbids changing it.
    Retained,
    /// The object is encrypted, and fails its own check.
    Damaged,
    /// The worker gave the request up, which says nothing about the store.
    Withdrawn,
}

impl Class {
    pub fn is_refusal(self) -> bool {
        matches!(self, Self::Busy | Self::SlowDown)
    }

    /// Whether it says nothing against the store as a whole.
    pub fn is_about_the_object(self) -> bool {
        matches!(self, Self::Object | Self::Absent | Self::Archived | Self::Retained | Self::Damaged)
    }

    /// Whether the store may yet commit an upload that ended so.
    pub fn leaves_doubt(self) -> bool {
        matches!(self, Self::Transient | Self::TimedOut | Self::Withdrawn)
    }

    pub fn is_transient(self) -> bool {
        self.is_refusal() || matches!(self, Self::Transient | Self::TimedOut)
    }
}

const NOT_OSS: &str = "<not OSS>";

impl Error {
    pub fn new(class: Class, text: impl Into<String>) -> Self {
        Self { class, code: String::new(), is_about_kms: false, text: text.into() }
    }

    /// Error bodies echo the key id and the signed text, so only the code is taken from one.
    pub(super) fn from_answer(answer: &Answer) -> Self {
        let (status, [code, id]) =
            (answer.status(), ["Code", "RequestId"].map(|name| answer.error_field(name)));
        let code = token(code.as_deref());
        let mut text = match (status, code) {
            (200..300, "") => format!("HTTP {status} with a page, or another answer that is not a store's"),
            _ => format!("HTTP {status} {code}").trim_end().to_owned(),
        };
        match token(answer.request_id().or(id.as_deref())) {
            "" => {}
            id => text += &format!(" (request {id})"),
        }
        Self { class: classify(status, code), code: code.into(), is_about_kms: answer.blames_kms(), text }
    }

    /// The refusal of a server that is configured as OSS, and is some other S3 server.
    pub(super) fn not_oss(answer: &Answer) -> Self {
        let error = Self::from_answer(answer);
        if error.class == Class::Operator { Self { code: NOT_OSS.into(), ..error } } else { error }
    }

    pub(super) fn while_doing(self, what: &str) -> Self {
        Self { text: format!("{what}: {}", self.text), ..self }
    }

    /// What an operator can do about it.
    pub fn hint(&self) -> &'static str {
        match &*self.code {
            "NoSuchBucket" => "check bucket and region",
            "InvalidAccessKeyId" | "SignatureDoesNotMatch" => {
                "check access_key, secret_key, bucket and region"
            }
            NOT_OSS => "this server is not OSS, so set kind = \"s3\" and virtual_host = true",
            "RequestTimeTooSkewed" | "Request has expired" => "set this machine's clock",
            "PublicEndpointForbidden" => "set internal = true, or a custom_domain",
            "PathStyleDomainForbidden" | "SecondLevelDomainForbidden" => "set kind to cos or oss",
            "NotImplemented" => "if the server cannot encrypt, set encrypt = false",
            code if code.contains("Token") => "renew the session token",
            _ if self.is_about_kms => "let this key use the bucket's KMS key, or the one in kms_key",
            "InvalidObjectState" => {
                "the bucket archives new objects at once; give it the standard storage class"
            }
            _ if self.class.is_transient() => "check the endpoint, the network and tls.ca_file",
            _ => "check the endpoint, and this key's rights to the objects under upload.key_prefix",
        }
    }
}

impl From<ureq::Error> for Error {
    fn from(error: ureq::Error) -> Self {
        let error = error.into_io();
        let class = match error.get_ref() {
            Some(cause) if cause.is::<NotPermitted>() => Class::Withdrawn,
            _ if error.kind() == io::ErrorKind::TimedOut => Class::TimedOut,
            _ => Class::Transient,
        };
        Self::new(class, error.to_string())
    }
}

impl From<keyring::Error> for Error {
    fn from(error: keyring::Error) -> Self {
        Self::new(
            if error == keyring::Error::Damaged { Class::Damaged } else { Class::Object },
            error.to_string(),
        )
    }
}

impl From<ureq::http::Error> for Error {
    fn from(error: ureq::http::Error) -> Self {
        Self::new(Class::Operator, format!("cannot build the request: {error}"))
    }
}

/// Lets through only what looks like a code or an id.
fn token(text: Option<&str>) -> &str {
    let plausible = |text: &&str| {
        text.len() <= 80 && text.chars().all(|c| c.is_ascii_alphanumeric() || " -_.=+/".contains(c))
    };
    text.filter(plausible).unwrap_or_default()
}

fn classify(status: u16, code: &str) -> Class {
    match (status, code) {
        (413 | 414, _) | (_, "KeyTooLong" | "KeyTooLongError" | "InvalidURI" | "EntityTooLarge") => {
            Class::Object
        }
        (_, "InvalidObjectName" | "XMinioInvalidObjectName") => Class::Object,
        (_, "NoSuchKey" | "NoSuchVersion") => Class::Absent,
        (_, "InvalidObjectState") => Class::Archived,
        (_, "FileImmutable") => Class::Retained,
        (400, "RequestTimeout" | "UserNetworkTooSlow" | "IncompleteBody" | "BadDigest" | "InvalidDigest") => {
            Class::Transient
        }
        (429, _) | (200 | 503, "SlowDown") => Class::SlowDown,
        // OSS has a code for each of its limits.
        (503, _) if code.ends_with("LimitExceeded") => Class::SlowDown,
        (503, _) | (200, "ServiceUnavailable") => Class::Busy,
        (408 | 500 | 502.., _) | (200, "InternalError") => Class::Transient,
        _ => Class::Operator,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_fall_into_their_classes() {
        for (class, answers) in [
            (Class::Transient, &[(500, ""), (502, ""), (400, "BadDigest"), (400, "UserNetworkTooSlow")][..]),
            (Class::SlowDown, &[(503, "SlowDown"), (429, ""), (503, "TotalQpsLimitExceeded")]),
            (Class::Busy, &[(503, ""), (503, "ServiceUnavailable")]),
            (
                Class::Operator,
                &[(501, ""), (403, "AccessDenied"), (404, "NoSuchBucket"), (451, ""), (302, "")],
            ),
            (
                Class::Object,
                &[(400, "KeyTooLong"), (400, "InvalidObjectName"), (400, "InvalidURI"), (413, ""), (414, "")],
            ),
        ] {
            for (status, code) in answers {
                assert_eq!(classify(*status, code), class, "{status} {code}");
            }
        }
    }

    #[test]
    fn an_error_reports_status_code_and_request_id_only() {
        let body = "<Error><Code>SignatureDoesNotMatch</Code><Message>AKID123</Message><RequestId>r1</RequestId></Error>";
        assert_eq!(
            Error::from_answer(&Answer::of(403, &[], body)).to_string(),
            "HTTP 403 SignatureDoesNotMatch (request r1)"
        );
    }
}
