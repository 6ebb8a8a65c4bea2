// Batch norm's forward. The first pass reduces x to each channel's moments, and the second normalizes, adds the
// residual and activates. PHASE says which of the two a launch runs, and tiling.cl how its threads divide the tensors.

#include "tiling.cl"

// A thread has this many vectors of each input in flight in the second pass, and ITEMS in the first.
#define APPLY_ITEMS (RESIDUAL ? ITEMS / 2 : ITEMS)

typedef struct {
    GLOBAL const x_t *x, *residual;
    GLOBAL x_t *out;
    GLOBAL uchar *mask;
    GLOBAL s8 *mask_bytes;
    LOCAL x_t *x_cache;
    Dims x_strides, residual_strides, out_strides, mask_strides;
    real slope;
} Tensors;

// The rows of the coefficients, which have a number for each lane.
enum { CENTRE, GAIN, SHIFT, RESIDUAL_CENTRE, RESIDUAL_GAIN, COEFFICIENTS };

// The first pass. It returns the block's moments of each column, in the thread that leads it.
INLINE Moments reduce(const Tiling tiling, const Tensors tensors)
{
    Moments own[THREAD_CHANNELS];
    real squares[THREAD_CHANNELS];
    int count = 0;
    EACH(lane, THREAD_CHANNELS) own[lane] = no_moments(), squares[lane] = 0;
    for (int first = 0; first < tiling.steps; first += ITEMS) {
        Coords all_coords[ITEMS];
        Raw xs[ITEMS];
        EACH(item, ITEMS) {
            const Coords coords = all_coords[item] = coords_of(tiling, reversed(tiling, first + item));
            if (coords.exists) xs[item] = fetch(tensors.x + offset_at(tiling, coords, tensors.x_strides));
        }
        EACH(item, ITEMS) {
            const Coords coords = all_coords[item];
            if (coords.exists && is_cached(tiling, first + item))
                put_local(tensors.x_cache + cache_offset(first + item), xs[item]);
            if (!coords.live) continue;
            const Vec x = unpack(tensors.x, xs[item]);
            const bool may_be_first = item == 0 || RAGGED || PADDED;
            if (may_be_first && count == 0)
                EACH_LANE(lane) if (!is_padding(coords, lane)) own[lane % THREAD_CHANNELS].pivot = x.at[lane];
            EACH_LANE(lane) {
                const int channel = lane % THREAD_CHANNELS;
                const real gap = x.at[lane] - own[channel].pivot;
                if (PLANES && is_padding(coords, lane)) continue;
                own[channel].sum += gap, squares[channel] = fma(gap, gap, squares[channel]);
            }
            count += PLANES ? popcount(live_lanes(coords)) : 1;
            if (PLANES && may_be_first && count < 2 * VEC) recentre_each(own, squares, THREAD_CHANNELS, count);
        }
        recentre_each(own, squares, THREAD_CHANNELS, count);
    }
    return merge_threads(tiling, own);
}

// The whole warp must call this: where a vector has four lanes, two neighbours fill a byte together.
INLINE void write_mask(GLOBAL uchar *mask, Index offset, const Coords coords, const Vec z)
{
    uint bits = 0;
    EACH_LANE(lane) bits |= (uint)mask_bit(z.at[lane]) << lane;
#if ARCH && VEC == 4
    bits |= shuffle_word(bits, 1) << 4;
#endif
    if (coords.exists && (VEC == 8 || thread_id() % 2 == 0)) mask[offset >> 3] = bits;
}

// The second pass. All threads take all of the block's steps, for the sake of `write_mask`.
INLINE void apply(const Tiling tiling, const Tensors tensors, const Vec *coefficients)
{
    for (int first = 0; first < (int)tiling.schedule.at[STEPS]; first += APPLY_ITEMS) {
        Coords all_coords[APPLY_ITEMS];
        Raw xs[APPLY_ITEMS], residuals[APPLY_ITEMS];
        EACH(item, APPLY_ITEMS) {
            const Coords coords = all_coords[item] = coords_of(tiling, first + item);
            const int slot = reversed(tiling, first + item);
            if (MASKED) xs[item] = residuals[item] = pack(tensors.x, splat(0));
            if (!coords.exists) continue;
            if (is_cached(tiling, slot)) xs[item] = fetch_local(tensors.x_cache + cache_offset(slot));
            else xs[item] = fetch(tensors.x + offset_at(tiling, coords, tensors.x_strides));
            if (RESIDUAL)
                residuals[item] = fetch(tensors.residual + offset_at(tiling, coords, tensors.residual_strides));
        }
        EACH(item, APPLY_ITEMS) {
            const Coords coords = all_coords[item];
            if (!MASKED && !coords.exists) continue;
            const Vec x = unpack(tensors.x, xs[item]);
            Vec z, y, bits;
            EACH_LANE(lane) {
                const real centred = x.at[lane] - coefficients[CENTRE].at[lane];
                z.at[lane] = affine(centred, coefficients[GAIN].at[lane], coefficients[SHIFT].at[lane]);
                const real residual = RESIDUAL ? unpack(tensors.x, residuals[item]).at[lane] : 0;
                if (PAIRED)
                    z.at[lane] = affine(residual - coefficients[RESIDUAL_CENTRE].at[lane],
                                        coefficients[RESIDUAL_GAIN].at[lane], z.at[lane]);
                else if (RESIDUAL) z.at[lane] += residual;
                y.at[lane] = is_padding(coords, lane) ? 0 : activate(z.at[lane], tensors.slope);
                bits.at[lane] = mask_bit(z.at[lane]);
            }
            if (coords.exists) store_own_lanes(tensors.out + offset_at(tiling, coords, tensors.out_strides), coords, y);
            const Index in_mask = offset_at(tiling, coords, tensors.mask_strides);
            if (MASKED) write_mask(tensors.mask, in_mask, coords, z);
            if (MASK_BYTES) store_own_lanes(tensors.mask_bytes + in_mask, coords, bits);
        }
    }
}

