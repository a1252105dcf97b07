//! A remote's address: whether it is a path, and how to show it without its secret.

use std::path::{Path, PathBuf};

use super::{KnowledgeError, Result};

#[derive(Clone)]
pub(super) struct Remote(String);

impl Remote {
    /// A relative path is taken from `base`. The path itself is not touched, since it may be on a dead mount.
    pub fn parse(address: &str, base: &Path) -> Result<Self> {
        let remote = Self(address.into());
        let reason = if address.is_empty() || address.contains(char::is_control) {
            "it is empty or holds a control character"
        } else if !remote.is_path() {
            if !address.starts_with('-') {
                return Ok(remote);
            }
            "a host's name cannot start with a dash"
        } else if let Ok(path) = super::store::absolute(&base.join(address))?.into_os_string().into_string() {
            return Ok(Self(path));
        } else {
            "its path is not UTF-8"
        };
        Err(KnowledgeError::Invalid(format!("{:?} cannot be a remote: {reason}", remote.redact())))
    }

    pub fn address(&self) -> &str {
        &self.0
    }

    /// As in git, a colon before any slash makes it a URL or `host:path`.
    fn is_path(&self) -> bool {
        Path::new(&self.0).is_absolute() || !self.0.split('/').next().is_some_and(|start| start.contains(':'))
    }

    /// Where it lies, if on this machine.
    pub fn path(&self) -> Option<PathBuf> {
        if self.is_path() { Some(self.0.as_str().into()) } else { self.0.strip_prefix("file://").map(PathBuf::from) }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let real = |remote: &Self| remote.path()?.canonicalize().ok();
        self.redact().trim_end_matches('/') == other.redact().trim_end_matches('/')
            || real(self).is_some_and(|path| Some(path) == real(other))
    }

    pub fn redact(&self) -> String {
        self.redact_text(&self.0)
    }

    /// Over HTTP a user's name is often a token, so it goes too.
    pub fn redact_text(&self, text: &str) -> String {
        let credentials = self.0.split_once("://").filter(|_| self.path().is_none()).and_then(|(scheme, rest)| {
            let authority = if scheme.starts_with("http") { rest } else { rest.split('/').next()? };
            let (user, _) = authority.rsplit_once('@')?;
            (scheme.starts_with("http") || user.contains(':')).then_some(user)
        });
        credentials.map_or_else(|| text.into(), |credentials| text.replace(&format!("{credentials}@"), "***@"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_become_absolute_and_secrets_are_hidden() {
        for (address, expected) in [
            ("--upload-pack=x", "/base/--upload-pack=x"),
            ("./a:b", "/base/a:b"),
            ("me@host:notes.git", "me@host:notes.git"),
            ("ssh://me@host:22/a@b", "ssh://me@host:22/a@b"),
            ("ssh://me:secret@host/a", "ssh://***@host/a"),
            ("https://token@host/a", "https://***@host/a"),
            ("https://me:se/c@ret@host/a", "https://***@host/a"),
        ] {
            assert_eq!(Remote::parse(address, Path::new("/base")).unwrap().redact(), expected);
        }
        assert!(Remote::parse("-oOption=x:path", Path::new("/base")).is_err());
    }
}
