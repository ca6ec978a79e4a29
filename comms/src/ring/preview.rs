//! The first round of an `exchange`, which for short messages is the only one.

const LENGTH_BYTES: usize = size_of::<u64>();

/// A message's length, and then the message itself if it fits.
pub(super) struct Preview(pub [u8; Self::LEN]);

impl Preview {
    /// Room for what a training step exchanges.
    pub const LEN: usize = 64;

    pub fn of(message: &[u8]) -> Self {
        let mut bytes = [0; Self::LEN];
        let (length, room) = bytes.split_at_mut(LENGTH_BYTES);
        length.copy_from_slice(&(message.len() as u64).to_le_bytes());
        if let Some(room) = room.get_mut(..message.len()) {
            room.copy_from_slice(message);
        }
        Self(bytes)
    }

    pub fn message_len(&self) -> usize {
        let length = u64::from_le_bytes(std::array::from_fn(|index| self.0[index]));
        usize::try_from(length).unwrap_or(usize::MAX)
    }

    pub fn whole_message(&self) -> Option<Vec<u8>> {
        self.0[LENGTH_BYTES..].get(..self.message_len()).map(<[u8]>::to_vec)
    }
}
