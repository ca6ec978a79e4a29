//! The file that lists all that a checkpoint holds. docs/checkpoints.md specifies it.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::boxes::{Area, check_tiling};
use super::elements::{device_type, width};
use super::outline::Outline;
use crate::{Error, Result};

pub(crate) const MANIFEST_FILE: &str = "manifest.json";
pub(super) const MANIFEST_LIMIT_BYTES: u64 = 1 << 30;
/// The bytes of a box that one checksum covers.
pub(super) const BLOCK_BYTES: usize = 1 << 20;
const FORMAT: &str = "gradmesh-checkpoint";
const VERSION: u64 = 1;
/// Starts the last line, which holds the checksum of all before it.
const SEAL: &str = "\"crc32\":";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Tells the parts of one save from those of another with the same name.
    pub id: String,
    pub files: Vec<FileEntry>,
    pub tensors: BTreeMap<String, TensorEntry>,
    pub state: Outline,
    /// The count of disks that it was saved on, if there were several.
    #[serde(default, skip_serializing_if = "is_one_disk")]
    pub disks: usize,
}

fn is_one_disk(disks: &usize) -> bool {
    *disks < 2
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    pub name: String,
    pub bytes: u64,
    /// All that is in no box: a shard's header, or the whole of any other file.
    pub head_bytes: u64,
    pub head_crc32: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TensorEntry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub boxes: Vec<BoxEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BoxEntry {
    #[serde(flatten)]
    pub area: Area,
    /// An index into the files.
    pub file: usize,
    /// Its first byte in that file.
    pub start: u64,
    /// One for each block. A folder that PyTorch wrote has none.
    pub crc32: Vec<u32>,
}

/// The fields that every version of the manifest starts with.
#[derive(Deserialize)]
struct Label {
    format: String,
    version: u64,
}

pub(crate) fn damaged(folder: &Path, problem: impl std::fmt::Display) -> Error {
    Error::Damaged(format!("the checkpoint {} is damaged: {problem}", folder.display()))
}

impl std::fmt::Display for TensorEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (dtype, count) = (self.dtype.to_string().to_lowercase(), self.boxes.len());
        write!(f, "{dtype} {:?} in {count} box{}", self.shape, if count == 1 { "" } else { "es" })
    }
}

impl Manifest {
    pub(super) fn encode(&self) -> Result<String> {
        let json = serde_json::to_string(self);
        let json = json.map_err(|cause| Error::invalid("save", cause.to_string()))?;
        let fields = &json[1..json.len() - 1];
        let body = format!("{{\"format\":\"{FORMAT}\",\"version\":{VERSION},\n{fields},\n");
        if body.len() as u64 > MANIFEST_LIMIT_BYTES - 64 {
            return Err(Error::invalid("save", "the manifest would be past its limit of 1 GiB"));
        }
        Ok(format!("{body}{SEAL}{}}}\n", crc32fast::hash(body.as_bytes())))
    }

    /// `folder` is for messages.
    pub(super) fn decode(text: &str, folder: &Path) -> Result<Self> {
        let bad = |problem: String| damaged(folder, format!("{MANIFEST_FILE} {problem}"));
        let Label { format, version } =
            serde_json::from_str(text).map_err(|cause| bad(format!("cannot be read: {cause}")))?;
        let (body, seal) = text.rsplit_once(SEAL).unwrap_or_default();
        let expected = seal.trim_end().strip_suffix('}').and_then(|digits| digits.parse().ok());
        let is_sealed = |body: &str| expected == Some(crc32fast::hash(body.as_bytes()));
        let label = |version| format!("\"version\":{version}");
        // One flipped bit turns a version's digit into another.
        let is_flipped = (version ^ VERSION).is_power_of_two()
            && is_sealed(&body.replacen(&label(version), &label(VERSION), 1));
        if format == FORMAT && version > VERSION && !is_flipped {
            return Err(Error::Input(format!(
                "the checkpoint {} has format version {version}, and this gradmesh reads up to \
                 version {VERSION}; use a newer gradmesh",
                folder.display()
            )));
        }
        if format != FORMAT || !is_sealed(body) {
            return Err(bad("fails its checksum".into()));
        }
        let manifest: Self =
            serde_json::from_str(text).map_err(|cause| bad(format!("cannot be read: {cause}")))?;
        manifest.check(true).map_err(|problem| bad(format!("is wrong: {problem}")))?;
        Ok(manifest)
    }

    /// Checks all that readers rely on, so that no manifest can make one panic.
    pub(super) fn check(&self, has_checksums: bool) -> std::result::Result<(), String> {
        let is_plain = |name: &str| Path::new(name).file_name().is_some_and(|last| last == name);
        if let Some(file) = self.files.iter().find(|file| !is_plain(&file.name)) {
            return Err(format!("{:?} is outside its folder", file.name));
        }
        if let Some(name) = self.state.find_tensor(&|name| !self.tensors.contains_key(name)) {
            return Err(format!("`{}` is not among its tensors", name.escape_debug()));
        }
        self.tensors.iter().try_for_each(|(name, tensor)| {
            let checked = self.check_tensor(tensor, has_checksums);
            checked.map_err(|problem| format!("for `{}`, {problem}", name.escape_debug()))
        })
    }

    fn check_tensor(
        &self,
        TensorEntry { dtype, shape, boxes }: &TensorEntry,
        has_checksums: bool,
    ) -> std::result::Result<(), String> {
        device_type(*dtype).ok_or_else(|| format!("the type {dtype} is not supported"))?;
        check_tiling(shape, boxes.iter().map(|entry| &entry.area).collect())?;
        let fits = |entry: &BoxEntry| {
            let bytes = entry.area.numel() * width(*dtype);
            let end = entry.start.checked_add(bytes as u64);
            self.files.get(entry.file).zip(end).is_some_and(|(file, end)| end <= file.bytes)
                && (!has_checksums || entry.crc32.len() == bytes.div_ceil(BLOCK_BYTES))
        };
        match boxes.iter().find(|entry| !fits(entry)) {
            Some(entry) => Err(format!("the box {} does not fit its file", entry.area)),
            None => Ok(()),
        }
    }

    /// What is lost without the file at `index`, such as `` `a`[0..2] and 7 more boxes``.
    pub(super) fn describe_boxes_in(&self, index: usize) -> Option<String> {
        let all = self
            .tensors
            .iter()
            .flat_map(|(name, tensor)| tensor.boxes.iter().map(move |at| (name, at)));
        let mut held = all.filter(|(_, entry)| entry.file == index);
        let (name, first) = held.next()?;
        let more = match held.count() {
            0 => String::new(),
            1 => " and 1 more box".into(),
            count => format!(" and {count} more boxes"),
        };
        Some(format!("`{}`{}{more}", name.escape_debug(), first.area))
    }
}
