//! What a child process does not inherit: credentials, and a part of the library path.

use std::ffi::{OsStr, OsString};

use metainfer_util::variables::{MODEL_PROVIDER_VARIABLES, has_secret_word, matches_variable};

use super::Spec;

/// The name of the directory through which `up` gives the built-in engine cuBLAS. Its `libcublasLt` would override a
/// child's own, whose version must match that child's cuBLAS.
pub const CUBLAS_LINKS_DIRECTORY: &str = "metainfer-cublas";
/// The URL scheme of each object store, and its variables.
const STORE_VARIABLES: [(&str, &str); 2] = [("s3://", "AWS_*"), ("cos://", "COS_* TENCENTCLOUD_*")];
/// The gateway, the reference, SSH and the GPU providers.
const OTHER_VARIABLES: &str = "METAINFER_* SSH_AUTH_SOCK SSHPASS COMPSHARE_* AUTODL_*";

/// Whether the child must not inherit `name`. A store's URL in its arguments grants that store's keys.
pub(super) fn is_hidden_variable(Spec { model, argv, .. }: &Spec, name: &str) -> bool {
    if model.passed_variables.iter().any(|passed| passed == name) {
        return false;
    }
    let is_store_used = |scheme| argv.iter().any(|argument| argument.to_ascii_lowercase().contains(scheme));
    let unused_stores = STORE_VARIABLES.into_iter().filter(|&(scheme, _)| !is_store_used(scheme));
    let mut families = unused_stores.map(|(_, patterns)| patterns).chain([OTHER_VARIABLES, MODEL_PROVIDER_VARIABLES]);
    model.hidden_variables.iter().any(|hidden| hidden == name)
        || has_secret_word(name) && families.any(|patterns| matches_variable(patterns, name))
}

/// `library_path` without any [`CUBLAS_LINKS_DIRECTORY`].
pub(super) fn remove_cublas_links(library_path: &OsStr) -> Option<OsString> {
    let directories = std::env::split_paths(library_path);
    std::env::join_paths(directories.filter(|directory| !directory.ends_with(CUBLAS_LINKS_DIRECTORY))).ok()
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn only_the_cublas_links_are_removed() {
        let library_path = format!("/up/cuda-links/lib:/up/cuda-links/{CUBLAS_LINKS_DIRECTORY}:/nvidia/cublas/lib");
        assert_eq!(remove_cublas_links(library_path.as_ref()).unwrap(), "/up/cuda-links/lib:/nvidia/cublas/lib");
    }
}
