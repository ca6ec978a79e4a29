//! The small files of a run that a full disk did not take when it was started again.

use std::cell::RefCell;
use std::rc::Rc;

use crate::Result;

type Write = Box<dyn Fn() -> Result<()>>;

/// Its clones share one list.
#[derive(Clone, Default)]
pub(super) struct Backlog(Rc<RefCell<Vec<Write>>>);

impl Backlog {
    pub fn push(&self, write: impl Fn() -> Result<()> + 'static) {
        self.0.borrow_mut().push(Box::new(write));
    }

    /// Tries each write again, and keeps those that fail.
    pub fn catch_up(&self) {
        self.0.borrow_mut().retain(|write| write().is_err());
    }
}
