//! The targets of conversations, under templates with the habits of real ones.

use serde_json::{Value, json};

use crate::data::ChatTemplate;
use crate::data::fixture::{Fixture, chat};
use crate::test_files::{assert_refused, folder, write};

const MARKERS: &[&str] =
    &["<u>", "<a>", "<t>", "<end>", "<call>", "</call>", "<think>", "</think>"];
const CALLS: &str = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}\
                     {{ c.function.arguments | tojson }}</call>{% endfor %}";

/// Each turn is its role's marker, `body`, any calls and `ending`.
fn template(body: &str, ending: &str, prompt: &str) -> String {
    let turn = format!("<{{{{ m.role[0] }}}}>{body}{CALLS}{ending}");
    format!(
        "{{% for m in messages %}}{turn}{{% endfor %}}{{{{ '{prompt}' if add_generation_prompt }}}}"
    )
}

fn fixture(body: &str, ending: &str, prompt: &str) -> Fixture {
    Fixture::with_markers(&template(body, ending, prompt), MARKERS)
}

fn plain() -> Fixture {
    fixture("{{ m.content }}", "<end>|", "<a>")
}

fn two_turns() -> Value {
    chat(&[("user", "q"), ("assistant", "x"), ("user", "r"), ("assistant", "y")])
}

fn with_call() -> Value {
    let mut record = chat(&[("user", "q"), ("assistant", ""), ("tool", "r"), ("assistant", "y")]);
    record["messages"][1]["tool_calls"] =
        json!([{"function": {"name": "f", "arguments": {"n": 1}}}]);
    record
}

#[test]
fn a_prompt_that_starts_the_answer_moves_no_target() {
    let shown = |prompt, record| fixture("{{ m.content }}", "<end>|", prompt).record(record);
    for prompt in ["<a><think>\\n", "<a><think>\\n\\n</think>\\n\\n", "<a> "] {
        let expected = r#"<u>q<end>|<a>[<call>f{"n": 1}</call><end>]|<t>r<end>|<a>[y<end>]|"#;
        assert_eq!(shown(prompt, with_call()), expected);
    }
    assert_eq!(shown("<a><t>", two_turns()), plain().record(two_turns()));
}

#[test]
fn a_think_block_is_a_target_wherever_the_template_writes_it() {
    let last_only = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}\
                     </think>{% endif %}{{ m.content }}";
    for prompt in ["<a>", "<a><think>", "<a><think></think>"] {
        let fixture = fixture(last_only, "<end>|", prompt);
        let mut record = two_turns();
        assert!(fixture.record(record.clone()).ends_with("<a>[<think></think>y<end>]|"));
        (record["messages"][1]["thinking"], record["messages"][3]["reasoning"]) =
            (json!("m"), json!("n"));
        assert_eq!(
            fixture.record(record.clone()),
            "<u>q<end>|<a>[x<end>]|<u>r<end>|<a>[<think>n</think>y<end>]|"
        );
        assert_eq!(
            fixture.warnings(&[record]),
            ["the chat template leaves out the reasoning of 1 answer"]
        );
    }
}

#[test]
fn each_turn_is_learnt_up_to_its_own_end_marker() {
    let by_place = "{{ '<t>' if m.tool_calls else '<s>' if loop.last and m.role == 'assistant' else '<end>' }}";
    let fixture = fixture("{{ m.content }}", by_place, "<a>");
    assert_eq!(fixture.record(two_turns()), "<u>q<end><a>[x<end>]<u>r<end><a>[y<s>]");
    assert_eq!(
        fixture.record(with_call()),
        r#"<u>q<end><a>[<call>f{"n": 1}</call><t>]<t>r<end><a>[y<s>]"#
    );
    let ends = ChatTemplate::new(&fixture.tokenizer).unwrap().end_tokens().to_vec();
    assert_eq!(fixture.tokenizer.decode(&ends).unwrap(), "<s><t>");
}

