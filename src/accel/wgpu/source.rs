//! Puts together the WGSL of one variant of a kernel.
//!
//! A file of `shaders/wgsl` starts with what its kernels share. A line `//@kernel a b` starts a
//! section that only kernels `a` and `b` get, and `//@use name` adds `include/name.wgsl`.

use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;

use crate::DType;

/// A file of `shaders/wgsl`.
#[derive(Clone, Copy)]
pub(super) struct Shader {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! shader {
    ($name:literal) => {
        $crate::accel::wgpu::source::Shader {
            name: $name,
            text: include_str!(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/shaders/wgsl/",
                $name,
                ".wgsl"
            )),
        }
    };
}
pub(super) use shader;

const USABLE: [Shader; 12] = [
    shader!("include/attention_decay"),
    shader!("include/attention_place"),
    shader!("include/attention_tiles"),
    shader!("include/f16_scaling"),
    shader!("include/mask"),
    shader!("include/matmul_block"),
    shader!("include/matmul_result_aligned"),
    shader!("include/matmul_result_unaligned"),
    shader!("include/quantized_blocks"),
    shader!("include/sliding"),
    shader!("include/strided"),
    shader!("include/tanh"),
];

impl Shader {
    /// Its text, and that of the files that its kernels on vectors of 4 are put together with.
    pub fn with_includes(self) -> Vec<&'static str> {
        let used = self.text.lines().filter_map(|line| line.strip_prefix("//@use "));
        let always = [self, shader!("include/base"), shader!("include/lanes_4")];
        always.into_iter().chain(used.filter_map(usable)).map(|file| file.text).collect()
    }
}

/// The file that `//@use name` adds.
fn usable(name: &str) -> Option<Shader> {
    USABLE.into_iter().find(|file| file.name.strip_prefix("include/") == Some(name))
}

