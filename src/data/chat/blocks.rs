//! The targets of a template that declares them with `{% generation %}` blocks.

use std::ops::Range;

use super::marks::{MarkedMessages, MarkedText};
use crate::data::records::Conversation;

/// The blocks of `whole`, without those of the answers that are not to be learnt.
pub(super) fn learnt_blocks(
    conversation: &Conversation,
    marked: &MarkedMessages,
    whole: &MarkedText,
) -> Vec<Range<usize>> {
    let written = whole.written_marks(marked);
    let is_answer = |index: usize| conversation.messages[index]["role"] == "assistant";
    let mut learnt: Vec<Range<usize>> = Vec::new();
    let (mut previous_end, mut previous_owner) = (None, None);
    for block in whole.blocks.iter().filter(|block| !block.is_empty()) {
        let (before, after) =
            written.split_at(written.partition_point(|&(at, _)| at <= block.start));
        let owner = match after.first() {
            Some(&(offset, message)) if offset <= block.end => Some(message),
            _ if previous_end == Some(block.start) => previous_owner,
            // It closes the answer before it, or it is an answer with no text.
            _ => {
                let latest = before.last().map_or(0, |&(_, message)| message);
                (latest..conversation.messages.len()).find(|&index| is_answer(index))
            }
        };
        let is_excluded =
            |index| is_answer(index) && conversation.answers.binary_search(&index).is_err();
        if !owner.is_some_and(is_excluded) {
            match learnt
                .last_mut()
                .filter(|last| last.end == block.start && owner == previous_owner)
            {
                Some(last) => last.end = block.end,
                None => learnt.push(block.clone()),
            }
        }
        (previous_end, previous_owner) = (Some(block.end), owner);
    }
    learnt
}
