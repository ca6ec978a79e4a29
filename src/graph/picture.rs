//! What is drawn of a graph: a node for each module's turn and each collective, with repeated
//! blocks drawn once.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::folding::{Fold, folds, split_at_number};
use super::text::plain;
use super::{Graph, Operand, Operation, Phase};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Compute,
    Collective,
    /// An input or the output.
    Terminal,
    Break,
}

pub(super) struct Node {
    pub kind: Kind,
    pub phase: Phase,
    pass: usize,
    pub title: String,
    /// The type of its result, or its traffic.
    pub aside: String,
    pub detail: String,
}

#[derive(Default)]
pub(super) struct Picture {
    pub nodes: Vec<Node>,
    /// Each goes to a later node of the same pass. What backward takes from forward is left out.
    pub edges: BTreeSet<(usize, usize)>,
    /// The nodes of each repeated block, and its title.
    pub frames: Vec<(Range<usize>, String)>,
    pub caption: String,
}

impl Kind {
    pub fn colour(self) -> &'static str {
        match self {
            Self::Compute => "#eef3fb",
            Self::Collective => "#fdeccf",
            Self::Terminal => "#e3f3e3",
            Self::Break => "#fbdcdc",
        }
    }
}

impl Node {
    fn new(kind: Kind, (phase, pass): (Phase, usize), texts: [String; 3]) -> Self {
        let [title, aside, detail] = texts.map(|text| plain(&text));
        Self { kind, phase, pass, title, aside, detail }
    }

    fn pass_id(&self) -> (Phase, usize) {
        (self.phase, self.pass)
    }

    fn terminal(title: &str, operand: &Operand) -> Self {
        Self::new(
            Kind::Terminal,
            (Phase::Forward, 0),
            [title.into(), operand.type_text(), String::new()],
        )
    }

    /// `turn` is one collective, or consecutive kernels of one module.
    fn of(turn: &[&Operation], is_framed: bool) -> Self {
        let (first, last) = (turn[0], turn[turn.len() - 1]);
        if let Some(traffic) = first.traffic_text() {
            let weights = Vec::from_iter(first.inputs.iter().filter(|input| input.is_weight));
            let moved = match (&first.outputs[..], &weights[..]) {
                (_, [_, ..]) => format!("weights {}", common_start(&weights)),
                ([only], _) => only.type_text(),
                ([], _) => first.inputs.first().map(Operand::type_text).unwrap_or_default(),
                (all, _) if first.phase == Phase::Backward => format!("{} gradients", all.len()),
                (all, _) => format!("{} tensors", all.len()),
            };
            return Self::new(
                Kind::Collective,
                first.pass_id(),
                [first.name.into(), moved, traffic],
            );
        }
        let inner = split_at_number(&first.module)
            .filter(|_| is_framed)
            .map(|(.., rest)| rest.trim_start_matches('.'));
        let mut labels: Vec<String> = Vec::new();
        for label in turn.iter().map(|operation| operation.label()) {
            labels.extend((!labels.contains(&label)).then_some(label));
        }
        // In backward, the gradient of a layer's input comes before that of its weight.
        let last = if first.phase == Phase::Backward { first } else { last };
        let result = last.outputs.first().filter(|_| last.outputs.len() <= 3);
        let placement = result.map(|result| &result.placement).filter(|text| !text.is_empty());
        let result = result.map(Operand::type_text).unwrap_or_default();
        let placed = placement.map(|placement| format!("result is {placement}"));
        let (title, listed) = match inner.unwrap_or(&first.module) {
            "" => (labels.join(", "), None),
            module => (module.into(), Some(labels.join(", "))),
        };
        let detail = Vec::from_iter(listed.into_iter().chain(placed)).join("; ");
        Self::new(Kind::Compute, first.pass_id(), [title, result, detail])
    }
}

/// It would only hide the flow of the data.
fn is_bookkeeping(operation: &Operation) -> bool {
    let is_aside = |operand: &Operand| operand.is_weight || operand.shape.contains(&0);
    match operation.name {
        "wait" | "exchange" => true,
        "copy" | "fill" => operation.outputs.iter().all(is_aside),
        _ => false,
    }
}

/// The dotted name that all start with, and a `*`.
fn common_start(weights: &[&Operand]) -> String {
    let shared = weights[0].name.match_indices('.').map(|(at, _)| &weights[0].name[..=at]);
    let shared =
        shared.take_while(|start| weights.iter().all(|weight| weight.name.starts_with(start)));
    match (weights, shared.last()) {
        ([only], _) => only.name.clone(),
        (_, Some(start)) => format!("{start}*"),
        (_, None) => "outside the blocks".into(),
    }
}

