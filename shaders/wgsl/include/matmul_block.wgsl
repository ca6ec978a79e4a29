// What all tiled products share. A block is 4 by 4 values.

alias Block = mat4x4<f32>;

// How an operand is read.
const SCALARS = 0u;
const ALONG_DEPTH = 1u;
const ACROSS_LINES = 2u;
