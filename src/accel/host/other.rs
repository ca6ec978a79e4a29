//! The host on macOS, Windows and the BSDs.

use sysinfo::System;

use super::Memory;

pub(super) fn memory() -> Option<Memory> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let resident = Some(system.total_memory()).filter(|&bytes| bytes > 0)?;
    Some(Memory {
        total: resident.saturating_add(system.total_swap()),
        // On macOS, `available_memory` includes the pages that other programs are using.
        available: resident.saturating_sub(system.used_memory()),
        is_capped: false,
    })
}

/// The same for all processes of a machine.
pub(crate) fn machine_id() -> String {
    host_name()
}

pub(crate) fn host_name() -> String {
    System::host_name().unwrap_or_default()
}

/// Launchers bind ranks to cores only on Linux.
pub(crate) fn allowed_cores() -> String {
    String::new()
}
