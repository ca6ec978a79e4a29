//! Records as people have them.

use serde_json::{Value, json};

use crate::accel::Cpu;
use crate::data::fixture::{Fixture, chat};
use crate::data::{BatchInfo, Dataset, PreferenceDataset};
use crate::test_files::{assert_refused, write};
use crate::{Device, Result};

const TEMPLATE: &str = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:\
    {{ m.content.strip() }}{{ m.tool_calls | map(attribute='function') | list | tojson if 'tool_calls' in m }}\
    <s>|{% endfor %}{{ 'a:' if add_generation_prompt }}";

fn fixture() -> Fixture {
    Fixture::with_markers(TEMPLATE, &[])
}

fn exchange() -> Value {
    chat(&[("user", "q"), ("assistant", "x")])
}

fn exchange_with(key: &str, value: Value) -> Value {
    let mut record = exchange();
    record[key] = value;
    record
}

#[test]
fn every_form_of_a_conversation_gives_the_same_sample_and_no_warning() {
    let expected = "s:be<s>|u:q\n\ni<s>|a:[42<s>]|";
    let messages =
        chat(&[("system", "be"), ("user", "q\n\ni"), ("assistant", "42")])["messages"].take();
    let turn = |from, value| json!({"from": from, "value": value});
    let [system, question, answer] = [0, 1, 2].map(|index| messages[index].clone());
    for record in [
        json!({"system": "be", "instruction": "q", "input": "i", "output": 42, "text": ""}),
        json!({"System": "be", "INSTRUCTION": "q", "Input": "i", "Output": "42"}),
        json!({"system": "be", "instruction": "q", "context": "i", "response": "42"}),
        json!({"conversations": [turn("system", "be"), turn("human", "q\n\ni"), turn("gpt", "42")]}),
        json!({"messages": messages.to_string(), "tools": "", "label": "True", "prompt": null}),
        json!({"system": "be", "prompt": [question], "completion": [answer]}),
        json!({"prompt": json!([system, question]).to_string(), "completion": "42"}),
    ] {
        assert_eq!(fixture().record(record.clone()), expected, "{record}");
        assert_eq!(fixture().warnings(&[record]), [""; 0]);
    }
    let with_history =
        json!({"instruction": "q", "input": "", "output": "x", "history": [["p", "w"]]});
    assert_eq!(fixture().record(with_history), "u:p<s>|a:[w<s>]|u:q<s>|a:[x<s>]|");
}

