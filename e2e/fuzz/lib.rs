//! What the targets share: a limit on memory that holds without a sanitizer.

use peak_alloc::PeakAlloc;

#[global_allocator]
static ALLOCATOR: PeakAlloc = PeakAlloc;

/// Runs `work`, and panics if it ever held more than `limit` bytes of new memory.
pub fn allocating_at_most<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    ALLOCATOR.reset_peak_usage();
    let before = ALLOCATOR.current_usage();
    let result = work();
    let peak = ALLOCATOR.peak_usage().saturating_sub(before);
    assert!(peak <= limit, "it took {peak} bytes, and may take {limit}");
    result
}
