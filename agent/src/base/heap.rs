//! The one setting of the C library's allocator.

/// Has later threads allocate from the first thread's heap. Otherwise glibc gives each a heap of its own, which suits
/// busy threads, and costs 50 kB for each one that mostly waits.
pub fn share_among_threads() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: The call takes two numbers, and changes only where later allocations go.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
