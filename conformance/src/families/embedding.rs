//! `gather_rows` and `scatter_add_rows`.

use gradmesh::DType;

use crate::harness::{Case, LONG, Operand, Outcome, Real, Suite};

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

/// The contract fixes the order of the additions, and so every bit of the result.
fn scattered(rows: &Operand, ids: &Operand, first_id: u32, table: &Operand) -> Vec<Real> {
    let (entries, width) = (table.layout.shape[0], table.layout.shape[1]);
    let mut totals = table.values.clone();
    for (row, &id) in ids.values.iter().enumerate() {
        let Some(entry) = place(id, first_id, entries) else { continue };
        for (total, term) in totals[entry * width..].iter_mut().zip(rows.row(row)) {
            *total = Real::from((total.value + term.value) as f32);
        }
    }
    totals
}

pub(super) fn check(suite: &Suite) -> Outcome {
    for method in [gather, scatter] {
        suite.shapes(60, [30, 12, 70], &method)?;
        for sizes in [[LONG, 50, 2], [50, LONG, 2], [3, 2, LONG], [300, 41, 257]] {
            suite.fixed(&|case| method(case, sizes))?;
        }
    }
    suite.fixed(&repeated_ids_all_count)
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

fn verify_scatter(case: &Case, operands: [Operand; 3], first_id: u32) -> Outcome {
    let method = format!("scatter_add_rows(first_id: {first_id})");
    case.verify(method, operands, |kernels, [rows, ids, table]| {
        kernels.scatter_add_rows(rows, ids, first_id, table)
    })
}
