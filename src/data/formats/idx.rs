//! Labelled images in IDX files, the format of MNIST.

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;

use super::files::{Reader, plain_name, visible_files};
use super::store::Store;
use super::{Sample, WHAT};
use crate::console::counted;
use crate::models::any::Cnn;
use crate::text_file::bad_file;
use crate::{Error, Result};

pub(super) const PIXELS: usize = Cnn::SIDE * Cnn::SIDE;
const UNSIGNED_BYTES: u8 = 8;

/// Which of a folder's two sets is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Training,
    Test,
}

pub(crate) struct Images {
    name: String,
    pixels: Store,
    labels: Store,
    checksum: crc32fast::Hasher,
}

impl Images {
    /// The set of that role in each of `given`, a folder. A folder's only set serves in any role,
    /// and so does a file of images that is named itself.
    pub fn open(given: &[PathBuf], role: Role) -> Result<Self> {
        let mut files = Vec::new();
        for path in given {
            let sets = if path.is_dir() { sets_of(path)? } else { vec![path.clone()] };
            let has_both = sets.iter().any(|own| role_of(own) != role_of(&sets[0]));
            files.extend(sets.into_iter().filter(|own| !has_both || role_of(own) == role));
        }
        let name = Vec::from_iter(files.iter().map(|own| own.display().to_string())).join(", ");
        let (pixels, labels, checksum) = Default::default();
        let mut images = Self { name, pixels, labels, checksum };
        files.iter().try_for_each(|file| images.read_set(file))?;
        images.pixels.flush().and_then(|()| images.labels.flush()).map(|()| images)
    }

    /// Those of `given` that have a test set beside a training set.
    pub fn with_test_sets(given: &[PathBuf]) -> Vec<PathBuf> {
        let has = |sets: &[PathBuf], role| sets.iter().any(|own| role_of(own) == role);
        let has_both = |path: &&PathBuf| {
            sets_of(path).is_ok_and(|own| has(&own, Role::Test) && has(&own, Role::Training))
        };
        given.iter().filter(has_both).cloned().collect()
    }

    fn read_set(&mut self, path: &Path) -> Result<()> {
        let count = read_idx(path, &[Cnn::SIDE; 2], |bytes| {
            self.checksum.update(bytes);
            self.pixels.append(bytes)
        })?;
        let (labels, mut seen) = (labels_of(path)?, 0);
        read_idx(&labels, &[], |bytes| {
            if let Some(at) = bytes.iter().position(|&own| usize::from(own) >= Cnn::CLASSES) {
                let (number, label, last) = (seen + at + 1, bytes[at], Cnn::CLASSES - 1);
                return Err(bad_file(
                    WHAT,
                    &labels,
                    format!("label {number} is {label}, and the model has the classes 0 to {last}"),
                ));
            }
            seen += bytes.len();
            self.checksum.update(bytes);
            self.labels.append(bytes)
        })?;
        if seen != count {
            let problem =
                format!("it has {seen} labels for the {count} images of {}", path.display());
            return Err(bad_file(WHAT, &labels, problem));
        }
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.labels.len() as usize
    }

    pub(super) fn sample(&self, index: usize) -> Result<Sample> {
        let pixels = self.pixels.read((index * PIXELS) as u64, PIXELS)?;
        Ok(Sample::Image { pixels, label: self.labels.read(index as u64, 1)?[0] })
    }

    /// Checkpoints store this text, so its wording must not change.
    pub(super) fn identity(&self) -> String {
        format!("{} images with hash {:08x}", self.len(), self.checksum.clone().finalize())
    }

    pub(super) fn summary(&self) -> String {
        format!("{}: {}", self.name, counted(self.len(), "image"))
    }
}

fn role_of(path: &Path) -> Role {
    let is_test = ["t10k", "test"].iter().any(|own| plain_name(path).contains(own));
    if is_test { Role::Test } else { Role::Training }
}

/// Its files of images. One that is there both gzipped and unpacked counts once.
fn sets_of(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = visible_files(folder)?;
    files.retain(|path| ["images", "idx3"].iter().all(|own| plain_name(path).contains(own)));
    let mut seen = std::collections::HashSet::new();
    files.retain(|path| seen.insert(plain_name(path).replace('.', "-")));
    if files.is_empty() {
        let problem = "it has no IDX images, such as train-images-idx3-ubyte.gz";
        return Err(bad_file("data folder", folder, problem));
    }
    Ok(files)
}

fn labels_of(images: &Path) -> Result<PathBuf> {
    let plain = |path: &Path| plain_name(path).replace('.', "-");
    let wanted = plain(images).replace("images", "labels").replace("idx3", "idx1");
    // Some unpackers put each file in a folder of its own.
    let folders = images.ancestors().skip(1).take(2).map(|own| Path::new(".").join(own));
    let near = folders.flat_map(|own| own.read_dir()).flatten().flatten().map(|own| own.path());
    let mut found = near.filter(|own| plain(own) == wanted && wanted != plain(images));
    let inside =
        |own: PathBuf| if own.is_dir() { visible_files(&own).ok()?.pop() } else { Some(own) };
    found.find_map(inside).ok_or_else(|| {
        bad_file(WHAT, images, format!("its labels are missing; put {wanted} beside it"))
    })
}

/// Gives `sink` the bytes of the items, which must have `shape`. Returns their count.
fn read_idx(
    path: &Path,
    shape: &[usize],
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<usize> {
    let refuse = |problem: String| -> Error { bad_file(WHAT, path, problem) };
    let (mut reader, dims) = (Reader::open(path, &ProgressBar::hidden())?, shape.len() + 1);
    let header = reader.take(4 + 4 * dims)?;
    if header.len() < 4 + 4 * dims || header[..4] != [0, 0, UNSIGNED_BYTES, dims as u8] {
        return Err(refuse(format!(
            "it is not an IDX file of bytes in {}; a classifier of images reads those",
            counted(dims, "dimension")
        )));
    }
    let sizes = Vec::from_iter(
        header[4..].as_chunks().0.iter().map(|&own| u32::from_be_bytes(own) as usize),
    );
    if sizes[1..] != *shape {
        return Err(refuse(format!(
            "its images are {:?}, and the model takes {shape:?}",
            &sizes[1..]
        )));
    } else if sizes[0] == 0 {
        return Err(refuse("it is empty; give a file with images in it".into()));
    }
    let (needed, mut found) = (sizes.iter().product::<usize>(), 0);
    reader.each_chunk(|bytes, is_end| {
        found += bytes.len();
        if found > needed || is_end && found < needed {
            let how = if found > needed { "more" } else { "fewer" };
            return Err(refuse(format!(
                "it has {how} bytes than its {} items need; copy it again",
                sizes[0]
            )));
        }
        sink(bytes)
    })?;
    Ok(sizes[0])
}
