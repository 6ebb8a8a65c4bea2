// The gradients, in two passes over each tile: one for the sums of dz and of dz * (x - mean), and one to write dx and
// dresidual. gradient.cl has the formula, and tiling.cl says how the work is divided.
//
// With ADDS_TO_DX, x has a second consumer, and the `addend` is that one's gradient.

#include "groups.cl"
#include "gradient.cl"

typedef struct {
    GLOBAL const x_t *x, *addend;
    GLOBAL const dy_t *dy;
    GLOBAL const y_t *residual;
    GLOBAL x_t *dx;
    GLOBAL y_t *dresidual;
    LOCAL x_t *x_cache;
    LOCAL dy_t *dy_cache;
    Offsets x_offsets, dy_offsets, residual_offsets, addend_offsets, dx_offsets;
} Tensors;

// The inputs of ITEMS steps. A thread starts all their loads before it uses the first.
typedef struct {
    Raw x[ITEMS], dy[ITEMS], residual[ITEMS], addend[ITEMS];
} Batch;

// One step's vectors.
typedef struct {
    Vec centred, dz;
} Terms;

enum { CENTRE, GAIN, SHIFT, OFFSET, PROJECTION, COEFFICIENTS };

// The first `cached` steps come from shared memory.
INLINE void load_batch(Batch *batch, const Coordinates at, const Tensors tensors, int first, int cached)
{
    EACH(i, ITEMS) {
        const int step = first + i;
        if (step >= at.steps) continue;
        if (step < cached) {
            batch->x[i] = fetch_local(tensors.x_cache + cache_offset(step));
            batch->dy[i] = fetch_local(tensors.dy_cache + cache_offset(step));
        } else {
            batch->x[i] = fetch_at(tensors.x, tensors.x_offsets, step);
            batch->dy[i] = fetch_at(tensors.dy, tensors.dy_offsets, step);
        }
        if (RESIDUAL) batch->residual[i] = fetch_at(tensors.residual, tensors.residual_offsets, step);
    }
}

INLINE void load_second_pass(Batch *batch, const Coordinates at, const Tensors tensors, int first, int cached)
{
    load_batch(batch, at, tensors, first, cached);
    EACH(i, ITEMS)
        if (ADDS_TO_DX && first + i < at.steps)
            batch->addend[i] = fetch_at(tensors.addend, tensors.addend_offsets, first + i);
}

INLINE Terms terms_of(const Batch *batch, const int i, const Tensors tensors, const Vec *coefficients, real slope)
{
    const Vec x = unpack(tensors.x, batch->x[i]), dy = unpack(tensors.dy, batch->dy[i]);
    Terms terms;
    EACH_LANE(lane) {
        const real centred = terms.centred.at[lane] = x.at[lane] - coefficients[CENTRE].at[lane];
        const real residual = RESIDUAL ? unpack(tensors.residual, batch->residual[i]).at[lane] : 0;
        const real gain = coefficients[GAIN].at[lane], shift = coefficients[SHIFT].at[lane];
        terms.dz.at[lane] = dz_of(dy.at[lane], centred, gain, shift, residual, slope);
    }
    return terms;
}

INLINE void accumulate_sums(const Tile tile, const Coordinates at, const Tensors tensors, const Vec *coefficients,
                            real slope, Partial *own)
{
    EACH(lane, OWN) own[lane] = no_partial();
    for (int first = 0; first < at.steps; first += ITEMS) {
        Batch batch;
        load_batch(&batch, at, tensors, first, 0);
        prefetch_ahead(tensors.x, tensors.x_offsets, at, first, ITEMS);
        prefetch_ahead(tensors.dy, tensors.dy_offsets, at, first, ITEMS);
        EACH(i, ITEMS) {
            const int step = first + i;
            if (step >= at.steps) continue;
            if (step < tile.cached_steps) {
                put_local(tensors.x_cache + cache_offset(step), batch.x[i]);
                put_local(tensors.dy_cache + cache_offset(step), batch.dy[i]);
            }
            const Terms terms = terms_of(&batch, i, tensors, coefficients, slope);
            const uint lanes = bits_of(lanes_at(tile, at, step));
            EACH_LANE(lane)
                if (lanes >> lane & 1) add_gradient(own + lane % OWN, terms.dz.at[lane], terms.centred.at[lane]);
        }
    }
}

