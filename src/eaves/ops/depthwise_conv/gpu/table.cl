// The small kernels before and after the others: they read the parameters, and write the parameters' gradients.

#include "points.cl"

INLINE i64 offset_of_tap(i64 tap, i64 channel, const Axis height, const Axis width, const Strides strides)
{
    const i64 row = (u64)tap / (u64)width.size, plane = (u64)row / (u64)height.size;
    const Point point = {0, plane, row - plane * height.size, tap - row * width.size, channel};
    return offset_at(point, strides);
}

#define GAIN_OF(norm) ((norm##scale ? load(norm##scale + channel) : 1) * rsqrt(load(norm##var + channel) + norm##eps))
#define SHIFT_OF(norm) (norm##shift ? load(norm##shift + channel) : 0)

// Makes `table`, (taps + 1, channels), in which a warp finds one tap of consecutive channels in one cache line. In the
// weight as PyTorch stores it, each thread of the warp would need a line of its own.
//
// A norm before the convolution gets the three further rows of input_norm.cl. One after it is folded into the others.
KERNEL make_table(GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL real *table, Strides weight_strides,
                  i64 bias_stride, Axis height, Axis width, i64 taps, i64 channels,
                  GLOBAL const before_mean_t *before_mean, GLOBAL const before_var_t *before_var,
                  GLOBAL const before_scale_t *before_scale, GLOBAL const before_shift_t *before_shift, real before_eps,
                  GLOBAL const after_mean_t *after_mean, GLOBAL const after_var_t *after_var,
                  GLOBAL const after_scale_t *after_scale, GLOBAL const after_shift_t *after_shift, real after_eps)
{
    launch_dependents();
    const i64 index = block_id() * BLOCK_SIZE + thread_id();
    const i64 tap = (u64)index / (u64)channels, channel = index - tap * channels;
    if (tap < taps) {
        const real value = load(weight + offset_of_tap(tap, channel, height, width, weight_strides));
        table[index] = after_mean ? value * GAIN_OF(after_) : value;
    }
    if (tap != taps) return;
    const real offset = bias ? load(bias + channel * bias_stride) : 0;
    table[index] = after_mean ? fma(offset - load(after_mean + channel), GAIN_OF(after_), SHIFT_OF(after_)) : offset;
    if (!before_mean) return;
    const real rows[] = {load(before_mean + channel), GAIN_OF(before_), SHIFT_OF(before_)};
    EACH(row, 3) table[index + (1 + row) * channels] = rows[row];
}

// Adds `partials`, (taps + 1, outer, channels, inner), in a fixed order. A block makes ACROSS consecutive results.
//
// slide.cl multiplies by zeros in place of padding, so a NaN among its sums may not belong there. Such a sum is made
// again from x and dy. Behind a norm it is not, and `partials` has two further sums, which go to `norm_sums`.
KERNEL sum_partials(GLOBAL const real *partials, GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL dweight_t *dweight,
                    GLOBAL dbias_t *dbias, GLOBAL real *norm_sums, Strides x_strides, Strides dy_strides,
                    Strides dweight_strides, Axis depth, Axis height, Axis width, i64 samples, i64 channels, i64 outer,
                    i64 inner)
{
    SHARED real scratch[BLOCK_SIZE];
    const Shape shape = {depth, height, width, samples, channels};
    const i64 taps = depth.size * height.size * width.size, index = block_id() * ACROSS + thread_id() % ACROSS;
    const i64 tap = (u64)index / (u64)channels, channel = index - tap * channels;
    const bool is_wanted = tap < taps ? dweight != 0 : tap == taps ? dbias != 0 : tap <= taps + 2 && norm_sums != 0;
    const Share share = {thread_id() / ACROSS, BLOCK_SIZE / ACROSS}, whole = {0, 1};
    wait_for_previous_kernel();

    Sum sum = {0, 0};
    partials += (tap * outer * channels + channel) * inner;
    const uint parts = is_wanted ? outer * inner : 0;
    for (uint first = share.index; first < parts; first += IN_FLIGHT * share.count) {
        real terms = 0;
        EACH(i, IN_FLIGHT) {
            const uint part = first + i * share.count, row = part / (uint)inner;
            terms += part < parts ? partials[row * (channels - 1) * inner + part] : 0;
        }
        add(&sum, terms);
    }
    const real total = column_reduce(SUM, splat(total_of(sum)), ACROSS, scratch).at[0];
    real part = share.index == 0 ? total : 0;
    if (total != total && is_wanted && !norm_sums)
        part = tap_gradient(TYPE_OF(x), x, x_strides, TYPE_OF(dy), dy, dy_strides, shape, tap, channel, share, whole);
    const real gradient = column_reduce(SUM, splat(part), ACROSS, scratch).at[0];
    if (share.index > 0 || !is_wanted) return;
    if (tap < taps) store(dweight + offset_of_tap(tap, channel, height, width, dweight_strides), gradient);
    else if (tap == taps) store(dbias + channel, gradient);
    else norm_sums[index - (taps + 1) * channels] = gradient;
}
