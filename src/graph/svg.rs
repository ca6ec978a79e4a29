//! Draws a graph: a column for each pass, with its nodes in the order that they ran.
//!
//! A general layout would reorder the nodes, and so hide which collective overlaps which kernel.

use std::ops::Range;

use super::Graph;
use super::picture::{Node, Picture};
use super::text::phase_name;

const NODE_WIDTH: usize = 470;
/// What fits in a node's line, at 7.2 pixels each.
const LINE_CHARACTERS: usize = 62;
const LINE: usize = 16;
const GAP: usize = 14;
const LANE: usize = 9;
const MARGIN: usize = 24;
const STYLE: &str = "text{font:12px monospace;fill:#1c2430}.title{font-weight:bold}.detail{fill:#556}\
    .heading{font:bold 16px sans-serif}.node{stroke:#8793a5}\
    .edge{fill:none;stroke:#4a5568;marker-end:url(#arrow)}\
    .frame{fill:#faf7ff;stroke:#7a5cc0;stroke-dasharray:6 3}.repeat{font-weight:bold;fill:#5b3da8}";
const ARROW: &str = "<marker id=\"arrow\" viewBox=\"0 0 6 6\" refX=\"6\" refY=\"3\" markerWidth=\"6\" \
    markerHeight=\"6\" orient=\"auto\"><path d=\"M0 0L6 3L0 6z\" fill=\"#4a5568\"/></marker>";

/// As the text of an element or of an attribute, in SVG or HTML.
pub(crate) fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn text(class: &str, [x, y]: [usize; 2], words: &str, room: usize) -> String {
    let is_cut = words.chars().count() > room;
    let mut shown: String =
        words.chars().take(if is_cut { room.saturating_sub(1) } else { room }).collect();
    shown.extend(is_cut.then_some('…'));
    format!("<text class=\"{class}\" x=\"{x}\" y=\"{y}\">{}</text>\n", escaped(&shown))
}

fn height(node: &Node) -> usize {
    8 + LINE * if node.detail.is_empty() { 1 } else { 2 }
}

fn draw_node(node: &Node, [x, y]: [usize; 2]) -> String {
    let Node { title, aside, detail, kind, .. } = node;
    let aside_room = aside.chars().count().min(LINE_CHARACTERS * 2 / 3);
    [
        format!("<g><title>{}</title>\n", escaped(&format!("{title}\n{detail}\n{aside}"))),
        format!(
            "<rect class=\"node\" x=\"{x}\" y=\"{y}\" width=\"{NODE_WIDTH}\" height=\"{}\" rx=\"5\" fill=\"{}\"/>\n",
            height(node),
            kind.colour()
        ),
        text("title", [x + 10, y + LINE], title, LINE_CHARACTERS - aside_room - 2),
        text("aside", [x + NODE_WIDTH - 10 - aside_room * 36 / 5, y + LINE], aside, aside_room),
        text("detail", [x + 10, y + 2 * LINE], detail, LINE_CHARACTERS),
        "</g>\n".into(),
    ]
    .concat()
}

/// The edges that pass other nodes, each with a lane beside the column. Those from one node share one.
fn lanes(picture: &Picture, pass: &Range<usize>) -> Vec<(usize, Vec<usize>, usize)> {
    let targets = |from: usize| {
        Vec::from_iter(picture.edges.range((from, from + 2)..(from + 1, 0)).map(|&(_, to)| to))
    };
    let mut sources = Vec::from_iter(
        pass.clone().map(|from| (from, targets(from))).filter(|(_, ends)| !ends.is_empty()),
    );
    sources.sort_by_key(|(from, targets)| targets[targets.len() - 1] - from);
    let mut placed: Vec<(usize, Vec<usize>, usize)> = Vec::new();
    for (from, targets) in sources {
        let crossed = placed.iter().filter(|(start, ends, _)| {
            *start < targets[targets.len() - 1] && from < ends[ends.len() - 1]
        });
        let taken = Vec::from_iter(crossed.map(|&(.., lane)| lane));
        placed.push((from, targets, (1..).find(|lane| !taken.contains(lane)).unwrap_or(1)));
    }
    placed
}

/// Gives the column's elements, and its lower right corner.
fn draw_pass(picture: &Picture, pass: Range<usize>, left: usize) -> (String, [usize; 2]) {
    let lanes = lanes(picture, &pass);
    let x = left + MARGIN + LANE * lanes.iter().map(|&(.., lane)| lane).max().unwrap_or(0);
    let (mut y, mut tops, mut frames, mut nodes) =
        (3 * MARGIN, Vec::new(), String::new(), String::new());
    for index in pass.clone() {
        let frame = picture.frames.iter().find(|(members, _)| members.contains(&index));
        y += if frame.is_some_and(|(members, _)| members.start == index) { LINE + GAP } else { 0 };
        tops.push(y);
        nodes += &draw_node(&picture.nodes[index], [x, y]);
        y += height(&picture.nodes[index]) + GAP;
        if let Some((members, title)) = frame.filter(|(members, _)| members.end == index + 1) {
            let top = tops[members.start - pass.start] - LINE - GAP;
            let [corner, width, height] = [left + 8, x - left + NODE_WIDTH + 2, y - top];
            frames += &format!(
                "<rect class=\"frame\" x=\"{corner}\" y=\"{top}\" width=\"{width}\" height=\"{height}\" rx=\"8\"/>\n"
            );
            frames += &text("repeat", [x + 70, top + LINE + 3], title, LINE_CHARACTERS - 8);
            y += GAP;
        }
    }
    let (top, edge) = (
        |node: usize| tops[node - pass.start],
        |path: String| format!("<path class=\"edge\" d=\"{path}\"/>\n"),
    );
    let bottom = |node: usize| top(node) + height(&picture.nodes[node]);
    let direct = pass.clone().filter(|&from| picture.edges.contains(&(from, from + 1)));
    let direct = direct.map(|from| edge(format!("M{} {}V{}", x + 50, bottom(from), top(from + 1))));
    let around = lanes.iter().flat_map(|(from, targets, lane)| {
        let start = format!("M{x} {}H{}", bottom(*from) - 7, x - 6 - LANE * lane);
        targets.iter().map(move |&to| edge(format!("{start}V{}H{x}", top(to) + 8)))
    });
    let heading = text(
        "heading",
        [x, 2 * MARGIN + 8],
        phase_name(picture.nodes[pass.start].phase),
        LINE_CHARACTERS,
    );
    (
        [heading, frames, direct.chain(around).collect(), nodes].concat(),
        [x + NODE_WIDTH + MARGIN, y],
    )
}

impl Graph {
    /// A picture with a column for each pass, and a box for each module and each collective in the
    /// order that they ran. Numbered layers that do the same work are drawn once.
    pub fn to_svg(&self) -> String {
        let picture = Picture::of(self);
        let (mut body, mut right, mut bottom) =
            (text("detail", [MARGIN, MARGIN], &picture.caption, 80), 0, MARGIN);
        for pass in picture.passes() {
            let (column, [x, y]) = draw_pass(&picture, pass, right);
            (body, right, bottom) = (body + &column, x, bottom.max(y));
        }
        let (width, height) = (right.max(NODE_WIDTH), bottom + MARGIN);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\">\n<style>{STYLE}</style>\n<defs>{ARROW}</defs>\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n"
        )
    }
}
