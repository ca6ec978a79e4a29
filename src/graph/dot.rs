//! A graph in Graphviz's language.

use super::Graph;
use super::picture::Picture;
use super::text::phase_name;

/// As a label's text. Graphviz reads entities even there.
fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

impl Graph {
    /// What [`to_svg`](Self::to_svg) draws, as DOT.
    pub fn to_dot(&self) -> String {
        let picture = Picture::of(self);
        let mut lines = vec![
            "digraph step {".into(),
            format!("label=\"{}\"; fontname=monospace;", picture.caption),
            "node [shape=box, style=\"rounded,filled\", fontname=monospace];".into(),
        ];
        for pass in picture.passes() {
            let phase = phase_name(picture.nodes[pass.start].phase);
            lines.push(format!("subgraph cluster_pass{} {{ label=\"{phase}\";", pass.start));
            for index in pass {
                if let Some((_, title)) =
                    picture.frames.iter().find(|(members, _)| members.start == index)
                {
                    let title = escaped(title);
                    lines.push(format!(
                        "subgraph cluster_block{index} {{ label=\"{title}\"; style=dashed;"
                    ));
                }
                let node = &picture.nodes[index];
                let texts = [&node.title, &node.detail, &node.aside]
                    .into_iter()
                    .filter(|text| !text.is_empty());
                let label = Vec::from_iter(texts.map(|text| escaped(text))).join("\\n");
                lines.push(format!(
                    "n{index} [label=\"{label}\", fillcolor=\"{}\"];",
                    node.kind.colour()
                ));
                lines.extend(
                    picture
                        .frames
                        .iter()
                        .find(|(members, _)| members.end == index + 1)
                        .map(|_| "}".into()),
                );
            }
            lines.push("}".into());
        }
        lines.extend(picture.edges.iter().map(|(from, to)| format!("n{from} -> n{to};")));
        lines.join("\n") + "\n}\n"
    }
}