INLINE void write_batch(const Batch *batch, const Tile tile, const Coordinates at, const Tensors tensors, int first,
                        const Vec *coefficients, real slope)
{
    EACH(i, ITEMS) {
        const int step = first + i;
        if (step >= at.steps) continue;
        const Terms terms = terms_of(batch, i, tensors, coefficients, slope);
        Vec dx;
        EACH_LANE(lane) {
            dx.at[lane] = dx_of(terms.dz.at[lane], terms.centred.at[lane], coefficients[GAIN].at[lane],
                                coefficients[OFFSET].at[lane], coefficients[PROJECTION].at[lane]);
            if (ADDS_TO_DX) dx.at[lane] += unpack(tensors.addend, batch->addend[i]).at[lane];
        }
        const i64 offset = offset_at(tensors.dx_offsets, step);
        if (tensors.dx) store_lanes(tensors.dx + offset, lanes_at(tile, at, step), dx);
        if (tensors.dresidual) store_lanes(tensors.dresidual + offset, lanes_at(tile, at, step), terms.dz);
    }
}

// `dresidual` has the strides of `dx`, and either may be null. `partials` holds `sources` sums for each group.
// `parameter_terms`, unless null, gets the terms of dbias and dweight as (parts, samples, channels).
KERNEL backward(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL const y_t *residual, GLOBAL const x_t *addend,
                GLOBAL x_t *dx, GLOBAL y_t *dresidual, Strides x_strides, Strides dy_strides, Strides residual_strides,
                Strides addend_strides, Strides dx_strides, Shape shape, Division division,
                GLOBAL Stored *partials, int sources,
                GLOBAL Stored *parameter_terms, GLOBAL const real *saved_mean, GLOBAL const real *saved_var,
                GLOBAL const real *saved_weight, GLOBAL const real *saved_bias, real eps, real slope)
{
    DYNAMIC_SHARED(memory);
    LOCAL Stored *buffer = (LOCAL Stored *)memory;
    const Tile tile = tile_of_block(division);
    const Coordinates at = coordinates_of_thread(tile, division, shape);
    const Channel channel = channel_of_thread(tile, shape);
    LOCAL x_t *x_cache = (LOCAL x_t *)(memory + BUFFER_BYTES);
    const Tensors tensors = {x, addend, dy, residual, dx, dresidual, x_cache,
                             (LOCAL dy_t *)(x_cache + tile.cached_steps * BLOCK_SIZE * VEC),
                             offsets_in(x_strides, tile, at), offsets_in(dy_strides, tile, at),
                             offsets_in(residual_strides, tile, at), offsets_in(addend_strides, tile, at),
                             offsets_in(dx_strides, tile, at)};
    launch_dependents();

    // APPLY's first loads are in flight while the previous launch ends, which writes none of them.
    int first = last_batch(at, division, ITEMS);
    Batch batch;
    if (PHASE == APPLY) load_second_pass(&batch, at, tensors, first, 0);
    real mean = 0, var = 0, weight = 0, bias = 0;
    if (channel.exists) {
        mean = saved_mean[channel.group], var = saved_var[channel.group];
        weight = saved_weight[channel.in_sample], bias = saved_bias[channel.in_sample];
    }
    const real inverse_deviation = quick_rsqrt(var + eps);
    const real numbers[] = {mean, weight * inverse_deviation, bias};
    Vec coefficients[COEFFICIENTS];
    broadcast_channels(buffer, tile, at, numbers, coefficients, OFFSET);

    Partial sums = no_partial();
    if (PHASE == APPLY) {
        wait_for_previous_kernel();
    } else {
        Partial own[OWN];
        accumulate_sums(tile, at, tensors, coefficients, slope, own);
        sums = merge_threads(buffer, tile, at, own);
        if (parameter_terms && channel.exists) {
            const GradientSums terms = {sums.dz, sums.products * inverse_deviation};
            parameter_terms[tile.part * shape.samples * shape.channels + channel.index] = to_stored(terms);
        }
        sums.dz *= weight, sums.products *= weight;
        sums = merge_channels(buffer, tile, channel, shape.group_channels, sums, partials);
        if (PHASE == REDUCE) return;
    }
    sums = merge_blocks(channel, sums, partials, sources);

    const real each = quick_reciprocal(shape.group_channels * shape.positions);
    const Correction correction = correction_of(sums, inverse_deviation, each);
    const real corrections[] = {correction.offset, correction.projection};
    broadcast_channels(buffer, tile, at, corrections, coefficients + OFFSET, COEFFICIENTS - OFFSET);

    if (PHASE == APPLY) {
        write_batch(&batch, tile, at, tensors, first, coefficients, slope);
        first -= ITEMS;
    }
    for (; first >= 0; first -= ITEMS) {
        load_second_pass(&batch, at, tensors, first, tile.cached_steps);
        write_batch(&batch, tile, at, tensors, first, coefficients, slope);
    }
}
