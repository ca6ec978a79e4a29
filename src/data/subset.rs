//! Samples of any kind, parts of them, and the tensors that a batch of them makes.

use std::rc::Rc;

use super::images::PIXELS;
use super::{Format, Images, Samples, Tokens};
use crate::models::any::Cnn;
use crate::nn::{Context, SampleBounds};
use crate::{Device, IGNORED_TARGET, Result, Tensor};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Sample {
    Text(Tokens),
    Image { pixels: Vec<u8>, label: u8 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Size {
    /// The inputs of a text, and 0 for an image.
    pub positions: usize,
    pub targets: usize,
}

pub(crate) enum Dataset {
    Text(Samples),
    Images(Images),
    /// One sample, for a step on shapes alone: a text of so many positions, or with 0 an image.
    Blank(usize),
}

impl Dataset {
    pub fn len(&self) -> usize {
        match self {
            Self::Text(own) => own.count,
            Self::Images(own) => own.len(),
            Self::Blank(_) => 1,
        }
    }

    /// The most positions that any sample has.
    pub fn longest(&self) -> usize {
        match self {
            Self::Text(own) => own.longest,
            Self::Images(_) => 0,
            Self::Blank(positions) => *positions,
        }
    }

    /// That of every sample, if they are alike.
    pub fn common_size(&self) -> Option<Size> {
        let are_alike = !matches!(self, Self::Text(own) if own.corpus.format == Format::Records);
        are_alike.then(|| Size { positions: self.longest(), targets: self.longest().max(1) })
    }

    /// By which ranks, and a resumed run, compare their data.
    pub fn identity(&self) -> String {
        match self {
            Self::Text(own) => own.corpus.identity(),
            Self::Images(own) => own.identity(),
            Self::Blank(_) => String::new(),
        }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Text(own) => own.summary(),
            Self::Images(own) => own.summary(),
            Self::Blank(_) => String::new(),
        }
    }

    /// What is split, cut or dropped, each with whether anything is lost by it.
    pub fn changes(&self) -> Vec<(String, bool)> {
        if let Self::Text(own) = self { own.changes() } else { Vec::new() }
    }
}

/// The samples of a data set that are held out, which are spread evenly over it, or all the others.
#[derive(Clone)]
pub(crate) struct Subset {
    pub dataset: Rc<Dataset>,
    pub len: usize,
    pub is_held_out: bool,
}

impl Subset {
    pub fn whole(dataset: Dataset) -> Self {
        Self { len: dataset.len(), dataset: Rc::new(dataset), is_held_out: false }
    }

    /// The others, and those held out. `count` is less than the data set's.
    pub fn holding_out(dataset: Dataset, count: usize) -> [Self; 2] {
        let whole = Self::whole(dataset);
        [
            Self { len: whole.len - count, ..whole.clone() },
            Self { len: count, is_held_out: true, ..whole },
        ]
    }

    pub fn sample(&self, index: usize) -> Result<Sample> {
        match &*self.dataset {
            Dataset::Text(own) => own.tokens(self.place(index)).map(Sample::Text),
            Dataset::Images(own) => own.sample(self.place(index)),
            Dataset::Blank(0) => Ok(Sample::Image { pixels: vec![0; PIXELS], label: 0 }),
            Dataset::Blank(positions) => Ok(Sample::Text(Tokens::blank(*positions))),
        }
    }

    /// The most positions of these samples, and all their targets.
    pub fn size(&self, samples: impl ExactSizeIterator<Item = usize>) -> Result<Size> {
        let (Dataset::Text(text), None) = (&*self.dataset, self.dataset.common_size()) else {
            let each = self.dataset.common_size().unwrap_or_default();
            return Ok(Size { targets: each.targets * samples.len(), ..each });
        };
        samples.map(|index| text.size(self.place(index))).try_fold(
            Size { positions: 1, targets: 0 },
            |all, own| {
                own.map(|own| Size {
                    positions: all.positions.max(own.positions),
                    targets: all.targets + own.targets,
                })
            },
        )
    }

    fn place(&self, index: usize) -> usize {
        spread(index, self.len, self.dataset.len(), self.is_held_out)
    }
}

/// Number `index` of `count` that are spread over `total`. Those `from_the_end` are just the ones
/// that the other `total - count` leave.
fn spread(index: usize, count: usize, total: usize, from_the_end: bool) -> usize {
    let [index, count, total] = [index, count, total].map(|own| own as u128);
    (if from_the_end { ((index + 1) * total).div_ceil(count) - 1 } else { index * total / count })
        as usize
}

/// Samples as a model takes them.
pub(crate) struct Collated {
    pub inputs: Tensor,
    pub targets: Tensor,
    pub context: Context,
}

/// `positions` are those of the longest text in the whole batch, and 0 for images. Texts of that
/// length are the rows of a matrix; if any is shorter, all lie end to end in one row.
pub(crate) fn collate(device: &Device, samples: &[Sample], positions: usize) -> Result<Collated> {
    let (mut ids, mut lengths, mut pixel_values, mut targets) = (vec![], vec![], vec![], vec![]);
    for sample in samples {
        match sample {
            Sample::Text(tokens) => {
                let learnt = tokens.ids().zip(tokens.are_targets()).skip(1);
                targets.extend(learnt.map(|(id, counts)| if counts { id } else { IGNORED_TARGET }));
                let len = tokens.ids().len() - 1;
                ids.extend(tokens.ids().take(len));
                lengths.push(len);
            }
            Sample::Image { pixels, label } => {
                pixel_values.extend(pixels.iter().map(|&own| f32::from(own) / 255.0));
                targets.push((*label).into());
            }
        }
    }
    let (rows, context) = (samples.len(), Context::new());
    if positions == 0 {
        let inputs = Tensor::from_slice(device, &pixel_values, &[rows, 1, Cnn::SIDE, Cnn::SIDE])?;
        return Ok(Collated {
            inputs,
            targets: Tensor::from_ids(device, &targets, &[rows])?,
            context,
        });
    }
    let (shape, context) = if lengths.iter().all(|&len| len == positions) {
        ([rows, positions], context)
    } else {
        let bounds = SampleBounds::from_lengths(lengths)?.padded_to(positions);
        ([1, ids.len()], context.with_samples(bounds))
    };
    let [inputs, targets] = [ids, targets].map(|own| Tensor::from_ids(device, &own, &shape));
    Ok(Collated { inputs: inputs?, targets: targets?, context })
}

#[cfg(test)]
mod tests {
    use super::spread;

    #[test]
    fn each_sample_is_either_held_out_or_trained_on() {
        for (total, held) in (2..40).flat_map(|total| (1..total).map(move |held| (total, held))) {
            let kept = (0..total - held).map(|index| spread(index, total - held, total, false));
            let mut all =
                Vec::from_iter(kept.chain((0..held).map(|index| spread(index, held, total, true))));
            all.sort_unstable();
            assert!(all.into_iter().eq(0..total), "{held} of {total}");
        }
    }
}
