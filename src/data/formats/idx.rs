//! IDX files, the format of MNIST's images and labels.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::files::{plain_name, visible_files};
use super::{DATA_FILE, DATA_FOLDER, Reader};
use crate::Result;
use crate::text_file::bad_file;
use crate::units::counted;

/// The header's code for elements that are unsigned bytes.
const UNSIGNED_BYTES: u8 = 8;

/// Which of a folder's two sets is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IdxSplit {
    Training,
    Test,
}

/// The files of images for `split` in each of `paths`. A folder's only set serves as either split,
/// and so does a file that is named itself.
pub(crate) fn find_images(paths: &[PathBuf], split: IdxSplit) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for path in paths {
        let mut files = if path.is_dir() { image_files_in(path)? } else { vec![path.clone()] };
        if has_both_splits(&files) {
            files.retain(|file| split_of(file) == split);
        }
        found.extend(files);
    }
    Ok(found)
}

/// Whether `folder` has a test set beside a training set.
pub(crate) fn has_both_sets(folder: &Path) -> bool {
    image_files_in(folder).is_ok_and(|files| has_both_splits(&files))
}

fn has_both_splits(files: &[PathBuf]) -> bool {
    files.iter().any(|file| split_of(file) != split_of(&files[0]))
}

fn split_of(file: &Path) -> IdxSplit {
    let name = plain_name(file);
    if name.contains("t10k") || name.contains("test") { IdxSplit::Test } else { IdxSplit::Training }
}

/// Copies of MNIST differ in whether they are gzipped, and in a `.` or a `-` before `idx`.
fn canonical_name(file: &Path) -> String {
    plain_name(file).replace('.', "-")
}

/// A file that is there both gzipped and unpacked counts once.
fn image_files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = visible_files(folder)?;
    let mut seen = HashSet::new();
    files.retain(|file| {
        let name = canonical_name(file);
        name.contains("images") && name.contains("idx3") && seen.insert(name)
    });
    if files.is_empty() {
        let problem = "it has no IDX images, such as train-images-idx3-ubyte.gz";
        return Err(bad_file(DATA_FOLDER, folder, problem));
    }
    Ok(files)
}

/// The file that holds the labels of `image_file`.
pub(crate) fn find_labels(image_file: &Path) -> Result<PathBuf> {
    let image_name = canonical_name(image_file);
    let label_name = image_name.replace("images", "labels").replace("idx3", "idx1");
    // Some unpackers put each file in a folder of the same name, so the parent is searched too.
    let folders = image_file.ancestors().skip(1).take(2).map(|folder| Path::new(".").join(folder));
    let entries = folders.filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
    let found = entries
        .map(|entry| entry.path())
        .filter(|path| label_name != image_name && canonical_name(path) == label_name)
        .find_map(|path| if path.is_dir() { visible_files(&path).ok()?.pop() } else { Some(path) });
    found.ok_or_else(|| {
        let problem = format!("its labels are missing; put {label_name} beside it");
        bad_file(DATA_FILE, image_file, problem)
    })
}

/// Gives `sink` the bytes of the file's items, which must have `item_shape`. Returns their count.
pub(crate) fn read(
    path: &Path,
    item_shape: &[usize],
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<usize> {
    let mut reader = Reader::open(path)?;
    let count = read_header(&mut reader, path, item_shape)?;
    let wrong_size = |comparison: &str| {
        let problem =
            format!("it has {comparison} bytes than its {count} items need; copy it again");
        bad_file(DATA_FILE, path, problem)
    };
    let mut bytes_left = count * item_shape.iter().product::<usize>();
    reader.for_each_chunk(|bytes| {
        bytes_left = bytes_left.checked_sub(bytes.len()).ok_or_else(|| wrong_size("more"))?;
        sink(bytes)
    })?;
    if bytes_left > 0 {
        return Err(wrong_size("fewer"));
    }
    Ok(count)
}

/// Checks the header, and returns the count of items.
fn read_header(reader: &mut Reader, path: &Path, item_shape: &[usize]) -> Result<usize> {
    let refuse = |problem: String| Err(bad_file(DATA_FILE, path, problem));
    let dimensions = item_shape.len() + 1;
    let header_bytes = 4 + 4 * dimensions;
    let header = reader.read(header_bytes)?;
    if header.len() < header_bytes || header[..4] != [0, 0, UNSIGNED_BYTES, dimensions as u8] {
        return refuse(format!(
            "it is not an IDX file of bytes in {}; images and labels must be in MNIST's format",
            counted(dimensions, "dimension")
        ));
    }
    let (sizes, _) = header[4..].as_chunks();
    let sizes = Vec::from_iter(sizes.iter().map(|&size| u32::from_be_bytes(size) as usize));
    let (count, shape) = (sizes[0], &sizes[1..]);
    if shape != item_shape {
        return refuse(format!("its images are {shape:?}, but only {item_shape:?} is supported"));
    }
    if count == 0 {
        return refuse("it is empty; give a file with images in it".into());
    }
    Ok(count)
}
