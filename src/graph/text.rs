//! A graph as code, and as a table.

use std::fmt::Write;

use super::{Graph, Operand, Operation, Phase};
use crate::units::{bytes, quantity};

/// An operation with more operands, as an optimizer's, shows only its first.
const MOST_OPERANDS: usize = 6;

/// On one line, and with nothing that a terminal would act on.
pub(super) fn plain(text: &str) -> String {
    text.replace(
        |character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    )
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
    Vec::from_iter(operands[..shown].iter().map(|operand| text(operand)).chain(more)).join(", ")
}

impl Operation {
    /// For a collective: its axis, what it does to the placement there, and its bytes.
    pub(super) fn traffic_text(&self) -> Option<String> {
        let change = match self.name {
            "all_gather" => "Shard → Replicate",
            "reduce_scatter" => "Partial → Shard",
            "all_reduce" => "Partial → Replicate",
            "broadcast" => "one rank's → Replicate",
            "send" => "to another rank",
            "receive" => return Some(format!("{}: from another rank", self.axis.as_ref()?)),
            _ => return Some(format!("{}: host data", self.axis.as_ref()?)),
        };
        Some(format!("{}: {change}, sends {}", self.axis.as_ref()?, bytes(self.sent_bytes)))
    }

    fn code(&self) -> String {
        let is_kept =
            |input: &&Operand| self.outputs.iter().any(|output| output.name == input.name);
        let adds = self.flops > 0.0 && self.inputs.iter().any(|input| is_kept(&input));
        let inputs = self.inputs.iter().filter(|input| !(adds && is_kept(input)));
        let arguments = [listed(inputs, |input| input.name.clone()), self.settings.clone()];
        let arguments =
            Vec::from_iter(arguments.into_iter().filter(|argument| !argument.is_empty()))
                .join(", ");
        let assigned = match listed(&self.outputs, Operand::declared) {
            outputs if outputs.is_empty() => outputs,
            outputs => format!("{outputs} {} ", if adds { "+=" } else { "=" }),
        };
        let comment =
            self.traffic_text().map(|traffic| format!("  # {traffic}")).unwrap_or_default();
        format!("{assigned}{}({arguments}){comment}", self.name)
    }
}

impl Graph {
    /// A function with a line for each operation, under the names of its modules.
    pub fn to_code(&self) -> String {
        let title = if self.output.is_some() { "forward" } else { "step" };
        let mut lines = vec![format!("def {title}({}):", listed(&self.inputs, Operand::declared))];
        let mut seen = std::collections::HashSet::new();
        let weights = self
            .operations
            .iter()
            .flat_map(|operation| &operation.inputs)
            .filter(|input| input.is_weight);
        for weight in
            weights.filter(|weight| !weight.placement.is_empty() && seen.insert(weight.value))
        {
            lines.push(format!(
                "    # {} is stored as ({})",
                weight.name.trim_end_matches(".T"),
                weight.placement
            ));
        }
        let mut place = None;
        for index in 0..=self.operations.len() {
            let breaks = self.breaks.iter().filter(|graph_break| graph_break.position == index);
            lines.extend(breaks.map(|graph_break| format!("    # {graph_break}")));
            let Some(operation) = self.operations.get(index) else { break };
            let current = Some((operation.pass_id(), &operation.module));
            if std::mem::replace(&mut place, current) != current {
                let heading = format!("    # {} {}", phase_name(operation.phase), operation.module);
                lines.extend([String::new(), heading.trim_end().into()]);
            }
            lines.push(format!("    {}", operation.code()));
        }
        lines.extend(self.output.iter().map(|output| format!("    return {}", output.name)));
        lines.iter().map(|line| plain(line) + "\n").collect()
    }

    /// A row for each operation, then the totals and the breaks.
    pub fn to_table(&self) -> String {
        let heading = ["phase", "module", "operation", "result", "placement", "FLOPs", "operands"];
        let row = |operation: &Operation| {
            let placed = operation
                .outputs
                .iter()
                .chain(&operation.inputs)
                .find(|operand| !operand.placement.is_empty());
            let placed = placed.map(|operand| {
                format!(
                    "{} @ {}",
                    if operand.is_weight { "weight" } else { &operand.name },
                    operand.placement
                )
            });
            [
                phase_name(operation.phase).into(),
                operation.module.clone(),
                operation.label(),
                listed(&operation.outputs[..operation.outputs.len().min(1)], |output| {
                    format!("{} {}", output.name, output.type_text())
                }),
                operation.traffic_text().or(placed).unwrap_or_default(),
                if operation.flops > 0.0 { quantity(operation.flops) } else { String::new() },
                listed(&operation.inputs, |input| input.name.clone()),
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
        self.breaks
            .iter()
            .for_each(|graph_break| _ = writeln!(table, "{}", plain(&graph_break.to_string())));
        table
    }

    pub(super) fn totals(&self) -> String {
        let flops = quantity(self.operations.iter().map(|operation| operation.flops).sum());
        let sent = bytes(self.operations.iter().map(|operation| operation.sent_bytes).sum());
        format!("{} operations, {flops} FLOPs, {sent} sent", self.operations.len())
    }
}

impl Operation {
    /// It is the same for the operations of one pass.
    pub(super) fn pass_id(&self) -> (Phase, usize) {
        (self.phase, self.pass)
    }

    /// Its name, or for a kernel of a family the function, such as `relu`.
    pub(super) fn label(&self) -> String {
        let function = self
            .settings
            .split(|character: char| !character.is_alphanumeric())
            .next()
            .unwrap_or_default();
        match self.name {
            "unary" | "binary" | "reduce" => function.to_lowercase(),
            "unary_backward" => format!("{}_backward", function.to_lowercase()),
            "softmax" if self.settings.ends_with("true") => "log_softmax".into(),
            name => name.into(),
        }
    }
}
