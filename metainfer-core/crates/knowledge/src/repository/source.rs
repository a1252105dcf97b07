//! A server's directory as data, which can be published, compared and restored exactly.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::layout::is_under;
use super::names::check_path;
use super::{KnowledgeError, Result, store};

const MAX_FILE_COUNT: usize = 1000;
/// Every machine keeps it forever, and a person must be able to read it before approving it.
const MAX_TOTAL_BYTES: usize = 2 << 20;
/// Entries of any kind that are looked at, those that are left out included.
const MAX_ENTRY_COUNT: usize = 20_000;
const CACHES: [&str; 3] = ["__pycache__", "node_modules", "site-packages"];
/// A directory that holds one of these was made by a tool: cargo's `target/`, a virtual environment, a CMake build.
const CACHE_MARKERS: [&str; 3] = ["CACHEDIR.TAG", "pyvenv.cfg", "CMakeCache.txt"];
/// How the keys of well-known services begin, and how many characters follow at least.
const KEY_PREFIXES: [(&str, usize); 6] =
    [("sk-", 20), ("hf_", 30), ("ghp_", 30), ("github_pat_", 30), ("AKIA", 16), ("AIza", 30)];

/// The text files of a server: at most 1,000, and 2 MiB in all. Holding one runs nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "UnvalidatedSource")]
pub struct Source {
    files: BTreeMap<String, SourceFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SourceFile {
    executable: bool,
    text: String,
}

#[derive(Deserialize)]
struct UnvalidatedSource {
    files: BTreeMap<String, SourceFile>,
}

impl TryFrom<UnvalidatedSource> for Source {
    type Error = String;

    fn try_from(UnvalidatedSource { files }: UnvalidatedSource) -> Result<Self, String> {
        check_limits(files.len(), files.values().map(|file| file.text.len()).sum())?;
        for path in files.keys() {
            check_path(path).map_err(|reason| format!("{path:?} cannot be a file of a server: {reason}"))?;
            if path.split('/').any(is_excluded) || files.keys().any(|other| is_under(other, path)) {
                return Err(format!("{path:?} cannot be a file of a server: it is hidden, a cache or a directory"));
            }
        }
        Ok(Self { files })
    }
}

impl Source {
    /// Reads a directory. Names that start with a dot, `*.log`, caches, build directories and files that are not UTF-8 text
    /// are left out, so a server in a compiled language builds itself in `serve.sh`.
    ///
    /// A link, a file that holds what looks like a key, or a source past the limits is [`KnowledgeError::Invalid`].
    pub fn read(directory: impl AsRef<Path>) -> Result<Self> {
        let to_error =
            |reason: String| KnowledgeError::Invalid(format!("the server's source cannot be kept: {reason}"));
        let (mut files, mut bytes, mut entries) = (BTreeMap::new(), 0, 0);
        let root = directory.as_ref();
        let mut directories = vec![(root.to_owned(), String::new())];
        while let Some((directory, prefix)) = directories.pop() {
            for entry in fs::read_dir(&directory).map_err(KnowledgeError::io("read", &directory))? {
                let entry = entry.map_err(KnowledgeError::io("read", &directory))?;
                let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
                entries += 1;
                if entries > MAX_ENTRY_COUNT {
                    return Err(to_error(format!("its directory has over {MAX_ENTRY_COUNT} entries")));
                }
                if is_excluded(&name) {
                    continue;
                }
                let name = format!("{prefix}{name}");
                let metadata = entry.metadata().map_err(KnowledgeError::io("read", &path))?;
                if metadata.is_symlink() {
                    return Err(to_error(format!("{name:?} is a link")));
                } else if metadata.is_dir() && !CACHE_MARKERS.iter().any(|mark| path.join(mark).exists()) {
                    directories.push((path, name + "/"));
                } else if metadata.is_file() {
                    let Some(text) = read_text(root, &name).map_err(KnowledgeError::io("read", &path))? else {
                        continue;
                    };
                    bytes += text.len();
                    check_limits(files.len() + 1, bytes).map_err(to_error)?;
                    if let Some(line) = text.lines().position(contains_secret) {
                        return Err(to_error(format!("line {} of {name:?} holds what looks like a key", line + 1)));
                    }
                    files.insert(name, SourceFile { executable: store::is_executable(&metadata), text });
                }
            }
        }
        UnvalidatedSource { files }.try_into().map_err(to_error)
    }

    /// Writes the files into `directory`, which must be new or empty.
    pub fn write(&self, directory: impl AsRef<Path>) -> Result<()> {
        let directory = directory.as_ref();
        fs::create_dir_all(directory).map_err(KnowledgeError::io("make", directory))?;
        if fs::read_dir(directory).map_err(KnowledgeError::io("read", directory))?.next().is_some() {
            return Err(KnowledgeError::Invalid(format!("{} is not empty; name a new directory", directory.display())));
        }
        for (name, SourceFile { executable, text }) in &self.files {
            store::create(&directory.join(name), text.as_bytes(), *executable)?;
        }
        Ok(())
    }

    /// SHA-256 of every name, executable bit and byte, as 64 hexadecimal digits.
    pub fn digest(&self) -> String {
        let mut hash = Sha256::new();
        for (name, SourceFile { executable, text }) in &self.files {
            hash.update(format!("{} {} {name}\n", u8::from(*executable), text.len()));
            hash.update(text);
        }
        format!("{:x}", hash.finalize())
    }

