//! Translates WGSL as the Metal and DX12 drivers of wgpu would.

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

#[track_caller]
pub fn assert_translates(kernel: &str, source: &str) {
    let module = naga::front::wgsl::parse_str(source).expect(kernel);
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .expect(kernel);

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
