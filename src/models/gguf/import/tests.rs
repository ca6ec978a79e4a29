use std::fs;

use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;

use super::*;
use crate::accel::{Cpu, Quantization, Trace, size_class};
use crate::models::gguf::format::{Metadata, TensorInfo, TensorType, Value, ValueType};
use crate::models::gguf::writer::Writer;
use crate::nn::{Layer, Storage};
use crate::random::Stream;
use crate::test_files::{assert_refused, folder};
use crate::{Device, Error, Tensor};

const WIDTH: usize = 256;
const TOKENS: [&str; 6] = ["<s>", "</s>", "a", "b", "ab", "▁"];

/// A model of one layer, whose tensors are zeros.
#[derive(Clone)]
struct Fixture {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
}

impl Fixture {
    /// With those of a Llama's tensors that `architecture` has too.
    fn new(architecture: &str, matrices: TensorType) -> Self {
        let texts = |texts: &[&str]| Value::texts(texts.iter().map(|&text| text.into()));
        let mut fixture = Self { metadata: Metadata::new(), tensors: Vec::new() };
        for (key, value) in [
            ("general.architecture", Value::text(architecture)),
            ("tokenizer.chat_template", Value::text("{{ messages }}")),
            ("tokenizer.ggml.model", Value::text("gpt2")),
            ("tokenizer.ggml.pre", Value::text("smollm")),
            ("tokenizer.ggml.tokens", texts(&TOKENS)),
            ("tokenizer.ggml.token_type", Value::integers([3, 3, 1, 1, 1, 1])),
            ("tokenizer.ggml.merges", texts(&["a b"])),
            ("tokenizer.ggml.scores", Value::Array(ValueType::F32, vec![Value::F32(0.0); 6])),
            ("tokenizer.ggml.eos_token_id", Value::U32(1)),
            (".block_count", Value::U32(1)),
            (".context_length", Value::U32(64)),
            (".embedding_length", Value::count(WIDTH)),
            (".feed_forward_length", Value::count(WIDTH)),
            (".attention.head_count", Value::U32(32)),
            (".attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
        ] {
            fixture = fixture.with(key, value);
        }
        for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            fixture = fixture.with_tensor(name, &[WIDTH], TensorType::F32);
        }
        for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        {
            fixture = fixture.with_tensor(&format!("blk.0.{name}"), &[WIDTH, WIDTH], matrices);
        }
        let known = Architecture::named(architecture).unwrap();
        fixture.tensors.retain(|tensor| known.hf_tensor(&tensor.name).is_some());
        fixture.with_tensor("token_embd", &[TOKENS.len(), WIDTH], matrices)
    }

    /// A `key` that starts with a dot is the architecture's.
    fn with(mut self, key: &str, value: Value) -> Self {
        let architecture = self.metadata.get("general.architecture").and_then(Value::as_text);
        let prefix = architecture.filter(|_| key.starts_with('.')).unwrap_or_default();
        self.metadata.insert(format!("{prefix}{key}"), value);
        self
    }

    fn with_counts(self, counts: &[(&str, u32)]) -> Self {
        counts.iter().fold(self, |fixture, &(key, count)| fixture.with(key, Value::U32(count)))
    }

    fn without(mut self, name: &str) -> Self {
        self.metadata.remove(name);
        self.tensors.retain(|tensor| tensor.name != name);
        self
    }

    fn with_tensor(mut self, name: &str, shape: &[usize], tensor_type: TensorType) -> Self {
        let name = format!("{name}.weight");
        self.tensors.push(TensorInfo { name, shape: shape.into(), tensor_type });
        self
    }

    /// Returns the length of the file's header, with its padding.
    fn write(&self, path: &Path) -> Result<usize> {
        Writer::create(path, &self.metadata, self.tensors.clone())?;
        let padded = |tensor: &TensorInfo| tensor.byte_len().unwrap().next_multiple_of(32);
        Ok((fs::metadata(path).unwrap().len() - self.tensors.iter().map(padded).sum::<u64>())
            as usize)
    }
}

