//! `dropout`.

use crate::accel::DropoutMask;
use crate::conformance::harness::{Case, LONG, Outcome, Real, Suite};

/// One whose places wrap around.
pub(super) fn any_mask(case: &Case) -> DropoutMask {
    DropoutMask {
        key: [0x9e37_79b9 + case.below(200) as u32, 0xffff_fff0],
        threshold: case.pick(&[0x5000_0000, 0xe000_0000, 0]),
        scale: 1.5,
        first_sample: case.pick(&[3, 0, u32::MAX]),
        first_column: case.pick(&[77, 0]),
        row_pitch: case.pick(&[0x1000_0001, 0, 1001]),
    }
}

pub(super) fn check(suite: &Suite) -> Outcome {
    suite.shapes(30, [3, 5, 40], &dropout)?;
    let long = [[LONG, 1, 2], [2, LONG, 1], [1, 2, 2 * LONG + 2]];
    long.into_iter().try_for_each(|shape| suite.plain(&|case| dropout(case, shape)))
}

fn dropout(case: &Case, shape @ [_, rows, columns]: [usize; 3]) -> Outcome {
    let (mask, values) = (any_mask(case), case.uniform(-2.0, 2.0));
    let x = case
        .dense(&shape)
        .holding("x", |index| if index % 9 == 4 { f64::NAN } else { values(index) });
    let expected = x.values.iter().enumerate().map(|(index, &x)| {
        let [sample, row, column] =
            [index / columns / rows, index / columns % rows, index % columns];
        if mask.keeps(sample as u32, row as u32, column as u32) {
            x * mask.scale
        } else {
            Real::ZERO
        }
    });
    let out = case.dense(&shape).output("out", expected);
    case.verify(format!("dropout({mask:?})"), [x, out], |kernels, [x, out]| {
        kernels.dropout(mask, x, out)
    })
}
