// The gated delta rule's work on a chunk's square matrices: a block for each chunk, and a thread for each column.
// The structs of `src/accel/gpu/delta/mod.rs` describe the operands.

#define CHUNK 64

struct Solve {
    const float *log_decay, *beta, *key_dots;
    float *scores, *decays, *inverse, *factors;
};

// Each span's log decays are summed by themselves: a difference of two long sums would lose the small ones.
extern "C" __global__ void __launch_bounds__(CHUNK) solve_chunks(Solve all, int len) {
    // The decays factor out of the triangular system, which is solved without them.
    __shared__ float key_dots[CHUNK][CHUNK], undecayed[CHUNK][CHUNK];
    int column = threadIdx.x;
    i64 first_token = (i64)blockIdx.x * len, first = first_token * len + column;
    for (int row = 0; row < len && column < len; row++) key_dots[row][column] = all.key_dots[first + row * len];
    __syncthreads();
    if (column >= len) return;

    float from_start = 0.0f, since_column = 0.0f;
    for (int row = 0; row < len; row++) {
        float log_decay = all.log_decay[first_token + row], sum = 0.0f;
        if (row <= column) from_start += log_decay; else since_column += log_decay;
        for (int earlier = 0; earlier < row; earlier++) sum += key_dots[row][earlier] * undecayed[earlier][column];
        float solved = row <= column ? (float)(row == column) : -all.beta[first_token + row] * sum;
        float decay = row < column ? 0.0f : expf(since_column);
        undecayed[row][column] = solved;
        all.inverse[first + row * len] = solved * decay;
        all.decays[first + row * len] = decay;
        all.scores[first + row * len] *= decay;
    }
    float* factors = all.factors + 3 * first_token + column;
    factors[0] = expf(from_start);
    factors[len] = -expf(from_start);
    factors[2 * len] = expf(since_column);
}

struct SolveGradients {
    const float *beta, *decays, *dfrom_start, *dto_end;
    float *key_dots, *scores, *dsystem, *dscores;
};

// A token's log decay gets the terms of exactly those spans that hold it. The spans that start after this column's
// token lie below the diagonal, and those that start before the chunk lie on it.
extern "C" __global__ void __launch_bounds__(CHUNK) chunk_gradients(SolveGradients all, int len) {
    int column = threadIdx.x;
    if (column >= len) return;
    i64 first_token = (i64)blockIdx.x * len;
    float since_column = all.dto_end[first_token + column], from_start = 0.0f;
    for (int row = len - 1; row >= 0; row--) {
        i64 i = (first_token + row) * len + column;
        float decay = all.decays[i], dscore = all.dscores[i], beta = all.beta[first_token + row];
        float dsystem = row > column ? -all.dsystem[i] * decay : 0.0f, beta_term = dsystem * all.key_dots[i];
        since_column += dscore * all.scores[i] + beta * beta_term;
        from_start += all.dfrom_start[first_token + row];
        all.dscores[i] = dscore * decay;
        all.dsystem[i] = beta * dsystem;
        all.key_dots[i] = beta_term;
        all.scores[i] = row > column ? since_column : row == column ? from_start : 0.0f;
    }
}
