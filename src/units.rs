//! Large numbers for people.

fn scaled(value: f64, base: f64, units: &[&str]) -> String {
    let mut steps = 0;
    while steps + 1 < units.len() && value >= base.powi(steps as i32 + 1) {
        steps += 1;
    }
    let value = value / base.powi(steps as i32);
    let decimals = if steps > 0 && value < 100.0 { 1 } else { 0 };
    format!("{value:.decimals$}{}", units[steps])
}

/// Such as `1.5 GiB`.
pub(crate) fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"])
}

/// Such as `135M`.
pub(crate) fn quantity(count: f64) -> String {
    scaled(count, 1000.0, &["", "k", "M", "B", "T", "e15", "e18"])
}