impl PartialEq for Shader {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Shader {}

impl Hash for Shader {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// What an operand's accessors take and give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    /// `V`s, and an index counts those.
    Vectors,
    /// Single f32s.
    Scalars,
    /// `V`s that each repeat one element. It cannot be written.
    Splats,
    /// Single u32s, as they are stored.
    Ids,
}

impl Form {
    /// The elements that one step of an index covers.
    pub fn unit(self, lanes: usize) -> usize {
        if self == Self::Vectors { lanes } else { 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Binding {
    pub name: &'static str,
    pub dtype: DType,
    pub form: Form,
    pub written: bool,
    /// Whether it, or another operand in its buffer, is written.
    pub writable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Team {
    Alone,
    Shared,
    Subgroups,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Literal {
    Flag(bool),
    Count(usize),
}

impl From<bool> for Literal {
    fn from(flag: bool) -> Self {
        Self::Flag(flag)
    }
}

impl From<usize> for Literal {
    fn from(count: usize) -> Self {
        Self::Count(count)
    }
}

/// Everything that decides a pipeline.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub shader: Shader,
    pub kernel: &'static str,
    pub lanes: usize,
    pub threads: usize,
    pub team: Option<Team>,
    pub has_bounds_checks: bool,
    pub constants: SmallVec<[(&'static str, Literal); 8]>,
    pub bindings: SmallVec<[Binding; 8]>,
    /// The two halves of the name of each `vec4<u32>` parameter.
    pub quads: SmallVec<[[&'static str; 2]; 4]>,
    /// The name and type of each scalar parameter.
    pub words: SmallVec<[(&'static str, &'static str); 16]>,
}

impl Variant {
    pub fn new(shader: Shader, kernel: &'static str, lanes: usize, threads: usize) -> Self {
        let (constants, bindings, quads, words) = Default::default();
        let (team, has_bounds_checks) = (None, true);
        Self {
            shader,
            kernel,
            lanes,
            threads,
            team,
            has_bounds_checks,
            constants,
            bindings,
            quads,
            words,
        }
    }

    /// A whole module, whose entry point is `main`.
    pub fn source(&self, immediate: bool) -> String {
        let mut text = String::new();
        self.write_source(&mut text, immediate).expect("a String takes any text");
        text
    }

    fn write_source(&self, text: &mut String, immediate: bool) -> fmt::Result {
        let (directives, lines): (Vec<_>, Vec<_>) =
            self.shader.text.lines().partition(|line| is_directive(line));
        directives.iter().try_for_each(|line| writeln!(text, "{line}"))?;
        writeln!(text, "const THREADS = {}u;", self.threads)?;
        for (name, value) in &self.constants {
            match value {
                Literal::Flag(flag) => writeln!(text, "const {name} = {flag};")?,
                Literal::Count(count) => writeln!(text, "const {name} = {count}u;")?,
            }
        }
        self.write_parameters(text, immediate)?;
        for (index, binding) in self.bindings.iter().enumerate() {
            binding.write_accessors(text, index, self.lanes)?;
        }
        let lanes =
            if self.lanes == 4 { shader!("include/lanes_4") } else { shader!("include/lanes_1") };
        let team = self.team.map(|team| match team {
            Team::Alone => shader!("include/team_alone"),
            Team::Shared => shader!("include/team_shared"),
            Team::Subgroups => shader!("include/team_subgroups"),
        });
        text.extend([shader!("include/base"), lanes].into_iter().chain(team).map(|part| part.text));

        let mut wanted = true;
        for line in lines {
            if let Some(kernels) = line.strip_prefix("//@kernel ") {
                wanted = kernels.split(' ').any(|kernel| kernel == self.kernel);
            } else if let Some(name) = line.strip_prefix("//@use ").filter(|_| wanted) {
                text.extend(usable(name).map(|file| file.text));
            } else if wanted {
                writeln!(text, "{line}")?;
            }
        }
        Ok(())
    }

    /// In the order in which a dispatch lays out their values.
    fn write_parameters(&self, text: &mut String, immediate: bool) -> fmt::Result {
        writeln!(text, "struct Parameters {{")?;
        self.quads.iter().try_for_each(|[name, end]| writeln!(text, "{name}{end}: vec4<u32>,"))?;
        self.words.iter().try_for_each(|(name, kind)| writeln!(text, "{name}: {kind},"))?;
        writeln!(text, "grid_width: u32,")?;
        self.bindings
            .iter()
            .try_for_each(|binding| writeln!(text, "{}_start: u32,", binding.name))?;
        match immediate {
            true => writeln!(text, "}}\nvar<immediate> p: Parameters;"),
            false => {
                let index = self.bindings.len();
                writeln!(text, "}}\n@group(0) @binding({index}) var<uniform> p: Parameters;")
            }
        }
    }
}

/// WGSL wants these before all declarations.
fn is_directive(line: &str) -> bool {
    line.starts_with("enable ") || line.starts_with("diagnostic(")
}

impl Binding {
    /// The type of the array's elements, an expression that reads index `i` of `DATA`, and
    /// statements that write `value` there.
    fn access(&self, lanes: usize) -> [&'static str; 3] {
        match (self.dtype, self.form.unit(lanes)) {
            _ if self.form == Form::Ids => ["u32", "DATA[i]", "DATA[i] = value;"],
            (DType::F32, 1) => ["f32", "DATA[i]", "DATA[i] = value;"],
            (DType::F32, _) => ["vec4<f32>", "DATA[i]", "DATA[i] = value;"],
            (DType::U32, 1) => ["u32", "f32(DATA[i])", "DATA[i] = u32(value);"],
            (DType::U32, _) => ["vec4<u32>", "V(DATA[i])", "DATA[i] = Bits(value);"],
            // Another thread may be writing the other half of the word.
            (DType::BF16, 1) if self.written => [
                "atomic<u32>",
                "from_bits((atomicLoad(&DATA[i / 2u]) >> (i % 2u * 16u)) << 16u)",
                "atomicAnd(&DATA[i / 2u], 0xffff0000u >> (i % 2u * 16u));
                 atomicOr(&DATA[i / 2u], to_bf16(value) << (i % 2u * 16u));",
            ],
            (DType::BF16, 1) => ["u32", "from_bits((DATA[i / 2u] >> (i % 2u * 16u)) << 16u)", ""],
            (DType::BF16, _) => {
                ["vec2<u32>", "unpack_bf16(DATA[i])", "DATA[i] = pack_bf16(value);"]
            }
        }
    }

    fn write_accessors(&self, text: &mut String, index: usize, lanes: usize) -> fmt::Result {
        let name = self.name;
        let [element, read, write] =
            self.access(lanes).map(|code| code.replace("DATA", &format!("{name}_data")));
        let value = match self.form {
            Form::Vectors | Form::Splats => "V",
            Form::Scalars => "f32",
            Form::Ids => "u32",
        };
        let access = if self.writable { "read_write" } else { "read" };
        let place = format!("let i = p.{name}_start + index;");
        writeln!(
            text,
            "@group(0) @binding({index}) var<storage, {access}> {name}_data: array<{element}>;"
        )?;
        writeln!(
            text,
            "fn {name}_get(index: u32) -> {value} {{ {place} return {value}({read}); }}"
        )?;
        if self.written {
            writeln!(text, "fn {name}_set(index: u32, value: {value}) {{ {place} {write} }}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shader_comes_with_the_files_that_it_uses() {
        let shader = Shader { name: "test", text: "//@kernel a\n//@use tanh\n" };
        let texts = shader.with_includes();
        assert!(texts.contains(&shader.text) && texts.contains(&shader!("include/tanh").text));
        assert!(!texts.contains(&shader!("include/mask").text));
    }
}