    /// The files' paths, sorted, with `/`.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// One file's text.
    pub fn text(&self, path: &str) -> Option<&str> {
        self.files.get(path).map(|file| file.text.as_str())
    }

    /// The same source with `transform` applied to each file's text.
    #[must_use]
    #[doc(hidden)]
    pub fn map_text(mut self, transform: impl Fn(&str) -> String) -> Self {
        self.files.values_mut().for_each(|file| file.text = transform(&file.text));
        self
    }

    /// The same source without one file, such as an agent's note that is no part of the server.
    #[must_use]
    #[doc(hidden)]
    pub fn without(mut self, path: &str) -> Self {
        self.files.remove(path);
        self
    }

    /// The same source with one file, if it is there, marked executable.
    #[must_use]
    #[doc(hidden)]
    pub fn with_executable(mut self, path: &str) -> Self {
        self.files.entry(path.into()).and_modify(|file| file.executable = true);
        self
    }

    /// The unified diff from this source to `other`, which `git apply` takes. It is empty if they are the same.
    #[doc(hidden)]
    pub fn diff(&self, other: &Self) -> String {
        let mode = |file: &SourceFile| if file.executable { "100755" } else { "100644" };
        let mut patch = String::new();
        for name in self.paths().chain(other.paths()).collect::<std::collections::BTreeSet<_>>() {
            let (old, new) = (self.files.get(name), other.files.get(name));
            let modes = match (old.map(mode), new.map(mode)) {
                _ if old == new => continue,
                (None, Some(new)) => format!("new file mode {new}\n"),
                (Some(old), None) => format!("deleted file mode {old}\n"),
                (Some(old), Some(new)) if old != new => format!("old mode {old}\nnew mode {new}\n"),
                _ => String::new(),
            };
            let label = |side, file: Option<_>| file.map_or("/dev/null".into(), |_| format!("{side}/{name}"));
            let [before, after] = [old, new].map(|file| file.map_or("", |file| &file.text));
            let lines = similar::TextDiff::from_lines(before, after);
            let hunks = lines.unified_diff().header(&label("a", old), &label("b", new)).to_string();
            patch += &format!("diff --git a/{name} b/{name}\n{modes}{hunks}");
        }
        patch
    }
}

fn is_excluded(name: &str) -> bool {
    name.starts_with('.') || name.ends_with(".log") || CACHES.contains(&name)
}

fn check_limits(files: usize, bytes: usize) -> Result<(), String> {
    if files > MAX_FILE_COUNT || bytes > MAX_TOTAL_BYTES {
        return Err(format!("a server may have {MAX_FILE_COUNT} text files and {} MiB at most", MAX_TOTAL_BYTES >> 20));
    }
    Ok(())
}

/// An agent's output file, with no byte-order mark and no line that holds a key.
/// `None` if it is missing or blank.
pub fn read_agent_output(working_directory: &Path, name: &str) -> Result<Option<String>> {
    const MAX_OUTPUT_BYTES: usize = 256 << 10;
    let text = match read_text(working_directory, name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Ok(Some(text)) if text.len() <= MAX_OUTPUT_BYTES => text,
        _ => {
            let rule = format!("{name} must be a plain file of UTF-8 text, of {} KiB at most", MAX_OUTPUT_BYTES >> 10);
            return Err(KnowledgeError::Invalid(rule));
        }
    };
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !contains_secret(line));
    Ok(Some(lines.flat_map(|line| [line, "\n"]).collect::<String>()).filter(|text| !text.trim().is_empty()))
}

/// Follows no link, even one that appears meanwhile: the directory's author could point it at what is hidden from them.
#[cfg(unix)]
fn open_beneath(root: &Path, name: &str) -> io::Result<File> {
    use rustix::fs::{Mode, OFlags, openat};
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    name.split('/')
        .try_fold(File::open(root)?, |directory, part| Ok(openat(directory, part, flags, Mode::empty())?.into()))
}

#[cfg(not(unix))]
fn open_beneath(root: &Path, name: &str) -> io::Result<File> {
    File::open(root.join(name))
}

/// `None` if it is not text. Of a long file, just enough is read to be past the limit.
fn read_text(root: &Path, name: &str) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    open_beneath(root, name)?.take(MAX_TOTAL_BYTES as u64 + 4).read_to_end(&mut bytes)?;
    let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    Ok((!text.contains('\0') && (text.len() == bytes.len() || text.len() > MAX_TOTAL_BYTES)).then(|| text.into()))
}

/// A key has digits and a long unbroken run, which a name such as `hf_config_of_the_model` lacks.
fn contains_secret(line: &str) -> bool {
    let is_key = |word: &str| {
        let is_random = word.contains(|c: char| c.is_ascii_digit());
        let strip =
            |&(prefix, min_length): &(&str, usize)| word.strip_prefix(prefix).filter(|rest| rest.len() >= min_length);
        let rest = KEY_PREFIXES.iter().find_map(strip);
        is_random && rest.is_some_and(|rest| rest.split(['_', '-']).any(|run| run.len() >= 16))
    };
    line.contains("PRIVATE KEY-----")
        || line.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).any(is_key)
}
