//! Checks the documentation against the command's definition, and generates `docs/reference/cli.md` from it.

use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{Arg, Command, CommandFactory, Parser};

use crate::Arguments;

fn get_repository_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..")
}

/// The words after `metainfer` or `cargo run --release --`, if the line runs either.
fn parse_command_line(line: &str) -> Option<Vec<String>> {
    let words = shlex::split(&line.replace("cargo run --release -- ", "metainfer "))?;
    let mut words = words.into_iter().skip_while(|word| word.contains('='));
    let is_operator = |word: &String| matches!(word.as_str(), "<" | ">" | "|" | "&" | "&&");
    (words.next()? == "metainfer").then(|| words.take_while(|word| !is_operator(word)).collect())
}

#[track_caller]
fn assert_parses(words: &[String]) {
    if let Err(error) = Arguments::try_parse_from(words) {
        assert_eq!(error.kind(), ErrorKind::DisplayHelp, "metainfer {}\n{error}", words.join(" "));
    }
}

/// `command` and its visible subcommands at any depth, each with the words that select it.
fn list_commands<'a>(command: &'a Command, path: &[String]) -> Vec<(Vec<String>, &'a Command)> {
    let subcommands = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set());
    let list_nested = |inner: &'a Command| list_commands(inner, &[path, &[inner.get_name().into()]].concat());
    [(path.to_vec(), command)].into_iter().chain(subcommands.flat_map(list_nested)).collect()
}

fn format_option_row(option: &Arg) -> String {
    let takes_value = option.get_num_args().map_or(option.get_action().takes_values(), |range| range.takes_values());
    let value_name =
        option.get_value_names().map_or(option.get_id().as_str().to_uppercase(), |names| names[0].to_string());
    let name = match option.get_long() {
        Some(long) if takes_value => format!("--{long} {value_name}"),
        Some(long) => format!("--{long}"),
        None => value_name,
    };
    let default = option.get_default_values().first().filter(|_| takes_value && !option.is_hide_default_value_set());
    let default = default.map(|value| format!(" [default: {}]", value.display())).unwrap_or_default();
    let help = option.get_help().map(ToString::to_string).unwrap_or_default();
    format!("| `{}` | {}{default} |\n", name.replace('|', "\\|"), help.replace('|', "\\|"))
}

fn generate_reference() -> String {
    let mut page = "# Command line\n\nGenerated from the command's definition, as `--help` is. To update it, run \
                    `METAINFER_UPDATE_DOCS=1 scripts/test --lib cli_reference`.\n"
        .to_owned();
    // A group of options that several commands share is printed under the first of them.
    let mut printed_groups: Vec<(String, String)> = Vec::new();
    for (path, command) in list_commands(&Arguments::command(), &[]) {
        let name = [&["metainfer".to_owned()], &path[..]].concat().join(" ");
        page += &format!("\n## {name}\n\n{}.\n", command.get_about().unwrap());
        let mut groups: Vec<(Option<&str>, String)> = Vec::new();
        for option in command.get_arguments().filter(|option| !option.is_hide_set()) {
            match groups.iter_mut().find(|(heading, _)| *heading == option.get_help_heading()) {
                Some((_, rows)) => *rows += &format_option_row(option),
                None => groups.push((option.get_help_heading(), format_option_row(option))),
            }
        }
        for (heading, rows) in groups {
            match heading.zip(printed_groups.iter().find(|(printed_rows, _)| *printed_rows == rows)) {
                Some((heading, (_, first))) => {
                    page += &format!("\n{heading}: as for [{first}](#{}).\n", first.replace(' ', "-"));
                }
                None => {
                    page += &format!("\n| {} | Meaning |\n|---|---|\n{rows}", heading.unwrap_or("Argument"));
                    printed_groups.push((rows, name.clone()));
                }
            }
        }
    }
    page
}

#[test]
fn cli_reference_is_up_to_date() {
    let (path, expected) = (get_repository_root().join("docs/reference/cli.md"), generate_reference());
    if std::env::var_os("METAINFER_UPDATE_DOCS").is_some() {
        std::fs::write(&path, &expected).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == expected;
    assert!(is_current, "docs/reference/cli.md is stale; run this test with METAINFER_UPDATE_DOCS=1");
}

#[test]
fn every_command_has_examples_that_parse() {
    for (path, command) in list_commands(&Arguments::command(), &[]) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let lines = help.lines().filter(|line| line.starts_with("  "));
        let examples: Vec<_> = lines.map(|line| parse_command_line(line).expect(line)).collect();
        examples.iter().for_each(|words| assert_parses(words));
        assert!(examples.iter().any(|words| words.starts_with(&path)), "{path:?} has no example");
    }
}

#[test]
fn every_command_line_in_the_docs_parses() {
    let root = get_repository_root();
    let directories = ["", "docs/guides", "docs/reference", "docs/development"].map(|name| root.join(name));
    let paths =
        directories.iter().flat_map(|directory| directory.read_dir().unwrap()).map(|entry| entry.unwrap().path());
    let mut parsed_count = 0;
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")) {
        let text = std::fs::read_to_string(path).unwrap().replace("\\\n", " ");
        let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        // A synopsis has brackets, and a variable may stand for several words.
        let lines = blocks.flat_map(str::lines).filter(|line| !line.contains(['[', '$']));
        parsed_count += lines.filter_map(parse_command_line).inspect(|words| assert_parses(words)).count();
    }
    assert!(parsed_count > 50, "only {parsed_count} command lines were found");
}
