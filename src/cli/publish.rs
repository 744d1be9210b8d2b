//! `publish`.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use super::exit::{Exit, Usage};
use super::output::Output;
use super::progress::{self, Rate};
use crate::config::Config;
use crate::ops::publish;

#[derive(clap::Args)]
pub struct Arguments {
    /// One JSON message, a JSON array of them, or JSON Lines [default: standard input]
    file: Option<PathBuf>,
    #[command(flatten)]
    rate: Rate,
}

pub fn run(config: &Config, out: &mut Output, arguments: &Arguments) -> anyhow::Result<Exit> {
    let (input, length): (Box<dyn Read + Send>, _) =
        match arguments.file.as_ref().filter(|path| path.as_os_str() != "-") {
            None => (Box::new(io::stdin()), None),
            Some(path) => {
                let file = File::open(path)
                    .map_err(|error| Usage(format!("cannot open {}: {error}", path.display())))?;
                let length = file.metadata().ok().filter(|about| about.is_file()).map(|about| about.len());
                (Box::new(file), length)
            }
        };
    let bar = progress::byte_bar(length);
    let published = publish::run(config, bar.wrap_read(input), arguments.rate.pace())?;
    bar.finish_and_clear();
    out.partial(&published.tally, published.stopped_by)
        .map(|()| Exit::problems_if(published.tally.bad_lines > 0))
}
