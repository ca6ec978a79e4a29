//! `gather_rows` and `scatter_add_rows`.

use crate::DType;
use crate::conformance::harness::{Case, LONG, Operand, Outcome, Real, Suite, sum};

/// The place of `id` among the `count` ids from `first` on, if it is one of them.
pub(super) fn place(id: Real, first: u32, count: usize) -> Option<usize> {
    let place = id.value - f64::from(first);
    (0.0..count as f64).contains(&place).then_some(place as usize)
}

fn gathered(table: &Operand, ids: &Operand, first_id: u32) -> Vec<Real> {
    let (entries, zeros) = (table.layout.shape[0], vec![Real::ZERO; table.layout.shape[1]]);
    let row = |&id| place(id, first_id, entries).map_or(&zeros[..], |entry| table.row(entry));
    ids.values.iter().flat_map(row).copied().collect()
}

fn scattered(rows: &Operand, ids: &Operand, first_id: u32, table: &Operand) -> Vec<Real> {
    let (entries, width) = (table.layout.shape[0], table.layout.shape[1]);
    let mut rows_of_entry = vec![Vec::new(); entries];
    for (row, &id) in ids.values.iter().enumerate() {
        if let Some(entry) = place(id, first_id, entries) {
            rows_of_entry[entry].push(rows.row(row));
        }
    }
    let total = |(index, &before): (usize, &Real)| match &rows_of_entry[index / width][..] {
        [] => before,
        rows => sum(rows.iter().map(|row| row[index % width]).chain([before])),
    };
    table.values.iter().enumerate().map(total).collect()
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for method in [gather, scatter] {
        suite.shapes(60, [30, 12, 70], &method)?;
        for sizes in [[LONG, 50, 2], [50, LONG, 2], [3, 2, LONG], [300, 41, 257]] {
            suite.fixed(&|case| method(case, sizes))?;
        }
    }
    suite.fixed(&repeated_ids_all_count)?;
    suite.fixed(&common_ids_count_exactly)
}

fn table_and_ids(case: &Case, [count, entries, width]: [usize; 3]) -> (Operand, Operand, u32) {
    let first_id = case.first_id();
    let table = case.dense(&[entries, width]).holding("table", case.uniform(-2.0, 2.0));
    let ids = case.dense(&[count]).of(DType::U32).holding("ids", case.ids(first_id, entries));
    (table, ids, first_id)
}

fn gather(case: &Case, sizes @ [count, _, width]: [usize; 3]) -> Outcome {
    let (table, ids, first_id) = table_and_ids(case, sizes);
    let out = case.dense(&[count, width]).output("out", gathered(&table, &ids, first_id));
    let method = format!("gather_rows(first_id: {first_id})");
    case.verify(method, [table, ids, out], |kernels, [table, ids, out]| {
        kernels.gather_rows(table, ids, first_id, out)
    })
}

fn scatter(case: &Case, sizes @ [count, _, width]: [usize; 3]) -> Outcome {
    let (table, ids, first_id) = table_and_ids(case, sizes);
    let rows = case.dense(&[count, width]).holding("rows", case.uniform(-2.0, 2.0));
    let expected = scattered(&rows, &ids, first_id, &table);
    verify_scatter(case, [rows, ids, table.becoming(expected)], first_id)
}

fn repeated_ids_all_count(case: &Case) -> Outcome {
    let rows = case.dense(&[4, 3]).holding("rows", |_| 1.0);
    let ids = case.dense(&[4]).of(DType::U32).holding("ids", |index| [3.0, 3.0, 3.0, 1.0][index]);
    let counts = [0.0, 1.0, 0.0, 3.0, 0.0].into_iter().flat_map(|count| [Real::exact(count); 3]);
    let table = case.dense(&[5, 3]).holding("table", |_| 0.0).becoming(counts);
    verify_scatter(case, [rows, ids, table], 0)
}

/// Ids that repeat about as often as the nodes of a tree of sums hold. Sums of small whole numbers
/// are exact in any order, so one row that is lost or added twice shows.
fn common_ids_count_exactly(case: &Case) -> Outcome {
    const REPEATS: [usize; 10] = [1, 33, 31, 32, 65, 0, 1023, 1024, 1025, 2100];
    const WIDTH: usize = 8;
    let sorted = Vec::from_iter((0..REPEATS.len()).flat_map(|id| vec![id; REPEATS[id]]));
    // A prime step mixes them.
    let (count, id_of) = (sorted.len(), |row: usize| sorted[row * 7919 % sorted.len()]);
    let ids = case.dense(&[count]).of(DType::U32).holding("ids", |row| id_of(row) as f64);
    let rows = case.dense(&[count, WIDTH]).holding("rows", case.among(&[1.0, 2.0, 3.0, 5.0]));
    let table = case.dense(&[REPEATS.len(), WIDTH]).of(DType::F32).holding("table", |_| 7.0);
    let totals =
        scattered(&rows, &ids, 0, &table).into_iter().map(|total| Real::exact(total.value));
    verify_scatter(case, [rows, ids, table.becoming(totals)], 0)
}

fn verify_scatter(case: &Case, operands: [Operand; 3], first_id: u32) -> Outcome {
    let method = format!("scatter_add_rows(first_id: {first_id})");
    case.verify(method, operands, |kernels, [rows, ids, table]| {
        kernels.scatter_add_rows(rows, ids, first_id, table)
    })
}
