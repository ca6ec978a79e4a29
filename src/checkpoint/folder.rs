//! A checkpoint as one process finds it on its disk. No byte leaves here unchecked.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::boxes::{Area, Run};
use super::elements::width;
use super::fault::{Fault, is_read_error};
use super::foreign;
use super::manifest::TensorEntry;
use super::manifest::{
    BLOCK_BYTES, BoxEntry, FileEntry, MANIFEST_FILE, MANIFEST_LIMIT_BYTES, Manifest, damaged,
};
use crate::safetensors_file::read_exact_at;
use crate::text_file::{bad_file, open_regular, read_text_with_source};
use crate::{Error, Result};

/// Far below any system's limit on open files.
const MOST_OPEN_FILES: usize = 64;

pub(crate) struct Folder {
    pub path: PathBuf,
    pub manifest: Manifest,
    /// By their indices. Their lengths and heads have been checked.
    open_files: RefCell<HashMap<usize, Rc<File>>>,
}

/// Zeros, or an error where a plain allocation would abort.
pub(super) fn host_bytes(len: usize) -> Result<Vec<u8>> {
    let refused = |()| Error::OutOfMemory { device: "the host".into(), requested: len, in_use: 0 };
    bytemuck::try_zeroed_vec(len).map_err(refused)
}

type Checked<T> = std::result::Result<T, Fault>;

/// The file `name` in `folder`, and its length.
pub(super) fn open_file(folder: &Path, name: &str) -> Checked<(File, u64)> {
    open_regular(&folder.join(name)).map_err(|problem| {
        let error = problem.into_error(Error::Input);
        let damage = || Fault::Damaged(format!("{name} cannot be read: {error}"));
        Fault::behind(name, &error).unwrap_or_else(damage)
    })
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(path, Self::find_manifest(path)?))
    }

    pub(super) fn new(path: &Path, manifest: Manifest) -> Self {
        Self { path: path.into(), manifest, open_files: RefCell::default() }
    }

    fn find_manifest(path: &Path) -> Result<Manifest> {
        let file = path.join(MANIFEST_FILE);
        let unread = |name, cause| Fault::of_read(name, &cause).into_error(path);
        match file.symlink_metadata() {
            Ok(_) => {
                let text = read_text_with_source(&file, "manifest", MANIFEST_LIMIT_BYTES);
                let text = text.map_err(|error| match Fault::behind(MANIFEST_FILE, &error) {
                    Some(fault) => fault.into_error(path),
                    None => damaged(path, error),
                });
                return Manifest::decode(&text?, path);
            }
            Err(cause) if is_read_error(&cause) => return Err(unread(MANIFEST_FILE, cause)),
            Err(_) => {}
        }
        let entries = path.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(|cause| match is_read_error(&cause) {
            true => unread("its folder", cause),
            false => bad_file("checkpoint", path, format!("{cause}; name a checkpoint's folder")),
        })?;
        let mut names: Vec<String> =
            entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        if names.iter().any(|name| name.ends_with(".distcp")) {
            let problem = "it holds PyTorch's pickles; save it with `HuggingFaceStorageWriter`";
            return Err(bad_file("checkpoint", path, problem));
        }
        // macOS leaves a `._` twin of each file on a foreign disk.
        names.retain(|name| name.ends_with(".safetensors") && !name.starts_with("._"));
        if names.is_empty() {
            let problem = format!("has no {MANIFEST_FILE} and no shards");
            return Err(Error::Damaged(format!(
                "{} is no checkpoint: it {problem}",
                path.display()
            )));
        }
        names.sort();
        foreign::manifest_of(path, names)
    }

    /// A fault of the file at `index` that shows without reading it: it is missing, or of the wrong length.
    pub fn flaw_of(&self, index: usize) -> Option<Fault> {
        let FileEntry { name, bytes, .. } = &self.manifest.files[index];
        Some(match self.path.join(name).metadata().map(|found| found.len()) {
            Ok(found) if found == *bytes => return None,
            Ok(found) if found < *bytes => {
                Fault::Damaged(format!("{name} is truncated, with {found} of its {bytes} bytes"))
            }
            Ok(found) => {
                Fault::Damaged(format!("{name} has {found} bytes, and was written with {bytes}"))
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => self.missing(index),
            Err(cause) => Fault::of_read(name, &cause),
        })
    }

    pub(super) fn missing(&self, index: usize) -> Fault {
        let held = self.manifest.describe_boxes_in(index).map(|held| format!(", with {held}"));
        let name = &self.manifest.files[index].name;
        Fault::Missing(format!("{name} is missing{}", held.unwrap_or_default()))
    }

    /// The file at `index` and its head.
    fn open_with_head(&self, index: usize) -> Checked<(File, Vec<u8>)> {
        self.flaw_of(index).map_or(Ok(()), Err)?;
        let FileEntry { name, bytes, head_bytes, head_crc32 } = &self.manifest.files[index];
        let (file, _) = open_file(&self.path, name)?;
        let mut head = host_bytes(*head_bytes.min(bytes) as usize)
            .map_err(|cause| Fault::Unreadable(format!("{name} cannot be read: {cause}")))?;
        read_exact_at(&file, &mut head, 0).map_err(|cause| Fault::of_read(name, &cause))?;
        if crc32fast::hash(&head) != *head_crc32 {
            let part = if head_bytes < bytes { " in its header" } else { "" };
            return Err(Fault::Damaged(format!("{name} fails its checksum{part}")));
        }
        Ok((file, head))
    }

    fn file(&self, index: usize) -> Checked<Rc<File>> {
        let mut open = self.open_files.borrow_mut();
        if !open.contains_key(&index) {
            if open.len() == MOST_OPEN_FILES {
                open.clear();
            }
            open.insert(index, Rc::new(self.open_with_head(index)?.0));
        }
        Ok(Rc::clone(&open[&index]))
    }

    /// Reads block `number` of a box of `bytes` bytes into `block`.
    fn read_block(
        &self,
        (name, stored, bytes): (&str, &BoxEntry, usize),
        number: usize,
        block: &mut Vec<u8>,
    ) -> Checked<()> {
        let (first, file_name) = (number * BLOCK_BYTES, &self.manifest.files[stored.file].name);
        block.resize(BLOCK_BYTES.min(bytes - first), 0);
        read_exact_at(&*self.file(stored.file)?, block, stored.start + first as u64)
            .map_err(|cause| Fault::of_read(file_name, &cause))?;
        if stored.crc32.get(number).is_some_and(|&expected| expected != crc32fast::hash(block)) {
            let name = name.escape_debug();
            let problem = format!("{file_name} fails its checksum in `{name}`{}", stored.area);
            return Err(Fault::Damaged(problem));
        }
        Ok(())
    }

    /// Copies what `stored`, a box of the tensor `name`, holds of `area` into `out`, its array.
    pub(super) fn copy_box(
        &self,
        name: &str,
        stored: &BoxEntry,
        area: &Area,
        out: &mut [u8],
    ) -> Checked<()> {
        let Some(overlap) = stored.area.overlap(area) else { return Ok(()) };
        let width = width(self.manifest.tensors[name].dtype);
        let source = (name, stored, stored.area.numel() * width);
        let (mut block, mut held) = (Vec::new(), None);
        for Run { from, to, len } in overlap.runs(&stored.area, area) {
            let (mut from, mut rest) = (from * width, &mut out[to * width..][..len * width]);
            while !rest.is_empty() {
                let (number, skipped) = (from / BLOCK_BYTES, from % BLOCK_BYTES);
                if held.replace(number) != Some(number) {
                    self.read_block(source, number, &mut block)?;
                }
                let (now, later) = rest.split_at_mut(rest.len().min(block.len() - skipped));
                now.copy_from_slice(&block[skipped..][..now.len()]);
                (from, rest) = (from + now.len(), later);
            }
        }
        Ok(())
    }
}

