//! Processes where there are no signals. A console's Ctrl-C reaches the ranks by itself.

use std::io;
use std::process::{Child, Command};

use super::Exit;

/// Dropping it kills the process.
pub(super) struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        command.spawn().map(Self)
    }

    pub fn exit(&mut self) -> io::Result<Option<Exit>> {
        Ok(self.0.try_wait()?.map(|status| Exit::Status(status.code().unwrap_or(1))))
    }

    pub fn signal(&mut self, _signal: i32) {
        self.terminate();
    }

    pub fn terminate(&mut self) {
        // It fails only for a process that has ended.
        let _ = self.0.kill();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.terminate();
        let _ = self.0.wait();
    }
}

pub(super) const INTERRUPT: i32 = 2;

pub(super) struct Interrupts;

impl Interrupts {
    pub fn catch() -> io::Result<Self> {
        Ok(Self)
    }

    pub fn take(&mut self) -> Option<i32> {
        None
    }
}

pub(super) fn describe_signal(signal: i32) -> String {
    format!("signal {signal}")
}