impl Picture {
    pub fn of(graph: &Graph) -> Self {
        let (operations, folds) = (&graph.operations, folds(&graph.operations));
        let mut picture = Self { caption: graph.totals(), ..Self::default() };
        picture.nodes.extend(graph.inputs.iter().map(|input| Node::terminal(&input.name, input)));
        let mut nodes = picture.add_nodes(graph, &folds);
        for fold in &folds {
            let drawn = Vec::from_iter(
                fold.blocks[fold.shown].clone().filter_map(|index| nodes.get(&index).copied()),
            );
            picture.frames.push((drawn[0]..drawn[drawn.len() - 1] + 1, plain(&fold.title)));
            for (operation, counterpart) in fold.counterparts(operations) {
                nodes.extend(nodes.get(&counterpart).map(|&node| (operation, node)));
            }
        }
        picture.add_edges(graph, &folds, &nodes);
        picture
    }

    /// Gives the node of each operation that is drawn.
    fn add_nodes(&mut self, graph: &Graph, folds: &[Fold]) -> HashMap<usize, usize> {
        let operations = &graph.operations;
        let fold_of = |index: usize| folds.iter().find(|fold| fold.span().contains(&index));
        let is_drawn = |&index: &usize| {
            !is_bookkeeping(&operations[index])
                && fold_of(index).is_none_or(|fold| fold.blocks[fold.shown].contains(&index))
        };
        let drawn = Vec::from_iter((0..operations.len()).filter(is_drawn));
        let together = |&a: &usize, &b: &usize| {
            let [first, second] = [&operations[a], &operations[b]];
            (first.pass_id(), &first.module) == (second.pass_id(), &second.module)
                && first.axis.is_none()
                && second.axis.is_none()
                && !graph
                    .breaks
                    .iter()
                    .any(|graph_break| (a + 1..=b).contains(&graph_break.position))
        };
        let (mut nodes, mut breaks) = (HashMap::new(), graph.breaks.iter().peekable());
        for turn in drawn.chunk_by(together).map(Some).chain([None]) {
            let mut places = BTreeSet::new();
            while let Some(graph_break) = breaks
                .next_if(|graph_break| turn.is_none_or(|turn| graph_break.position <= turn[0]))
            {
                let pass = self.nodes.last().map_or((Phase::Forward, 0), Node::pass_id);
                let texts = [
                    "graph break".into(),
                    graph_break.location.to_string(),
                    graph_break.reason.into(),
                ];
                self.nodes.extend(
                    places
                        .insert(graph_break.location)
                        .then(|| Node::new(Kind::Break, pass, texts)),
                );
            }
            let Some(turn) = turn else { break };
            nodes.extend(turn.iter().map(|&index| (index, self.nodes.len())));
            let members = Vec::from_iter(turn.iter().map(|&index| &operations[index]));
            self.nodes.push(Node::of(&members, fold_of(turn[0]).is_some()));
        }
        nodes
    }

    fn add_edges(&mut self, graph: &Graph, folds: &[Fold], nodes: &HashMap<usize, usize>) {
        let block_of = |index: usize| {
            let fold = folds.iter().position(|fold| fold.span().contains(&index))?;
            Some((fold, folds[fold].blocks.partition_point(|block| block.end <= index)))
        };
        // By value, the node and the block that wrote it last.
        let mut writers: HashMap<usize, (usize, Option<(usize, usize)>)> = graph
            .inputs
            .iter()
            .enumerate()
            .map(|(node, input)| (input.value, (node, None)))
            .collect();
        for (index, operation) in graph.operations.iter().enumerate() {
            let (Some(&node), block) = (nodes.get(&index), block_of(index)) else { continue };
            // A unit's gradients come from every box above.
            let is_bucket = operation.axis.is_some() && operation.inputs.len() > 2;
            let data = operation.inputs.iter().filter(|input| !input.is_weight && !is_bucket);
            for &(from, source) in data.filter_map(|input| writers.get(&input.value)) {
                let crosses_blocks = block.zip(source).is_some_and(|(a, b)| a.0 == b.0 && a != b);
                let is_in_pass = from < node
                    && self.nodes[from..node]
                        .iter()
                        .all(|between| between.pass_id() == operation.pass_id());
                self.edges.extend((is_in_pass && !crosses_blocks).then_some((from, node)));
            }
            writers.extend(operation.outputs.iter().map(|output| (output.value, (node, block))));
        }
        if let Some(output) = &graph.output {
            self.edges
                .extend(writers.get(&output.value).map(|&(writer, _)| (writer, self.nodes.len())));
            self.nodes.push(Node::terminal("output", output));
        }
    }

    /// The nodes of each pass, in order.
    pub fn passes(&self) -> Vec<Range<usize>> {
        let passes = self.nodes.chunk_by(|a, b| a.pass_id() == b.pass_id());
        passes.scan(0, |end, pass| Some(std::mem::replace(end, *end + pass.len())..*end)).collect()
    }
}
