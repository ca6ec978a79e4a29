//! Limits the time and the memory that a template may take.
//!
//! minijinja's fuel pays for instructions, and for the bytes of a result. Where it would learn a
//! result's size only by making it, the size is paid for here beforehand.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;
use serde_json::Value as Json;

use super::operands::{PAY_FOR_ITEMS, PAY_TO_PRINT};

const BYTES_PER_FUEL: usize = 64;
/// The fuel for any conversation: so many instructions, or 31 MiB.
const BASE_FUEL: u64 = 500_000;
const MAX_FUEL: u64 = 20_000_000;
const BASE_TEXT_BYTES: usize = 1 << 20;
/// A template may copy a whole conversation this often, whatever its count of messages.
const COPIES: usize = 32;
/// What it costs to look at one message.
const INSTRUCTIONS_PER_VISIT: u64 = 32;
/// Escapes make a character up to 6 bytes, and a text is copied on its way.
const PRINTED_BYTES_PER_BYTE: usize = 8;
const PRINTED_BYTES_PER_ITEM: usize = 128;
/// Twice what a record may have.
const MAX_DEPTH: usize = 256;
/// Their results can be far larger than what their arguments have cost.
const GROWING_FILTERS: &[&str] = &[
    "capitalize",
    "chain",
    "e",
    "escape",
    "format",
    "indent",
    "join",
    "lines",
    "lower",
    "pprint",
    "replace",
    "safe",
    "split",
    "string",
    "title",
    "trim",
    "upper",
];

pub(super) fn impose(jinja: &mut Environment) {
    jinja.set_fuel(Some(BASE_FUEL));
    // It prints every variable, and Python's Jinja lacks it.
    jinja.remove_global("debug");
    jinja.add_filter(PAY_FOR_ITEMS, |state: &State, operand: Value| {
        pay_for_each_item(state, &operand, 0, &|_, _| BYTES_PER_FUEL).map(|()| operand)
    });
    jinja.add_filter(PAY_TO_PRINT, |state: &State, operand: Value| {
        pay_to_print_containers(state, &[operand.get_item_by_index(0)?]).map(|()| operand)
    });
    jinja.set_formatter(|output, state, value| {
        pay_to_print_containers(state, std::slice::from_ref(value))?;
        minijinja::escape_formatter(output, state, value)
    });
    for &name in GROWING_FILTERS {
        jinja.add_filter(name, move |state: &State, arguments: Rest<ValueOrKwargs>| {
            let arguments = Vec::from_iter(arguments.0.into_iter().map(Value::from));
            pay_for_call(state, name, &arguments)?;
            // minijinja has no other way to get at a filter that is replaced.
            let mut builtins = Environment::new();
            builtins.set_fuel(state.fuel_levels().map(|(_, remaining)| remaining));
            builtins.empty_state().apply_filter(name, &arguments)
        });
    }
    jinja.set_unknown_method_callback(|state, receiver, name, arguments| {
        if let Some(text) = receiver.as_str() {
            pay_for_call(state, name, &[std::slice::from_ref(receiver), arguments].concat())?;
            if name == "format" {
                pay_for_fields(state, text, arguments)?;
            }
        }
        unknown_method_callback(state, receiver, name, arguments)
    });
}

/// Renders the template `name`. Its limits grow with `variables`, which hold `messages` messages.
pub(super) fn render(
    jinja: &Environment,
    name: &str,
    variables: &Json,
    messages: usize,
) -> Result<String, Error> {
    let render_in =
        |jinja: &Environment| jinja.get_template(name)?.render(minijinja::value::Serde(variables));
    let is_out_of_fuel = |error: &Error| error.kind() == ErrorKind::OutOfFuel;
    // Nearly every conversation is within the base limits, and is then never measured.
    let input_bytes = || variables.to_string().len();
    let mut text = render_in(jinja);
    if text.as_ref().is_err_and(is_out_of_fuel) {
        // Real templates look through the whole conversation for each message.
        let pass =
            INSTRUCTIONS_PER_VISIT * messages as u64 + (input_bytes() / BYTES_PER_FUEL) as u64;
        let mut roomier = jinja.clone();
        roomier.set_fuel(Some(MAX_FUEL.min(BASE_FUEL + (messages + COPIES) as u64 * pass)));
        text = render_in(&roomier);
    }
    match text {
        Err(error) if is_out_of_fuel(&error) => Err(too_costly().with_source(error)),
        Ok(text)
            if text.len() > BASE_TEXT_BYTES
                && text.len() - BASE_TEXT_BYTES > COPIES * input_bytes() =>
        {
            Err(too_costly())
        }
        text => text,
    }
}

