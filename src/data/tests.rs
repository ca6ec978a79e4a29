//! From files on disk to the samples that a model sees.

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::fixture::{Fixture, TURNS, chat};
use super::text::BUILTIN_TEXT;
use super::tokenizer::fixtures::{byte_level, sentencepiece};
use super::*;
use crate::accel::Cpu;
use crate::test_files::{assert_refused, folder, saved_forms, write};
use crate::{Device, Result};

fn two_turns() -> Value {
    chat(&[
        ("system", "be"),
        ("user", "the otter?"),
        ("assistant", "the otter"),
        ("user", "é"),
        ("assistant", " no\n"),
    ])
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

#[test]
fn a_window_starts_at_the_last_target_of_the_one_before() {
    let fixture = Fixture::bytes();
    assert_eq!(fixture.shown(&fixture.open("a.txt", "abcdefgh", 3).unwrap()), ["a[bcd]", "d[efg]"]);
    assert_refused(
        fixture.open("a.txt", "abcdefg", 7),
        &["a.txt", "8 tokens", "has 7", "--seq-len 6"],
    );
    let fingerprint = |text| fixture.open("a.txt", text, 1).unwrap().fingerprint();
    assert_eq!(fingerprint("abc"), format!("3 tokens with hash {:016x}", 2288267609076171107u64));
    assert_ne!(fingerprint("abc"), fingerprint("acb"));
}

#[test]
fn every_saved_form_gives_the_clean_files_samples() {
    let fixture = Fixture::new(Some(byte_level()), TURNS);
    let records = [
        two_turns(),
        json!({"text": "a \"}\" \\ [é", "id": 7}),
        json!({"prompt": "a", "completion": "b"}),
    ];
    let lines = records.each_ref().map(Value::to_string);
    let spread = records.each_ref().map(|record| format!("{record:#}"));
    let record_forms = [
        ("d'été.jsonl", lines.join("\n") + "\n"),
        ("blank.JSONL", format!("\n{}\n \n", lines.join("\n\n"))),
        ("joined.ndjson", lines.join("\n\u{feff}")),
        ("mac.jsonl.txt", lines.join("\r")),
        ("lines.json", lines.join("\n")),
        ("array.json", format!("{:#}", json!(records))),
        ("array.jsonl", json!(records).to_string()),
        ("spread.json", spread.join("\n")),
    ];
    for forms in [&record_forms[..], &[("contes d'été.txt", "the café\n\nthe otter\n".repeat(30))]]
    {
        let clean = fixture.open(forms[0].0, &forms[0].1, 99).unwrap().fingerprint();
        for (name, text) in forms {
            for bytes in saved_forms(text) {
                for (name, bytes) in
                    [(format!("{name}.gz"), gzipped(&bytes)), (name.to_string(), bytes)]
                {
                    assert_eq!(
                        fixture.open(&name, bytes, 99).unwrap().fingerprint(),
                        clean,
                        "{name}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_loss_covers_exactly_the_answers_and_their_end_markers() {
    let expected = "system: be<s>\nuser: the otter?<s>\nassistant: [the otter<s>]\nuser: é<s>\nassistant: [ no\n<s>]\n";
    // These tokens hold no space before an answer.
    let template = TURNS.replace(": ", ":|");
    assert_eq!(
        Fixture::new(Some(byte_level()), &template).record(two_turns()),
        expected.replace(": ", ":|")
    );
    // With no special token, all that follows an answer ends it.
    assert_eq!(Fixture::bytes().record(two_turns()), expected.replace("<s>]\n", "<s>\n]"));
}

#[test]
fn answers_are_found_whatever_the_template_does_around_them() {
    let shown = |template: &str, record| Fixture::new(Some(byte_level()), template).record(record);
    let trims = "{% for m in messages %}|{{ m.content | trim }}<s>{% endfor %}";
    assert_eq!(shown(trims, two_turns()), "|be<s>|the otter?<s>|[the otter<s>]|é<s>|[no<s>]");
    // No prefix of this conversation renders as a prefix of its text.
    let counts = "{{ messages | length }}{% for m in messages %}|{{ m.content }}<s>{% endfor %}!";
    assert_eq!(
        shown(counts, chat(&[("user", "a"), ("assistant", "a<s>a"), ("user", "a")])),
        "3|a<s>|[a<s>a<s>]|a<s>!"
    );

    let calls = "{{ tools | tojson if not add_generation_prompt }}{% for m in messages %}|{{ (m.content or '').split('</think>')[-1] }}\
        {% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<s>{% endfor %}{{ '|' if add_generation_prompt }}";
    let mut record = chat(&[
        ("user", "a"),
        ("assistant", ""),
        ("tool", "b"),
        ("assistant", "hm</think>c"),
        ("assistant", "d"),
    ]);
    record["messages"][1] =
        json!({"role": "assistant", "content": null, "tool_calls": [{"name": "<é>", "x": 1e-7}]});
    (record["messages"][4]["weight"], record["tools"]) = (json!(0), json!(r#"{"f":1}"#));
    assert_eq!(
        shown(calls, record),
        r#"{"f": 1}|a<s>|[[{"name": "<é>", "x": 1e-07}]<s>]|b<s>|[c<s>]|d<s>"#
    );
}

#[test]
fn an_ending_never_takes_in_the_next_turn_and_a_lost_tool_call_is_refused() {
    let fixture = Fixture::new(
        Some(byte_level()),
        "{% for m in messages %}<{{ m.content }}>\n{% endfor %}<s>",
    );
    let mut record = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]);
    record["system"] = json!("z");
    assert_eq!(fixture.record(record.clone()), "<z>\n<a>\n<[b>\n]<c>\n<[d>\n<s>]");
    record["messages"][1]["tool_calls"] = json!([{"function": {"name": "f"}}]);
    assert_refused(
        fixture.open("a.jsonl", record.to_string(), 99),
        &["does not write the tool call"],
    );
}

#[test]
fn a_start_token_is_never_doubled() {
    let fixture = Fixture::new(
        Some(sentencepiece()),
        "{{ bos_token }}{% for m in messages %}{{ m.content }}.{% endfor %}",
    );
    for record in
        [chat(&[("user", "a"), ("assistant", "b")]), json!({"text": "<s>a"}), json!({"text": "a"})]
    {
        let tokens = fixture.open("a.jsonl", record.to_string(), 99).unwrap().sample(0).unwrap();
        assert_eq!(tokens.ids().take_while(|&id| id == 0).count(), 1, "{record}");
    }
}

#[test]
fn prompts_are_read_and_not_learnt() {
    let fixture = Fixture::new(Some(byte_level()), &TURNS.replace(": ", ":"));
    assert_eq!(
        fixture.record(json!({"prompt": "Q: x\n", "completion": "y", "text": null})),
        "Q: x\n[y<s>]"
    );
    assert_eq!(fixture.record(json!({"text": "xyz<s>"})), "x[yz<s>]");
    let turns = chat(&[("user", "a"), ("assistant", "b"), ("user", "c")]);
    let answer = json!([{"role": "assistant", "content": [{"type": "text", "text": "d"}]}]);
    let shown = fixture.record(json!({"prompt": turns["messages"], "completion": answer}));
    assert!(shown.ends_with("assistant:b<s>\nuser:c<s>\nassistant:[d<s>]\n"), "{shown}");
}

#[test]
fn records_of_unequal_length_lie_end_to_end_with_their_end_tokens_as_targets() -> Result<()> {
    let fixture = Fixture::new(Some(byte_level()), TURNS);
    let set = fixture.open("a.jsonl", "{\"text\": \"xy\"}\n{\"text\": \"wxyz\"}", 99)?;
    assert_eq!(set.batch_info(&mut (0..1))?, BatchInfo::new(2).with_max_len(2));
    assert_eq!(set.batch_info(&mut (0..2))?, BatchInfo::new(6).with_max_len(4));
    let Batch { inputs, targets, context } =
        collate_tokens(&Device::new(Cpu::with_threads(1)?), &[set.sample(0)?, set.sample(1)?], 4)?;
    let (inputs, targets) = (inputs.to_ids()?, targets.to_ids()?);
    assert_eq!(inputs[..2], inputs[3..5]);
    assert_eq!(targets, [inputs[1], 0, inputs[3], inputs[4], inputs[5], 0]);
    assert_eq!(context.positions(), Some(vec![0, 1, 0, 1, 2, 3]));
    Ok(())
}

#[test]
fn long_records_are_split_or_cut_and_counted() {
    let (fixture, pair) = (
        Fixture::bytes(),
        |prompt, completion| json!({"prompt": prompt, "completion": completion}),
    );
    let records = [
        json!({"text": "abcdef"}),
        pair("ab", "cdef"),
        pair("abcd", "e"),
        json!({"text": " "}),
        chat(&[("user", "a")]),
    ];
    let set = fixture.open("a.json", json!(records).to_string(), 3).unwrap();
    assert_eq!(fixture.shown(&set), ["a[bcd]", "d[ef]", "ab[cd]"]);
    let changes =
        Vec::from_iter(set.changes().into_iter().map(|change| change.description)).join("; ");
    for words in [
        "1 record split",
        "1 record cut",
        "out 2 tokens",
        "1 record dropped, with no answer",
        "2 records dropped",
    ] {
        assert!(changes.contains(words), "{changes}");
    }
    assert_refused(
        fixture.open("a.jsonl", records[2].to_string(), 3),
        &["no answer within the first 3", "--seq-len"],
    );
    assert_refused(fixture.open("a.jsonl", records[4].to_string(), 3), &["nothing to learn"]);
}

#[test]
fn a_file_may_end_exactly_at_a_chunk_of_the_reader() {
    let fixture = Fixture::bytes();
    for len in [(256 << 10) - 1, 256 << 10, (256 << 10) + 1] {
        // The last character lies before, at or across the end of the first chunk.
        let text = "a".repeat(len - 2) + "é";
        let path = write(&fixture.folder, "a.txt.gz", gzipped(text.as_bytes()));
        let mut read = String::new();
        let mut last_chunks = 0;
        let outcome = formats::Reader::open(&path).unwrap().for_each_text(|chunk| {
            read.push_str(chunk.text);
            last_chunks += usize::from(chunk.is_last);
            Ok(())
        });
        assert!(outcome.is_ok() && read == text && last_chunks == 1, "{len} bytes");
    }
}

#[test]
fn a_bad_record_is_named_by_its_line() {
    let fixture = Fixture::new(
        None,
        &format!("{{{{ raise_exception('no x') if messages[0].content == 'x' }}}}{TURNS}"),
    );
    let (deep, long) = (
        format!("{{\"text\": {}", "[".repeat(9999)),
        format!("{{\"text\": \"{}\"}}", "a".repeat(17 << 20)),
    );
    for (line, words) in [
        (r#"{"text": "a"#, "malformed"),
        (r#"{'text': 'a'}"#, "malformed"),
        (r#""text""#, "not a JSON object"),
        (r#"{"txet": "a"}"#, "did you mean `text`"),
        (r#"{"prompt": "a", "completon": "b"}"#, "did you mean `completion`"),
        (r#"{"question": "a", "answer": "b"}"#, "instruction=question,output=answer"),
        (r#"{"text": 3}"#, "not a string"),
        (r#"{"messages": [{"role": "asistant", "content": "a"}]}"#, "did you mean `assistant`"),
        (r#"{"messages": [{"role": "user", "contnet": "a"}]}"#, "message 1: it has `contnet`"),
        (r#"{"messages": [{"role": "assistant", "content": "x"}]}"#, "refuses it (no x)"),
        (&deep, "limit of 128"),
        (&long, "limit of 16 MiB"),
    ] {
        let good = r#"{"text": "fine"}"#;
        assert_refused(
            fixture.open("a.jsonl", format!("{good}\n\n{line}\n{good}\n"), 99),
            &["a.jsonl", "line 3", words],
        );
        assert_refused(
            fixture.open("a.json", format!("[\n{good},\n{line},\n{good}]"), 99),
            &["a.json", words],
        );
    }
    assert_refused(fixture.open("a.json", "[{\"text\": \"fine\"},\n", 99), &["closing `]`"]);
    assert_refused(fixture.open("a.json", "[{\"text\":\n\n fine}]", 99), &["line 3"]);
}

#[test]
fn a_template_that_cannot_work_stops_only_conversations() {
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    for (template, words) in [
        ("{% if", "cannot be read"),
        ("none", "leaves the answers out"),
        (endless, "too many steps"),
    ] {
        let fixture = Fixture::new(None, template);
        assert_refused(fixture.open("a.jsonl", two_turns().to_string(), 99), &[words]);
        assert_eq!(fixture.record(json!({"text": "ab"})), "a[b]");
    }
}

#[test]
fn files_that_are_no_data_are_refused() {
    let mut fixture = Fixture::bytes();
    for (name, content, words) in [
        ("a.txt", &b""[..], "is empty"),
        ("b.txt", b"\xef\xbb\xbf\r\n", "is empty"),
        ("b.jsonl", b"\n", "is empty"),
        ("c.txt", b"\x89PNG\0\0", "binary"),
        ("d.txt", b"one\ncaf\xe9", "line 2"),
        ("g.txt.gz", &gzipped(b"some text")[..20], "cut short"),
        ("g.tar.gz", b"x", "unpack"),
        ("h.parquet", b"PAR1", "not Parquet"),
    ] {
        assert_refused(fixture.open(name, content, 1), &[name, words]);
    }
    fixture.vocabulary_size = 122;
    assert_refused(fixture.open("a.txt", "the z", 1), &["id 122", "reads bytes"]);
}

#[test]
fn a_folder_gives_its_files_of_one_kind_in_order() {
    let (fixture, data) = (Fixture::new(Some(byte_level()), TURNS), folder());
    let open = |seq_len| fixture.open_all(&[data.path().into()], seq_len);
    assert_refused(open(1), &["no .jsonl"]);
    std::fs::create_dir(data.path().join("c")).unwrap();
    let texts = [("c/a.txt", "z"), ("b.txt", "xy"), (".hidden.txt", "q"), ("README.md", "q")]
        .map(|(name, text)| write(&data, name, text));
    assert_eq!(fixture.shown(&open(3).unwrap()), ["x[y<s>z]"]);
    let records = write(&data, "d.jsonl", r#"{"text": "w"}"#);
    assert_eq!(fixture.shown(&open(3).unwrap()), ["w[<s>]"]);
    assert_refused(fixture.open_all(&[records, texts[0].clone()], 3), &["of one kind"]);
}

#[test]
fn images_are_read_gzipped_or_not_and_flaws_are_named() -> Result<()> {
    let idx = |sizes: &[u32], bytes: &[u8]| {
        [
            &[0, 0, 8, sizes.len() as u8],
            &Vec::from_iter(sizes.iter().flat_map(|size| size.to_be_bytes()))[..],
            bytes,
        ]
        .concat()
    };
    let (data, pixels) = (folder(), Vec::from_iter((0..2 * 784).map(|at| (at / 7) as u8)));
    let open = || ImageDataset::open([data.path()]);
    assert_refused(open(), &["no IDX images"]);
    write(&data, "train-images-idx3-ubyte.gz", gzipped(&idx(&[2, 28, 28], &pixels)));
    assert_refused(open(), &["labels are missing"]);
    write(&data, "train-labels.idx1-ubyte", idx(&[2], &[3, 9]));
    assert!(ImageDataset::folders_with_test_sets(&[data.path().into()]).is_empty());
    write(&data, "t10k-labels-idx1-ubyte", idx(&[1], &[5]));
    for (content, words) in [
        (idx(&[1, 28, 28], &pixels[..783]), "fewer bytes"),
        (idx(&[u32::MAX, 28, 28], &pixels), "fewer bytes"),
        (idx(&[1, 28, 28], &pixels), "more bytes"),
        (idx(&[2, 28, 28], &pixels), "1 labels for the 2 images"),
        (idx(&[1, 32, 32], &pixels), "[32, 32]"),
        (b"text".into(), "not an IDX file"),
    ] {
        write(&data, "t10k-images-idx3-ubyte", content);
        assert_refused(ImageDataset::open_test([data.path()]), &["t10k", words]);
    }
    assert_eq!(open()?.sample(1)?, Image { pixels: pixels[784..].into(), label: 9 });
    write(&data, "train-labels.idx1-ubyte", idx(&[2], &[3, 10]));
    assert_refused(open(), &["label 2 is 10"]);
    Ok(())
}

#[test]
fn the_builtin_text_is_plain_ascii_on_every_checkout() {
    assert!(BUILTIN_TEXT.starts_with("The "));
    assert!(BUILTIN_TEXT.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')));
}

#[test]
fn one_title_does_not_make_a_split_of_a_folder_of_texts() {
    let (fixture, books) = (Fixture::bytes(), folder());
    for name in ["a.txt", "b.txt", "the-night-train.txt"] {
        write(&books, name, "xy");
    }
    assert_refused(
        fixture.open_all(&[books.path().into()], 1),
        &["2 more are in no split", ":all"],
    );
    let all = format!("{}:all", books.path().display());
    assert_eq!(fixture.open_all(&[all.into()], 1).unwrap().len(), 5);
}
