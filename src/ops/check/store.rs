//! One store's part of `check`.

use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;

use super::report::{Report, Verdict, fail, note, ok};
use crate::config::store::Kind;
use crate::store::listing::Scope;
use crate::store::privacy::{PUBLIC_HOST_FORBIDDEN, Privacy};
use crate::store::probe::Probe;
use crate::store::{self, Answer, Bucket, Class, encryption, settings};

/// Stores refuse a signature that is 15 minutes off.
const MAX_SKEW_SECONDS: i64 = 300;

pub fn check(bucket: &Bucket, report: &mut Report) {
    let mut add = |what: &str, verdict| report.add(format!("{} {what}", bucket.config.name), verdict);
    let refused =
        |error: store::Error, needed_by: &str| fail(&error, &format!("{}{needed_by}", error.hint()));
    let mut probe = Probe::new(bucket);
    let answer = match probe.write() {
        Ok(answer) => answer,
        Err(error) => return add("write", refused(error, " (its other checks need this one)")),
    };
    add("write", ok(&bucket.config.endpoint));
    let read = probe.read();
    let is_archived = read.as_ref().is_err_and(|error| error.class == Class::Archived);
    add(
        "read",
        match read {
            Ok(true) => ok("the same bytes came back"),
            Ok(false) => {
                fail("other bytes came back, or none", "check for a proxy or a cache in front of the store")
            }
            Err(error) => refused(error, " (run works without it; owed copies, fetch and verify do not)"),
        },
    );
    add(
        "privacy",
        match probe.privacy() {
            Ok(Privacy::Private) => ok("not served without credentials"),
            Ok(Privacy::VouchedFor) => note(
                "it answers 403 with no reason, and counts as private only because of cdn_asks_for_signature",
            ),
            Ok(Privacy::PublicUrlUnreachable(cause)) => {
                note(format!("the endpoint is private, but the public URL is untested: {cause}"))
            }
            Ok(Privacy::PublicHostForbidden) => fail(PUBLIC_HOST_FORBIDDEN, ""),
            Err(danger) => fail(danger, ""),
        },
    );
    add("encryption", encryption(bucket, &answer));
    add("clock", clock(&answer));
    add("head", optional(probe.head(), "an archived copy cannot be compared"));
    add(
        "list",
        optional(probe.list(Scope::Objects), "erase and verify cannot find objects that no row names"),
    );
    add("signed link", optional(probe.follow_link(), "links to this store may not work"));
    let has_versions = if answer.version().is_some() { Ok(true) } else { settings::has_versions(bucket) };
    if matches!(has_versions, Ok(true)) {
        add("list versions", optional(probe.list(Scope::Versions), "erase cannot delete old versions"));
    }
    let deleted = probe.delete();
    let has_retention = match &deleted {
        Err(error) if error.class == Class::Retained => Ok(true),
        _ => settings::has_retention(bucket),
    };
    add(
        "delete",
        match deleted {
            Ok(()) => ok("allowed"),
            Err(error) if matches!(has_retention, Ok(true)) => note(format!("{error}; see retention")),
            Err(error) if answer.version().is_some() => {
                note(format!("{error}; erase cannot delete old versions"))
            }
            Err(error) => refused(error, " (run works without it; erase does not)"),
        },
    );
    add(
        "versioning",
        setting(has_versions, "a delete only hides an object, so erase must list and delete its versions"),
    );
    add(
        "retention",
        setting(has_retention, "erase cannot delete an object until its retention ends, and exits 1"),
    );
    let meaning =
        "erase deletes archived objects too, but fetch and repairs cannot read one until it is restored";
    add("archiving", setting(if is_archived { Ok(true) } else { settings::archives(bucket) }, meaning));
}

/// A request that `run` does without. The error's own code says whether a right is missing.
fn optional(result: Result<bool, store::Error>, without_it: &str) -> Verdict {
    match result {
        Ok(true) => ok("works"),
        Ok(false) => note(format!("its answer lacks the probe object; {without_it}")),
        Err(error) => note(format!("{error}; {without_it}")),
    }
}

fn setting(is_on: Result<bool, store::Error>, meaning: &str) -> Verdict {
    match is_on {
        Ok(false) => ok("off"),
        Ok(true) => note(format!("on: {meaning}")),
        Err(error) => note(format!("unknown ({error}); if it is on, {meaning}")),
    }
}

fn encryption(bucket: &Bucket, answer: &Answer) -> Verdict {
    let config = &bucket.config;
    match encryption::reported(config, answer) {
        Some(method) if encryption::is_confirmed(config, answer) => ok(method),
        None if config.kind == Kind::S3 && !config.encrypt => note("the store reports none"),
        _ => fail(
            "the store does not confirm it",
            "turn on the bucket's default encryption, leave encrypt on, and check any kms_key",
        ),
    }
}

fn clock(answer: &Answer) -> Verdict {
    let theirs = answer.header("date").and_then(|date| OffsetDateTime::parse(date, &Rfc2822).ok());
    match theirs.map(|theirs| (OffsetDateTime::now_utc() - theirs).whole_seconds().abs()) {
        Some(skew @ ..=MAX_SKEW_SECONDS) => ok(format!("{skew} s apart")),
        Some(skew) => fail(format!("{skew} s apart, and stores refuse at 900"), "set this machine's clock"),
        None => note("the store sent no date"),
    }
}