impl Folder {
    /// Whether gradmesh wrote it, and not PyTorch.
    pub fn has_checksums(&self) -> bool {
        !self.manifest.id.is_empty()
    }

    /// Reads every byte of the files at `indices`, and gives the first fault of each that has one.
    pub fn faults_among(&self, indices: &[usize]) -> Vec<Fault> {
        let mut found: BTreeMap<usize, Option<Fault>> =
            indices.iter().map(|&index| (index, self.file(index).err())).collect();
        let mut block = Vec::new();
        for (name, TensorEntry { dtype, boxes, .. }) in &self.manifest.tensors {
            for stored in boxes {
                let bytes = stored.area.numel() * width(*dtype);
                let read = |number| self.read_block((name, stored, bytes), number, &mut block);
                if let Some(fault @ None) = found.get_mut(&stored.file) {
                    *fault = (0..bytes.div_ceil(BLOCK_BYTES)).try_for_each(read).err();
                }
            }
        }
        found.into_values().flatten().collect()
    }

    /// The names and contents of the files that are no shards.
    pub fn attachments(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let files = self.manifest.files.iter().enumerate();
        let read = |(index, file): (usize, &FileEntry)| match self.open_with_head(index) {
            Ok((_, content)) => Ok((file.name.clone(), content)),
            Err(fault) => Err(fault.into_error(&self.path)),
        };
        files.filter(|(_, file)| file.head_bytes == file.bytes).map(read).collect()
    }

    /// Gives `sink` the values of the tensor `name` in row-major order, some rows at a time.
    pub fn stream(&self, name: &str, sink: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        self.stream_as(name, crate::DType::F32, sink)
    }

    /// All values of the tensor `name`, which holds integers.
    pub fn read_integers(&self, name: &str) -> Result<Vec<u32>> {
        let mut values = Vec::new();
        self.stream_as(name, crate::DType::U32, &mut |slab| {
            values.extend_from_slice(slab);
            Ok(())
        })?;
        Ok(values)
    }

    /// `T` is the host's type for `wanted`.
    fn stream_as<T: bytemuck::Pod>(
        &self,
        name: &str,
        wanted: crate::DType,
        sink: &mut dyn FnMut(&[T]) -> Result<()>,
    ) -> Result<()> {
        const SLAB_VALUES: usize = 1 << 21;
        let TensorEntry { dtype, shape, boxes } = &self.manifest.tensors[name];
        let (&rows, row) = shape.split_first().unwrap_or((&1, &[]));
        let count = (SLAB_VALUES / row.iter().product::<usize>().max(1)).max(1);
        for first in (0..rows).step_by(count).take_while(|_| !boxes.is_empty()) {
            let mut slab = Area::whole(shape);
            if !shape.is_empty() {
                (slab.offset[0], slab.size[0]) = (first, count.min(rows - first));
            }
            let mut bytes = host_bytes(slab.numel() * width(*dtype))?;
            let copy = |stored| self.copy_box(name, stored, &slab, &mut bytes);
            boxes.iter().try_for_each(copy).map_err(|fault| fault.into_error(&self.path))?;
            let bytes = super::elements::convert(bytes, *dtype, wanted)
                .map_err(|why| bad_file("checkpoint", &self.path, format!("`{name}` {why}")))?;
            sink(&bytemuck::pod_collect_to_vec(&bytes))?;
        }
        Ok(())
    }
}
