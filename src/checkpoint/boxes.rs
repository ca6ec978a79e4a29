//! The geometry of boxes: overlaps, coverage, and copies between row-major arrays.

use serde::{Deserialize, Serialize};

use crate::nn::Region;

/// A box of a global tensor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Area {
    pub offset: Vec<usize>,
    pub size: Vec<usize>,
}

/// Elements that are neighbours in two arrays.
#[derive(Debug, PartialEq)]
pub(super) struct Run {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl From<Region> for Area {
    fn from(Region { offset, size }: Region) -> Self {
        Self { offset: offset.to_vec(), size: size.to_vec() }
    }
}

impl Area {
    pub fn whole(shape: &[usize]) -> Self {
        Region::whole(shape).into()
    }

    pub fn numel(&self) -> usize {
        self.size.iter().product()
    }

    fn end(&self, dim: usize) -> usize {
        self.offset[dim].saturating_add(self.size[dim])
    }

    /// `None` if they share no element.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let edge = |dim: usize| {
            let start = self.offset[dim].max(other.offset[dim]);
            let end = self.end(dim).min(other.end(dim));
            (start < end).then(|| (start, end - start))
        };
        let (offset, size) = (0..self.size.len()).map(edge).collect::<Option<_>>()?;
        Some(Self { offset, size })
    }

    /// Its elements in row-major order, by their places in the arrays of two boxes that hold it.
    pub(super) fn runs(&self, from: &Self, to: &Self) -> impl Iterator<Item = Run> {
        let is_cut = |&dim: &usize| self.size[dim] != from.size[dim].max(to.size[dim]);
        let last_cut = (0..self.size.len()).rfind(is_cut).unwrap_or(0);
        let len: usize = self.size[last_cut..].iter().product();
        (0..self.numel()).step_by(len.max(1)).map(move |first| Run {
            from: self.place_in(from, first),
            to: self.place_in(to, first),
            len,
        })
    }

    fn place_in(&self, outer: &Self, mut index: usize) -> usize {
        let (mut place, mut stride) = (0, 1);
        for dim in (0..self.size.len()).rev() {
            place += (self.offset[dim] - outer.offset[dim] + index % self.size[dim]) * stride;
            index /= self.size[dim];
            stride *= outer.size[dim];
        }
        place
    }
}

impl std::fmt::Display for Area {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let edge = |dim: usize| format!("{}..{}", self.offset[dim], self.end(dim));
        write!(f, "[{}]", Vec::from_iter((0..self.size.len()).map(edge)).join(", "))
    }
}

/// Checks that `areas` hold each element of `shape` exactly once.
pub(super) fn check_tiling(shape: &[usize], mut areas: Vec<&Area>) -> Result<(), String> {
    // The factor leaves room to count the bytes of any type.
    let bound = shape.iter().try_fold(16usize, |bound, &size| bound.checked_mul(size.max(1)));
    bound.ok_or_else(|| format!("its shape {shape:?} is larger than any disk"))?;
    for area in &areas {
        let alike = area.offset.len() == shape.len() && area.size.len() == shape.len();
        if !alike || (0..shape.len()).any(|dim| area.size[dim] == 0 || area.end(dim) > shape[dim]) {
            let Area { offset, size } = area;
            return Err(format!(
                "a box of {size:?} at {offset:?} does not fit its shape {shape:?}"
            ));
        }
    }
    areas.sort();
    for (index, area) in areas.iter().enumerate() {
        let is_beside = |next: &&&Area| shape.is_empty() || next.offset[0] < area.end(0);
        let mut near = areas[index + 1..].iter().take_while(is_beside);
        if let Some(other) = near.find(|other| area.overlap(other).is_some()) {
            return Err(format!("its boxes {area} and {other} overlap"));
        }
    }
    let held: usize = areas.iter().map(|area| area.numel()).sum();
    match shape.iter().product::<usize>() {
        all if all == held => Ok(()),
        all => Err(format!("its boxes hold only {held} of the {all} elements of shape {shape:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn area(offset: &[usize], size: &[usize]) -> Area {
        Area { offset: offset.into(), size: size.into() }
    }

    #[test]
    fn runs_are_as_long_as_both_arrays_allow() {
        let (rows, columns) = (area(&[1, 0], &[2, 4]), area(&[0, 1], &[3, 2]));
        let (both, whole) = (rows.overlap(&columns).unwrap(), Area::whole(&[3, 4]));
        let expected = [Run { from: 1, to: 2, len: 2 }, Run { from: 5, to: 4, len: 2 }];
        assert!(both.runs(&rows, &columns).eq(expected));
        assert!(rows.runs(&rows, &whole).eq([Run { from: 0, to: 4, len: 8 }]));
        let scalar = Area::whole(&[]);
        assert!(scalar.runs(&scalar, &scalar).eq([Run { from: 0, to: 0, len: 1 }]));
    }

    #[test]
    fn a_gap_or_an_overlap_is_no_tiling() {
        let [top, left, right] =
            [area(&[0, 0], &[1, 4]), area(&[1, 0], &[2, 2]), area(&[1, 2], &[2, 2])];
        let check = |areas| check_tiling(&[3, 4], areas);
        assert_eq!(check(vec![&right, &top, &left]), Ok(()));
        assert!(check(vec![&right, &top]).unwrap_err().contains("only 8 of the 12"));
        assert!(check(vec![&left, &top, &left]).unwrap_err().contains("overlap"));
        assert!(check(vec![&area(&[usize::MAX, 0], &[3, 4])]).unwrap_err().contains("not fit"));
        assert_eq!(check_tiling(&[0, 2], vec![]), Ok(()));
        assert!(check_tiling(&[usize::MAX, 0], vec![]).is_err());
    }
}
