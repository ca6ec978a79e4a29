//! Works out what a plan means for each layer and parameter, before anything is changed.

use std::any::TypeId;
use std::collections::HashMap;

use super::boundary::Side;
use super::style::{Kind, Layout, Style};
use crate::error::ensure;
use crate::nn::{Adapter, Embedding, Entry, Layer, Linear, Param, TokenRows};
use crate::parallel::distribution::Cut;
use crate::parallel::selection::{name_matches, some_names};
use crate::tensor::chunk_sizes;
use crate::{Error, Result};

const NAME: &str = "parallelize";

/// How the ranks hold and read a parameter.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Role {
    Sharded(Cut),
    /// Whole, with its gradient summed.
    OnShards,
    /// Whole, and read as this rank's piece, with its gradient summed.
    Sliced(Cut),
    /// Whole, and added into a sum over the ranks, so only one of them reads its value.
    AddedOnce,
}

/// The layouts outside and inside a layer, on the way in and out.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Edges {
    pub given: Layout,
    pub needed: Side,
    pub made: Side,
    pub wanted: Layout,
}

/// A layer or parameter under one of its names.
struct Named {
    name: String,
    entry: Entry,
}

pub(super) struct Assignment {
    ranks: usize,
    all: Vec<Named>,
    roles: HashMap<String, Role>,
    edges: HashMap<String, Edges>,
}

fn joined(layer: &str, part: &str) -> String {
    if layer.is_empty() { part.to_owned() } else { format!("{layer}.{part}") }
}

fn set_once<T: PartialEq + Clone>(
    map: &mut HashMap<String, T>,
    name: &str,
    value: T,
) -> Result<()> {
    let first = map.entry(name.to_owned()).or_insert_with(|| value.clone());
    ensure!(*first == value, NAME, "the plan has two styles for `{name}`; keep one");
    Ok(())
}

impl Assignment {
    pub fn new(model: &Layer, ranks: usize, plan: &[(String, Style)]) -> Result<Self> {
        let mut all = vec![Named { name: String::new(), entry: Entry::Layer(model.clone()) }];
        model.walk("", &mut |name, entry| {
            all.push(Named { name: name.into(), entry: entry.clone() })
        });
        let mut assignment = Self { ranks, all, roles: HashMap::new(), edges: HashMap::new() };
        for (pattern, style) in plan {
            let names = assignment.all.iter().map(|named| named.name.clone());
            let matched: Vec<_> = names.filter(|name| name_matches(pattern, name)).collect();
            if matched.is_empty() {
                let names = some_names(assignment.all[1..].iter().map(|named| named.name.as_str()));
                let problem =
                    format!("no layer or parameter is named {pattern:?}; the model has {names}");
                return Err(Error::invalid(NAME, problem));
            }
            matched.iter().try_for_each(|name| assignment.assign(name, *style))?;
        }
        assignment.check_shared()?;
        Ok(assignment)
    }

    /// Each parameter that has a role, once.
    pub fn params(&self) -> Vec<(&str, &Param, &Role)> {
        let found = self.first_names().filter_map(|Named { name, entry }| match entry {
            Entry::Param(param) => Some((name.as_str(), param, self.roles.get(name)?)),
            Entry::Layer(_) => None,
        });
        found.collect()
    }

    /// Each layer that has edges, once.
    pub fn layers(&self) -> Vec<(&str, &Layer, &Edges)> {
        let found = self.first_names().filter_map(|Named { name, entry }| match entry {
            Entry::Layer(layer) => Some((name.as_str(), layer, self.edges.get(name)?)),
            Entry::Param(_) => None,
        });
        found.collect()
    }

    /// The layer that holds `name`, with its own name.
    pub fn parent(&self, name: &str) -> Option<(&str, &Layer)> {
        self.all.iter().rev().find_map(|named| match &named.entry {
            Entry::Layer(layer) if is_inside(name, &named.name) => {
                Some((named.name.as_str(), layer))
            }
            _ => None,
        })
    }

