//! What `--help` shows: an example, the command's own flags, and those of `train` that it uses.

use clap::{Arg, Args, Command, CommandFactory};

use super::{Cli, train};

/// By the words of each command.
const EXAMPLES: &[(&str, &str)] = &[
    ("", "train --model HuggingFaceTB/SmolLM2-135M --data book.txt --nproc 2"),
    (
        "train",
        "train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora-rank 8 --out runs/chat",
    ),
    ("eval", "eval --model runs/chat/model --data test.jsonl"),
    ("plan", "plan --model llama3-8b --nproc 8 --memory 80GiB"),
    ("graph", "graph --model tiny --fsdp 2 --format text"),
    ("data", "data preview --model HuggingFaceTB/SmolLM2-135M --data book.txt"),
    (
        "data preview",
        "data preview --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --first 5",
    ),
    ("generate", "generate --model runs/chat/model --chat --prompt Hello"),
    (
        "export",
        "export --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter runs/chat/adapter --format gguf --type q8_0 --out chat.gguf",
    ),
    ("checkpoint", "checkpoint inspect runs/chat"),
    ("checkpoint inspect", "checkpoint inspect runs/chat --step best"),
    ("checkpoint verify", "checkpoint verify runs/chat"),
    ("checkpoint export", "checkpoint export runs/chat --step best --merge --out best-model"),
    ("run", "run --nproc 4 -- ./my-trainer"),
    ("bench", "bench comms --nproc 2"),
    ("bench comms", "bench comms --nproc 4 --comms tcp --op all-reduce --bytes 1048576"),
    ("doctor", "doctor --report report.md"),
    ("completions", "completions bash"),
];

/// A command that takes `train`'s flags, and the headings and flags of those that it uses.
struct Borrower {
    command: &'static str,
    headings: &'static [&'static str],
    flags: &'static [&'static str],
}

const STEP_HEADINGS: &[&str] = &["Objective", "LoRA", "Layout"];
const STEP_FLAGS: &[&str] = &[
    "config",
    "model",
    "data",
    "seq-len",
    "batch-size",
    "micro-batch-size",
    "clip",
    "dropout",
    "device",
    "threads",
    "precision",
    "reduce-dtype",
    "no-fused-attention",
    "memory",
    "nnodes",
];
const BORROWERS: [Borrower; 4] = [
    Borrower { command: "plan", headings: STEP_HEADINGS, flags: STEP_FLAGS },
    Borrower { command: "graph", headings: STEP_HEADINGS, flags: STEP_FLAGS },
    Borrower {
        command: "data preview",
        headings: &["Data"],
        flags: &["config", "model", "data", "adapter", "eval-data", "eval-fraction", "objective"],
    },
    Borrower {
        command: "eval",
        headings: &["Data", "Objective", "Layout", "Hardware", "Cluster"],
        flags: &[
            "config",
            "model",
            "data",
            "adapter",
            "quantize",
            "eval-data",
            "eval-fraction",
            "batch-size",
            "micro-batch-size",
            "seed",
        ],
    },
];
/// The flags under a used heading that the command does not use after all.
const UNUSED: [(&str, &[&str]); 3] = [
    ("plan", &["layout", "merge", "no-merge", "no-token-rows"]),
    ("graph", &["layout", "merge", "no-merge", "no-token-rows"]),
    (
        "eval",
        &[
            "layout",
            "recompute",
            "no-recompute",
            "extra-in-flight",
            "reduce-dtype",
            "ignore-plan",
            "profile",
            "max-restarts",
        ],
    ),
];

/// The whole command line, with its help.
pub(super) fn command() -> Command {
    with_help(Cli::command(), "")
}

fn with_help(mut command: Command, words: &str) -> Command {
    if let Some((_, example)) = EXAMPLES.iter().find(|(name, _)| *name == words) {
        command = command.before_help(format!("Example:\n  gradmesh {example}"));
    }
    if let Some(borrower) = BORROWERS.iter().find(|borrower| borrower.command == words) {
        let train = train::Options::augment_args(Command::new("train"));
        command = command.mut_args(|arg| {
            let is_borrowed = train.get_arguments().any(|theirs| theirs.get_id() == arg.get_id());
            // Flags with no heading come first.
            if is_borrowed { borrower.place(arg) } else { arg.help_heading(None) }
        });
    }
    command.mut_subcommands(|subcommand| {
        let words = format!("{words} {}", subcommand.get_name());
        with_help(subcommand, words.trim_start())
    })
}

impl Borrower {
    fn place(&self, arg: Arg) -> Arg {
        let (name, heading) = (arg.get_long().unwrap_or_default(), arg.get_help_heading());
        let is_unused =
            UNUSED.iter().any(|(command, flags)| *command == self.command && flags.contains(&name));
        let is_used = self.flags.contains(&name)
            || heading.is_some_and(|heading| self.headings.contains(&heading)) && !is_unused;
        let arg = if heading.is_none() { arg.help_heading("Inputs") } else { arg };
        arg.hide(!is_used)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn help_of(words: &[&str]) -> String {
        let arguments = [words, &["--help"]].concat();
        command().try_get_matches_from(arguments).unwrap_err().to_string()
    }

    fn assert_has_examples(subcommand: &Command, words: &[&str]) {
        let help = help_of(words);
        let example = help.strip_prefix("Example:\n").expect(&help).lines().next().unwrap();
        let example = Vec::from_iter(example.split_whitespace());
        assert!(example.starts_with(words), "{help}");
        command().try_get_matches_from(example).unwrap();
        for inner in subcommand.get_subcommands() {
            assert_has_examples(inner, &[words, &[inner.get_name()]].concat());
        }
    }

    #[test]
    fn every_commands_help_starts_with_an_example_that_parses() {
        assert_has_examples(&command(), &["gradmesh"]);
    }

    #[test]
    fn a_commands_own_flags_come_first_and_those_that_it_ignores_are_hidden() {
        for (words, own) in [
            (&["gradmesh", "data", "preview"][..], "--first <"),
            (&["gradmesh", "plan"], "--tflops <"),
            (&["gradmesh", "graph"], "--format <"),
            (&["gradmesh", "eval"], "--json"),
        ] {
            let help = help_of(words);
            assert!(help.find(own).unwrap() < help.find("--model <").unwrap(), "{help}");
            assert!(help.contains("--seq-len <") && !help.contains("--keep <"), "{help}");
            command().try_get_matches_from([words, &["--keep=2"]].concat()).unwrap();
        }
    }

    #[test]
    fn every_flag_that_is_named_here_exists() {
        let train = train::Options::augment_args(Command::new("train"));
        let used = BORROWERS.iter().flat_map(|borrower| borrower.flags);
        for flag in used.chain(UNUSED.iter().flat_map(|(_, flags)| *flags)) {
            assert!(train.get_arguments().any(|arg| arg.get_long() == Some(flag)), "{flag}");
        }
    }
}
