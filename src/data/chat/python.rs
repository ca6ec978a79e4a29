//! The tests and filters in which minijinja differs from Python's Jinja.

use minijinja::value::ValueKind;
use minijinja::{Environment, Value};

pub(super) fn add_tests(jinja: &mut Environment) {
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    // Python asks only for a length and for items.
    jinja.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Map | Seq | String | Undefined) || value.len().is_some()
    });
}
