//! The cooperative matrices that an adapter has, of those that the kernels can use.

use std::fmt;

use wgpu::{CooperativeScalarType, Features};

use crate::accel::DType;
use crate::accel::wgpu::adapters::Adapter;

/// Four subgroups of this many threads are the largest workgroup that every adapter allows.
const LARGEST_SUBGROUP: usize = 64;

/// The type in which the matrix units take the factors. They always add in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Factor {
    F16,
    F32,
}

impl Factor {
    pub const ALL: [Self; 2] = [Self::F16, Self::F32];

    /// A factor in f32 keeps all its digits.
    pub fn for_operands(dtypes: [DType; 2]) -> Self {
        if dtypes == [DType::BF16; 2] { Self::F16 } else { Self::F32 }
    }

    /// That of the operands that it takes.
    pub fn dtype(self) -> DType {
        if self == Self::F16 { DType::BF16 } else { DType::F32 }
    }

    pub fn name(self) -> &'static str {
        if self == Self::F16 { "f16" } else { "f32" }
    }
}

/// One kind of square matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Matrices {
    pub factor: Factor,
    pub side: usize,
}

impl Matrices {
    /// NVIDIA and AMD have the first, and Metal the other two.
    pub const ALL: [Self; 3] = [
        Self { factor: Factor::F16, side: 16 },
        Self { factor: Factor::F16, side: 8 },
        Self { factor: Factor::F32, side: 8 },
    ];

    pub const FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
        .union(Features::SHADER_F16)
        .union(Features::SUBGROUP);

    /// The WGSL that a kernel on them starts with. Its analysis of uniformity is off, since naga takes
    /// a branch on a subgroup's number for varying, though the subgroup agrees on it.
    pub fn header(self) -> String {
        let (side, scalar) = (self.side, self.factor.name());
        format!(
            "enable f16;\nenable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n\
             const SIDE = {side}u;\n\
             alias Factor = {scalar};\n\
             alias Left = coop_mat{side}x{side}<{scalar}, A>;\n\
             alias Right = coop_mat{side}x{side}<{scalar}, B>;\n\
             alias Sums = coop_mat{side}x{side}<f32, C>;\n"
        )
    }

    /// The largest with such a `factor` that `adapter` has.
    pub fn offered(adapter: &Adapter, factor: Factor) -> Option<Self> {
        if !adapter.raw.features().contains(Self::FEATURES)
            || *adapter.subgroup_sizes().end() > LARGEST_SUBGROUP
        {
            return None;
        }
        let scalar = match factor {
            Factor::F16 => CooperativeScalarType::F16,
            Factor::F32 => CooperativeScalarType::F32,
        };
        let listed = adapter.raw.cooperative_matrix_properties();
        let is_listed = |side: usize| {
            listed.iter().any(|properties| {
                [properties.m_size, properties.n_size, properties.k_size] == [side as u32; 3]
                    && (properties.ab_type, properties.cr_type)
                        == (scalar, CooperativeScalarType::F32)
                    && !properties.saturating_accumulation
            })
        };
        Self::ALL.into_iter().find(|matrices| matrices.factor == factor && is_listed(matrices.side))
    }
}

impl fmt::Display for Matrices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{0}x{0} in {1}", self.side, self.factor.name())
    }
}

/// `all` in words.
pub(super) fn listed(all: impl Iterator<Item = Matrices>) -> String {
    let names = Vec::from_iter(all.map(|matrices| matrices.to_string()));
    if names.is_empty() {
        return "no cooperative matrices".into();
    }
    format!("cooperative matrices of {}", names.join(" and "))
}

/// What `adapter` has, in words.
pub(in crate::accel::wgpu) fn describe_matrices(adapter: &Adapter) -> String {
    listed(Factor::ALL.into_iter().filter_map(|factor| Matrices::offered(adapter, factor)))
}