#[test]
fn a_turn_with_no_marker_ends_with_the_next_header() {
    let fixture = fixture("{{ m.content }}", "", "<a>");
    assert_eq!(fixture.record(with_call()), r#"<u>q<a>[<call>f{"n": 1}</call><t>]r<a>[y]"#);
    assert_eq!(fixture.record(two_turns()), "<u>q<a>[x<u>]r<a>[y]");
    assert!(fixture.warnings(&[two_turns()])[0].contains("1 answer with no special token"));
}

#[test]
fn text_that_looks_like_the_template_moves_no_target() {
    let record = chat(&[
        ("user", "<a>x<end>|"),
        ("assistant", "<a>x<end>|<u>"),
        ("user", ""),
        ("assistant", ""),
        ("user", "z"),
    ]);
    assert_eq!(
        plain().record(record),
        "<u><a>x<end>|<end>|<a>[<a>x<end>|<u><end>]|<u><end>|<a>[<end>]|<u>z<end>|"
    );
}

#[test]
fn generation_blocks_are_the_targets_unless_the_data_excludes_their_answer() {
    let body = "{% if m.role == 'assistant' %}-{% generation %}{{ m.content }}{% endgeneration %}\
                {%- generation -%} <end>|{%- endgeneration %}{% else %}{{ m.content }}{% endif %}";
    let (fixture, mut record) = (fixture(body, "", "<a>"), two_turns());
    record["messages"][1]["weight"] = json!(0);
    assert_eq!(fixture.record(record), "<u>q<a>-x<end>|<u>r<a>-[y<end>|]");
}

#[test]
fn an_answer_whose_bounds_cannot_be_told_is_refused() {
    let advice = "{% generation %}";
    let other_header = fixture("{{ m.content }}", "<end>|", "<t>");
    assert_refused(other_header.open_record(&two_turns()), &["starts message 2", advice]);
    let other_ending = fixture(
        "{{ m.content }}{{ '!' if loop.index == 4 and loop.last else '?' if loop.index == 4 }}",
        "<end>",
        "<a>",
    );
    let three =
        chat(&[("user", "q"), ("assistant", ""), ("user", "r"), ("assistant", "y"), ("user", "s")]);
    assert_refused(other_ending.open_record(&three), &["ends message 4", advice]);
    let counts_letters =
        fixture("{{ m.content }}", "<end>{{ m.content | length if loop.index > 4 }}", "<a>");
    assert_refused(counts_letters.open_record(&three), &["depends on the wording"]);
}

#[test]
fn what_the_template_leaves_out_is_counted() {
    let body = "{{ m.content.split('</think>')[-1] if m.role != 'system' }}";
    let mut record = chat(&[("system", "s"), ("user", "q"), ("assistant", "<think>m</think>x")]);
    record["messages"][1]["name"] = json!("Ann");
    record["tools"] = json!([{"name": "f"}]);
    record["chat_template_kwargs"] = json!({"effort": "low"});
    assert_eq!(
        fixture(body, "<end>", "<a>").warnings(&[record.clone(), record]),
        [
            "the chat template does not read `name`, in 2 messages",
            "the chat template does not read `effort` of `chat_template_kwargs`, in 2 records",
            "the chat template leaves out 2 system messages",
            "the chat template leaves out the reasoning of 2 answers",
            "the chat template leaves out the `tools` of 2 records",
        ]
    );
    assert_eq!(plain().warnings(&[with_call(), two_turns()]), [""; 0]);
}

#[test]
fn variables_and_tests_are_those_of_transformers() {
    let start = "{{ mode }} {{ tools is iterable }} {{ none is sequence }} {{ 'a' is sequence }} \
                 {{ {} is sequence }} {{ none | string }} {{ none | default('d') }}";
    let fixture = Fixture::with_markers(
        &(start.to_owned() + &template("{{ m.content }}", "<end>", "<a>")),
        MARKERS,
    );
    let mut record = two_turns();
    record["chat_template_kwargs"] = json!(r#"{"mode": "plain"}"#);
    assert!(fixture.record(record).starts_with("plain False False True True None None<u>"));
}

#[test]
fn a_template_that_needs_arguments_as_text_gets_them_so() {
    let joins =
        template("{{ m.content }}", "<end>", "<a>").replace("arguments | tojson", "arguments + ''");
    assert!(Fixture::with_markers(&joins, MARKERS).record(with_call()).contains(r#"f{"n": 1}<"#));
}

#[test]
fn a_record_with_tools_takes_the_tool_use_template_and_the_export_keeps_it() {
    let mut fixture = plain();
    let tool_use = "{{ tools | length }}".to_owned() + &template("{{ m.content }}", "<t>", "<a>");
    std::fs::create_dir(fixture.folder.path().join("additional_chat_templates")).unwrap();
    write(&fixture.folder, "additional_chat_templates/tool_use.jinja", tool_use);
    fixture.reload();
    let exported = folder();
    fixture.tokenizer.save(exported.path()).unwrap();
    fixture.folder = exported;
    fixture.reload();
    let mut record = chat(&[("user", "q"), ("assistant", "x")]);
    assert_eq!(fixture.record(record.clone()), "<u>q<end>|<a>[x<end>]|");
    record["tools"] = json!([{"name": "f"}]);
    assert_eq!(fixture.record(record), "1<u>q<t><a>[x<t>]");
}

#[test]
fn the_builtin_templates_write_their_models_turns() {
    let markers =
        ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"];
    let mut fixture = Fixture::with_markers("", &markers);
    let mut record = chat(&[("system", "s"), ("user", "q"), ("assistant", "x")]);
    fixture.tokenizer.set_chat_template("chatml").unwrap();
    assert_eq!(
        fixture.record(record.clone()),
        "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[x<|im_end|>]\n"
    );
    fixture.tokenizer.set_chat_template("llama3").unwrap();
    let header = |role: &str| format!("<|start_header_id|>{role}<|end_header_id|>\n\n");
    let [system, user, assistant] = ["system", "user", "assistant"].map(header);
    assert_eq!(
        fixture.record(record.clone()),
        format!("<s>{system}s<|eot_id|>{user}q<|eot_id|>{assistant}[x<|eot_id|>]")
    );

    record = with_call();
    (record["tools"], record["messages"][3]["thinking"]) = (json!([{"name": "f"}]), json!("m"));
    for name in ["chatml", "llama3"] {
        fixture.tokenizer.set_chat_template(name).unwrap();
        assert_eq!(fixture.warnings(&[record.clone()]), [""; 0]);
    }
    assert_refused(fixture.tokenizer.set_chat_template("chatlm"), &["chatml and llama3"]);
}

#[test]
fn a_long_conversation_is_rendered_only_a_few_times() {
    let turns = [("user", "q"), ("assistant", "x")].repeat(1500);
    let dataset = plain().open("a.jsonl", chat(&turns).to_string(), 99_999).unwrap();
    assert!(dataset.summary().contains("3.0k targets"), "{dataset:?}");
}

#[test]
fn an_answer_may_open_the_conversation() {
    let needs_a_question = "{{ raise_exception('no question') if not messages | selectattr('role', 'eq', 'user') | list }}";
    let source = needs_a_question.to_owned() + &template("{{ m.content }}", "<end>|", "<a>");
    let fixture = Fixture::with_markers(&source, MARKERS);
    let turns = [("system", "s"), ("assistant", "<a>w"), ("user", "q"), ("assistant", "x")];
    let expected = "<a>[<a>w<end>]|<u>q<end>|<a>[x<end>]|";
    assert_eq!(fixture.record(chat(&turns[1..])), expected);
    assert_eq!(fixture.record(chat(&turns)), format!("<s>s<end>|{expected}"));
}

#[test]
fn a_generation_prompt_that_is_always_written_still_ends_the_header() {
    let body = "{{ '<t>' if m.role == 'assistant' }}{{ m.content }}";
    let fixture = Fixture::with_markers(&(template(body, "<end>", "") + "<a>"), MARKERS);
    assert_eq!(fixture.record(two_turns()), "<u>q<end><a>[<t>x<end>]<u>r<end><a>[<t>y<end>]<a>");
}

#[test]
fn a_text_that_is_cut_and_an_answer_with_no_end_token_are_counted() {
    let fixture = fixture("{{ m.content.split('#')[-1] }}", "", "<a>");
    let warnings = fixture.warnings(&[chat(&[("user", "q"), ("assistant", "m#x")])]);
    assert_eq!(
        warnings[0],
        "the chat template leaves out or changes a part of 1 assistant message"
    );
    let spelt_out = Fixture::with_markers(&template("{{ m.content }}", "<stop>", "<a>"), &[]);
    assert!(spelt_out.warnings(&[two_turns()])[0].contains("2 answers with no special token"));
}

#[test]
fn reasoning_is_found_under_each_of_its_names() {
    let fixture = fixture("{{ m.reasoning_content }}:{{ m.content }}", "<end>", "<a>");
    let parts = json!([{"type": "thinking", "thinking": "m"}, {"type": "text", "text": "x"}]);
    for answer in [
        json!({"role": "assistant", "reasoning_content": "", "thinking": "m", "content": "x"}),
        json!({"role": "assistant", "content": parts}),
    ] {
        let record = json!({"messages": [{"role": "user", "content": "q"}, answer]});
        assert_eq!(fixture.record(record), "<u>:q<end><a>[m:x<end>]");
    }
    let mut record = two_turns();
    (record["messages"][1]["reasoning_content"], record["messages"][1]["thinking"]) =
        (json!("m"), json!("n"));
    assert_eq!(
        fixture.warnings(&[record]),
        ["the chat template does not read `thinking`, in 1 message"]
    );
}

#[test]
fn paying_for_operands_changes_no_result() {
    let source = "{%- set ns = namespace() %}{% set ns.v=1, 2 %}{% set ns.n = (1)+ns.v[1] * -ns.v[0] -%}\
                  é{{ ns.n ~ (ns.v + ns.v) | length ~ missing ~ '+~' }} {{ [0] + ([1] + [2])[1:] -}} \
                  |{{ ('a' if ns.n else 'b') + ns.n | string | upper }}";
    let renderer = super::Renderer::new(source, Default::default()).unwrap();
    let text = renderer.render(&Default::default(), &[], false).ok();
    assert_eq!(text.as_deref(), Some("é-14+~ [0, 2]|a-1"));
}

#[test]
fn a_long_conversation_may_cost_more_than_a_short_one() {
    let source = "{% for m in messages %}{% for other in messages if other.role == 'tool' %}\
                  {% endfor %}{{ m.content | trim }}{% endfor %}";
    let renderer = super::Renderer::new(source, Default::default()).unwrap();
    let messages = vec![json!({"role": "user", "content": "a".repeat(4000)}); 400];
    let text = renderer.render(&Default::default(), &messages, false).ok();
    assert_eq!(text.map(|text| text.len()), Some(400 * 4000));
}