#[test]
fn every_form_of_a_tool_call_gives_the_same_sample() {
    let function = json!({"name": "f", "arguments": {"n": 1}});
    let as_text = json!({"name": "f", "arguments": r#"{"n":1}"#});
    for call in [
        json!({"role": "assistant", "content": "", "tool_calls": [{"function": function}]}),
        json!({"role": "assistant", "content": null, "tool_calls": [{"id": null, "function": as_text}]}),
        json!({"role": "assistant", "tool_calls": json!([{"function": as_text}]).to_string()}),
        json!({"role": "assistant", "content": null, "function_call": as_text}),
        json!({"from": "function_call", "value": function.to_string()}),
    ] {
        let result = json!({"role": "function", "content": {"m": 2}});
        let answer = json!({"role": "assistant", "content": "x", "tool_calls": []});
        let record = json!({"messages": [exchange()["messages"][0], call, result, answer], "tools": [r#"{"name":"f"}"#]});
        assert_eq!(
            fixture().record(record),
            r#"[{"name": "f"}]u:q<s>|a:[[{"name": "f", "arguments": {"n": 1}}]<s>]|t:{"m": 2}<s>|a:[x<s>]|"#
        );
    }
    let mut record = exchange();
    record["messages"][1]["tool_calls"] =
        json!([{"function": {"name": "f", "arguments": {"a": null, "b": null}}}]);
    assert!(fixture().warnings(&[record.clone()])[0].contains("2 null arguments"));
    record["messages"][1]["tool_calls"][0]["function"]["arguments"] = json!("{n: 1}");
    assert_refused(
        fixture().open_record(&record),
        &["message 2", "`arguments` is text that is not JSON"],
    );
}

#[test]
fn unused_keys_are_counted_in_every_form() {
    let records = [
        json!({"prompt": "q", "input": "i", "completion": "x", "system": "s"}),
        json!({"text": "t", "label": 0, "id": 1}),
        json!({"instruction": "q", "output": "x", "text": "qx", "id": 2}),
        exchange_with("id", json!(3)),
    ];
    let unused = |key, count| format!("`{key}` is not used, in {count}");
    let [input, label, system, text] =
        ["input", "label", "system", "text"].map(|key| unused(key, "1 record"));
    assert_eq!(
        fixture().warnings(&records),
        [unused("id", "3 records"), input, label, system, text]
    );

    let endless = Vec::from_iter((0..100).map(|key| json!({"text": "t", format!("k{key}"): 1})));
    let warnings = fixture().warnings(&endless);
    assert_eq!(
        (warnings.len(), &*warnings[40]),
        (41, "still more keys are not used, in 60 places")
    );
}

#[test]
fn a_key_that_excludes_is_honoured_or_refused_by_name() {
    let excluding = [
        ("weight", json!("0")),
        ("train", json!(false)),
        ("loss_mask", json!(0.0)),
        ("masked", json!("True")),
        ("label", json!("false")),
    ];
    for (key, value) in excluding {
        let dropped = format!("1 record dropped, which `{key}` marks as not to be learnt");
        assert_eq!(fixture().warnings(&[exchange(), exchange_with(key, value.clone())]), [dropped]);
        let mut record =
            chat(&[("user", "q"), ("assistant", "x"), ("user", "r"), ("assistant", "y")]);
        record["messages"][1][key] = value;
        assert_eq!(fixture().record(record), "u:q<s>|a:x<s>|u:r<s>|a:[y<s>]|");
    }
    for (key, value) in [("mask", json!(true)), ("loss_mask", json!([1, 0])), ("label", json!(0))] {
        assert_refused(fixture().open_record(&exchange_with(key, value)), &[key, "columns"]);
    }
    assert_refused(
        fixture().open_record(&exchange_with("label", json!(false))),
        &["`label` marks"],
    );
    let mut record = exchange();
    record["messages"][1]["weight"] = json!("low");
    assert_refused(fixture().open_record(&record), &["message 2: its `weight`"]);
}

#[test]
fn a_list_that_python_saved_as_text_is_refused_by_name() {
    let text = "[{'role': 'user', 'content': 'q'}]";
    for record in [json!({"messages": text}), json!({"prompt": text, "completion": text})] {
        assert_refused(fixture().open_record(&record), &["Python value saved as text"]);
    }
}

#[test]
fn columns_give_other_names() {
    let mut fixture = fixture();
    let record = json!({"ask": "q", "say": "x", "text": "t", "good": 1});
    fixture.columns = &["instruction=ask", "output=say", "weight=good"];
    assert_eq!(fixture.record(record.clone()), "u:q<s>|a:[x<s>]|");
    assert_eq!(
        fixture.warnings(std::slice::from_ref(&record)),
        ["`text` is not used, in 1 record"]
    );
    fixture.columns = &["messages=turns", "role=who", "content=what", "mask="];
    let turns =
        json!({"turns": [{"who": "User", "what": "q"}, {"who": "bot", "what": "x", "mask": 1}]});
    assert_eq!(fixture.record(turns), "u:q<s>|a:[x<s>]|");
    for (columns, words) in [
        (&["ask=prompt"][..], "did you mean prompt=ask"),
        (&["ask"], "KEY=NAME"),
        (&["instruction=aks", "output=say"], "no `aks`"),
        (&["prompt=aks", "completion=sya"], "no `aks`"),
    ] {
        fixture.columns = columns;
        assert_refused(fixture.open_record(&record), &[words]);
    }
}

fn open_pairs(fixture: &Fixture, records: Value, seq_len: usize) -> Result<PreferenceDataset> {
    let path = write(&fixture.folder, "a.json", records.to_string());
    fixture.options(seq_len).open_preferences([path], &fixture.tokenizer)
}

#[test]
fn every_form_of_a_preference_pair_gives_the_sides_that_trl_has() -> Result<()> {
    let fixture = fixture();
    let [q, x, y] = [("user", "q"), ("assistant", "x"), ("assistant", "y")]
        .map(|turn| chat(&[turn])["messages"][0].take());
    let (chats, texts) = (["u:q<s>|a:[x<s>|]", "u:q<s>|a:[y<s>|]"], ["q[ x<s>]", "q[ y<s>]"]);
    for (record, expected) in [
        (json!({"prompt": "q", "chosen": " x", "rejected": " y<s>"}), texts),
        (json!({"chosen": "q x", "rejected": "q y"}), texts),
        (json!({"prompt": [q], "chosen": [x], "rejected": [y]}), chats),
        (json!({"chosen": [q, x], "rejected": json!([q, y]).to_string()}), chats),
        (json!({"prompt": "q", "chosen": [q, x], "rejected": [q, y]}), chats),
        (json!({"conversations": [q], "chosen": x, "rejected": y}), chats),
        (json!({"instruction": "q", "chosen": "x", "rejected": "y"}), chats),
    ] {
        let pairs = open_pairs(&fixture, json!([record]), 99)?;
        let pair = pairs.sample(0)?;
        assert_eq!([pair.chosen, pair.rejected].map(|side| fixture.bracketed(&side)), expected);
        assert_eq!(pairs.changes(), [], "{record}");
        assert_refused(fixture.open_record(&record), &["preference pair", "PreferenceDataset"]);
    }
    assert_refused(open_pairs(&fixture, json!([exchange()]), 99), &["no `chosen`"]);
    let unnamed = json!([{"question": "q", "chosen": "x", "rejected": "y"}]);
    assert_refused(open_pairs(&fixture, unnamed, 99), &["no prompt", "instruction=question"]);
    Ok(())
}

#[test]
fn a_pair_is_cut_or_dropped_as_one_and_batched_in_one_row() -> Result<()> {
    let pair = |prompt, chosen| json!({"prompt": prompt, "chosen": chosen, "rejected": "y"});
    let records = json!([pair("q", "x"), pair("qqqq", "x"), pair("q", "xxxx")]);
    let pairs = open_pairs(&fixture(), records, 3)?;
    let changes = Vec::from_iter(pairs.changes().into_iter().map(|change| change.description));
    assert!(changes[0].starts_with("1 record cut") && changes[1].starts_with("1 record dropped"));
    let info = pairs.batch_info(&mut (0..pairs.len()))?;
    assert_eq!(info, BatchInfo::new(2).with_max_len(3));
    let batch = pairs.collate(
        &Device::new(Cpu::with_threads(1)?),
        vec![pairs.sample(0)?, pairs.sample(1)?],
        &info,
    )?;
    assert_eq!(batch.context.positions(), Some(vec![0, 1, 0, 1, 0, 1, 2, 0, 1]));
    Ok(())
}

#[test]
fn a_side_key_changes_no_records_form() {
    let record = json!({"prompt": "q", "completion": "x", "conversation": "c-17", "label": "no"});
    assert_eq!(fixture().record(record.clone()), "q[x<s>]");
    assert_eq!(fixture().warnings(&[record]).len(), 2);
    assert_eq!(fixture().record(json!({"prompt": "q", "completion": "", "text": "xy"})), "x[y<s>]");
}

#[test]
fn the_advice_for_a_preference_pair_works() {
    let messages = exchange()["messages"].take();
    for (record, advice) in [
        (json!({"prompt": "q", "chosen": "x", "rejected": "y"}), &["completion=chosen"]),
        (json!({"chosen": "qx", "rejected": "qy"}), &["text=chosen"]),
        (json!({"chosen": messages, "rejected": messages}), &["messages=chosen"]),
    ] {
        let mut fixture = fixture();
        assert_refused(fixture.open_record(&record), advice);
        fixture.columns = advice;
        assert!(fixture.record(record).contains("[x<s>]"));
    }
}

#[test]
fn a_pair_with_an_answer_that_is_not_to_be_learnt_is_refused() {
    let mut chosen =
        chat(&[("assistant", "x"), ("user", "r"), ("assistant", "z")])["messages"].take();
    chosen[2]["weight"] = json!(0);
    let [question, rejected] = [0, 1].map(|index| json!([exchange()["messages"][index]]));
    let record = json!({"prompt": question, "chosen": chosen, "rejected": rejected});
    assert_refused(
        open_pairs(&fixture(), json!([record]), 99),
        &["`chosen` has an answer that is marked"],
    );
}
