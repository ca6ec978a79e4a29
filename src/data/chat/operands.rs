//! Passes the operands of `+` and `~` through a filter, since minijinja has no hook on operators.
//!
//! Both can take any amount of memory before fuel is paid: `~` prints a list in full, and `+` copies
//! lists that it has so far joined only lazily.

use std::ops::Range;

use minijinja::machinery;
use minijinja::syntax::SyntaxConfig;
use serde_json::{Value, json};

/// For a value that is added or kept in a namespace.
pub(super) const PAY_FOR_ITEMS: &str = "gradmesh_pay_for_items";
/// For a value that becomes a text.
pub(super) const PAY_TO_PRINT: &str = "gradmesh_pay_to_print";

/// Each filter gets a list of one operand, since a filter is charged for a text that it returns.
pub(super) fn with_paid_operands(source: &str, syntax: &SyntaxConfig) -> String {
    let Ok(tree) = machinery::parse(source, "", syntax.clone()) else {
        // Compiling it reports the mistake.
        return source.into();
    };
    let mut insertions = Vec::new();
    let tree = json!(tree);
    let mut pending = vec![&tree];
    while let Some(node) = pending.pop() {
        for (operand, filter) in unpaid_operands(source, node).unwrap_or_default() {
            // Where operands end together, the inner and shorter one closes first.
            insertions.push((operand.start, 0, "([(".to_owned()));
            insertions.push((operand.end, operand.len(), format!(")]|{filter})[0]")));
        }
        pending.extend(node.as_array().into_iter().flatten());
        pending.extend(node.as_object().into_iter().flat_map(|fields| fields.values()));
    }
    insertions.sort();
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (offset, _, text) in insertions {
        rewritten.extend([&source[copied..offset], &text]);
        copied = offset;
    }
    rewritten + &source[copied..]
}

/// The bytes of the source that `node` spans. Only their end is reliable for every kind of node.
fn span(node: &Value) -> Option<Range<usize>> {
    let offset = |key| Some(node["inner"][1].get(key)?.as_u64()? as usize);
    Some(offset("start_offset")?..offset("end_offset")?)
}

fn fields(node: &Value) -> &Value {
    &node["inner"][0]
}

fn unpaid_operands(source: &str, node: &Value) -> Option<Vec<(Range<usize>, &'static str)>> {
    let whole = span(node)?;
    let find = |sign: char, from: usize| Some(from + source[from..whole.end].find(sign)?);
    // Only through a namespace can a loop nest a value ever more deeply.
    if node["stmt"] == "Set" && fields(node)["target"]["expr"] == "GetAttr" {
        return Some(vec![(find('=', whole.start)? + 1..whole.end, PAY_FOR_ITEMS)]);
    }
    let (sign, filter, paid_operators): (_, _, &[&str]) = match fields(node)["op"].as_str()? {
        "Add" => ('+', PAY_FOR_ITEMS, &["Add", "Sub", "Concat"]),
        "Concat" => ('~', PAY_TO_PRINT, &["Concat"]),
        _ => return None,
    };
    let (left, right) = (&fields(node)["left"], &fields(node)["right"]);
    // A constant is a text or a number, and adding a list to that is an error.
    if sign == '+' && (left["expr"] == "Const" || right["expr"] == "Const") {
        return None;
    }
    let is_paid = |operand: &Value| {
        operand["expr"] == "Const" || paid_operators.iter().any(|op| fields(operand)["op"] == *op)
    };
    let operator = find(sign, span(left)?.end)?;
    let operands = [(left, whole.start..operator), (right, operator + 1..whole.end)];
    let unpaid = operands.into_iter().filter(|(operand, _)| !is_paid(operand));
    Some(unpaid.map(|(_, bytes)| (bytes, filter)).collect())
}