fn llama() -> Fixture {
    Fixture::new("llama", TensorType::Blocks(Quantization::Q4K))
}

/// The text of token 0 is `text`.
fn with_special_token(text: String) -> Fixture {
    let others = TOKENS[1..].iter().map(|&other| other.into());
    llama().with("tokenizer.ggml.tokens", Value::texts([text].into_iter().chain(others)))
}

fn load(path: &Path, device: &Device) -> Result<Layer> {
    let file = GgufModel::open(path)?;
    #[cfg(feature = "trainer")]
    crate::data::Tokenizer::from_contents(&file.tokenizer_files, path)?;
    let model = file.config.build(device)?.erased();
    file.attach(&model).map(|()| model)
}

#[test]
fn blocks_are_kept_and_compute_as_their_values_do() -> Result<()> {
    let (folder, device) = (folder(), Device::new(Cpu::with_threads(1)?));
    let (path, stream) = (folder.path().join("m.gguf"), Stream::new(0, 0));
    for format in Quantization::ALL {
        let header_len = Fixture::new("llama", TensorType::Blocks(format)).write(&path)?;
        let mut bytes = fs::read(&path).unwrap();
        // Any float that is made of such bytes is finite and small.
        for (index, byte) in (0..).zip(&mut bytes[header_len..]) {
            *byte = (256.0 * stream.uniform(index)) as u8 & 0x97;
        }
        fs::write(&path, bytes).unwrap();
        let (kept, wide) = (load(&path, &device)?, load(&path, &device)?);
        for (kept, wide) in kept.parameters().iter().zip(wide.parameters()) {
            kept.freeze_losslessly();
            assert_eq!(kept.storage() == Storage::Blocks(format), kept.shape().len() == 2);
            assert!(kept.local_value()?.to_vec()? == wide.local_value()?.to_vec()?, "{format}");
        }
        // Some of the rows, and all of them many times.
        for count in [3, 70] {
            let ids = Vec::from_iter((0..count as u32).map(|index| index * 5 % 6));
            let ids = Tensor::from_ids(&device, &ids, &[1, count])?;
            let rows = |model: &Layer| {
                let table = model.parameters()[0].table()?;
                table.embed(&ids, None, crate::DType::F32)?.to_vec()
            };
            assert!(rows(&kept)? == rows(&wide)?, "{format}");
        }
    }
    Ok(())
}

#[test]
fn what_gradmesh_would_compute_otherwise_is_refused_by_name() -> Result<()> {
    let (folder, device) = (folder(), Device::new(Trace::new(size_class)));
    let path = folder.path().join("m.gguf");
    let text = |key: &str, text: &str| llama().with(key, Value::text(text));
    let count = |key: &str, count: u32| llama().with_counts(&[(key, count)]);
    let vector = |name: &str, len: usize| llama().with_tensor(name, &[len], TensorType::F32);
    for (fixture, words) in [
        (text("general.type", "adapter"), "LoRA adapter"),
        (text("general.architecture", "clip"), "mmproj"),
        (text("general.architecture", "mamba"), "`mamba`"),
        (text("tokenizer.ggml.pre", "default"), "`tokenizer.ggml.pre` is \"default\""),
        (llama().without("tokenizer.ggml.pre"), "no `tokenizer.ggml.pre`"),
        (text("tokenizer.ggml.model", "bert"), "\"bert\""),
        (llama().with("tokenizer.ggml.merges", Value::texts(["b a".into()])), "\"b a\""),
        (text(".context_length", "8"), "`llama.context_length` is not a count"),
        (llama().without("llama.feed_forward_length"), "no `llama.feed_forward_length`"),
        (text(".rope.scaling.type", "ntk"), "`llama.rope.scaling.type`"),
        (count(".vision.block_count", 8), "vision or audio tower"),
        (with_special_token("a".repeat(3 << 20)), "special tokens have 3145732 bytes"),
        (count(".expert_count", 8), "experts"),
        (count(".block_count", u32::MAX), "`llama.block_count`"),
        (count(".attention.sliding_window", 8), "`llama.attention.sliding_window`"),
        (count(".attention.head_count", 0), "`llama.attention.key_length`"),
        (llama().with(".logit_scale", Value::F32(0.5)), "`llama.logit_scale`"),
        (llama().with(".attention.causal", Value::Bool(false)), "`llama.attention.causal`"),
        (
            count(".attention.key_length", 8).with_counts(&[(".attention.value_length", 4)]),
            "`llama.attention.value_length`",
        ),
        (count(".attention.head_count_kv", 8), "`blk.0.attn_k.weight` has shape [256, 256]"),
        (vector("rope_freqs", 4), "`rope_freqs.weight` is not 4 positive numbers"),
        (vector("blk.0.ffn_gate_inp", 4), "`blk.0.ffn_gate_inp.weight`"),
        (vector("blk.1.attn_norm", WIDTH), "`blk.1.attn_norm.weight`"),
        (llama().without("blk.0.ffn_up.weight"), "up_proj"),
    ] {
        fixture.write(&path)?;
        assert_refused(load(&path, &device), &["m.gguf", words]);
    }
    Ok(())
}

