//! Parses an `ssh` command string. Only the user, host, ports and key file are extracted, and no argument is forwarded
//! to `ssh` as an option. Errors quote no value, since it may be a misplaced password.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use unicode_normalization::UnicodeNormalization;

use super::SshError;

const MAX_COMMAND_BYTES: usize = 4096;
const EXAMPLE_COMMAND: &str = "ssh -p 23456 root@gpu.example.com";
const PASSWORD_HINT: &str = "pass the password separately, as in METAINFER_SSH_PASSWORD";
/// Flags that affect neither the destination nor authentication.
const IGNORED_FLAGS: &str = "46AaCfgKkNnqTtvXxYy";
/// Likewise for `-o`. The client's own settings apply instead.
const IGNORED_SETTINGS: &str = "batchmode compression connecttimeout exitonforwardfailure identitiesonly loglevel \
    passwordauthentication preferredauthentications pubkeyauthentication serveralivecountmax serveraliveinterval \
    stricthostkeychecking tcpkeepalive userknownhostsfile";

/// An SSH destination, parsed from and displayed as a command such as `ssh -p 23456 root@gpu.example.com`. It never
/// contains a password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SshTarget {
    user: String,
    host: String,
    port: u16,
    pub(super) key: Option<String>,
    /// The local and remote ports of `-L`.
    pub(super) forward: Option<(u16, u16)>,
}

impl SshTarget {
    fn new(user: &str, host: &str, port: u16) -> Result<Self, SshError> {
        let is_valid_name = |text: &str, others: &str| {
            text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && text.chars().all(|character| character.is_ascii_alphanumeric() || others.contains(character))
        };
        if user.contains(':') {
            return reject_command(format!("the user is followed by `:`, which suggests a password; {PASSWORD_HINT}"));
        }
        // Gateways route by names such as `me@root` and `root+vm7`.
        if !is_valid_name(user, "._-+@#=") {
            let allowed = "letters, digits and . _ - + @ # =";
            return reject_command(format!("the user must start with a letter or digit, and contain only {allowed}"));
        }
        if !is_valid_name(host, "._-") && host.parse::<Ipv6Addr>().is_err() {
            return reject_command("the host is neither a name nor an IP address");
        }
        Ok(Self { user: user.to_owned(), host: host.to_ascii_lowercase(), port, key: None, forward: None })
    }

    /// The login name.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// The host's name or address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The SSH server's port.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for SshTarget {
    type Err = SshError;

    fn from_str(text: &str) -> Result<Self, SshError> {
        let mut parsed = ParsedArguments::default();
        let mut arguments = split_arguments(text)?.into_iter();
        while let Some(argument) = arguments.next() {
            match argument.strip_prefix('-') {
                Some("-") => {}
                Some(flags) => parsed.parse_flags(flags, &mut arguments)?,
                None => parsed.parse_destination(&argument)?,
            }
        }
        let create_error = |part| SshError::Line(format!("it names no {part}; expected one like `{EXAMPLE_COMMAND}`"));
        let host = parsed.host.ok_or_else(|| create_error("host"))?;
        let user = parsed.user.ok_or_else(|| create_error("user"))?;
        Ok(Self { key: parsed.key, forward: parsed.forward, ..Self::new(&user, &host, parsed.port.unwrap_or(22))? })
    }
}

impl fmt::Display for SshTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ssh -p {}", self.port)?;
        if let Some(key) = &self.key {
            // Only NUL cannot be quoted, and parsing rejects it.
            write!(formatter, " -i {}", shlex::try_quote(key).unwrap_or_default())?;
        }
        if let Some((local, remote)) = self.forward {
            write!(formatter, " -L {local}:127.0.0.1:{remote}")?;
        }
        let (open, close) = if self.host.contains(':') { ("[", "]") } else { ("", "") };
        write!(formatter, " {}@{open}{}{close}", self.user, self.host)
    }
}

fn reject_command<T>(reason: impl Into<String>) -> Result<T, SshError> {
    Err(SshError::Line(reason.into()))
}

fn parse_port(text: &str) -> Result<u16, SshError> {
    match text.parse() {
        Ok(port @ 1..) => Ok(port),
        _ => reject_command("a port must be a number from 1 to 65535"),
    }
}

/// Returns the arguments after `ssh`, normalizing what input methods, chat programs and terminals add.
fn split_arguments(text: &str) -> Result<Vec<String>, SshError> {
    if text.len() > MAX_COMMAND_BYTES {
        return reject_command(format!("it is longer than {MAX_COMMAND_BYTES} bytes"));
    }
    let normalized = text.nfkc().filter_map(|character| match character {
        '\r' | '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}' | '\u{feff}' => None,
        '\u{2010}'..='\u{2015}' | '\u{2212}' => Some('-'),
        '。' => Some('.'),
        '“' | '”' => Some('"'),
        '‘' | '’' => Some('\''),
        other => Some(other),
    });
    let normalized = normalized.collect::<String>().replace("\\\n", " ");
    if normalized.contains(|character: char| character.is_control() && !character.is_whitespace()) {
        return reject_command("it has control characters; copy it again");
    }
    let is_fence = |line: &str| line.starts_with("```") && !line.contains('@');
    let lines: Vec<_> = normalized.lines().map(str::trim).filter(|line| !is_fence(line)).collect();
    let line = lines.join("\n");
    if line.split_whitespace().any(|argument| argument.ends_with("sshpass")) {
        return reject_command(format!("sshpass would expose the password on a command line; {PASSWORD_HINT}"));
    }
    let (before, after) = split_at_program(&line);
    // A quote that opened before `ssh` closes at the end.
    let is_delimiter = |character: char| {
        " \n`」】>).,;、".contains(character) || "\"'".contains(character) && before.contains(character)
    };
    let after = after.trim_end_matches(is_delimiter).replace(" @", "@").replace("@ ", "@");
    shlex::split(&after).map_or_else(|| reject_command("a quote is not closed"), Ok)
}

