//! Writes small Parquet files whose values are all text or bytes.

use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

/// The values of a leaf of the schema, and its definition and repetition levels.
pub(super) type Leaf<'a> = (&'a [&'a str], &'a [i16], &'a [i16]);

/// A file with `leaves` in each of its `row_groups`. Its values are in dictionaries.
pub(super) fn parquet_file(
    columns: &str,
    leaves: &[Leaf],
    row_groups: usize,
    codec: Compression,
) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(&format!("message schema {{ {columns} }}")).unwrap());
    let properties = Arc::new(WriterProperties::builder().set_compression(codec).build());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    for _ in 0..row_groups {
        let mut group = file.next_row_group().unwrap();
        for (values, definitions, repetitions) in leaves {
            let values = Vec::from_iter(values.iter().map(|&value| ByteArray::from(value)));
            let mut column = group.next_column().unwrap().unwrap();
            let writer = column.typed::<ByteArrayType>();
            let [definitions, repetitions] =
                [*definitions, *repetitions].map(|levels| (!levels.is_empty()).then_some(levels));
            writer.write_batch(&values, definitions, repetitions).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    file.into_inner().unwrap()
}
