//! Reads a `--config` file as the flags that it stands for.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, ArgAction, Args, Command};
use toml::{Table, Value};

use crate::Result;
use crate::cli::train::Options;
use crate::messages::{Checked, nearest};
use crate::text_file::{bad_file, read_text};

const WHAT: &str = "config file";
const LIMIT_BYTES: u64 = 1 << 20;
/// The switches for which `false` stands for their `--no-` form.
const MAY_BE_ON_BY_DEFAULT: [&str; 3] = ["shuffle", "merge", "keep-best"];

pub(super) fn flags(path: &Path) -> Result<Vec<OsString>> {
    let flags = parse(&read_text(path, WHAT, LIMIT_BYTES)?);
    Ok(flags.map_err(|problem| bad_file(WHAT, path, problem))?.iter().map(Into::into).collect())
}

fn parse(text: &str) -> Checked<Vec<String>> {
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let (number, line) = (before.matches('\n').count() + 1, before.rsplit('\n').next());
        let escapes = line.is_some_and(|line| line.contains('\\'));
        let fix = if escapes { "; put a path with backslashes in 'single quotes'" } else { "" };
        format!("line {number} is not TOML: {}{fix}", error.message().trim())
    })?;
    let command = Options::augment_args(Command::new("train").no_binary_name(true));
    let (mut flags, mut seen) = (Vec::new(), HashSet::new());
    for (key, value) in &table {
        let name = key.replace('_', "-");
        if value.is_table() {
            return Err(format!("it has a section `[{key}]`; put every key at the top"));
        }
        let of_key = flags_of(find(&command, key, &name)?, &name, value);
        for flag in of_key.map_err(|fix| format!("`{key}` has a wrong value; {fix}"))? {
            check(&command, &flag).map_err(|cause| format!("`{key}`: {cause}"))?;
            flags.push(flag);
        }
        let meaning = name.trim_start_matches("no-").to_owned();
        if !seen.insert(meaning) {
            return Err(format!("it sets `{name}` twice; keep one"));
        }
    }
    Ok(flags)
}

fn find<'a>(command: &'a Command, key: &str, name: &str) -> Checked<&'a Arg> {
    let known = || command.get_arguments().filter(|arg| arg.get_id() != "config");
    if let Some(arg) = known().find(|arg| arg.get_long() == Some(name)) {
        return Ok(arg);
    }
    let fix = match nearest(name, known().filter_map(Arg::get_long)) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => "`gradmesh train --help` lists them".into(),
    };
    Err(format!("`{}` is not a setting; {fix}", key.escape_debug()))
}

fn flags_of(arg: &Arg, name: &str, value: &Value) -> Checked<Vec<String>> {
    let words = |items: &[Value]| items.iter().map(word).collect::<Checked<Vec<_>>>();
    let texts = match (arg.get_action(), value) {
        (ArgAction::SetTrue, Value::Boolean(false)) if MAY_BE_ON_BY_DEFAULT.contains(&name) => {
            return Ok(vec![format!("--no-{name}")]);
        }
        (ArgAction::SetTrue, Value::Boolean(set)) => {
            return Ok(Vec::from_iter(set.then(|| format!("--{name}"))));
        }
        (ArgAction::SetTrue, _) => return Err("write true or false, without quotes".into()),
        (_, Value::Array(items)) if items.is_empty() => return Err("list something".into()),
        (ArgAction::Append, Value::Array(items)) => words(items)?,
        (_, Value::Array(items)) if arg.get_value_delimiter().is_some() => {
            vec![words(items)?.join(",")]
        }
        _ => vec![word(value)?],
    };
    Ok(texts.iter().map(|text| format!("--{name}={text}")).collect())
}

fn word(value: &Value) -> Checked<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        _ => Err("write a number, or text in quotes".into()),
    }
}

/// Parses one flag alone, so that its error can name the file.
fn check(command: &Command, flag: &str) -> Checked<()> {
    command.clone().try_get_matches_from([flag]).map(drop).map_err(|error| clap_problem(&error))
}

/// The cause in one of clap's errors, as one line.
pub(super) fn clap_problem(error: &clap::Error) -> String {
    let text = error.to_string();
    let problem = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    problem.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_files::{assert_refused, folder, saved_forms, write};

    #[test]
    fn a_file_gives_the_same_flags_however_it_was_saved() {
        let folder = folder();
        let text =
            "# a run\nbatch_size = 8\n\nlr = 3e-4\nmodel = 'é x'\nshuffle = false\nsteps = 1e3";
        for bytes in saved_forms(text) {
            assert_eq!(
                flags(&write(&folder, "run.toml", bytes)).unwrap(),
                ["--batch-size=8", "--lr=0.0003", "--model=é x", "--no-shuffle", "--steps=1000"]
            );
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_fix() {
        let folder = folder();
        let deep = format!("steps = {}", "[".repeat(100_000));
        for (text, words) in [
            ("stpes = 3", &["run.toml", "did you mean `steps`"][..]),
            ("steps = 3\nlr = fast", &["line 2"]),
            ("max_steps = 3", &["did you mean `steps`"]),
            (r#"data = "C:\Users\a.txt""#, &["single quotes"]),
            ("steps = 0", &["`steps`", "1.."]),
            ("lr = nan", &["`lr`", "finite"]),
            ("schedule = 'cubic'", &["cosine, constant"]),
            ("no-shuffle = 'yes'", &["true or false"]),
            ("[train]\nsteps = 3", &["section"]),
            ("seq-len = 3\nseq_len = 4", &["twice"]),
            ("config = 'run.toml'", &["not a setting"]),
            (&deep, &["line 1"]),
        ] {
            assert_refused(flags(&write(&folder, "run.toml", text)), words);
        }
    }
}
