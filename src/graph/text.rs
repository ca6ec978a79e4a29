//! A graph as code, and as a table.

use std::fmt::Write;

use super::{Graph, Operand, Operation, Phase};
use crate::units::{bytes, quantity};

/// An operation with more operands, as an optimizer's, shows only its first.
const MOST_OPERANDS: usize = 6;

/// On one line, and with nothing that a terminal would act on.
pub(super) fn plain(text: &str) -> String {
    text.replace(|own: char| own.is_control() || matches!(own, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

pub(super) fn phase_name(phase: Phase) -> &'static str {
    match phase {
        Phase::Forward => "forward",
        Phase::Backward => "backward",
        Phase::Update => "update",
    }
}

impl Operand {
    /// Such as `f32[2, 3]`.
    pub(super) fn type_text(&self) -> String {
        format!("{}{:?}", self.dtype, self.shape)
    }

    fn declared(&self) -> String {
        let placement = if self.placement.is_empty() {
            String::new()
        } else {
            format!(" @ ({})", self.placement)
        };
        format!("{}: {}{placement}", self.name, self.type_text())
    }
}

fn listed<'a>(
    operands: impl IntoIterator<Item = &'a Operand>,
    text: fn(&Operand) -> String,
) -> String {
    let operands = Vec::from_iter(operands);
    let shown = if operands.len() > MOST_OPERANDS { 2 } else { operands.len() };
    let more = (shown < operands.len()).then(|| format!("… {} more", operands.len() - shown));
    Vec::from_iter(operands[..shown].iter().map(|own| text(own)).chain(more)).join(", ")
}

impl Operation {
    /// For a collective: its axis, what it does to the placement there, and its bytes.
    pub(super) fn traffic_text(&self) -> Option<String> {
        let change = match self.name {
            "all_gather" => "Shard → Replicate",
            "reduce_scatter" => "Partial → Shard",
            "all_reduce" => "Partial → Replicate",
            "broadcast" => "one rank's → Replicate",
            _ => return Some(format!("{}: host data", self.axis.as_ref()?)),
        };
        Some(format!("{}: {change}, sends {}", self.axis.as_ref()?, bytes(self.sent_bytes)))
    }

    fn code(&self) -> String {
        let is_kept = |input: &&Operand| self.outputs.iter().any(|own| own.name == input.name);
        let adds = self.flops > 0.0 && self.inputs.iter().any(|own| is_kept(&own));
        let inputs = self.inputs.iter().filter(|own| !(adds && is_kept(own)));
        let arguments = [listed(inputs, |own| own.name.clone()), self.settings.clone()];
        let arguments =
            Vec::from_iter(arguments.into_iter().filter(|own| !own.is_empty())).join(", ");
        let assigned = match listed(&self.outputs, Operand::declared) {
            outputs if outputs.is_empty() => outputs,
            outputs => format!("{outputs} {} ", if adds { "+=" } else { "=" }),
        };
        let comment = self.traffic_text().map(|own| format!("  # {own}")).unwrap_or_default();
        format!("{assigned}{}({arguments}){comment}", self.name)
    }
}

impl Graph {
    /// A function with a line for each operation, under the names of its modules.
    pub fn to_code(&self) -> String {
        let title = if self.output.is_some() { "forward" } else { "step" };
        let mut lines = vec![format!("def {title}({}):", listed(&self.inputs, Operand::declared))];
        let mut seen = std::collections::HashSet::new();
        let weights =
            self.operations.iter().flat_map(|own| &own.inputs).filter(|own| own.is_weight);
        for weight in weights.filter(|own| !own.placement.is_empty() && seen.insert(own.value)) {
            lines.push(format!(
                "    # {} is stored as ({})",
                weight.name.trim_end_matches(".T"),
                weight.placement
            ));
        }
        let mut place = None;
        for index in 0..=self.operations.len() {
            let breaks = self.breaks.iter().filter(|own| own.position == index);
            lines.extend(breaks.map(|own| format!("    # {own}")));
            let Some(operation) = self.operations.get(index) else { break };
            let own = Some((operation.phase, &operation.module));
            if std::mem::replace(&mut place, own) != own {
                let heading = format!("    # {} {}", phase_name(operation.phase), operation.module);
                lines.extend([String::new(), heading.trim_end().into()]);
            }
            lines.push(format!("    {}", operation.code()));
        }
        lines.extend(self.output.iter().map(|own| format!("    return {}", own.name)));
        lines.iter().map(|line| plain(line) + "\n").collect()
    }

    /// A row for each operation, then the totals and the breaks.
    pub fn to_table(&self) -> String {
        let heading = ["phase", "module", "operation", "result", "placement", "FLOPs", "operands"];
        let row = |own: &Operation| {
            let placed =
                own.outputs.iter().chain(&own.inputs).find(|own| !own.placement.is_empty());
            let placed = placed.map(|own| {
                format!("{} @ {}", if own.is_weight { "weight" } else { &own.name }, own.placement)
            });
            [
                phase_name(own.phase).into(),
                own.module.clone(),
                own.label(),
                listed(&own.outputs[..own.outputs.len().min(1)], |own| {
                    format!("{} {}", own.name, own.type_text())
                }),
                own.traffic_text().or(placed).unwrap_or_default(),
                if own.flops > 0.0 { quantity(own.flops) } else { String::new() },
                listed(&own.inputs, |own| own.name.clone()),
            ]
            .map(|cell| plain(&cell))
        };
        let rows = Vec::from_iter(
            [heading.map(String::from)].into_iter().chain(self.operations.iter().map(row)),
        );
        let width =
            |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: [usize; 7] = std::array::from_fn(width);
        let mut table = String::new();
        for row in &rows {
            let padded = |(cell, width): (&String, usize)| {
                cell.clone() + &" ".repeat(width + 2 - cell.chars().count())
            };
            _ = writeln!(
                table,
                "{}",
                row.iter().zip(widths).map(padded).collect::<String>().trim_end()
            );
        }
        _ = writeln!(table, "\n{}", self.totals());
        self.breaks.iter().for_each(|own| _ = writeln!(table, "{}", plain(&own.to_string())));
        table
    }

    pub(super) fn totals(&self) -> String {
        let flops = quantity(self.operations.iter().map(|own| own.flops).sum());
        let sent = bytes(self.operations.iter().map(|own| own.sent_bytes).sum());
        format!("{} operations, {flops} FLOPs, {sent} sent", self.operations.len())
    }
}

impl Operation {
    /// Its name, or for a kernel of a family the function, such as `relu`.
    pub(super) fn label(&self) -> String {
        let function =
            self.settings.split(|own: char| !own.is_alphanumeric()).next().unwrap_or_default();
        match self.name {
            "unary" | "binary" | "reduce" => function.to_lowercase(),
            "unary_backward" => format!("{}_backward", function.to_lowercase()),
            "softmax" if self.settings.ends_with("true") => "log_softmax".into(),
            name => name.into(),
        }
    }
}
