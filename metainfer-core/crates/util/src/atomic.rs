//! Atomic file replacement: a reader or a crash finds the old content or the new, and never a partial write.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// What survives a power loss once [`replace`] has returned.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Synced {
    /// The file may be found empty.
    #[default]
    Nothing,
    /// The old content or the new.
    Content,
    /// The new content.
    ContentAndName,
}

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    pub synced: Synced,
    /// By default 0o666 minus the umask, so that a shared directory's group keeps its access.
    pub mode: Option<u32>,
    /// See [`copy_owner`].
    pub owner_of: Option<&'a Path>,
    /// The directory of the temporary file, if it would be misinterpreted beside the target.
    pub drafts: Option<&'a Path>,
}

impl Options<'_> {
    pub fn durable() -> Self {
        Self { synced: Synced::ContentAndName, ..Self::default() }
    }

    /// For a file that only its owner may read.
    pub fn private() -> Self {
        Self { synced: Synced::Content, mode: Some(0o600), ..Self::default() }
    }
}

pub fn get_parent_directory(path: &Path) -> &Path {
    path.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The temporary file's name starts with the target's, so one rule makes git ignore both.
pub fn replace(path: &Path, content: impl AsRef<[u8]>, options: Options) -> io::Result<()> {
    let (directory, name) = (get_parent_directory(path), path.file_name().unwrap_or_default().to_string_lossy());
    let start = format!("{}.", &name[..name.floor_char_boundary(200)]);
    let mut names = tempfile::Builder::new();
    names.prefix(&start).suffix(".new");
    let mut temp_file = names.make_in(options.drafts.unwrap_or(directory), |path| create(path, options.mode))?;
    temp_file.write_all(content.as_ref())?;
    if let Some(owned) = options.owner_of {
        copy_owner(temp_file.as_file(), owned);
    }
    if options.synced >= Synced::Content {
        temp_file.as_file().sync_all()?;
    }
    // Closed first, since a program cannot be run while it is open for writing.
    temp_file.into_temp_path().persist(path)?;
    if cfg!(unix) && options.synced == Synced::ContentAndName { File::open(directory)?.sync_all() } else { Ok(()) }
}

#[cfg_attr(not(unix), allow(unused_variables))]
fn create(path: &Path, mode: Option<u32>) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode.unwrap_or(0o666));
    options.write(true).create_new(true).open(path)
}

/// After a run under `sudo`, a service's user must still be able to use the file. Only root may call chown.
#[cfg_attr(not(unix), allow(unused_variables))]
pub fn copy_owner(file: &File, of: &Path) {
    #[cfg(unix)]
    if let Ok(owned) = of.metadata() {
        use std::os::unix::fs::{MetadataExt, fchown};
        let _ = fchown(file, Some(owned.uid()), Some(owned.gid()));
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn replace_sets_default_or_explicit_mode_and_leaves_no_temp_file() {
        let directory = tempfile::tempdir().unwrap();
        let [reference, path, occupied] = ["reference", "file", "occupied"].map(|name| directory.path().join(name));
        let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
        fs::write(&reference, "").unwrap();
        replace(&path, "old", Options::durable()).unwrap();
        assert_eq!(mode(&path), mode(&reference));
        replace(&path, "new", Options::private()).unwrap();
        assert_eq!((mode(&path), &*fs::read_to_string(&path).unwrap()), (0o600, "new"));

        fs::create_dir(&occupied).unwrap();
        assert!(replace(&occupied, "lost", Options::default()).is_err());
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 3);
    }
}
