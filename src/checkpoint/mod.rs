//! The state of a model and its optimizer, by the parameters' names, whatever the layout.

mod state;
mod training;

pub use state::State;
pub use training::{load_model_state, load_optimizer_state, model_state, optimizer_state};
