//! Maps a model's parameters to the tensors of its weight files.

/// How a family's weight files differ from its parameters.
#[derive(Clone, Copy)]
pub(crate) struct TensorNaming {
    /// The prefix that a file lacks if the model was saved without its output layer.
    pub(in crate::models) base_prefix: &'static str,
    /// The endings of tensors that old files hold and that are not weights.
    pub(in crate::models) ignored_endings: &'static [&'static str],
    /// Finds a parameter in a file, by the parameter's name.
    pub(in crate::models) locate: fn(&str) -> TensorLocation,
}

impl TensorNaming {
    /// Each parameter is the tensor of the same name.
    pub const PLAIN: Self =
        Self { base_prefix: "", ignored_endings: &[], locate: TensorLocation::whole };
}

/// Where a parameter is in a file: one of the equal `parts` of a tensor's rows, before any
/// transposing.
pub(in crate::models) struct TensorLocation {
    /// The tensor's name.
    pub name: String,
    pub part: usize,
    pub parts: usize,
    pub transposed: bool,
}

impl TensorLocation {
    pub fn whole(name: &str) -> Self {
        Self { name: name.into(), part: 0, parts: 1, transposed: false }
    }

    /// The shape of the tensor that holds a parameter of `param_shape`.
    pub fn shape_in_file(&self, param_shape: &[usize]) -> Vec<usize> {
        let mut shape = param_shape.to_vec();
        if let Some(rows) = shape.first_mut() {
            *rows *= self.parts;
        }
        if self.transposed {
            shape.reverse();
        }
        shape
    }
}
