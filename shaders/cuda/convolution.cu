// Convolution: patches for a matrix product, and direct kernels for a depthwise one.

using namespace sliding;

// A chunk covers `channels` channels of each of its images, which lie `image_pitch` apart in the
// input. Its patches have a row, `pitch` long, for each tap of each channel.
struct Steps {
    u64 channels, image_pitch, pitch;
};

// Where a plane of a chunk starts in the input, and in the patches.
struct Starts {
    u64 input, patches;
};

INLINE Starts starts_of(const Frame& frame, const Steps& chunk, u64 plane) {
    const u64 image = plane / chunk.channels, channel = plane - image * chunk.channels;
    return Starts{image * chunk.image_pitch + channel * input_area(frame),
                  channel * tap_count(frame) * chunk.pitch + image * window_count(frame)};
}

// Each thread copies one window of one channel.
extern "C" __global__ void unfold(Frame frame, Steps chunk, u64 count, Array x, Array patches) {
    EACH_ITEM(index, count) {
        const Spot at = locate(index, frame.down.windows, frame.across.windows);
        const Starts starts = starts_of(frame, chunk, at.plane);
        u64 target = starts.patches + at.row * frame.across.windows + at.column;
        for (u32 i = 0; i < frame.down.kernel; i++) {
            const u32 row = place_of(frame.down, at.row, i);
            for (u32 j = 0; j < frame.across.kernel; j++, target += chunk.pitch) {
                const u32 column = place_of(frame.across, at.column, j);
                const bool inside = row < frame.down.size && column < frame.across.size;
                const u64 source = starts.input + row * frame.across.size + column;
                store(patches, target, inside ? load(x, source) : 0.0f);
            }
        }
    }
}

// Each thread adds to one element of `dx`.
extern "C" __global__ void fold(Frame frame, Steps chunk, u64 count,
                                const float* __restrict__ patches, float* __restrict__ dx) {
    EACH_ITEM(index, count) {
        const Spot at = locate(index, frame.down.places, frame.across.places);
        const Starts starts = starts_of(frame, chunk, at.plane);
        const u32 row = frame.down.first_place + at.row;
        const u32 column = frame.across.first_place + at.column;
        const float sum = sum_over_readers(frame, at, [&](u32 window, u32 tap) {
            return patches[starts.patches + tap * chunk.pitch + window];
        });
        dx[starts.input + row * frame.across.size + column] += sum;
    }
}

extern "C" __global__ void depthwise(Frame frame, u64 channels, u64 count, Array x, Array weight,
                                     Array bias, Array out) {
    EACH_ITEM(index, count) {
        const Spot at = locate(index, frame.down.windows, frame.across.windows);
        const u64 channel = at.plane % channels;
        float sum = 0.0f;
        for (u32 i = 0; i < frame.down.kernel; i++) {
            const u32 row = place_of(frame.down, at.row, i);
            if (row >= frame.down.size) continue;
            const u64 line = at.plane * input_area(frame) + row * frame.across.size;
            const u64 factors = channel * tap_count(frame) + i * frame.across.kernel;
            for (u32 j = 0; j < frame.across.kernel; j++) {
                const u32 column = place_of(frame.across, at.column, j);
                if (column >= frame.across.size) continue;
                sum += load(weight, factors + j) * load(x, line + column);
            }
        }
        store(out, index, bias.data ? sum + load(bias, channel) : sum);
    }
}

extern "C" __global__ void depthwise_input_gradient(Frame frame, u64 channels, u64 count,
                                                    Array weight, Array dy, bool accumulate,
                                                    Array dx) {
    EACH_ITEM(index, count) {
        const Spot at = locate(index, frame.down.places, frame.across.places);
        const u64 factors = at.plane % channels * tap_count(frame);
        const u64 plane = at.plane * window_count(frame);
        const float sum = sum_over_readers(frame, at, [&](u32 window, u32 tap) {
            return load(weight, factors + tap) * load(dy, plane + window);
        });
        store(dx, index, accumulate ? load(dx, index) + sum : sum);
    }
}

// Each team, of one thread or of one warp, sums one tap over one plane.
extern "C" __global__ void depthwise_weight_gradient(Frame frame, u64 count, Array x,
                                                     Array dy, float* __restrict__ sums) {
    EACH_ROW(index, count) {
        const Spot tap = locate(index, frame.down.kernel, frame.across.kernel);
        const u64 input = tap.plane * input_area(frame), result = tap.plane * window_count(frame);
        float sum = 0.0f;
        for (u32 window = threadIdx.x; window < window_count(frame); window += blockDim.x) {
            const u32 row = place_of(frame.down, window / frame.across.windows, tap.row);
            const u32 column = place_of(frame.across, window % frame.across.windows, tap.column);
            if (row < frame.down.size && column < frame.across.size) {
                sum += load(dy, result + window) *
                       load(x, input + row * frame.across.size + column);
            }
        }
        if (blockDim.x > 1) sum = warp_reduce(SUM, sum);
        if (threadIdx.x == 0) sums[index] = sum;
    }
}
