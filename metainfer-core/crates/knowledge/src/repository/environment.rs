//! `.env_agent_infer`: a machine's paths as shell `export` lines. It is read as data and never run.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::path::{Path, PathBuf};
use std::str::Chars;

use super::{KnowledgeError, Result, Workspace, snapshot, store};

const FILE: &str = ".env_agent_infer";
const ROOT: &str = "AGENT_INFER_ROOT";
/// Bounds on what a few lines that repeat or nest variables can grow to.
const MAX_VALUE_BYTES: usize = 1 << 16;
const MAX_DEFAULT_DEPTH: usize = 16;

/// This machine's paths.
#[derive(Debug)]
pub struct Environment {
    /// `PYTHON_PATH`: an interpreter, or a directory that holds one. See [`python`](Self::python).
    pub python_path: Option<PathBuf>,
    /// `MODEL_DIR`.
    pub model_dir: Option<PathBuf>,
}

impl Environment {
    /// The interpreter that `PYTHON_PATH` names, be it the program, its `bin` directory or the directory above that.
    pub fn python(&self) -> Option<PathBuf> {
        self.python_path.as_deref().map(crate::python::find_interpreter)
    }
}

impl Workspace {
    /// Reads `.env_agent_infer`, which need not exist. Its relative paths are taken from the workspace's directory.
    /// Variables that it does not set come from [`WorkspaceOptions::variables`](super::WorkspaceOptions::variables).
    #[doc(hidden)]
    pub fn environment(&self) -> Result<Environment> {
        let path = self.directory.join(FILE);
        let text = snapshot::text(&path.display().to_string(), store::read_bytes(&path)?.unwrap_or_default())?;
        parse(&text, &self.directory, &self.options.variables)
            .map_err(|reason| KnowledgeError::Invalid(format!("{}, {reason}", path.display())))
    }
}

/// A value, or why it cannot be known. That is an error only for a variable that is needed.
type Value = Result<String, String>;

fn parse(text: &str, directory: &Path, inherited: &BTreeMap<String, String>) -> Result<Environment, String> {
    let mut variables = Variables { inherited, set: BTreeMap::new() };
    let workspace_root = Ok(directory.to_string_lossy().into_owned());
    variables.set.insert("PWD", workspace_root.clone());
    if inherited.get(ROOT).is_none_or(String::is_empty) {
        variables.set.insert(ROOT, workspace_root.clone());
    }
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        let line = line.trim();
        if let Some((name, hint)) = find_confusable_assignment(line) {
            variables.set.insert(name, Err(format!("line {number}: {hint}")));
            continue;
        }
        let line = line.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t'])).unwrap_or(line);
        let Some((name, value)) = line.trim_start().split_once('=') else { continue };
        if !name.is_empty() && name.trim_end().chars().all(is_name_char) {
            let value = match name == name.trim_end() {
                true => variables.parse_value(value),
                false => Err("remove the space before `=`".into()),
            };
            let add_line_number = |reason: String| {
                if reason.starts_with("line ") { reason } else { format!("line {number}: {reason}") }
            };
            let value = value.map_err(add_line_number);
            // The usual commands here, such as `$(pwd)`, ask for the directory that the file is in.
            let is_workspace_root = name == ROOT && value.as_ref().is_err_and(|reason| reason.ends_with(NO_COMMANDS));
            variables.set.insert(name.trim_end(), if is_workspace_root { workspace_root.clone() } else { value });
        }
    }
    let path = |name: &str| -> Result<_, String> {
        let value = variables.get(name)?.filter(|value| !value.is_empty());
        // A bare program name is left for the system to find.
        let is_program = |value: &str| name == "PYTHON_PATH" && !value.contains('/') && !directory.join(value).exists();
        let is_workspace_relative = |value: &str| variables.set.contains_key(name) && !is_program(value);
        Ok(value.map(|value| if is_workspace_relative(value) { directory.join(value) } else { value.into() }))
    };
    Ok(Environment { python_path: path("PYTHON_PATH")?, model_dir: path("MODEL_DIR")? })
}

