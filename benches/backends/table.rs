//! The closing table, in Markdown.

use std::fmt;

#[derive(Default)]
pub struct Table {
    rows: Vec<[String; 4]>,
    /// What the shares are of.
    pub notes: Vec<String>,
}

impl Table {
    /// Rows of the same work stay together.
    pub fn add(&mut self, work: &str, on: &str, speed: String, share: Option<f64>) {
        let share = share.map(|own| format!("{:.0}%", 100.0 * own)).unwrap_or_default();
        let place =
            self.rows.iter().rposition(|row| row[0] == work).map_or(self.rows.len(), |at| at + 1);
        self.rows.insert(place, [work.into(), on.into(), speed, share]);
    }

    pub fn add_flops(&mut self, work: &str, on: &str, speed: f64, peak: Option<f64>) {
        self.add(work, on, format!("{:.1} GFLOP/s", speed / 1e9), peak.map(|own| speed / own));
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n| Work | On | Speed | Share of peak |\n| --- | --- | ---: | ---: |")?;
        for alike in self.rows.chunk_by(|a, b| a[0] == b[0]) {
            for (index, [work, rest @ ..]) in alike.iter().enumerate() {
                writeln!(f, "| {} | {} |", if index == 0 { work } else { "" }, rest.join(" | "))?;
            }
        }
        self.notes.iter().try_for_each(|note| write!(f, "\n- {note}"))?;
        writeln!(f)
    }
}