/// A prompt or label may precede the program name, and may itself contain `ssh`.
fn split_at_program(line: &str) -> (&str, &str) {
    let lower = line.to_ascii_lowercase();
    let splits: Vec<_> = lower
        .match_indices("ssh")
        .filter_map(|(start, _)| {
            let (before, after) = (&line[..start], &line[start + 3..]);
            let after = after.strip_prefix(".exe").unwrap_or(after);
            let is_inside = before.ends_with(|last: char| last.is_ascii_alphanumeric() || ".-_@".contains(last));
            (!is_inside && (after.starts_with([' ', '\t']) || after.starts_with("-p "))).then_some((before, after))
        })
        .collect();
    let has_arguments = |after: &str| {
        after.split_whitespace().next().is_some_and(|argument| argument.starts_with('-') || argument.contains('@'))
    };
    let selected = splits.iter().find(|(_, after)| has_arguments(after)).or(splits.last());
    selected.copied().unwrap_or(("", line.trim_start_matches([' ', '$', '#', '%', '>', '`'])))
}

#[derive(Default)]
struct ParsedArguments {
    user: Option<String>,
    host: Option<String>,
    port: Option<u16>,
    key: Option<String>,
    forward: Option<(u16, u16)>,
}

fn set_once<T: PartialEq>(slot: &mut Option<T>, value: T, field_name: &str) -> Result<(), SshError> {
    if slot.as_ref().is_some_and(|old| *old != value) {
        return reject_command(format!("it specifies two different {field_name}; keep one"));
    }
    *slot = Some(value);
    Ok(())
}

impl ParsedArguments {
    /// Parses one argument of flags, such as `-CNg` or `-p22`.
    fn parse_flags(&mut self, flags: &str, arguments: &mut impl Iterator<Item = String>) -> Result<(), SshError> {
        let mut characters = flags.trim_start_matches(|flag| IGNORED_FLAGS.contains(flag)).chars();
        let Some(flag) = characters.next() else { return Ok(()) };
        match flag {
            'p' | 'P' | 'l' | 'i' | 'L' | 'o' => {}
            'J' => {
                return reject_command("jump hosts (-J) are not supported; give the address that reaches the instance");
            }
            'A'..='Z' | 'a'..='z' => return reject_command(format!("-{flag} is not supported; remove it")),
            _ => return reject_command("it has an option that ssh does not define"),
        }
        let attached = Some(characters.as_str().to_owned()).filter(|value| !value.is_empty());
        let Some(value) = attached.or_else(|| arguments.next()).filter(|value| !value.is_empty()) else {
            return reject_command(format!("-{flag} has no value"));
        };
        match flag {
            // `-P` is scp's and PuTTY's spelling.
            'p' | 'P' => self.apply_setting("port", &value),
            'l' => self.apply_setting("user", &value),
            'i' => self.apply_setting("identityfile", &value),
            'L' => self.parse_forward(&value),
            _ => {
                let (name, value) = value.trim().split_once(['=', ' ']).unwrap_or((&value, ""));
                self.apply_setting(name, value.trim_start_matches(['=', ' ']))
            }
        }
    }

    fn apply_setting(&mut self, name: &str, value: &str) -> Result<(), SshError> {
        match name.to_ascii_lowercase().as_str() {
            "port" => set_once(&mut self.port, parse_port(value)?, "ports"),
            "user" => set_once(&mut self.user, value.to_owned(), "users"),
            "identityfile" if !value.is_empty() => set_once(&mut self.key, value.to_owned(), "key files"),
            lower if IGNORED_SETTINGS.split(' ').any(|ignored| ignored == lower) => Ok(()),
            _ if !value.is_empty() && name.chars().all(|character| character.is_ascii_alphabetic()) => {
                reject_command(format!("-o {name} is not supported; remove it"))
            }
            _ => reject_command("-o needs a setting, as in `-o Port=23456`"),
        }
    }

    fn parse_forward(&mut self, value: &str) -> Result<(), SshError> {
        match value.split(':').collect::<Vec<_>>()[..] {
            [.., local, "127.0.0.1" | "localhost" | "0.0.0.0", remote] => {
                set_once(&mut self.forward, (parse_port(local)?, parse_port(remote)?), "forwards (-L)")
            }
            _ => reject_command("-L must forward to the instance itself, as in `-L 6006:127.0.0.1:6006`"),
        }
    }

    fn parse_destination(&mut self, argument: &str) -> Result<(), SshError> {
        if self.host.is_some() {
            let reason = format!("it has extra arguments that are no part of a login, as in `{EXAMPLE_COMMAND}`");
            return reject_command(format!("{reason}; {PASSWORD_HINT}"));
        }
        let mut address = argument.strip_prefix("ssh://").map_or(argument, |rest| rest.trim_end_matches('/'));
        if let Some((user, rest)) = address.rsplit_once('@') {
            self.apply_setting("user", user)?;
            address = rest;
        }
        let (host, port) = match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, "")) => (host, None),
            Some((host, rest)) => (host, Some(rest.strip_prefix(':').unwrap_or_default())),
            None if address.parse::<Ipv6Addr>().is_ok() => (address, None),
            None => address.split_once(':').map_or((address, None), |(host, port)| (host, Some(port))),
        };
        self.host = Some(host.trim_end_matches('.').to_owned());
        port.map_or(Ok(()), |port| self.apply_setting("port", port))
    }
}
