//! Sizes, counts and durations for people.

use std::time::Duration;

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

/// Such as `3m05s`.
pub(crate) fn duration(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// Such as `1 rank` or `2 ranks`.
pub(crate) fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_the_largest_unit_that_fits() {
        assert_eq!([bytes(1023), bytes(1536), bytes(300 << 30)], ["1023 B", "1.5 KiB", "300 GiB"]);
        assert_eq!([quantity(999.0), quantity(134_515_008.0)], ["999", "135M"]);
        let times = [59, 185, 7320].map(|seconds| duration(Duration::from_secs(seconds)));
        assert_eq!(times, ["59s", "3m05s", "2h02m"]);
    }
}