#[test]
fn settings_that_a_file_lacks_are_those_of_llama_cpp() -> Result<()> {
    let folder = folder();
    let path = folder.path().join("m.gguf");
    let fixture = llama().with_counts(&[(".expert_count", 0), ("tokenizer.ggml.eot_token_id", 0)]);
    fixture.with(".rope.scale_linear", Value::F32(2.0)).write(&path)?;
    let config = GgufModel::open(&path)?.config.to_json();
    let config: serde_json::Value = serde_json::from_str(&config).unwrap();
    for (key, expected) in [
        ("num_key_value_heads", json!(32)),
        ("head_dim", json!(8)),
        ("rms_norm_eps", json!(1e-5)),
        ("rope_theta", json!(10_000.0)),
        ("rope_scaling", json!({"rope_type": "linear", "factor": 2.0})),
        ("tie_word_embeddings", json!(true)),
        ("bos_token_id", json!(null)),
        ("eos_token_id", json!([1, 0])),
    ] {
        assert_eq!(config[key], expected, "{key}");
    }
    Ok(())
}

#[test]
fn the_end_tokens_are_those_at_which_llama_cpp_stops() -> Result<()> {
    let folder = folder();
    let path = folder.path().join("m.gguf");
    let listed =
        |ids: &[i32]| llama().with("tokenizer.ggml.eos_token_ids", Value::integers(ids.to_vec()));
    for (fixture, ends) in [
        (with_special_token("<|endoftext|>".into()), &[1, 0][..]),
        (listed(&[0]), &[0, 1]),
        (listed(&[]), &[]),
    ] {
        fixture.write(&path)?;
        assert_eq!(GgufModel::open(&path)?.config.vocabulary().ends, ends);
    }
    Ok(())
}

/// Headers that reach the settings of each kind of family, and each kind of tokenizer.
fn fuzzing_seeds() -> Vec<Fixture> {
    let of = |architecture| Fixture::new(architecture, TensorType::Blocks(Quantization::Q6K));
    let tokenizer =
        |fixture: Fixture, model| fixture.with("tokenizer.ggml.model", Value::text(model));
    let pattern = ".attention.sliding_window_pattern";
    let gemma4 = [
        (".attention.key_length", 8),
        (".attention.head_count_kv", 32),
        (".attention.sliding_window", 8),
        (".attention.shared_kv_layers", 0),
        (".embedding_length_per_layer_input", 0),
    ];
    let qwen35 = [
        (".ssm.conv_kernel", 4),
        (".ssm.state_size", 8),
        (".ssm.group_count", 2),
        (".ssm.time_step_rank", 4),
        (".full_attention_interval", 2),
        (".nextn_predict_layers", 0),
    ];
    let yarn = llama().with(".rope.scaling.type", Value::text("yarn"));
    vec![
        llama().with_counts(&[("general.alignment", 32), (".rope.dimension_count", 8)]),
        tokenizer(yarn.with(".rope.scaling.factor", Value::F32(4.0)), "llama"),
        of("phi3").with_counts(&[(".rope.dimension_count", 4), (".attention.sliding_window", 8)]),
        of("gemma3").with_counts(&[(".attention.sliding_window", 8), (pattern, 2)]),
        tokenizer(of("gemma4").with_counts(&gemma4), "gemma4")
            .with_counts(&[("tokenizer.ggml.bos_token_id", 0)])
            .with(pattern, Value::Array(ValueType::Bool, vec![Value::Bool(false)])),
        of("qwen35")
            .with_counts(&qwen35)
            .with(".rope.dimension_sections", Value::integers([2, 1, 1, 0])),
    ]
}

