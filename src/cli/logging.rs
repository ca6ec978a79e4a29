//! Shows `tracing` events and `log` records on standard error, as `-v` and `RUST_LOG` select.

use std::env;
use std::fmt::{self, Write};

use gradmesh_comms::notice;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_log::NormalizeEvent;
use tracing_subscriber::filter::{LevelFilter, ParseError, Targets, filter_fn};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::cli::console;
use crate::launch::rank_among_several;
use crate::{Error, Result};

/// How the targets of both of our crates start.
const OUR_CRATES: &str = "gradmesh";
/// How the targets of the dependencies that `-v` shows start.
const VERBOSE_DEPENDENCIES: [&str; 2] = ["wgpu", "quinn"];

/// Sets the process's subscriber. `verbosity` is the count of `-v` flags.
pub(super) fn init(verbosity: u8) -> Result<()> {
    let variable = env::var_os("RUST_LOG").unwrap_or_default();
    let variable = variable.to_string_lossy();
    let overrides = parse_directives(&variable);
    tracing_subscriber::registry()
        .with(ConsoleLayer)
        .with(filter_fn(|metadata| !may_hold_a_secret(metadata)))
        .with(selection(verbosity, overrides.as_ref().cloned().unwrap_or_default()))
        .try_init()
        .map_err(|cause| Error::invalid("logging", cause.to_string()))?;
    // Not an error, since the variable may be meant for another program.
    if let Err(cause) = overrides {
        tracing::warn!(
            "RUST_LOG={variable:?} is ignored: {cause}. Give a level or a list such as \
             `gradmesh=debug,wgpu=warn`"
        );
    }
    Ok(())
}

fn parse_directives(list: &str) -> std::result::Result<Targets, ParseError> {
    // `Targets` would read an empty directive as the level `error`.
    let directives = Vec::from_iter(list.split(',').map(str::trim).filter(|text| !text.is_empty()));
    if directives.is_empty() { Ok(Targets::new()) } else { directives.join(",").parse() }
}

/// The levels of `overrides`, and those of `verbosity` for the targets that they do not name. A bare
/// level only adds events, so one that was meant for another program cannot hide a failed save.
fn selection(verbosity: u8, overrides: Targets) -> Targets {
    let level = match verbosity {
        0 => LevelFilter::WARN,
        1 => LevelFilter::INFO,
        _ => LevelFilter::DEBUG,
    };
    let mut defaults = vec![(OUR_CRATES, level), (notice::TARGET, LevelFilter::INFO)];
    if verbosity > 0 {
        defaults.extend(VERBOSE_DEPENDENCIES.map(|target| (target, level)));
    }
    defaults.retain(|(target, _)| !overrides.iter().any(|(prefix, _)| target.starts_with(prefix)));
    defaults.retain(|&(_, level)| overrides.default_level().is_none_or(|bare| level > bare));
    overrides.with_targets(defaults)
}

/// At this level the HTTP client dumps its requests, with the Hub's token.
fn may_hold_a_secret(metadata: &Metadata) -> bool {
    *metadata.level() == Level::TRACE && metadata.target().starts_with("ureq")
}

/// Prints each event as one line.
struct ConsoleLayer;

impl<S: Subscriber> Layer<S> for ConsoleLayer {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let of_log_record = event.normalized_metadata();
        let metadata = of_log_record.as_ref().unwrap_or(event.metadata());
        let mut text = EventText::default();
        event.record(&mut text);
        let prefix = prefix(*metadata.level(), metadata.target());
        console::note(format!("{prefix}{}{}", text.message, text.fields));
    }
}

/// Messages for the user have the same form at any verbosity. The others say when and where.
fn prefix(level: Level, target: &str) -> String {
    match level {
        _ if target == notice::TARGET => String::new(),
        Level::ERROR if target.starts_with(OUR_CRATES) => "error: ".into(),
        Level::WARN if target.starts_with(OUR_CRATES) => "warning: ".into(),
        _ => {
            let mut time = String::new();
            SystemTime.format_time(&mut Writer::new(&mut time)).ok();
            let rank = rank_among_several().map(|rank| format!(" rank {rank}")).unwrap_or_default();
            format!("{time} {level:>5}{rank} {target}: ")
        }
    }
}

#[derive(Default)]
struct EventText {
    message: String,
    /// Each other field, as ` name=value`.
    fields: String,
}

impl Visit for EventText {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            // A `log` record's target, file and line.
            name if name.starts_with("log.") => {}
            name => _ = write!(self.fields, " {name}={value:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The most detailed level shown of notices, comms, wgpu and another crate.
    fn levels_shown(verbosity: u8, rust_log: &str) -> [&'static str; 4] {
        let selection = selection(verbosity, parse_directives(rust_log).unwrap());
        [notice::TARGET, "gradmesh_comms::ring", "wgpu_hal::vulkan", "naga"].map(|target| {
            let levels = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
            let shown = levels.into_iter().find(|level| selection.would_enable(target, level));
            shown.map_or("off", |level| level.as_str())
        })
    }

    #[test]
    fn each_v_adds_a_level() {
        assert_eq!(levels_shown(0, ""), ["INFO", "WARN", "off", "off"]);
        assert_eq!(levels_shown(1, ""), ["INFO", "INFO", "INFO", "off"]);
        assert_eq!(levels_shown(2, ""), ["INFO", "DEBUG", "DEBUG", "off"]);
    }

    #[test]
    fn rust_log_overrides_only_the_targets_that_it_covers() {
        assert_eq!(levels_shown(0, "wgpu=debug, naga=info,"), ["INFO", "WARN", "DEBUG", "INFO"]);
        assert_eq!(levels_shown(2, "gradmesh=error"), ["ERROR", "ERROR", "DEBUG", "off"]);
        assert_eq!(levels_shown(0, "error"), ["INFO", "WARN", "ERROR", "ERROR"]);
        assert_eq!(levels_shown(1, "debug"), ["DEBUG"; 4]);
    }
}
