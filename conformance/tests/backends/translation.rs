//! Translates WGSL as the Metal and DX12 drivers of wgpu would.

mod barriers;

use barriers::misplaced_barrier;
use naga::Module;
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};

#[track_caller]
fn parse(kernel: &str, source: &str) -> (Module, ModuleInfo) {
    let module = naga::front::wgsl::parse_str(source).expect(kernel);
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .expect(kernel);
    (module, info)
}

#[track_caller]
pub fn assert_translates(kernel: &str, source: &str) {
    let (module, info) = parse(kernel, source);
    // An adapter that has only FXC has no subgroups.
    if source.contains("workgroupBarrier") && !source.contains("subgroupAdd") {
        let function = misplaced_barrier(&module, &info);
        assert_eq!(function, None, "FXC would refuse a barrier of {kernel}");
    }

    let options =
        msl::Options { lang_version: (2, 2), fake_missing_bindings: true, ..Default::default() };
    let (_, entries) =
        msl::write_string(&module, &info, &options, &Default::default()).expect(kernel);
    assert!(
        matches!(entries.entry_point_names[..], [Ok(_)]),
        "{kernel}: {:?}",
        entries.entry_point_names
    );

    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_0,
        immediates_target: Some(hlsl::BindTarget { space: 1, ..Default::default() }),
        ..Default::default()
    };
    let (mut text, pipeline) = (String::new(), hlsl::PipelineOptions::default());
    let entries = hlsl::Writer::new(&mut text, &options, &pipeline)
        .write(&module, &info, None)
        .expect(kernel);
    assert!(
        matches!(entries.entry_point_names[..], [Ok(_)]),
        "{kernel}: {:?}",
        entries.entry_point_names
    );
}

#[test]
fn the_logbook_translates() {
    assert_translates("logbook", include_str!("../../../shaders/wgsl/logbook.wgsl"));
}

/// Each verdict is that of FXC 10.0.26100 on naga's HLSL.
#[test]
fn barriers_are_refused_where_fxc_refuses_them() {
    let uneven = "for (var i = lane; i < n; i += 64u) { x += out[i]; }";
    let skipped = "if lane < n { for (var i = 0u; i < n; i++) { x += out[i]; } }";
    let even = "for (var i = 0u; i < n; i += 64u) { if i + lane < n { x += out[i + lane]; } }";
    let share =
        "workgroupBarrier(); shares[lane] = x; workgroupBarrier(); x += shares[63u - lane];";
    let repeated =
        |count: &str, body: &str| format!("for (var r = 0u; r < {count}; r++) {{ {body} }}");
    for (body, compiles) in [
        (format!("if lane < n {{ {share} }}"), false),
        (format!("if lane < n {{ return; }} {share}"), false),
        (format!("if out[0] < n {{ {share} }}"), false),
        (format!("{uneven} {share}"), true),
        (format!("{uneven} if n > 3u {{ {share} }}"), false),
        (format!("{uneven} {}", repeated("4u", share)), true),
        (format!("{uneven} {}", repeated("n", share)), false),
        (format!("{skipped} {}", repeated("n", share)), false),
        (format!("{even} {}", repeated("n", share)), true),
        (format!("{} {uneven}", repeated("n", share)), true),
        (repeated("n", &format!("{share} {uneven}")), false),
        (repeated("with_two_returns()", share), false),
    ] {
        let source = format!(
            "@group(0) @binding(0) var<uniform> n: u32;
             @group(0) @binding(1) var<storage, read_write> out: array<u32>;
             var<workgroup> shares: array<u32, 64>;
             fn with_two_returns() -> u32 {{ if n == 0u {{ return 7u; }} return n; }}
             @compute @workgroup_size(64)
             fn main(@builtin(local_invocation_index) lane: u32) {{
                 var x = 0u; {body} out[lane] = x;
             }}"
        );
        let (module, info) = parse(&body, &source);
        assert_eq!(misplaced_barrier(&module, &info).is_none(), compiles, "{body}");
    }
}