    /// Whether parameter `name` is in a column-wise or row-wise layer.
    pub fn is_in_a_cut_layer(&self, name: &str) -> bool {
        let has_edges = self.parent(name).is_some_and(|(layer, _)| self.edges.contains_key(layer));
        has_edges && self.roles.get(name) != Some(&Role::OnShards)
    }

    fn first_names(&self) -> impl Iterator<Item = &Named> {
        let mut seen = std::collections::HashSet::new();
        self.all.iter().filter(move |named| seen.insert(named.entry.id()))
    }

    fn find(&self, name: &str) -> Option<&Entry> {
        self.all.iter().find(|named| named.name == name).map(|named| &named.entry)
    }

    fn inside(&self, layer: &str, wanted: impl Fn(&Entry) -> bool) -> Vec<String> {
        let found =
            self.all.iter().filter(|named| is_inside(&named.name, layer) && wanted(&named.entry));
        found.map(|named| named.name.clone()).collect()
    }

    fn is_a<M: 'static>(&self, name: &str) -> bool {
        self.find(name).is_some_and(holds::<M>)
    }

    fn assign(&mut self, name: &str, style: Style) -> Result<()> {
        let is_param = matches!(self.find(name), Some(Entry::Param(_)));
        let has_layouts = style.input.is_some() || style.output.is_some();
        let weight_of = name.strip_suffix("weight").map(|layer| layer.trim_end_matches('.'));
        let weight_of =
            weight_of.filter(|layer| self.is_a::<Linear>(layer) || self.is_a::<Embedding>(layer));
        match (style.kind, is_param) {
            (Kind::ColumnWise | Kind::RowWise, false) => {
                let dim = usize::from((style.kind == Kind::RowWise) == self.is_a::<Linear>(name));
                self.cut_layer(name, dim, style, Role::Sharded)
            }
            (Kind::Pairwise, false) => self.pair_up(name, style),
            (Kind::SequenceParallel(dim), false) => {
                let inside = Layout::Shard(dim);
                let (given, wanted) =
                    (style.input.unwrap_or(inside), style.output.unwrap_or(inside));
                let edges = Edges { given, needed: inside.into(), made: inside.into(), wanted };
                set_once(&mut self.edges, name, edges)?;
                self.sum_gradients_inside(name)
            }
            (Kind::Shard(dim), true) if let Some(layer) = weight_of => {
                self.cut_layer(layer, dim, style, Role::Sliced)
            }
            (Kind::Shard(dim), true) if !has_layouts => {
                let cut = self.cut(name, dim, style.block)?;
                set_once(&mut self.roles, name, Role::Sharded(cut))
            }
            (Kind::OnShards, true) if !has_layouts => {
                set_once(&mut self.roles, name, Role::OnShards)
            }
            (Kind::OnShards, false) if !has_layouts => self.sum_gradients_inside(name),
            _ => {
                let what = if is_param { "parameter" } else { "layer" };
                Err(Error::invalid(NAME, format!("the {what} `{name}` cannot take {style:?}")))
            }
        }
    }

    fn sum_gradients_inside(&mut self, layer: &str) -> Result<()> {
        let params = self.inside(layer, |entry| matches!(entry, Entry::Param(_)));
        params.iter().try_for_each(|name| set_once(&mut self.roles, name, Role::OnShards))
    }

    fn pair_up(&mut self, layer: &str, style: Style) -> Result<()> {
        let linears = self.inside(layer, holds::<Linear>);
        ensure!(
            linears.len() >= 2,
            NAME,
            "`{layer}` has no pair of Linear layers to make pairwise"
        );
        linears.as_chunks().0.iter().try_for_each(|[first, second]| {
            self.assign(first, Style { kind: Kind::ColumnWise, output: None, ..style })?;
            self.assign(second, Style { kind: Kind::RowWise, input: None, ..style })
        })
    }

    fn cut(&self, name: &str, dim: usize, block: usize) -> Result<Cut> {
        let shape =
            if let Some(Entry::Param(param)) = self.find(name) { param.shape() } else { &[] };
        let len = shape.get(dim).filter(|len| block > 0 && len.is_multiple_of(block));
        let len = len.ok_or_else(|| {
            let problem = format!(
                "`{name}`, of shape {shape:?}, has no dimension {dim} in blocks of {block}"
            );
            Error::invalid(NAME, problem)
        })?;
        let sizes = chunk_sizes(len / block, self.ranks).into_iter().map(|blocks| blocks * block);
        Ok(Cut { dim, sizes: sizes.collect() })
    }

    /// Cuts dimension `dim` of a layer's weight. `cut_bias` is the role of a bias that follows it.
    fn cut_layer(
        &mut self,
        layer: &str,
        dim: usize,
        style: Style,
        cut_bias: fn(Cut) -> Role,
    ) -> Result<()> {
        let is_linear = self.is_a::<Linear>(layer);
        let known = is_linear || self.is_a::<Embedding>(layer);
        ensure!(
            known,
            NAME,
            "`{layer}` is neither a Linear nor an Embedding, so it has no rows or columns"
        );
        let (weight, bias) = (joined(layer, "weight"), joined(layer, "bias"));
        let cut = self.cut(&weight, dim, style.block)?;
        let features = Side { layout: Layout::Shard(-1), sizes: Some(cut.sizes.clone()) };
        let (needed, made, bias_role) = match (is_linear, dim) {
            (true, 0) | (false, 1) => (Layout::Replicate.into(), features, cut_bias(cut.clone())),
            (true, _) => (features, Layout::Partial.into(), Role::AddedOnce),
            (false, _) => (Layout::Replicate.into(), Layout::Partial.into(), Role::AddedOnce),
        };
        let natural = if made.layout == Layout::Partial { Layout::Replicate } else { made.layout };
        let (given, wanted) =
            (style.input.unwrap_or(needed.layout), style.output.unwrap_or(natural));
        set_once(&mut self.edges, layer, Edges { given, needed, made, wanted })?;
        let [down, up] = Adapter::NAMES.map(|name| joined(layer, name));
        if self.find(&down).is_some() {
            let (follows, whole) = if dim == 0 { (up, down) } else { (down, up) };
            set_once(&mut self.roles, &follows, Role::Sharded(cut.clone()))?;
            set_once(&mut self.roles, &whole, Role::OnShards)?;
        }
        let token_rows = joined(layer, TokenRows::NAME);
        if self.find(&token_rows).is_some() {
            // Each rank uses the rows of its own part of the vocabulary.
            let role = if dim == 0 { Role::OnShards } else { Role::Sharded(cut.clone()) };
            set_once(&mut self.roles, &token_rows, role)?;
        }
        set_once(&mut self.roles, &weight, Role::Sharded(cut))?;
        if self.find(&bias).is_some() {
            set_once(&mut self.roles, &bias, bias_role)
        } else {
            Ok(())
        }
    }

    /// A tied layer or parameter needs one style under all its names, or a use would be silently wrong.
    fn check_shared(&self) -> Result<()> {
        let mut firsts = HashMap::new();
        for Named { name, entry } in &self.all {
            let first: &String = firsts.entry(entry.id()).or_insert(name);
            ensure!(
                self.roles.get(first) == self.roles.get(name)
                    && self.edges.get(first) == self.edges.get(name),
                NAME,
                "`{name}` is tied to `{first}`, but the plan treats them differently; cut both on \
                 the same dimension"
            );
        }
        Ok(())
    }
}

fn holds<M: 'static>(entry: &Entry) -> bool {
    matches!(entry, Entry::Layer(layer) if layer.module_type() == TypeId::of::<M>())
}

fn is_inside(name: &str, layer: &str) -> bool {
    name != layer
        && (layer.is_empty() || name.strip_prefix(layer).is_some_and(|rest| rest.starts_with('.')))
}
