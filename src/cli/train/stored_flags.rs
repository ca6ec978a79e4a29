//! `flags.json`, by which `--resume --out DIR` continues a run with no other flag.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};
use serde::{Deserialize, Serialize};

use super::files::{ADAPTER, FLAGS_FILE, MODEL};
use super::layout::Layout;
use super::options::Options;
use super::presets::preset_named;
use crate::checkpoint::fault::read_error_behind;
use crate::cli::config_file::clap_problem;
use crate::cli::console::note;
use crate::durable::replace_file;
use crate::text_file::{bad_file, is_listed, read_json};
use crate::units::counted;
use crate::{Error, Result};

const WHAT: &str = "the stored flags";
const LIMIT_BYTES: u64 = 64 << 20;
/// These hold for one start of a run. A config file's flags are stored in its place.
const ONE_OFF: [&str; 6] = ["config", "out", "overwrite", "resume", "stop-after", "profile"];
/// These hold for one job's machines, or guard its secret.
const RENDEZVOUS: [&str; 7] =
    ["nnodes", "node-rank", "master-addr", "master-port", "port", "token-file", "no-token"];
/// A new value for one of these would contradict the stored values of the others.
const MESH: [&str; 7] = ["nproc", "pp", "stages", "dp", "fsdp", "tp", "shares"];
/// A whole command names these as far as the run did.
const INPUTS: [&str; 2] = ["model", "data"];
/// These, like the inputs, may have moved.
const OTHER_FILES: [&str; 3] = ["eval-data", "adapter", "chat-template"];
/// The flags under these headings say where a run goes on, and not what it learns.
const MACHINE_HEADINGS: [&str; 3] = ["Layout", "Hardware", "Cluster"];

/// A run's flags, each as one word: `--name` or `--name=value`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RunFlags {
    flags: Vec<Word>,
    /// Whether some came from the run's folder.
    #[serde(skip)]
    pub are_restored: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Word {
    Text(String),
    /// A path need not be Unicode.
    Raw(OsString),
}

impl Word {
    fn as_os_str(&self) -> &OsStr {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Raw(raw) => raw,
        }
    }
}

/// The name of the flag `--name` or `--name=value`.
pub(crate) fn flag_name(word: &OsStr) -> String {
    let word = word.to_string_lossy();
    word.trim_start_matches('-').split('=').next().unwrap_or_default().into()
}

/// Whether `arg` was given, and did not take its default.
pub(crate) fn is_given(arg: &Arg, matches: &ArgMatches) -> bool {
    matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
}

fn train_command() -> Command {
    Options::augment_args(Command::new("train").no_binary_name(true))
}

/// Whether `arg` says more of a run than where its files are, and where and how far it goes now.
fn is_setting(arg: &Arg) -> bool {
    let name = arg.get_long().unwrap_or_default();
    let is_file = INPUTS.contains(&name) || OTHER_FILES.contains(&name);
    let is_of_machine = name == "micro-batch-size"
        || arg.get_help_heading().is_some_and(|heading| MACHINE_HEADINGS.contains(&heading));
    !is_file && !is_of_machine && !ONE_OFF.contains(&name)
}

/// Whether a launcher has started ranks that the `stored` mesh does not fit. Rank 0 then says so.
fn launcher_overrules(options: &Options, stored: &[OsString]) -> bool {
    let Ok(Some(job)) = options.cluster.to_cluster().job() else { return false };
    let matches = train_command().try_get_matches_from(stored);
    let Ok(stored) = matches.and_then(|matches| Options::from_arg_matches(&matches)) else {
        return false;
    };
    let fits = (job.is_elastic
        || Layout::choose(&stored, job.size, "the launcher started").is_ok())
        && stored.nproc.is_none_or(|ranks| ranks == job.local_size)
        && [1, job.local_size].contains(&stored.device.len());
    if !fits && job.rank == 0 {
        let ranks = counted(job.size, "rank");
        note(format!(
            "note: the stored mesh does not fit the launcher's {ranks}, so it is dropped"
        ));
    }
    !fits
}

impl RunFlags {
    /// The flags in `matches` that last, with paths that hold from any working folder.
    pub fn of(matches: &ArgMatches, are_restored: bool) -> Self {
        let mut words = Vec::new();
        for arg in train_command().get_arguments().filter(|arg| is_given(arg, matches)) {
            let name = arg.get_long().unwrap_or_default();
            if !ONE_OFF.contains(&name) && !RENDEZVOUS.contains(&name) {
                words.extend(words_of(arg, matches));
            }
        }
        let to_word = |word: OsString| word.into_string().map_or_else(Word::Raw, Word::Text);
        Self { flags: words.into_iter().map(to_word).collect(), are_restored }
    }

