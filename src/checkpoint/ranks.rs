//! Who takes part in a save or a load.

use std::borrow::Cow;
use std::slice;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder::host_bytes;
use crate::parallel::{Axis, DeviceMesh, first_failure};
use crate::{DType, Device, Error, Result, Tensor};

const WORD_BYTES: usize = size_of::<u32>();

/// The ranks that save or load together: those of a `&DeviceMesh`, or for a `&Device` this process
/// alone.
#[derive(Clone, Debug)]
pub struct Ranks {
    pub(super) device: Device,
    pub(super) world: Option<Axis>,
}

impl From<&DeviceMesh> for Ranks {
    fn from(mesh: &DeviceMesh) -> Self {
        Self { device: mesh.device().clone(), world: Some(mesh.world().clone()) }
    }
}

impl From<&Device> for Ranks {
    fn from(device: &Device) -> Self {
        Self { device: device.clone(), world: None }
    }
}

impl Ranks {
    pub(super) fn rank(&self) -> usize {
        self.world.as_ref().map_or(0, Axis::rank)
    }

    pub(super) fn size(&self) -> usize {
        self.world.as_ref().map_or(1, Axis::size)
    }

    /// `result`, unless any rank's is an error.
    pub(super) fn agree<T>(&self, result: Result<T>) -> Result<T> {
        let Some(world) = &self.world else { return result };
        match first_failure(world, result.as_ref().err()) {
            Ok(failure) => failure.map_or(result, Err),
            Err(lost) => result.and(Err(lost)),
        }
    }

    /// Every rank's `local`, in rank order.
    pub(super) fn gather<T: Serialize + DeserializeOwned>(&self, local: T) -> Result<Vec<T>> {
        let Some(world) = &self.world else { return Ok(vec![local]) };
        let garbled = |cause: serde_json::Error| {
            Error::invalid("checkpoint", format!("the ranks are at different calls: {cause}"))
        };
        let all = world.exchange(&serde_json::to_vec(&local).map_err(garbled)?)?;
        all.iter().map(|json| serde_json::from_slice(json).map_err(garbled)).collect()
    }

    /// Bytes travel as a tensor, since NCCL moves only what is on the device.
    pub(super) fn words_of(&self, bytes: &[u8]) -> Result<Tensor> {
        let mut padded = Cow::from(bytes);
        if !bytes.len().is_multiple_of(WORD_BYTES) {
            padded.to_mut().resize(bytes.len().next_multiple_of(WORD_BYTES), 0);
        }
        Tensor::from_bytes(&self.device, DType::U32, &padded, &[padded.len() / WORD_BYTES])
    }

    /// Room for the [words](Self::words_of) of `len` bytes.
    pub(super) fn words_for(&self, len: usize) -> Result<Tensor> {
        Tensor::uninitialized(&self.device, DType::U32, &[len.div_ceil(WORD_BYTES)])
    }

    pub(super) fn send_bytes(&self, bytes: &[u8], to: usize) -> Result<()> {
        let words = self.words_of(bytes)?;
        self.world.as_ref().map_or(Ok(()), |world| world.send(&words, to))
    }

    pub(super) fn receive_bytes(&self, len: usize, from: usize) -> Result<Vec<u8>> {
        let (words, mut bytes) = (self.words_for(len)?, host_bytes(len)?);
        self.world.as_ref().map_or(Ok(()), |world| world.receive(&words, from))?;
        words.read_bytes(0, &mut bytes).map(|()| bytes)
    }

    /// Sends and receives at once. Each tensor comes with the rank at its other end.
    pub(super) fn trade(
        &self,
        outgoing: Option<&(usize, Tensor)>,
        incoming: &[(usize, Tensor)],
    ) -> Result<()> {
        let Some(world) = &self.world else { return Ok(()) };
        // The ring takes in what arrives while it sends, but sends nothing while it receives.
        let send = outgoing.map(|(to, words)| world.start_send(slice::from_ref(words), *to));
        let receives =
            incoming.iter().map(|(from, words)| world.start_receive(slice::from_ref(words), *from));
        let calls: Vec<_> = send.into_iter().chain(receives).collect::<Result<_>>()?;
        calls.into_iter().try_for_each(|call| Ok(call.wait()?))
    }
}
