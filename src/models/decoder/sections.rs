//! The output of a projection that fuses several, such as the queries, keys and values.

use crate::tensor::{ShardMark, chunk_sizes};
use crate::{Result, Tensor};

/// Sections that lie one after another in a tensor's last dimension. Each has the same number of
/// groups, and one rank computes on the same groups of every section.
#[derive(Clone, Copy)]
pub(super) struct Sections<const N: usize> {
    /// The number of groups on all ranks.
    pub groups: usize,
    /// A group's width in each section.
    pub widths: [usize; N],
}

impl<const N: usize> Sections<N> {
    /// The width of one group of all sections.
    fn group_width(&self) -> usize {
        self.widths.iter().sum()
    }

    pub fn total_width(&self) -> usize {
        self.groups * self.group_width()
    }

    /// The number of groups in a result of [`of_this_rank`](Self::of_this_rank).
    pub fn groups_in(&self, sections: &Tensor) -> usize {
        sections.shape().last().map_or(0, |width| width / self.group_width())
    }

    /// This rank's groups of each section. A rank's part of a weight is one run of its rows, which
    /// ignores the sections, so the ranks first gather the projection's output.
    pub fn of_this_rank(&self, fused: Tensor) -> Result<Tensor> {
        let Some(mark) = fused.piece_along(fused.ndim() - 1).cloned() else { return Ok(fused) };
        let whole = mark.peers.gather(&fused, &mark)?;
        drop(fused);
        let groups = self.mark_for(&mark, 1);
        let (first, count) = (groups.start(), groups.sizes[groups.index]);
        let (mut parts, mut start) = (Vec::new(), 0);
        for width in self.widths {
            parts.push(whole.narrow(-1, start + first * width, count * width)?);
            start += self.groups * width;
        }
        Ok(Tensor::cat(&parts, -1)?.with_piece(Some(self.mark_for(&mark, self.group_width()))))
    }

    /// The sections of a result of [`of_this_rank`](Self::of_this_rank).
    pub fn split(&self, sections: &Tensor) -> Result<[Tensor; N]> {
        let groups = self.groups_in(sections);
        let parts = sections.split_last(&self.widths.map(|width| groups * width))?;
        let mark = sections.piece_along(sections.ndim() - 1);
        Ok(std::array::from_fn(|index| match mark {
            Some(mark) => {
                parts[index].clone().with_piece(Some(self.mark_for(mark, self.widths[index])))
            }
            None => parts[index].clone(),
        }))
    }

    /// `mark`, for a dimension that has `width` elements for each group.
    fn mark_for(&self, mark: &ShardMark, width: usize) -> ShardMark {
        let groups = chunk_sizes(self.groups, mark.sizes.len());
        ShardMark { sizes: groups.into_iter().map(|count| count * width).collect(), ..mark.clone() }
    }
}
