//! The table of `cargo bench`, which ranks the ways of doing each piece of work.

use crate::table::{percent, print_table, spread};
use crate::timing::Samples;

/// One way of doing a piece of work.
pub struct Entry {
    pub on: String,
    pub size: String,
    pub speeds: Samples,
    pub peak: Option<f64>,
}

#[derive(Default)]
pub struct Ranking {
    rows: Vec<[String; 7]>,
    /// What the shares are of.
    pub notes: Vec<String>,
}

impl Ranking {
    /// `entries` took turns, and `show` puts a speed in words.
    pub fn add(&mut self, work: &str, mut entries: Vec<Entry>, show: impl Fn(f64) -> String) {
        eprintln!("timed: {work}");
        entries.sort_by(|a, b| b.speeds.median().total_cmp(&a.speeds.median()));
        for (place, Entry { on, size, speeds, peak }) in entries.iter().enumerate() {
            let wins = entries.get(place + 1).map(|next| speeds.wins_against(&next.speeds));
            self.rows.push([
                if place == 0 { work.into() } else { String::new() },
                on.clone(),
                size.clone(),
                show(speeds.median()),
                spread(speeds),
                wins.map(|wins| format!("{wins} of {}", speeds.0.len())).unwrap_or_default(),
                peak.map(|peak| percent(speeds.median() / peak)).unwrap_or_default(),
            ]);
        }
    }

    pub fn print(self) {
        let header = ["Work", "On", "Size", "Speed", "Spread", "Beat the next", "Share of peak"];
        print_table(header, 3, self.rows);
        println!(
            "\n- The rows of a piece of work took turns. A speed is the median round's, and its \
             spread is half of the interquartile range. \"Beat the next\" counts the rounds in \
             which a row was faster than the one below it."
        );
        self.notes.iter().for_each(|note| println!("- {note}"));
    }
}
