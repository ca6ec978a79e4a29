//! Gives an export its name only once it is complete, and leaves nothing of one that is not.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use crate::checkpoint::staging::PARTIAL;
use crate::durable::{create_folders, parent_of, publish_folder, rename, sync_folder};
use crate::text_file::is_listed;
use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Held to rename or remove what is staged, so that nothing half removed gets its name.
static STAGED: Mutex<()> = Mutex::new(());

/// `write` fills a staging folder, which becomes `out` once it is complete.
pub(super) fn create_whole(out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let is_empty = || out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    create(
        out,
        || !is_listed(out) || is_empty(),
        write,
        |staged| {
            fs::remove_dir(out).ok();
            publish_folder(staged, out)
        },
    )
}

/// `write` writes and syncs a staging file, which then becomes `out`.
pub(super) fn create_whole_file(out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if out.as_os_str().to_string_lossy().ends_with(std::path::is_separator) || out.is_dir() {
        let example = out.join("model.gguf");
        let (out, example) = (out.display(), example.display());
        return Err(Error::Input(format!(
            "--out {out} is a folder; name a file, such as {example}"
        )));
    }
    create(
        out,
        || !is_listed(out),
        write,
        |staged| {
            rename(staged, out).map_err(|cause| Error::io("rename", staged, cause))?;
            sync_folder(parent_of(out))
        },
    )
}

/// `is_free` is asked twice, since something may take the name while `write` runs.
fn create(
    out: &Path,
    is_free: impl Fn() -> bool,
    write: impl FnOnce(&Path) -> Result<()>,
    publish: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let taken = || Error::Input(format!("{} already exists; choose another --out", out.display()));
    let name = out.file_name().filter(|_| is_free()).ok_or_else(taken)?;
    let staged = out.with_file_name(format!("{}{PARTIAL}{}", name.display(), std::process::id()));
    create_folders(parent_of(&staged))?;
    remove_on_signal(staged.clone())
        .map_err(|cause| Error::Io(format!("cannot catch signals: {cause}")))?;
    let written = write(&staged);
    let _held = STAGED.lock();
    let published = written.and_then(|()| if is_free() { publish(&staged) } else { Err(taken()) });
    published.inspect_err(|_| remove(&staged))
}

/// Makes Ctrl-C and SIGTERM remove `staged` before they end the process.
fn remove_on_signal(staged: PathBuf) -> std::io::Result<()> {
    let caught = Arc::<AtomicUsize>::default();
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, Arc::clone(&caught), signal as usize)?;
    }
    let watch = move || {
        while caught.load(SeqCst) == 0 {
            std::thread::sleep(POLL_INTERVAL);
        }
        let _held = STAGED.lock();
        remove(&staged);
        low_level::emulate_default_handler(caught.load(SeqCst) as i32)
    };
    std::thread::Builder::new().name("gradmesh-signals".into()).spawn(watch).map(drop)
}

fn remove(staged: &Path) {
    fs::remove_dir_all(staged).or_else(|_| fs::remove_file(staged)).ok();
}