/// The name that `line` was meant to set, if a confusable of a space or of `=` keeps it from that.
fn find_confusable_assignment(line: &str) -> Option<(&str, String)> {
    let (start, _) = line.split_once(['=', '＝'])?;
    let name = start.strip_prefix("export").unwrap_or(start).trim();
    let with_sign = &line[..line.ceil_char_boundary(start.len() + 1)];
    Some((name, metainfer_util::text::find_confusable_character(with_sign)?)).filter(|_| name.chars().all(is_name_char))
}

const NO_COMMANDS: &str = "commands are not run here; write the path itself";

struct Variables<'a> {
    inherited: &'a BTreeMap<String, String>,
    set: BTreeMap<&'a str, Value>,
}

type Text<'a> = Peekable<Chars<'a>>;

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl Variables<'_> {
    fn get(&self, name: &str) -> Result<Option<&str>, String> {
        match self.set.get(name) {
            Some(value) => value.as_deref().map(Some).map_err(String::clone),
            None => Ok(self.inherited.get(name).map(String::as_str)),
        }
    }

    /// All that follows `=`.
    fn parse_value(&self, text: &str) -> Value {
        let (mut text, mut unset) = (text.chars().peekable(), None);
        let value = self.parse_word(&mut text, 0, &mut unset)?;
        let rest: String = text.collect();
        let rest = rest.trim_start().trim_start_matches(';').trim_start();
        match unset {
            _ if !rest.is_empty() && !rest.starts_with('#') => {
                Err("put one value on a line, in quotes if it has a space".into())
            }
            // The shell would go on with a part of the path missing.
            Some(name) if !value.is_empty() => Err(format!("{name} is not set")),
            _ => Ok(value),
        }
    }

    /// Reads to an unquoted space or, at a `depth` inside `${VAR:-...}`, to the closing brace.
    fn parse_word(&self, text: &mut Text<'_>, depth: usize, unset: &mut Option<String>) -> Value {
        let (mut word, mut quote) = (String::new(), None);
        if text.next_if_eq(&'~').is_some() {
            word += self.get("HOME")?.ok_or("HOME is not set")?;
        }
        let ends = |c: &char| if depth > 0 { *c == '}' } else { c.is_whitespace() || *c == ';' };
        while let Some(c) = text.next_if(|c| quote.is_some() || !ends(c)) {
            match (c, quote) {
                _ if word.len() > MAX_VALUE_BYTES || depth > MAX_DEFAULT_DEPTH => {
                    return Err("the value is too long".into());
                }
                _ if quote == Some(c) => quote = None,
                (_, Some('\'')) => word.push(c),
                ('"' | '\'', None) => quote = Some(c),
                ('“' | '”' | '‘' | '’', None) => return Err("use straight quotes".into()),
                ('\\', None) => word.push(text.next().ok_or("a value cannot go on to the next line")?),
                ('\\', _) => word.push(text.next_if(|c| "$`\"\\".contains(*c)).unwrap_or(c)),
                ('`', _) => return Err(NO_COMMANDS.into()),
                ('$', _) => word += &self.parse_expansion(text, depth, unset)?,
                _ => word.push(c),
            }
        }
        if quote.is_some() { Err("a quote is not closed".into()) } else { Ok(word) }
    }

    /// What follows a `$`.
    fn parse_expansion(&self, text: &mut Text<'_>, depth: usize, unset: &mut Option<String>) -> Value {
        if text.peek() == Some(&'(') {
            return Err(NO_COMMANDS.into());
        }
        let braced = text.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| text.next_if(|c| is_name_char(*c))).collect();
        if name.is_empty() && !braced {
            return Ok("$".into());
        }
        let unsupported = || "only ${VAR} and ${VAR:-default} are expanded".to_owned();
        let mut value = self.get(&name)?.map(str::to_owned);
        if braced && text.next_if_eq(&':').is_some() {
            text.next_if_eq(&'-').ok_or_else(unsupported)?;
            value = value.filter(|value| !value.is_empty());
            let mut unused = None;
            let default = self.parse_word(text, depth + 1, if value.is_some() { &mut unused } else { unset })?;
            value = value.or(Some(default));
        }
        if braced {
            text.next_if_eq(&'}').ok_or_else(unsupported)?;
        }
        if value.is_none() {
            *unset = Some(name);
        }
        Ok(value.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Environment, String> {
        let inherited = [("HOME", "/home/me"), ("DISK", "/data"), ("EMPTY", "")];
        parse(text, Path::new("/fleet"), &inherited.map(|(name, value)| (name.into(), value.into())).into())
    }

    #[test]
    fn values_are_read_as_a_shell_would() {
        for (text, path) in [
            ("export MODEL_DIR=/a # the model", "/a"),
            ("  MODEL_DIR=\"/模型 一/$DISK\";\r\n", "/模型 一//data"),
            ("export MODEL_DIR='/a/$DISK'", "/a/$DISK"),
            ("export MODEL_DIR=/a\\ b#c", "/a b#c"),
            ("export MODEL_DIR=~/m", "/home/me/m"),
            ("export MODEL_DIR=models/m", "/fleet/models/m"),
            ("export MODEL_DIR=\"${MODEL_DIR:-${EMPTY:-/x y}}/m\"", "/x y/m"),
            ("export MODEL_DIR=${DISK:-$UNSET/x}/m", "/data/m"),
            ("export AGENT_INFER_ROOT=/r\n# MODEL_DIR=/no\nexport MODEL_DIR=${AGENT_INFER_ROOT}/m", "/r/m"),
            ("export AGENT_INFER_ROOT=\"$(pwd)\"\nexport MODEL_DIR=$AGENT_INFER_ROOT/m", "/fleet/m"),
            ("# a comment\rexport MODEL_DIR=/a\r", "/a"),
            ("#!/bin/bash\nsource x\nexport PATH=$(which y):$PATH\nMODEL_DIR=/a\nMODEL_DIR=/b", "/b"),
        ] {
            assert_eq!(read(text).map(|environment| environment.model_dir), Ok(Some(path.into())), "{text}");
        }
        assert_eq!(read("MODEL_DIR=${UNSET}").unwrap().model_dir, None);
        assert_eq!(read("PYTHON_PATH=python3").unwrap().python(), Some("python3".into()));
    }

    #[test]
    fn python3_is_preferred_over_python_in_a_directory() {
        let directory = tempfile::tempdir().unwrap();
        for name in ["python", "python3"] {
            std::fs::write(directory.path().join(name), "").unwrap();
        }
        let environment = parse("PYTHON_PATH=.", directory.path(), &BTreeMap::new()).unwrap();
        assert_eq!(environment.python(), Some(directory.path().join("python3")));
    }

    #[test]
    fn invalid_required_value_is_rejected_with_its_line_number() {
        let doubling = format!("A=x\n{}MODEL_DIR=$A", "A=$A$A$A\n".repeat(60));
        let nesting = format!("MODEL_DIR={}", "${A:-".repeat(100_000));
        for (text, reason) in [
            ("\nexport MODEL_DIR=$(ls)", "line 2: commands are not run"),
            ("A=`ls`\nexport MODEL_DIR=$A/m", "line 1: commands are not run"),
            ("MODEL_DIR=$UNSET/m", "UNSET is not set"),
            ("MODEL_DIR=/a b", "in quotes"),
            ("MODEL_DIR = /a", "space before"),
            ("MODEL_DIR=\"/a", "not closed"),
            ("MODEL_DIR=“/a”", "straight quotes"),
            ("export MODEL_DIR＝/a", "line 1: `＝` only looks like `=`"),
            ("export\u{3000}MODEL_DIR=/a", "U+3000 only looks like a space"),
            ("MODEL_DIR=${DISK%/}", "only ${VAR}"),
            (&doubling, "too long"),
            (&nesting, "too long"),
        ] {
            assert!(read(text).unwrap_err().contains(reason), "{reason}");
        }
    }
}
