//! The closing table, in Markdown.

use std::fmt;

use crate::work::Work;

pub struct Table {
    /// Each back end's short name and description.
    backends: Vec<(&'static str, String)>,
    /// GFLOP/s by back end, where it was not filtered out.
    rows: Vec<(&'static str, Vec<Option<f64>>)>,
}

impl Table {
    pub fn new(backends: impl Iterator<Item = (&'static str, String)>) -> Self {
        Self { backends: backends.collect(), rows: Vec::new() }
    }

    /// `samples` has, for each back end, the seconds of a run in each sample.
    pub fn add(&mut self, work: &Work, samples: Vec<Vec<f64>>) {
        let speed = |mut seconds: Vec<f64>| {
            seconds.sort_by(f64::total_cmp);
            seconds.get(seconds.len() / 2).map(|median| work.flops / median / 1e9)
        };
        let speeds: Vec<_> = samples.into_iter().map(speed).collect();
        if speeds.iter().any(Option::is_some) {
            self.rows.push((work.description, speeds));
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(width) = self.rows.iter().map(|(name, _)| name.chars().count()).max() else {
            return Ok(());
        };
        write!(f, "\n| {:width$} |", "GFLOP/s")?;
        self.backends.iter().try_for_each(|(name, _)| write!(f, " {name:>9} |"))?;
        writeln!(f, "\n| {:-<width$} |{}", "", " --------: |".repeat(self.backends.len()))?;
        for (name, speeds) in &self.rows {
            write!(f, "| {name:width$} |")?;
            for speed in speeds {
                write!(
                    f,
                    " {:>9} |",
                    speed.map(|speed| format!("{speed:.1}")).unwrap_or_default()
                )?;
            }
            writeln!(f)?;
        }
        writeln!(f)?;
        self.backends.iter().try_for_each(|(_, description)| writeln!(f, "- {description}"))
    }
}
