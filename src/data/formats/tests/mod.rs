//! From the bytes of a table or a compressed file to its records.

mod folders;
mod parquet_writer;

use parquet::basic::Compression;
use parquet_writer::{Leaf, parquet_file};
use serde_json::{Value, json};

use super::{DataFiles, for_each_record_batch};
use crate::Result;
use crate::data::cache::cache_name;
use crate::test_files::{assert_refused, folder, saved_forms, write};

fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Value> {
    let (folder, mut records) = (folder(), Vec::new());
    for_each_record_batch(&write(&folder, name, content), 1000, |batch, _| {
        for record in batch {
            let value = record.parse()?;
            if value["text"] == "bad" {
                return Err(record.error("it is bad"));
            }
            records.push(value);
        }
        Ok(())
    })?;
    Ok(records.into())
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

#[test]
fn a_text_table_gives_its_cells_as_they_are_however_it_was_saved() {
    let expected = json!([{"a": " 007 ", "b": "x, \"é\"\n;y"}, {"a": "5\" tall", "b": ""}]);
    let rows = " 007 @\"x, \"\"é\"\"\n;y\"\n\n@\n5\" tall@";
    for (name, start, separator) in [
        ("a.csv", "a@b\n", ","),
        ("a.CSV", "\n\"a\"@ b \n", ";"),
        ("a.csv", "sep=@\na@b\na@b\n", ";"),
        ("a.csv", "a@b\r", "\t"),
        ("a.tsv", "a@b\n", "\t"),
    ] {
        for bytes in saved_forms(&format!("{start}{rows}").replace('@', separator)) {
            assert_eq!(read(&format!("{name}.zst"), zstd(&bytes)).unwrap(), expected, "{start}");
            assert_eq!(read(name, bytes).unwrap(), expected, "{start}");
        }
    }
    assert_eq!(read("a.tsv", "text\na, b\n").unwrap(), json!([{"text": "a, b"}]));
    assert_eq!(read("a.csv", ",text,\n0,a,\n").unwrap(), json!([{"Unnamed: 0": "0", "text": "a"}]));
    assert_eq!(read("a.csv", "").unwrap(), json!([]));
}

#[test]
fn rows_and_their_lines_survive_the_ends_of_chunks() {
    let rows = "\"é\n\"\"é\"\n".repeat(70_000);
    let records = read("a.csv", format!("text\n{rows}")).unwrap();
    assert!(records == json!(vec![json!({"text": "é\n\"é"}); 70_000]));
    assert_refused(read("a.csv", format!("text\n{rows}\nbad")), &["line 140003: it is bad"]);
}

#[test]
fn a_flawed_text_table_is_named_by_line_and_cause() {
    let endless = format!("text\nx\n\"{}", "a\n".repeat(9 << 20));
    for (content, words) in [
        ("a,b\n1,2\n\n3\n", ["line 4", "1 cell, but the header in line 1 names 2"]),
        ("a,b\n\"1\n\",2\n3,4,5\n", ["line 4", "3 cells"]),
        ("My table\na,b\n1,2\n", ["line 2", "title"]),
        ("My table,\na,b\n1,2\n", ["line 2", "title"]),
        ("a, b\n1,2\n3, 4\n", ["line 3", "space after"]),
        ("a,b,a\n1,2,3\n", ["line 1", "two columns named `a`"]),
        ("a,b\n1,\"2\n3,4\n", ["line 2", "quote that closes"]),
        ("a,b\n1,\"2\n3,\"4\"\n", ["line 2", "quote that closes"]),
        ("a,b\n\"Hi\" she said,2\n", ["line 2", "quote that closes"]),
        ("a,b\n1,\0\n", ["line 2", "binary"]),
        (&endless, ["line 3", "limit of 16 MiB"]),
    ] {
        assert_refused(read("a.csv", content), &["a.csv", words[0], words[1]]);
    }
}

#[test]
fn every_frame_of_zstd_is_read_and_a_cut_one_is_refused() {
    let skippable = b"\x50\x2a\x4d\x18\x01\0\0\0!".to_vec();
    let frames = [skippable, zstd("{\"a\": 1}\n{\"a\""), zstd(": 2}")].concat();
    assert_eq!(read("a.jsonl.zst", &frames).unwrap(), json!([{"a": 1}, {"a": 2}]));
    assert_refused(read("a.jsonl.zst", &frames[..frames.len() - 2]), &["a.jsonl.zst", "cut short"]);
}

#[test]
fn the_same_bytes_under_another_extension_are_cached_apart() {
    let folder = folder();
    let key = |name| {
        cache_name(&DataFiles::new(vec![write(&folder, name, "text\na,b")]).unwrap(), "").unwrap()
    };
    assert_eq!(key("a.csv"), key("b.csv"));
    assert_ne!(key("a.csv"), key("a.tsv"));
}

/// Two rows, laid out as pyarrow does.
fn conversations(row_groups: usize, codec: Compression) -> Vec<u8> {
    let columns = "
        optional group messages (LIST) { repeated group list { optional group element {
            optional binary role (STRING); optional binary content (STRING);
            optional binary arguments (JSON);
        } } }
        optional group image { optional binary bytes; optional binary path (STRING); }
        optional binary text (STRING);";
    let leaves: [Leaf; _] = [
        (&["user", "assistant"], &[4, 4, 1], &[0, 1, 0]),
        (&["[1]"], &[4, 3, 1], &[0, 1, 0]),
        (&["{\"x\": 1}"], &[3, 4, 1], &[0, 1, 0]),
        (&["\0\u{1}"], &[2, 0], &[0, 0]),
        (&[], &[1, 0], &[0, 0]),
        (&["é"], &[0, 1], &[0, 0]),
    ];
    parquet_file(columns, &leaves, row_groups, codec)
}

#[test]
fn parquet_gives_nested_values_nulls_and_json_under_every_codec() {
    let messages = json!([
        {"role": "user", "content": "[1]", "arguments": null},
        {"role": "assistant", "content": null, "arguments": {"x": 1}},
    ]);
    let first = json!({"messages": messages, "text": null, "image": {"binary": true}});
    let second = json!({"messages": [], "text": "é", "image": {"binary": true}});
    let (zstd, gzip) =
        (Compression::ZSTD(Default::default()), Compression::GZIP(Default::default()));
    for codec in [Compression::UNCOMPRESSED, Compression::SNAPPY, zstd, gzip] {
        let records = read("a.parquet", conversations(2, codec)).unwrap();
        assert_eq!(records, json!([first, second, first, second]));
    }
}

#[test]
fn a_flawed_parquet_file_is_named_and_never_panics() {
    let texts = |texts: &[&str]| {
        let leaf: Leaf = (texts, &[], &[]);
        parquet_file("required binary text (STRING);", &[leaf], 1, Compression::SNAPPY)
    };
    assert_refused(read("a.parquet", texts(&["a", "bad"])), &["a.parquet", "row 2: it is bad"]);
    assert_refused(read("a.parquet", texts(&[&"a".repeat(17 << 20)])), &["row 1", "16 MiB"]);
    assert_refused(read("a.parquet.zst", zstd(texts(&["a"]))), &["unpack it"]);
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\n";
    assert_refused(read("a.parquet", pointer), &["git lfs pull"]);

    let whole = conversations(1, Compression::UNCOMPRESSED);
    assert_refused(read("a.parquet", &whole[..whole.len() - 1]), &["a.parquet", "cut short"]);
    let mut panics_caught = 0;
    for (at, flip) in (0..whole.len()).flat_map(|at| [(at, 0x01), (at, 0x42)]) {
        let mut damaged = whole.clone();
        damaged[at] ^= flip;
        if let Err(error) = read("a.parquet", damaged) {
            panics_caught += usize::from(error.to_string().contains("do not agree"));
            assert_refused(Err::<(), _>(error), &["a.parquet"]);
        }
    }
    assert!(panics_caught > 0, "no damage reaches the guard");
}
