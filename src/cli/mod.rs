//! The command line: it parses arguments and prints results. What a command does is in `ops`.

mod audit;
mod backlog;
mod dlq;
mod erase;
mod exit;
mod expire;
mod help;
mod init;
mod material;
mod moment;
mod outbox;
mod output;
mod progress;
mod publish;
mod retire;
mod verify;

use std::path::PathBuf;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use serde_json::json;

pub use self::exit::{Exit, Usage};
use self::help::example;
use self::output::Output;
use crate::config::Config;
use crate::db::table::Table;
use crate::ledger::{self, schema};
use crate::ops::{check, show, status};
use crate::worker;

/// Stores identity-verification material from RabbitMQ in COS and OSS, and its URL in PostgreSQL
#[derive(Parser)]
#[command(
    version,
    after_help = "Example: identity-uploader --config /etc/identity-uploader/config.toml check

Exit status: 0 success, 1 a failure or a finding, 2 bad usage or configuration."
)]
pub struct Arguments {
    /// The configuration file
    #[arg(long, global = true, value_name = "FILE", default_value = "config.toml")]
    config: PathBuf,
    /// Print results as JSON, one object a line
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a first configuration, which can start from a Spring application's
    #[command(after_help = example!("init --from application.yml"))]
    Init(init::Arguments),
    /// Run the worker, with its background jobs
    #[command(after_help = example!("--config config.toml run"))]
    Run,
    /// Try the whole configuration, and say how to fix what fails
    #[command(after_help = example!("check"))]
    Check,
    /// Say whether the worker is keeping up, and what is stuck
    #[command(after_help = example!("status --json"))]
    Status,
    /// Say where a verification's material is, and what happened to it
    #[command(after_help = example!("show 2109b5e671aa3ff2eb4851816c65828f"))]
    Show { certify_id: String },
    /// Write a verification's material to standard output
    #[command(after_help = example!("fetch 2109b5e671aa3ff2eb4851816c65828f > material.json"))]
    Fetch(material::Fetch),
    /// Print a signed link to a verification's material
    #[command(after_help = example!("link 2109b5e671aa3ff2eb4851816c65828f --expires 10m"))]
    Link(material::Link),
    /// Write all of a person's material into a folder
    #[command(after_help = example!("export --username user42 --out user42"))]
    Export(material::Export),
    /// List who read or deleted material
    #[command(after_help = example!("audit --username user42 --since 30d"))]
    Audit(audit::Arguments),
    /// List, show, replay or discard dead letters
    #[command(subcommand, after_help = example!("dlq list --reason row_missing"))]
    Dlq(dlq::Command),
    /// Compare the application's rows, the ledger and every store
    #[command(after_help = example!("verify --quick --since 7d"))]
    Verify(verify::Arguments),
    /// Delete a person's material everywhere, for good
    #[command(after_help = example!("erase --username user42"))]
    Erase(erase::Arguments),
    /// Delete what is older than the periods under [retention]
    #[command(after_help = example!("expire --dry-run"))]
    Expire(expire::Arguments),
    /// Declare that a store which is no longer configured holds no copies
    #[command(after_help = example!("retire old-cos"))]
    Retire(retire::Arguments),
    /// Send messages through the outbox
    #[command(after_help = example!("publish messages.jsonl --rate 200"))]
    Publish(publish::Arguments),
    /// Relay an outbox table that the application made
    #[command(subcommand, after_help = example!("outbox adopt mq_message --dry-run"))]
    Outbox(outbox::Command),
    /// Move a backlog out of the broker, and work it off later
    #[command(subcommand, after_help = example!("backlog park --limit 100000"))]
    Backlog(backlog::Command),
    /// Create or upgrade the worker's tables
    #[command(after_help = example!("migrate --print | psql app"))]
    Migrate {
        /// Print the SQL for an administrator, and run nothing
        #[arg(long)]
        print: bool,
    },
    /// Print a shell's completion script
    #[command(after_help = example!("completions bash > /etc/bash_completion.d/identity-uploader"))]
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
    #[command(after_help = example!("man /usr/local/share/man/man1"))]
    Man { folder: PathBuf },
}

impl Command {
    fn uses_the_broker(&self) -> bool {
        match self {
            Self::Run | Self::Check | Self::Status | Self::Erase(_) | Self::Publish(_) | Self::Outbox(_) => {
                true
            }
            Self::Dlq(command) => matches!(command, dlq::Command::Replay { .. }),
            Self::Backlog(command) => !matches!(command, backlog::Command::Process { .. }),
            _ => false,
        }
    }
}

pub fn run(arguments: Arguments) -> anyhow::Result<Exit> {
    let out = &mut Output::new(arguments.json);
    let load = if arguments.command.uses_the_broker() { Config::load } else { Config::load_without_broker };
    let config = || load(&arguments.config).inspect(|config| log::set_max_level(config.log_level));
    match arguments.command {
        Command::Init(init) => init::run(&arguments.config, out, init),
        Command::Run => worker::run(&config()?).map(|()| Exit::Success),
        Command::Check => {
            let report = check::run(&config()?);
            out.rows(&report.0).map(|()| Exit::problems_if(report.failures() > 0))
        }
        Command::Status => {
            let status = status::run(&config()?);
            out.record(&status).map(|()| Exit::problems_if(!status.is_well()))
        }
        Command::Show { certify_id } => {
            out.record(&show::show(&config()?, &certify_id)?).map(|()| Exit::Success)
        }
        Command::Fetch(arguments) => material::fetch(&config()?, out, arguments),
        Command::Link(arguments) => material::link(&config()?, out, arguments),
        Command::Export(arguments) => material::export(&config()?, out, arguments),
        Command::Audit(arguments) => audit::run(&config()?, out, arguments),
        Command::Dlq(command) => dlq::run(&config()?, out, command),
        Command::Verify(arguments) => verify::run(&config()?, out, arguments),
        Command::Erase(arguments) => erase::run(&config()?, out, arguments),
        Command::Expire(arguments) => expire::run(&config()?, out, arguments),
        Command::Retire(arguments) => retire::run(&config()?, out, &arguments),
        Command::Publish(arguments) => publish::run(&config()?, out, &arguments),
        Command::Outbox(command) => outbox::run(&config()?, out, &command),
        Command::Backlog(command) => backlog::run(&config()?, out, &command),
        Command::Migrate { print: true } => {
            // An administrator need not have the worker's secrets.
            let names = Config::load_table(&arguments.config)?;
            out.bytes(schema::script(&Table::new(&names)).as_bytes()).map(|()| Exit::Success)
        }
        Command::Migrate { print: false } => {
            let found = schema::migrate(&ledger::open(&config()?))?;
            out.record(&json!({ "version_before": found, "version": schema::VERSION }))
                .map(|()| Exit::Success)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), env!("CARGO_PKG_NAME"), &mut script);
            out.bytes(&script).map(|()| Exit::Success)
        }
        Command::Man { folder } => clap_mangen::generate_to(Arguments::command(), &folder)
            .with_context(|| format!("cannot write into {}", folder.display()))
            .map(|()| Exit::Success),
    }
}
