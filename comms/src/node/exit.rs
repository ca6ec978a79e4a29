//! Lets the nodes of a process that exits without dropping them leave their jobs in good order.

use std::sync::{Arc, Mutex, Weak};

use super::{State, lock};

/// Each with the id of its process, since a forked child has none of their threads.
static NODES: Mutex<Vec<(u32, Weak<State>)>> = Mutex::new(Vec::new());

pub(super) fn leave_at_exit(state: &Arc<State>) {
    #[cfg(unix)]
    {
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        // SAFETY: `leave_all` is a function of this program, and does not unwind.
        REGISTERED.call_once(|| _ = unsafe { libc::atexit(leave_all) });
    }
    let mut nodes = lock(&NODES);
    nodes.retain(|(_, node)| node.strong_count() > 0);
    nodes.push((std::process::id(), Arc::downgrade(state)));
}

#[cfg(unix)]
extern "C" fn leave_all() {
    let nodes = std::mem::take(&mut *lock(&NODES));
    let of_this_process = nodes.iter().filter(|(process, _)| *process == std::process::id());
    of_this_process.filter_map(|(_, node)| node.upgrade()).for_each(|node| node.leave());
}
