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
    /// Comes after `locate`.
    pub(in crate::models) nesting: Nesting,
}

impl TensorNaming {
    /// Each parameter is the tensor of the same name.
    pub const PLAIN: Self = Self {
        base_prefix: "",
        ignored_endings: &[],
        locate: TensorLocation::whole,
        nesting: Nesting::FLAT,
    };

    pub fn nested(self, nesting: Nesting) -> Self {
        Self { nesting, ..self }
    }

    /// Where the parameter `name` is in a file.
    pub(in crate::models) fn location_of(&self, name: &str) -> TensorLocation {
        let location = (self.locate)(name);
        TensorLocation { name: self.nesting.name_of(&location.name), ..location }
    }
}

/// Where a multimodal model has the two parts of its text model, `model` and `lm_head`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Nesting {
    /// Takes the place of `model.`.
    pub decoder: &'static str,
    /// Comes before `lm_head`.
    output: &'static str,
}

impl Nesting {
    /// A text model alone.
    pub const FLAT: Self = Self { decoder: "model.", output: "" };
    /// The modules of transformers' multimodal classes, and the files of newer models.
    pub const NESTED: Self = Self { decoder: "model.language_model.", output: "" };
    /// The files of Gemma 3 and Mistral 3, which follow LLaVA's.
    pub const LLAVA: Self = Self { decoder: "language_model.model.", output: "language_model." };
    /// The first that [holds](Self::holds) a name is the one that it has.
    pub const ALL: [Self; 3] = [Self::LLAVA, Self::NESTED, Self::FLAT];

    /// The name here of what a text model alone calls `name`.
    pub fn name_of(self, name: &str) -> String {
        match name.strip_prefix(Self::FLAT.decoder) {
            Some(rest) => format!("{}{rest}", self.decoder),
            None => format!("{}{name}", self.output),
        }
    }

    /// Whether `name` is within the decoder.
    pub fn holds(self, name: &str) -> bool {
        name.starts_with(self.decoder)
    }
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
