//! Keeps what the driver compiled for one pipeline on disk, where wgpu can: on Vulkan.
//!
//! With a file for each pipeline, ranks have nothing to merge, and those that race write the same.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use crate::accel::cache;

pub(super) struct CacheFile {
    pub cache: wgpu::PipelineCache,
    path: PathBuf,
    /// The driver's data, if the file was there and whole.
    found: Option<Vec<u8>>,
}

impl CacheFile {
    /// `None` if the device has no pipeline caches, or the user no cache folder.
    pub fn open(device: &wgpu::Device, kernel: &str, source: &str) -> Option<Self> {
        if !device.features().contains(wgpu::Features::PIPELINE_CACHE) {
            return None;
        }
        let (info, mut hasher) = (device.adapter_info(), DefaultHasher::new());
        let adapter = wgpu::util::pipeline_cache_key(&info)?;
        // Machines with other drivers or versions may share the folder.
        (&adapter, &info.driver, &info.driver_info, env!("CARGO_PKG_VERSION")).hash(&mut hasher);
        source.hash(&mut hasher);
        let name = format!("{kernel}-{:016x}.bin", hasher.finish());
        let path = cache::folder()?.join(adapter).join(name);
        // wgpu checks only its own header.
        let found = cache::read_sealed(&path);
        let descriptor =
            wgpu::PipelineCacheDescriptor { label: None, data: found.as_deref(), fallback: true };
        // SAFETY: by its checksum, the data is what `get_data` gave `save` for a file of this name,
        // and so for this adapter. Like the CUDA kernels beside it, it is in the user's own folder.
        let cache = unsafe { device.create_pipeline_cache(&descriptor) };
        Some(Self { cache, path, found })
    }

    /// Follows the creation of the pipeline.
    pub fn save(self) {
        if let Some(data) = self.cache.get_data().filter(|data| Some(data) != self.found.as_ref()) {
            cache::write_sealed(&self.path, &data);
        }
    }
}
