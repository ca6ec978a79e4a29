//! Running the binary in a folder of its own, and reading what it wrote.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

use crate::child::{self, Watched};

/// Shapes and values by name.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn reference(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(name)
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn read_tensors(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let values =
        |view: &TensorView| view.data().chunks(4).map(bytemuck::pod_read_unaligned).collect();
    tensors.map(|(name, view)| (name, (view.shape().to_vec(), values(&view)))).collect()
}

pub fn write_tensors(path: &Path, tensors: &Tensors) {
    let views = tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, path).unwrap();
}

/// A working folder that holds `text.txt` and a copy of a reference model as `start`.
pub struct Desk(TempDir);

impl Desk {
    pub fn with_model(name: &str) -> Self {
        let desk = Self(TempDir::with_prefix("mes données ").unwrap());
        fs::copy(reference("text.txt"), desk.path("text.txt")).unwrap();
        fs::create_dir(desk.path("start")).unwrap();
        for file in ["config.json", "model.safetensors"] {
            fs::copy(reference(name).join(file), desk.path("start").join(file)).unwrap();
        }
        desk
    }

    pub fn new() -> Self {
        Self::with_model("tied")
    }

    /// Its model has no weights, and an embedding of 2.25 TiB that fits no device.
    pub fn with_huge_model() -> Self {
        let desk = Self::new();
        fs::remove_file(desk.path("start/model.safetensors")).unwrap();
        desk.set_config("vocab_size", 1 << 24);
        desk.set_config("hidden_size", 9 << 12);
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn set_config(&self, key: &str, value: impl Into<Value>) {
        let path = self.path("start/config.json");
        let mut config = read_json(&path);
        config[key] = value.into();
        fs::write(path, config.to_string()).unwrap();
    }

    pub fn change_weights(&self, change: impl FnOnce(&mut Tensors)) {
        let path = self.path("start/model.safetensors");
        let mut tensors = read_tensors(&path);
        change(&mut tensors);
        write_tensors(&path, &tensors);
    }

    /// The binary, with `words` split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = child::command(env!("CARGO_BIN_EXE_gradmesh"));
        command.args(words.split_whitespace()).current_dir(self.path("")).stdin(Stdio::null());
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hub")).env_remove("RUST_LOG");
        command
    }

    /// A short run of the model in `start`. Later flags win over its own.
    pub fn train(&self, flags: &str) -> Command {
        let defaults = "--steps 3 --batch-size 4 --seq-len 8 --device cpu --threads 1 --out out";
        let data = if flags.contains("--data") { "" } else { "--data text.txt" };
        self.command(&format!("train --model start {data} {defaults} {flags}"))
    }

    pub fn metrics(&self, out: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(out).join("metrics.jsonl")).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn column(&self, out: &str, key: &str) -> Vec<f64> {
        self.metrics(out).iter().map(|row| row[key].as_f64().unwrap()).collect()
    }

    pub fn weights(&self, out: &str) -> Tensors {
        read_tensors(&self.path(out).join("model/model.safetensors"))
    }
}

pub trait Outcome {
    /// Its standard output, after status 0.
    fn succeeds(&mut self) -> String;

    /// Its standard error, which holds all of `words`, after `status`.
    fn fails(&mut self, status: i32, words: &[&str]) -> String;
}

impl Outcome for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let Output { status, stdout, stderr } = self.finish();
        assert!(status.success(), "{self:?}: {status}\n{}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    fn fails(&mut self, status: i32, words: &[&str]) -> String {
        let output = self.finish();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{self:?}\n{errors}");
        assert!(!errors.contains("panicked"), "{errors}");
        for word in words {
            assert!(errors.contains(word), "{word:?} is not in: {errors}");
        }
        errors
    }
}

#[track_caller]
pub fn assert_relatively_close(what: &str, found: &[f64], expected: &[f64], tolerance: f64) {
    let close = |(found, expected): (&f64, &f64)| (found / expected - 1.0).abs() <= tolerance;
    let holds = found.len() == expected.len() && found.iter().zip(expected).all(close);
    assert!(holds, "{what}: {found:?} is not {expected:?}");
}
