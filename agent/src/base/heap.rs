//! Returns freed memory to the kernel, so that the agent shrinks again after a large answer. Each
//! function does nothing where the allocator is not glibc's.

/// Makes glibc return large blocks to the kernel when they are freed. Otherwise glibc keeps twice
/// the largest block that it has seen at the end of each heap, for good.
pub fn keep_no_large_blocks() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: The calls take two numbers each, and change only where later allocations go.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// Gives the kernel the free pages that lie between blocks in use.
pub fn release_unused() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: The call takes a number, locks each heap in turn, and touches no block that is in
    // use.
    unsafe {
        libc::malloc_trim(0);
    }
}