    /// The stored flags that go before those in `matches`. There are none unless they ask to resume
    /// the run in `--out`, and leave out its model or data or give no setting.
    pub fn to_restore(options: &Options, matches: &ArgMatches) -> Result<Vec<OsString>> {
        let path = options.out.as_ref().map(|out| out.join(FLAGS_FILE));
        let Some(path) = path.filter(|path| options.resume && is_listed(path)) else {
            return Ok(Vec::new());
        };
        let command = train_command();
        let given = Vec::from_iter(command.get_arguments().filter(|arg| is_given(arg, matches)));
        let has = |name: &str| given.iter().any(|arg| arg.get_long() == Some(name));
        let stored = Self::read(&path);
        let is_stored = |name: &str| stored.iter().flatten().any(|word| flag_name(word) == name);
        let lacks_an_input = INPUTS.into_iter().any(|name| is_stored(name) && !has(name));
        let names_inputs = INPUTS.into_iter().any(has) && !lacks_an_input;
        // A whole command is also the way past stored flags that cannot be read.
        if names_inputs && (given.iter().any(|arg| is_setting(arg)) || stored.is_err()) {
            return Ok(Vec::new());
        }

        let stored = stored?;
        let has_new_mesh = MESH.into_iter().any(has) || launcher_overrules(options, &stored);
        let conflicts = |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).contains(&b);
        let is_replaced = |word: &OsString| {
            let name = flag_name(word);
            let is_of_mesh = MESH.contains(&&*name)
                || ["sequence-parallel", "extra-in-flight"].contains(&&*name)
                || ["device", "memory"].contains(&&*name)
                    && word.as_encoded_bytes().contains(&b',');
            let old = command.get_arguments().find(|arg| arg.get_long() == Some(&name));
            let clashes = |old| given.iter().any(|new| conflicts(old, new) || conflicts(new, old));
            has(&name) || has_new_mesh && is_of_mesh || old.is_some_and(clashes)
        };
        Ok(stored.into_iter().filter(|word| !is_replaced(word)).collect())
    }

    /// Whether the flags that are stored in `folder` name a model or data.
    pub fn name_inputs_in(folder: &Path) -> bool {
        let stored = Self::read(&folder.join(FLAGS_FILE)).unwrap_or_default();
        stored.iter().any(|word| INPUTS.contains(&&*flag_name(word)))
    }

    fn read(path: &Path) -> Result<Vec<OsString>> {
        const FIX: &str = "give the run's whole command again, with --resume";
        let stored: Self = read_json(path, WHAT, LIMIT_BYTES).map_err(|error| {
            if let Some(cause) = read_error_behind(&error) {
                return Error::io("read", path, cause);
            }
            let problem = error.to_string();
            Error::Input(format!("{}; {FIX}", problem.split(';').next().unwrap_or_default()))
        })?;
        let words = Vec::from_iter(stored.flags.iter().map(|word| word.as_os_str().to_owned()));
        match train_command().try_get_matches_from(&words) {
            Ok(_) => Ok(words),
            Err(error) => Err(bad_file(WHAT, path, format!("{}; {FIX}", clap_problem(&error)))),
        }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        replace_file(
            &folder.join(FLAGS_FILE),
            format!("{:#}\n", serde_json::json!(self)).as_bytes(),
        )
    }
}

impl std::fmt::Display for RunFlags {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words = self.flags.iter().map(|word| word.as_os_str().to_string_lossy());
        f.write_str(&Vec::from_iter(words).join(" "))
    }
}

fn words_of(arg: &Arg, matches: &ArgMatches) -> Vec<OsString> {
    let flag = format!("--{}", arg.get_long().unwrap_or_default());
    if !arg.get_action().takes_values() {
        return vec![flag.into()];
    }
    let is_preset =
        || matches.get_one::<String>("model").and_then(|name| preset_named(name)).is_some();
    let may_be_path = arg.get_id() == "model" && !is_preset()
        || arg.get_value_parser().type_id() == value_parser!(PathBuf).type_id();
    let out = matches.get_one::<PathBuf>("out");
    let raw = matches.get_raw(arg.get_id().as_str()).into_iter().flatten();
    let mut values: Vec<OsString> =
        raw.map(|value| if may_be_path { absolute(value, out) } else { value.into() }).collect();
    if let Some(delimiter) = arg.get_value_delimiter() {
        values = vec![values.join(OsStr::new(&delimiter.to_string()))];
    }
    values.iter().map(|value| [flag.as_ref(), &**value].join(OsStr::new("="))).collect()
}

/// Leaves a Hub id or a built-in template as it is. The model or adapter in `out` may have been set aside.
fn absolute(value: &OsStr, out: Option<&PathBuf>) -> OsString {
    let path = Path::new(value);
    let folder = value.to_str().and_then(|text| Some(Path::new(text.rsplit_once(':')?.0)));
    // A folder of data may be followed by a colon and a split.
    let is_local = is_listed(path)
        || folder.is_some_and(Path::is_dir)
        || out.is_some_and(|out| {
            [MODEL, ADAPTER].iter().any(|name| path.starts_with(out.join(name)))
        });
    let absolute = std::path::absolute(path).ok().filter(|_| is_local);
    absolute.map_or_else(|| value.into(), Into::into)
}
