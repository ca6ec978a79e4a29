//! Operations, autograd, modules and optimizers on one rank.
