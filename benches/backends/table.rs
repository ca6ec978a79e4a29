//! Tables in Markdown.

use crate::timing::Samples;

/// The first `labels` columns are aligned left, and the figures after them right.
pub fn print_table<const N: usize>(
    header: [&str; N],
    labels: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) {
    let rules = Vec::from_iter((0..N).map(|column| if column < labels { "---" } else { "---:" }));
    println!("\n| {} |\n| {} |", header.join(" | "), rules.join(" | "));
    for row in rows {
        println!("| {} |", row.join(" | "));
    }
}

/// With three digits or more.
fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().take_while(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{} µs", rounded(seconds * 1e6)),
        ..1.0 => format!("{} ms", rounded(seconds * 1e3)),
        _ => format!("{} s", rounded(seconds)),
    }
}

/// Such as `3.02 TB/s`, for the unit `B`.
pub fn per_second(amount: f64, unit: &str) -> String {
    let (factor, prefix) = match amount {
        ..1e9 => (1e6, "M"),
        ..1e12 => (1e9, "G"),
        _ => (1e12, "T"),
    };
    format!("{} {prefix}{unit}/s", rounded(amount / factor))
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

pub fn spread(samples: &Samples) -> String {
    format!("±{:.1}%", 100.0 * samples.spread())
}
