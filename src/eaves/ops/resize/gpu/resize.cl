// Resizing along one axis of (outer, middle, axis, inner). A thread takes one vector of `inner`.
//
// Backward gathers: each input's thread visits the results that may have read it. PyTorch scatters with atomic adds.

enum { AXIS = 2, INNER };

// A result is `(1 - share) * input[low] + share * input[high]`. The nearest input is `low`.
typedef struct {
    int low, high;
    real share;
} Taps;

#define HALF_PIXEL (IS_LINEAR && !ALIGNS_CORNERS ? REAL(0.5f) : REAL(0))

INLINE Taps taps_of(int result, int inputs, real step)
{
    const real place = fmax(fma(step, result + HALF_PIXEL, -HALF_PIXEL), REAL(0));
    const int low = min((int)place, inputs - 1);
    const Taps taps = {low, min(low + 1, inputs - 1), place - low};
    return taps;
}

// This returns from a thread that has no work. In the others, it moves both pointers to the start of their line.
#define OPEN_LINE(first)                                                                          \
    const Dims point = unravel(block_id() * BLOCK_SIZE + thread_id(), work, 4);                   \
    if (point.at[0] >= work.at[0]) return;                                                        \
    source += offset_of(point, source_strides, AXIS) + point.at[INNER] * VEC;                     \
    target += offset_of(point, target_strides, AXIS) + point.at[INNER] * VEC;                     \
    const int first = point.at[AXIS] * RUN

#define AT(array, index) (array + (index) * array##_strides.at[AXIS])

KERNEL resize(GLOBAL const source_t *RESTRICT source, GLOBAL target_t *RESTRICT target, Dims source_strides,
              Dims target_strides, Dims work, int source_length, int target_length, real step)
{
    OPEN_LINE(first);
    Vec results[RUN];
    EACH(i, RUN) {
        const Taps taps = taps_of(first + i, source_length, step);
        results[i] = load_vec(AT(source, taps.low));
        if (IS_LINEAR) {
            const Vec high = load_vec(AT(source, taps.high));
            EACH_LANE(lane) results[i].at[lane] = (1 - taps.share) * results[i].at[lane] + taps.share * high.at[lane];
        }
    }
    EACH(i, RUN) if (first + i < target_length) store_vec(AT(target, first + i), results[i]);
}

// The first result whose `low` is at least this input. A division comes near, and `taps_of` itself then decides.
INLINE int first_reader(int input, int inputs, int results, real step)
{
    if (input <= 0) return 0;
    if (input >= inputs || step == 0) return results;
    int result = fmin((input + HALF_PIXEL) / step, (real)results);
    while (result > 0 && taps_of(result - 1, inputs, step).low >= input) result--;
    while (result < results && taps_of(result, inputs, step).low < input) result++;
    return result;
}

// `source` is the gradient of forward's results, and `target` that of its inputs.
KERNEL resize_backward(GLOBAL const source_t *RESTRICT source, GLOBAL target_t *RESTRICT target, Dims source_strides,
                       Dims target_strides, Dims work, int source_length, int target_length, real step)
{
    OPEN_LINE(input);
    const int start = first_reader(input - IS_LINEAR, target_length, source_length, step);
    const int stop = first_reader(input + 1, target_length, source_length, step);
    Vec sums = splat(0);
    _Pragma("unroll 4") for (int result = start; result < stop; result++) {
        const Taps taps = taps_of(result, target_length, step);
        const real weight = (taps.low == input ? 1 - taps.share : 0) + (taps.high == input ? taps.share : 0);
        const Vec gradient = load_vec(AT(source, result));
        EACH_LANE(lane) sums.at[lane] += IS_LINEAR ? weight * gradient.at[lane] : gradient.at[lane];
    }
    store_vec(AT(target, input), sums);
}
