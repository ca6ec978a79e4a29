//! Child processes that cannot hang a test.

// Each test binary uses another part of this.
#![allow(dead_code)]

use std::ffi::OsStr;
use std::io::Read;
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Far more than any child needs on a loaded machine.
const TIME_LIMIT: Duration = Duration::from_secs(240);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// A command whose process ignores no signal, though this one may: under `cargo test &` in a script
/// SIGINT is ignored, and under `nohup` SIGHUP.
///
/// On Unix, SIGALRM ends it soon after the time limit, even if no [`Running`] watches it.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    #[cfg_attr(not(unix), expect(unused_mut))]
    let mut command = Command::new(program);
    #[cfg(unix)]
    // SAFETY: `signal` and `alarm` take no pointer, and may be called between `fork` and `exec`.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGUSR1};
            let stops = [SIGTSTP, SIGTTIN, SIGTTOU];
            let ends = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, libc::SIGALRM];
            for signal in stops.into_iter().chain(ends) {
                libc::signal(signal, libc::SIG_DFL);
            }
            libc::alarm(TIME_LIMIT.as_secs() as u32 + 10);
            Ok(())
        });
    }
    command
}

pub trait Watched {
    /// As `spawn`, with both outputs captured.
    fn start(&mut self) -> Running;

    /// As `output`, with a deadline.
    #[track_caller]
    fn finish(&mut self) -> Output {
        self.start().finish()
    }
}

impl Watched for Command {
    #[track_caller]
    fn start(&mut self) -> Running {
        let mut child = self.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Running {
            command: format!("{self:?}"),
            started: Instant::now(),
            time_limit: TIME_LIMIT,
            stdout: Capture::of(child.stdout.take().unwrap()),
            stderr: Capture::of(child.stderr.take().unwrap()),
            child,
        }
    }
}

/// A child that is killed when this is dropped. A wait past its time limit panics with its output.
pub struct Running {
    child: Child,
    command: String,
    started: Instant,
    time_limit: Duration,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    pub fn with_time_limit(mut self, time_limit: Duration) -> Self {
        self.time_limit = time_limit;
        self
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for `text` in either output.
    #[track_caller]
    pub fn wait_for_text(&mut self, text: &str) {
        self.poll(text, |running| running.printed().contains(text));
    }

    /// Waits for something that the child is to bring about, which `what` names.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut() -> bool) {
        self.poll(what, |_| holds());
    }

    /// Waits for the end of the child, and of all that share its outputs.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        self.poll("its end", Self::is_over);
        let status = self.child.wait().unwrap();
        Output { status, stdout: self.stdout.bytes(), stderr: self.stderr.bytes() }
    }

    fn is_over(&mut self) -> bool {
        self.stdout.reader.is_finished() && self.stderr.reader.is_finished() && self.has_ended()
    }

    fn printed(&self) -> String {
        String::from_utf8_lossy(&[self.stdout.bytes(), self.stderr.bytes()].concat()).into()
    }

    #[track_caller]
    fn poll(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        loop {
            // Asked first, since the child may do its part and end between the two questions.
            let was_over = self.is_over();
            if holds(self) {
                return;
            }
            let elapsed = self.started.elapsed();
            if was_over || elapsed > self.time_limit {
                let (command, printed) = (&self.command, self.printed());
                let state = if was_over { "has ended" } else { "still runs" };
                panic!(
                    "waited for {what:?}, but after {elapsed:.1?} {command} {state}:\n{printed}"
                );
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// What has come through a pipe so far.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 8192];
            while let Ok(len @ 1..) = pipe.read(&mut chunk) {
                sink.lock().unwrap().extend_from_slice(&chunk[..len]);
            }
        });
        Self { bytes, reader }
    }

    fn bytes(&self) -> Vec<u8> {
        self.bytes.lock().unwrap().clone()
    }
}