fn too_costly() -> Error {
    let reason = "it needs too much memory or too many steps; look for a text or a list that \
                  keeps growing, or a loop that is too long";
    Error::new(ErrorKind::InvalidOperation, reason)
}

fn pay(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes.div_ceil(BYTES_PER_FUEL) as u64)
}

/// Pays for `value` as a text, in which an item has `bytes_per_level` more for each level of depth.
pub(super) fn pay_to_print(
    state: &State,
    value: &Value,
    bytes_per_level: usize,
) -> Result<(), Error> {
    pay_for_each_item(state, value, 0, &|item, depth| {
        let text_bytes = item.as_str().map_or(0, str::len) * PRINTED_BYTES_PER_BYTE;
        PRINTED_BYTES_PER_ITEM + bytes_per_level * depth + text_bytes
    })
}

/// A list may hold one large item many times, and so have cost far less than its text will.
fn pay_to_print_containers(state: &State, values: &[Value]) -> Result<(), Error> {
    let mut containers = values.iter().filter(|value| value.as_object().is_some());
    containers.try_for_each(|value| pay_to_print(state, value, 0))
}

/// `price` gives the bytes for an item at a depth.
fn pay_for_each_item(
    state: &State,
    value: &Value,
    depth: usize,
    price: &dyn Fn(&Value, usize) -> usize,
) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(too_costly());
    }
    pay(state, price(value, depth))?;
    for item in value.as_object().and_then(|object| object.try_iter()).into_iter().flatten() {
        pay_for_each_item(state, &item, depth + 1, price)?;
        if value.kind() == ValueKind::Map {
            pay_for_each_item(state, &value.get_item(&item)?, depth + 1, price)?;
        }
    }
    Ok(())
}

/// `arguments` start with the value that the filter or the method `name` works on.
fn pay_for_call(state: &State, name: &str, arguments: &[Value]) -> Result<(), Error> {
    let text = |index: usize| arguments.get(index).and_then(Value::as_str);
    let pieces = match (name, text(0), text(1)) {
        ("lines" | "splitlines", Some(whole), _) => whole.lines().count(),
        ("split", Some(whole), Some(separator)) => whole.matches(separator).count(),
        ("split", Some(whole), None) => whole.split_whitespace().count(),
        _ => 0,
    };
    pay(state, pieces * BYTES_PER_FUEL)?;
    match name {
        "e" | "escape" => arguments.iter().try_for_each(|value| pay_to_print(state, value, 0)),
        _ => pay_to_print_containers(state, arguments),
    }
}

/// Each field of `str.format` may print any argument, at the width that a number in it gives.
fn pay_for_fields(state: &State, pattern: &str, arguments: &[Value]) -> Result<(), Error> {
    for (field, _) in pattern.split('{').skip(1).filter_map(|rest| rest.split_once('}')) {
        let specification = field.split_once(':').map_or("", |(_, specification)| specification);
        let numbers = specification.split(|c: char| !c.is_ascii_digit());
        for width in numbers.filter_map(|digits| digits.parse::<usize>().ok()) {
            pay(state, width.saturating_mul(PRINTED_BYTES_PER_BYTE))?;
        }
        arguments.iter().try_for_each(|value| pay_to_print(state, value, 0))?;
    }
    Ok(())
}
