//! Labelled images, and the tensors that a batch of them makes.

use std::fmt;
use std::path::{Path, PathBuf};

use super::cache::ByteStore;
use super::dataset::check_index;
use super::formats::idx::{self, IdxSplit};
use super::formats::{DATA_FILE, owned_paths};
use super::{Batch, BatchInfo, Dataset};
use crate::models::Cnn;
use crate::text_file::bad_file;
use crate::units::counted;
use crate::{Device, Result, Tensor};

const PIXELS: usize = Cnn::SIDE * Cnn::SIDE;

/// One sample of an [`ImageDataset`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Image {
    /// The grey values, row after row.
    pub pixels: Vec<u8>,
    /// The index of the image's class.
    pub label: u8,
}

impl Image {
    /// A stand-in for a plan that has no data.
    pub(crate) fn blank() -> Self {
        Self { pixels: vec![0; PIXELS], label: 0 }
    }
}

/// Grey images of 28 × 28 pixels with labels from 0 to 9, in the IDX files of MNIST.
///
/// A batch's inputs are `[images, 1, 28, 28]`, from 0 to 1. Its targets are the labels, `[images]`.
pub struct ImageDataset {
    /// What messages call the files.
    name: String,
    pixels: ByteStore,
    labels: ByteStore,
    checksum: crc32fast::Hasher,
}

impl ImageDataset {
    /// Reads each of `paths`, which is a folder or a file of images with its labels beside it.
    ///
    /// Of a folder that has both a training set and a test set, this reads the training set.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::read(&owned_paths(paths)?, IdxSplit::Training)
    }

    /// Like [`open`](Self::open), but prefers the files with `t10k` or `test` in their names.
    pub fn open_test(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::read(&owned_paths(paths)?, IdxSplit::Test)
    }

    /// One line for people: the files, and the count of images.
    pub fn summary(&self) -> String {
        format!("{}: {}", self.name, counted(self.len(), "image"))
    }

    /// The folders among `paths` that have a test set beside a training set.
    pub(crate) fn folders_with_test_sets(paths: &[PathBuf]) -> Vec<PathBuf> {
        paths.iter().filter(|path| idx::has_both_sets(path)).cloned().collect()
    }

    fn read(paths: &[PathBuf], split: IdxSplit) -> Result<Self> {
        let files = idx::find_images(paths, split)?;
        let names = Vec::from_iter(files.iter().map(|file| file.display().to_string()));
        let mut dataset = Self {
            name: names.join(", "),
            pixels: ByteStore::default(),
            labels: ByteStore::default(),
            checksum: crc32fast::Hasher::new(),
        };
        for file in &files {
            dataset.append(file)?;
        }
        dataset.pixels.flush()?;
        dataset.labels.flush()?;
        Ok(dataset)
    }

    /// Adds a file of images, and its labels.
    fn append(&mut self, image_file: &Path) -> Result<()> {
        let image_count = idx::read(image_file, &[Cnn::SIDE; 2], |pixels| {
            self.checksum.update(pixels);
            self.pixels.append(pixels)
        })?;
        let label_file = idx::find_labels(image_file)?;
        let mut label_count = 0;
        idx::read(&label_file, &[], |labels| {
            if let Some(at) = labels.iter().position(|&label| usize::from(label) >= Cnn::CLASSES) {
                let problem = format!(
                    "label {} is {}, but the classes are 0 to {}",
                    label_count + at + 1,
                    labels[at],
                    Cnn::CLASSES - 1
                );
                return Err(bad_file(DATA_FILE, &label_file, problem));
            }
            label_count += labels.len();
            self.checksum.update(labels);
            self.labels.append(labels)
        })?;
        if label_count != image_count {
            let problem = format!(
                "it has {label_count} labels for the {image_count} images of {}",
                image_file.display()
            );
            return Err(bad_file(DATA_FILE, &label_file, problem));
        }
        Ok(())
    }
}

impl Dataset for ImageDataset {
    type Sample = Image;

    fn len(&self) -> usize {
        self.labels.len() as usize
    }

    fn sample(&self, index: usize) -> Result<Image> {
        check_index(index, self.len())?;
        let pixels = self.pixels.read((index * PIXELS) as u64, PIXELS)?;
        Ok(Image { pixels, label: self.labels.read_one(index as u64)? })
    }

    fn collate(&self, device: &Device, samples: Vec<Image>, _: &BatchInfo) -> Result<Batch> {
        collate_images(device, &samples)
    }

    fn batch_info(&self, indices: &mut dyn ExactSizeIterator<Item = usize>) -> Result<BatchInfo> {
        Ok(BatchInfo::new(indices.len()))
    }

    fn fingerprint(&self) -> String {
        // Checkpoints store this text, so its wording must not change.
        format!("{} images with hash {:08x}", self.len(), self.checksum.clone().finalize())
    }
}

impl fmt::Debug for ImageDataset {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("ImageDataset").field(&self.summary()).finish()
    }
}

pub(crate) fn collate_images(device: &Device, images: &[Image]) -> Result<Batch> {
    let pixels = images.iter().flat_map(|image| &image.pixels);
    let values = Vec::from_iter(pixels.map(|&pixel| f32::from(pixel) / 255.0));
    let labels = Vec::from_iter(images.iter().map(|image| u32::from(image.label)));
    let inputs = Tensor::from_slice(device, &values, &[images.len(), 1, Cnn::SIDE, Cnn::SIDE])?;
    let targets = Tensor::from_ids(device, &labels, &[images.len()])?;
    Ok(Batch::new(inputs, targets))
}
