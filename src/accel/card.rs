//! What a run knows and asks of an NVIDIA card, whatever back end it is generic over.

use super::Accelerator;
use crate::Result;

/// The first compute capability whose tensor cores multiply bf16 and TF32.
pub(super) const FIRST_WITH_BF16: i32 = 80;

#[derive(Clone)]
pub(crate) struct CardSummary {
    /// The subject of a sentence on its memory.
    pub name_with_other_users: String,
    /// 86 for 8.6.
    pub capability: i32,
}

impl CardSummary {
    /// `None` for another back end.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn of(accelerator: &impl Accelerator) -> Result<Option<Self>> {
        #[cfg(feature = "cuda")]
        if let Some(cuda) = (accelerator as &dyn std::any::Any).downcast_ref::<super::Cuda>() {
            return cuda.card_summary().map(Some);
        }
        Ok(None)
    }

    pub fn has_bf16_tensor_cores(&self) -> bool {
        self.capability >= FIRST_WITH_BF16
    }
}

/// Does nothing on another back end.
#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn leave_room_for_nccl(accelerator: &impl Accelerator, communicators: usize) {
    #[cfg(feature = "cuda")]
    if let Some(cuda) = (accelerator as &dyn std::any::Any).downcast_ref::<super::Cuda>() {
        cuda.leave_room_for_nccl(communicators);
    }
}
