//! Turns Parquet's values into JSON's.

use parquet::basic::{ConvertedType, LogicalType, Type as PhysicalType};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::{Value, json};

/// Stands for bytes. It is no text, so nothing can learn it, and not null, so its key is reported.
pub(super) fn binary_placeholder() -> Value {
    json!({"binary": true})
}

/// Whether the column has only bytes, or images or sounds, which are bytes and a `path`.
pub(super) fn is_binary_column(column: &Type) -> bool {
    let mut leaves = Vec::new();
    collect_leaves(column, &mut leaves);
    leaves.iter().any(|leaf| is_binary(leaf))
        && leaves.iter().all(|leaf| is_binary(leaf) || leaf.name() == "path")
}

fn collect_leaves<'a>(schema: &'a Type, leaves: &mut Vec<&'a Type>) {
    if schema.is_primitive() {
        leaves.push(schema);
    }
    for child in children(schema) {
        collect_leaves(child, leaves);
    }
}

fn is_binary(leaf: &Type) -> bool {
    use {ConvertedType as Converted, PhysicalType as Physical};
    let info = leaf.get_basic_info();
    matches!(leaf.get_physical_type(), Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY)
        && matches!(info.converted_type(), Converted::NONE | Converted::BSON | Converted::INTERVAL)
        && info.logical_type_ref() != Some(&LogicalType::Float16)
}

/// `schema` is the field's type, which alone tells JSON from other text.
pub(super) fn to_json(field: &Field, schema: &Type) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => json!(flag),
        Field::Byte(number) => json!(number),
        Field::Short(number) => json!(number),
        Field::Int(number) => json!(number),
        Field::Long(number) => json!(number),
        Field::UByte(number) => json!(number),
        Field::UShort(number) => json!(number),
        Field::UInt(number) => json!(number),
        Field::ULong(number) => json!(number),
        Field::Float16(number) => json!(number.to_f32()),
        Field::Float(number) => json!(number),
        Field::Double(number) => json!(number),
        Field::Str(text) if schema.get_basic_info().converted_type() == ConvertedType::JSON => {
            serde_json::from_str(text).unwrap_or_else(|_| json!(text))
        }
        Field::Str(text) => json!(text),
        Field::Bytes(_) => binary_placeholder(),
        Field::Group(members) => {
            let members = members.get_column_iter().zip(children(schema));
            members.map(|((name, member), schema)| (name, to_json(member, schema))).collect()
        }
        Field::ListInternal(list) => {
            let schema = element_type(schema);
            list.elements().iter().map(|element| to_json(element, schema)).collect()
        }
        Field::MapInternal(map) => {
            let schema = children(schema).flat_map(children).nth(1).unwrap_or(schema);
            let entries = map.entries().iter();
            entries.map(|(key, value)| (key_text(key), to_json(value, schema))).collect()
        }
        Field::Decimal(_)
        | Field::Date(_)
        | Field::TimeMillis(_)
        | Field::TimeMicros(_)
        | Field::TimestampMillis(_)
        | Field::TimestampMicros(_) => json!(field.to_string()),
    }
}

fn key_text(key: &Field) -> String {
    if let Field::Str(text) = key { text.clone() } else { key.to_string() }
}

fn children(schema: &Type) -> impl Iterator<Item = &Type> {
    let children = if schema.is_group() { schema.get_fields() } else { &[] };
    children.iter().map(AsRef::as_ref)
}

/// A list wraps its element in a repeated group. Old writers repeat the element itself.
fn element_type(list: &Type) -> &Type {
    let is_annotated = list.get_basic_info().converted_type() == ConvertedType::LIST;
    let Some(repeated) = children(list).next().filter(|_| is_annotated) else { return list };
    let is_old_form = children(repeated).count() != 1
        || repeated.name() == "array"
        || repeated.name().ends_with("_tuple");
    if is_old_form { repeated } else { &repeated.get_fields()[0] }
}

/// The length of all the strings in `value`.
pub(super) fn text_bytes(value: &Value) -> usize {
    sum_over(value, 0)
}

/// About how many bytes `value` takes in memory.
pub(super) fn memory_of(value: &Value) -> usize {
    sum_over(value, size_of::<(String, Value)>())
}

fn sum_over(value: &Value, overhead: usize) -> usize {
    let within = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(|item| sum_over(item, overhead)).sum(),
        Value::Object(members) => members.values().map(|item| sum_over(item, overhead)).sum(),
        _ => 0,
    };
    overhead + within
}
