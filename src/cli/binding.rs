//! Binds this process to CPUs and to memory nodes.

use std::io;

use super::args::MemoryPolicy;
use crate::model::{CpuSet, NodeSet};

/// Linux has had this mode since 5.15.
const MPOL_PREFERRED_MANY: i32 = 5;

pub fn bind_to_cpus(cpus: &CpuSet) -> io::Result<()> {
    if cpus.is_empty() {
        return Err(io::Error::other("no CPU local to the GPUs is accessible"));
    }
    let mask = cpus.words();
    // The wrapper in libc takes a set that ends at 1,024 CPUs.
    // SAFETY: the kernel reads the stated number of bytes, which the slice has.
    let result = unsafe {
        libc::syscall(
            libc::SYS_sched_setaffinity,
            0,
            size_of_val(mask),
            mask.as_ptr(),
        )
    };
    nix::Error::result(result)?;
    Ok(())
}

pub fn set_memory_policy(policy: MemoryPolicy, nodes: &NodeSet) -> io::Result<()> {
    match policy {
        MemoryPolicy::None => Ok(()),
        MemoryPolicy::Bind => set_mempolicy(libc::MPOL_BIND, nodes),
        MemoryPolicy::Interleave => set_mempolicy(libc::MPOL_INTERLEAVE, nodes),
        MemoryPolicy::Local => {
            if nodes.len() > 1 && set_mempolicy(MPOL_PREFERRED_MANY, nodes).is_ok() {
                return Ok(());
            }
            // This prefers only the first node, which is the best that an older kernel can do.
            set_mempolicy(libc::MPOL_PREFERRED, nodes)
        }
    }
}

fn set_mempolicy(mode: i32, nodes: &NodeSet) -> io::Result<()> {
    if nodes.is_empty() {
        return Err(io::Error::other(
            "no memory node local to the GPUs is accessible",
        ));
    }
    let mask = nodes.words();
    let stated_bits = mask.len() * 64 + 1;
    // SAFETY: the kernel reads one bit fewer than is stated, and the slice has that many.
    let result =
        unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), stated_bits) };
    nix::Error::result(result)?;
    Ok(())
}
