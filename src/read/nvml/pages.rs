//! Starting NVML pages in megabytes of libraries, libcuda above all, that no later call uses.

use std::ffi::{c_int, c_void};

/// Unmaps the read-only pages of every loaded file. The kernel brings back those that are touched again, and can reclaim
/// the rest like any cache.
pub fn release_read_only() {
    extern "C" fn release(file: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, with that many headers.
        let (base, segments) = unsafe {
            (
                (*file).dlpi_addr,
                std::slice::from_raw_parts((*file).dlpi_phdr, (*file).dlpi_phnum.into()),
            )
        };
        // SAFETY: sysconf takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        for segment in segments
            .iter()
            .filter(|segment| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_W == 0)
        {
            let (start, end) = (
                base + segment.p_vaddr,
                base + segment.p_vaddr + segment.p_filesz,
            );
            let (start, end) = (start.next_multiple_of(page), end - end % page);
            // SAFETY: these whole pages were never writable, so the file holds the same bytes.
            unsafe {
                libc::madvise(
                    start as *mut c_void,
                    end.saturating_sub(start) as usize,
                    libc::MADV_DONTNEED,
                )
            };
        }
        0
    }
    // SAFETY: the callback does not use its data pointer.
    unsafe { libc::dl_iterate_phdr(Some(release), std::ptr::null_mut()) };
}
