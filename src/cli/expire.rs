//! `expire`.

use anyhow::bail;
use serde_json::json;

use super::audit::Consent;
use super::exit::{Exit, Usage};
use super::output::{self, Output};
use super::progress;
use crate::config::Config;
use crate::ops::expire::{Due, Expiry};

pub fn run(config: &Config, out: &mut Output, consent: Consent) -> anyhow::Result<Exit> {
    if config.retention.material.or(config.retention.dead_letters).is_none() {
        bail!(Usage(
            "nothing expires until retention.material_days or retention.dead_letter_days is set".into()
        ));
    }
    let expiry = Expiry::plan(config, consent.yes && !consent.dry_run)?;
    let Due { verifications, dead_letters, age_unknown } = expiry.due;
    if age_unknown > 0 {
        log::warn!(
            count = age_unknown;
            "verifications with no known age are kept; set table.created_at_column to a time column that has values"
        );
    }
    if consent.dry_run {
        out.pages(
            expiry
                .pages()
                .map(|ids| ids.map(|ids| Vec::from_iter(ids.iter().map(|id| json!({ "certify_id": id }))))),
        )?;
        return out.record(&expiry.due).map(|()| Exit::Success);
    }
    let question = format!(
        "Due verifications: {verifications}; due dead letters: {dead_letters}. Delete them permanently?"
    );
    output::confirm(&question, consent.yes || verifications + dead_letters == 0)?;
    let expired = expiry.carry_out(&consent.reasons.caller(), &progress::bar())?;
    out.record(&expired).map(|()| Exit::problems_if(!expired.is_complete()))
}