/// Where `header` has the values of the keys that hold a u32 or an f32.
fn places_of_numbers(header: &[u8], metadata: &Metadata) -> Vec<usize> {
    let numbers = metadata.iter().filter(|(_, value)| value.as_number().is_some());
    let place = |(key, value): (&String, &Value)| {
        let before = [key.as_bytes(), &(value.value_type() as u32).to_le_bytes()].concat();
        header.windows(before.len()).position(|bytes| bytes == before).unwrap() + before.len()
    };
    numbers.map(place).collect()
}

/// `PROPTEST_CASES` makes it longer.
#[test]
fn a_mutated_header_is_loaded_or_refused_as_bad_input() -> Result<()> {
    const EXTREMES: [u64; 10] = [0, 1, 2, 3, 9, 255, 1 << 16, 1 << 31, u32::MAX as u64, u64::MAX];
    let (folder, device) = (folder(), Device::new(Trace::new(size_class)));
    let mut seeds = Vec::new();
    for (index, fixture) in fuzzing_seeds().iter().enumerate() {
        let path = folder.path().join(format!("{index}.gguf"));
        let header_len = fixture.write(&path)?;
        GgufModel::open(&path)?;
        let header = fs::read(&path).unwrap()[..header_len].to_vec();
        seeds.push((places_of_numbers(&header, &fixture.metadata), header, path));
    }
    let mutations = proptest::collection::vec((0..8_u8, any::<u16>(), any::<u8>()), 1..4);
    let cases =
        if std::env::var_os("PROPTEST_CASES").is_some() { Config::default().cases } else { 1000 };
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    };
    let loaded = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&(0..seeds.len(), mutations), |(seed, mutations)| {
        let (numbers, mut header, path) = seeds[seed].clone();
        for (kind, place, byte) in mutations {
            // Half of the mutations leave the header well formed, to reach what reads its values.
            let place = match kind {
                0..4 => usize::from(place) % (header.len() - 8),
                _ => numbers[usize::from(place) % numbers.len()],
            };
            let extreme = EXTREMES[usize::from(byte) % EXTREMES.len()].to_le_bytes();
            match kind {
                0 => header[place..].rotate_left(usize::from(byte) % 8),
                1 => header[place..place + 8].copy_from_slice(&extreme),
                2 | 4 => header[place] ^= 1 << (byte % 8),
                _ => header[place..place + 4].copy_from_slice(&extreme[..4]),
            }
        }
        let mut file = fs::OpenOptions::new().write(true).open(&path).unwrap();
        std::io::Write::write_all(&mut file, &header).unwrap();
        match load(&path, &device).as_ref().map_err(Error::without_source) {
            Ok(_) => loaded.set(loaded.get() + 1),
            Err(error) => {
                assert!(matches!(error, Error::Input(text) if text.len() < 1000), "{error:?}")
            }
        }
        Ok(())
    });
    outcome.unwrap();
    println!("{} of {cases} mutated files loaded", loaded.get());
    assert!((1..cases / 2).contains(&loaded.get()));
    Ok(())
}
