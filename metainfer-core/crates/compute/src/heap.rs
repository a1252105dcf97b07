//! Limits the free memory that glibc's allocator retains. With any other allocator these functions do nothing.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::ffi::c_int;

    pub const M_ARENA_MAX: c_int = -8;

    // SAFETY: these are glibc's signatures. They take no pointer, and lock what they change.
    unsafe extern "C" {
        pub safe fn malloc_trim(padding: usize) -> c_int;
        pub safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
}

/// Returns free heap pages to the operating system. Otherwise fragmentation slowly grows a process that loads models
/// repeatedly.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::malloc_trim(0);
}

/// Limits the number of malloc arenas. The default is up to eight per core, and each retains a few MiB that trimming
/// does not release. The setting is process-wide, so call this from `main`.
pub fn limit_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        glibc::mallopt(glibc::M_ARENA_MAX, core_count.clamp(2, 8) as _);
    }
}
