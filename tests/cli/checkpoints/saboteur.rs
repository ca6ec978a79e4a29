//! A library for `LD_PRELOAD` that spoils one call which changes a checkpoint.
//!
//! `SABOTAGE` is `RANK NUMBER ERRNO PATH`. Of that rank's calls on a path that holds `PATH`, the
//! one with that number fails with `ERRNO`, or for 0 kills the process. A write to a shard
//! first does half. With `open` or `read` in place of a number, each such call that changes nothing
//! fails.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

unsafe extern "C" {
    fn dlsym(handle: isize, name: *const c_char) -> *const c_void;
    fn __errno_location() -> *mut c_int;
    fn raise(signal: c_int) -> c_int;
}

const RTLD_NEXT: isize = -1;
const O_CREAT: c_int = 0o100;
const CHANGE: &str = "change";
static CALLS: AtomicUsize = AtomicUsize::new(0);

/// The error for a call of that `kind` on `path`, if its turn has come.
fn verdict(kind: &str, path: impl FnOnce() -> String) -> Option<c_int> {
    let plan = std::env::var("SABOTAGE").ok()?;
    let [rank, which, errno, part] = plan.split(' ').collect::<Vec<_>>()[..] else { return None };
    let number: Option<usize> = which.parse().ok();
    let is_of_kind = kind == if number.is_some() { CHANGE } else { which };
    let counts = is_of_kind && std::env::var("RANK").ok()? == rank && path().contains(part);
    let is_due = counts && number.is_none_or(|at| CALLS.fetch_add(1, Ordering::SeqCst) == at);
    is_due.then(|| errno.parse().ok())?
}

fn strike(errno: c_int) -> c_int {
    std::fs::File::create("struck").ok();
    // SAFETY: `raise` takes no pointer, and the C library gives this thread's `errno`.
    unsafe {
        if errno == 0 {
            raise(9);
        }
        *__errno_location() = errno;
    }
    -1
}

fn named(path: *const c_char) -> String {
    // SAFETY: the callers of these functions pass C strings.
    unsafe { CStr::from_ptr(path) }.to_string_lossy().into_owned()
}

fn opened(file: c_int) -> String {
    std::fs::read_link(format!("/proc/self/fd/{file}")).unwrap_or_default().display().to_string()
}

macro_rules! wrap {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty, $kind:expr, $path:expr, $real:ident $first:block)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> $result {
            let name = concat!(stringify!($name), "\0").as_ptr().cast();
            // SAFETY: the C library's function of this name has this signature.
            let $real: extern "C" fn($($type),*) -> $result =
                unsafe { std::mem::transmute(dlsym(RTLD_NEXT, name)) };
            let Some(errno) = verdict($kind, || $path) else { return $real($($argument),*) };
            $first
            strike(errno) as $result
        }
    )+};
}

wrap! {
    write(file: c_int, bytes: *const u8, len: usize) -> isize, CHANGE, opened(file), real {
        real(file, bytes, if opened(file).ends_with("safetensors") { len / 2 } else { 0 });
    }
    fsync(file: c_int) -> c_int, CHANGE, opened(file), real {}
    mkdir(path: *const c_char, mode: u32) -> c_int, CHANGE, named(path), real {}
    rename(from: *const c_char, to: *const c_char) -> c_int,
        CHANGE, named(from) + &named(to), real {}
    unlinkat(folder: c_int, name: *const c_char, flags: c_int) -> c_int,
        CHANGE, opened(folder), real {}
    open64(path: *const c_char, flags: c_int, mode: u32) -> c_int,
        if flags & O_CREAT == 0 { "open" } else { CHANGE }, named(path), real {}
    read(file: c_int, bytes: *mut u8, len: usize) -> isize, "read", opened(file), real {}
    pread64(file: c_int, bytes: *mut u8, len: usize, start: i64) -> isize,
        "read", opened(file), real {}
}
