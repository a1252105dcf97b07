//! The directory of compiled GPU kernels and searched tilings, which follows the packed cache's setting.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{DEFAULT_SUBDIRECTORY, resolve_cache_directory};

/// Creates the kernel cache for `packed_cache`: a sibling of the default directory, or a child of any other, whose
/// parent may belong to something else. Eviction of packed weights ignores it. `None` if it cannot be used safely.
pub(crate) fn create_kernel_cache(packed_cache: &Path, model_directory: &Path) -> Option<PathBuf> {
    let directory = if packed_cache.ends_with(DEFAULT_SUBDIRECTORY) {
        packed_cache.with_file_name("kernels")
    } else {
        packed_cache.join("metainfer-kernels")
    };
    let directory = resolve_cache_directory(&directory, &model_directory.canonicalize().ok()?)?;
    create_private_directory(&directory)
        .inspect_err(|error| tracing::warn!("GPU kernels are not cached in {}: {error}", directory.display()))
        .ok()?;
    Some(directory)
}

/// Cached kernels are executed, so no other user may be able to write them.
fn create_private_directory(directory: &Path) -> io::Result<()> {
    directory.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(directory)?;
    super::directory::check_owner(&directory.symlink_metadata()?)
}