// If the table has no partials, the running statistics are used as they are. Otherwise they are updated, unless null.
// With MASK_BYTES, each bit of the mask is written as a byte, for pack_mask.cl.
// With `cumulative`, the momentum is 1 / `batches_tracked`, which an earlier pass has counted.
// With PAIRED, the residual is the input of a second norm, whose statistics are `second_saved`.
KERNEL forward(GLOBAL const x_t *x, GLOBAL const x_t *residual, GLOBAL x_t *out, GLOBAL uchar *mask,
               GLOBAL s8 *mask_bytes, Dims x_strides, Dims residual_strides, Dims out_strides, Dims mask_strides,
               GLOBAL const lengths_t *lengths, Dims extents, Dims schedule, Dims divisors, Dims inverses,
               GLOBAL real *sums, GLOBAL counts_t *counts, Dims table_layout,
               GLOBAL const weight_t *weight, GLOBAL const bias_t *bias,
               GLOBAL running_mean_t *running_mean, GLOBAL running_var_t *running_var, GLOBAL real *saved,
               GLOBAL const real *second_saved, GLOBAL i64 *batches_tracked, int counts_batch, int cumulative,
               real momentum, real eps, real slope)
{
    DYNAMIC_SHARED(buffer);
    const Tensors tensors = {x, residual, out, mask, mask_bytes, (LOCAL x_t *)(buffer + REDUCTION_BYTES),
                             x_strides, residual_strides, out_strides, mask_strides, slope};
    const Table table = {sums, counts, table_layout};
    order_launches();
    if (counts_batch && block_id() == 0 && thread_id() == 0) *batches_tracked += 1;

    EACH_ROUND(first_tile, schedule) {
        const Tiling tiling = start_tiling(extents, schedule, divisors, inverses, lengths, buffer, first_tile);
        const Index channel = tiling.reduction.channel, channels = table_layout.at[CHANNELS];
        const bool is_given = PHASE == APPLY && table_layout.at[SOURCES] == 0;
        // These loads start now, so that they arrive while the first pass runs.
        real scale = 1, shift = 0, old_mean = 0, old_var = 0, second_mean = 0, second_gain = 0, second_shift = 0;
        if (PHASE != REDUCE && leads_column(tiling)) {
            if (weight) scale = load(weight + channel);
            if (bias) shift = load(bias + channel);
            if (PAIRED) {
                GLOBAL const real *second = second_saved + channel;
                second_mean = second[MEAN * channels], second_shift = second[BIAS * channels];
                second_gain = second[WEIGHT * channels] * second[INVERSE_DEVIATION * channels];
            }
            if (running_mean && (is_given || leads_channel(tiling)))
                old_mean = load(running_mean + channel), old_var = load(running_var + channel);
        }

        const Moments moments = merge_blocks(tiling, PHASE == APPLY ? no_moments() : reduce(tiling, tensors), table);
        if (PHASE == REDUCE) return;

        const real count = is_given ? 1 : moments.count;
        const real mean = is_given ? old_mean : mean_of(moments), variance = is_given ? old_var : variance_of(moments);
        const real inverse_deviation = count == 0 ? 0 : quick_rsqrt(variance + eps);
        if (leads_channel(tiling) && saved) {
            const real rows[] = {mean, variance, inverse_deviation, scale, shift, count};
            EACH(row, COUNT + 1) saved[row * channels + channel] = rows[row];
        }
        if (leads_channel(tiling) && running_mean && !is_given) {
            const real share = cumulative ? quick_reciprocal(*batches_tracked) : momentum;
            const real unbiased = variance * (count * share_of_each(moments.count - 1));
            if (moments.count > 0) store(running_mean + channel, (1 - share) * old_mean + share * mean);
            if (moments.count > 1) store(running_var + channel, (1 - share) * old_var + share * unbiased);
        }
        const real numbers[] = {mean, scale * inverse_deviation, PAIRED ? shift + second_shift : shift};
        const real second_numbers[] = {second_mean, second_gain};
        Vec coefficients[COEFFICIENTS];
        broadcast(tiling.reduction, numbers, coefficients, RESIDUAL_CENTRE, tiling.vector);
        if (PAIRED) broadcast(tiling.reduction, second_numbers, coefficients + RESIDUAL_CENTRE, 2, tiling.vector);
        apply(tiling, tensors, coefficients);
    }
}
