// Batch norm's backward. The first pass reduces dz and dz * (x - mean) over each channel. With COUPLED (batch
// statistics), dx depends on those sums and waits for a second pass. Otherwise one pass does everything.
// PHASE says which passes a launch runs, and tiling.cl how its threads divide the tensors.
//
// Where y or x has a second consumer, that one's gradient is the `addend`. With ADDS_TO_DY, the first pass stores dz.
//
// With PAIRED, y came from the sum of two norms, so both have the same dz. Neighbouring blocks take the same part of
// each, and the one that comes later finds the gradients in L2.

#include "tiling.cl"

// A thread has this many vectors of each input in flight.
#define STEP_ITEMS (ITEMS / 2)
#define READS_X (COUPLED || PHASE != APPLY || NEEDS_Z)

// The rows of the coefficients, which have a number for each lane. epilogue.cl has the formulas.
enum { CENTRE, GAIN, SHIFT, OFFSET, PROJECTION, COEFFICIENTS };

typedef struct {
    GLOBAL const x_t *x, *residual, *addend;
    GLOBAL const dy_t *dy;
    GLOBAL const uchar *mask;
    GLOBAL x_t *dx, *dresidual;
    LOCAL x_t *x_cache;
    LOCAL dy_t *dy_cache;
    Dims x_strides, residual_strides, addend_strides, dy_strides, mask_strides, dx_strides;
    real slope;
} Tensors;

// The inputs of one step, as they lie in memory.
typedef struct {
    Coords coords;
    Raw x, dy, residual, addend;
    uint mask;
} Item;

INLINE Item fetch_item(const Tiling tiling, const Tensors tensors, int step, const bool is_second_pass)
{
    Item item = {coords_of(tiling, step), {{0}}, {{0}}, {{0}}, {{0}}, 0};
    const Coords coords = item.coords;
    if (!coords.exists) return item;
    if (is_second_pass && is_cached(tiling, reversed(tiling, step))) {
        item.x = fetch_local(tensors.x_cache + cache_offset(reversed(tiling, step)));
        item.dy = fetch_local(tensors.dy_cache + cache_offset(reversed(tiling, step)));
    } else {
        if (READS_X) item.x = fetch(tensors.x + offset_at(tiling, coords, tensors.x_strides));
        item.dy = fetch(tensors.dy + offset_at(tiling, coords, tensors.dy_strides));
    }
    if (RESIDUAL) item.residual = fetch(tensors.residual + offset_at(tiling, coords, tensors.residual_strides));
    if (is_second_pass ? ADDS_TO_DX : ADDS_TO_DY)
        item.addend = fetch(tensors.addend + offset_at(tiling, coords, tensors.addend_strides));
    if (MASKED) item.mask = tensors.mask[offset_at(tiling, coords, tensors.mask_strides) >> 3];
    return item;
}

// One pass over the thread's steps. If it `reduces`, it adds to `own`. If it `writes`, it stores dx and dresidual.
INLINE void run_pass(const Tiling tiling, const Tensors tensors, const Vec *coefficients, GradientSums *own,
                     const bool reduces, const bool writes)
{
    for (int first = 0; first < tiling.steps; first += STEP_ITEMS) {
        Item items[STEP_ITEMS];
        EACH(i, STEP_ITEMS)
            items[i] = fetch_item(tiling, tensors, reduces ? reversed(tiling, first + i) : first + i, !reduces);
        // These short sums keep the chains of additions short, so that equal terms do not drift.
        GradientSums recent[THREAD_CHANNELS];
        EACH(lane, THREAD_CHANNELS) recent[lane] = no_partial();
        EACH(i, STEP_ITEMS) {
            const Coords coords = items[i].coords;
            if (!coords.exists) continue;
            if (reduces && is_cached(tiling, first + i)) {
                put_local(tensors.x_cache + cache_offset(first + i), items[i].x);
                put_local(tensors.dy_cache + cache_offset(first + i), items[i].dy);
            }
            const Vec x = unpack(tensors.x, items[i].x), residual = unpack(tensors.x, items[i].residual);
            const Vec addend = unpack(tensors.x, items[i].addend);
            const uint mask = items[i].mask >> (VEC == 8 ? 0 : offset_at(tiling, coords, tensors.mask_strides) & 7);
            Vec dy = unpack(tensors.dy, items[i].dy), dz, dx;
            EACH_LANE(lane) {
                const real centred = x.at[lane] - coefficients[CENTRE].at[lane], gain = coefficients[GAIN].at[lane];
                real z = affine(centred, gain, coefficients[SHIFT].at[lane]);
                if (RESIDUAL) z += residual.at[lane];
                if (ADDS_TO_DY) dy.at[lane] += addend.at[lane];
                dz.at[lane] = MASKED ? masked_backward(dy.at[lane], mask >> lane & 1, tensors.slope)
                                     : activate_backward(dy.at[lane], z, tensors.slope);
                dx.at[lane] = dz.at[lane];
                if (COUPLED && writes)
                    dx.at[lane] = project_out(dz.at[lane], centred, coefficients[OFFSET].at[lane],
                                              coefficients[PROJECTION].at[lane]);
                dx.at[lane] = ADDS_TO_DX ? fma(dx.at[lane], gain, addend.at[lane]) : dx.at[lane] * gain;
                if (is_padding(coords, lane)) dz.at[lane] = dx.at[lane] = 0;
                else add_gradient(recent + lane % THREAD_CHANNELS, dz.at[lane], centred);
            }
            const Index offset = offset_at(tiling, coords, tensors.dx_strides);
            if (writes && tensors.dx) store_own_lanes(tensors.dx + offset, coords, dx);
            if ((writes || ADDS_TO_DY) && tensors.dresidual) store_own_lanes(tensors.dresidual + offset, coords, dz);
        }
        if (reduces)
            EACH(lane, THREAD_CHANNELS) own[lane].dz += recent[lane].dz, own[lane].products += recent[lane].products;
    }
}

#define IS_SECOND (PAIRED && block_id() % 2)
#define OWN(p) (IS_SECOND ? second_##p : p)

// `dresidual` has the strides of `dx`, and the second norm's arrays have those of the first's.
KERNEL backward(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL const x_t *residual, GLOBAL const uchar *mask,
                GLOBAL const x_t *addend, GLOBAL x_t *dx, GLOBAL x_t *dresidual, Dims addend_strides,
                Dims x_strides, Dims dy_strides, Dims residual_strides, Dims mask_strides, Dims dx_strides,
                GLOBAL const lengths_t *lengths, Dims extents, Dims schedule, Dims divisors, Dims inverses,
                GLOBAL real *sums, GLOBAL counts_t *counts, Dims table_layout,
                GLOBAL const real *saved, GLOBAL dweight_t *dweight, GLOBAL dbias_t *dbias,
                GLOBAL const x_t *second_x, GLOBAL x_t *second_dx, GLOBAL real *second_sums,
                GLOBAL const real *second_saved, GLOBAL dweight_t *second_dweight, GLOBAL dbias_t *second_dbias,
                real slope)
{
    DYNAMIC_SHARED(buffer);
    LOCAL x_t *x_cache = (LOCAL x_t *)(buffer + REDUCTION_BYTES);
    LOCAL dy_t *dy_cache = (LOCAL dy_t *)(x_cache + (int)schedule.at[CACHED_STEPS] * BLOCK_SIZE * VEC);
    const Tensors tensors = {OWN(x), residual, addend, dy, mask, OWN(dx), IS_SECOND ? 0 : dresidual, x_cache, dy_cache,
                             x_strides, residual_strides, addend_strides, dy_strides, mask_strides, dx_strides, slope};
    const Table table = {OWN(sums), counts, table_layout};
    order_launches();

    EACH_ROUND(first_tile, schedule) {
        const Tiling tiling = start_tiling(extents, schedule, divisors, inverses, lengths, buffer, first_tile);
        const Index channel = tiling.reduction.channel, channels = table_layout.at[CHANNELS];
        real rows[COUNT + 1];
        EACH(row, COUNT + 1) rows[row] = leads_column(tiling) ? OWN(saved)[row * channels + channel] : 0;
        const real inverse_deviation = rows[INVERSE_DEVIATION];
        const real numbers[] = {rows[MEAN], rows[WEIGHT] * inverse_deviation, rows[BIAS]};
        Vec coefficients[COEFFICIENTS];
        broadcast(tiling.reduction, numbers, coefficients, OFFSET, tiling.vector);

        GradientSums own[THREAD_CHANNELS], total = no_partial();
        if (PHASE != APPLY) {
            EACH(lane, THREAD_CHANNELS) own[lane] = no_partial();
            run_pass(tiling, tensors, coefficients, own, true, !COUPLED);
            total = merge_threads(tiling, own);
        }
        if (PHASE == REDUCE || COUPLED) total = merge_blocks(tiling, total, table);
        if (PHASE == REDUCE) return;

        if (COUPLED) {
            if (leads_channel(tiling))
                write_parameter_gradients(OWN(dweight), OWN(dbias), channel, total, inverse_deviation);
            const real each = quick_reciprocal(rows[COUNT]);
            const real terms[] = {total.dz * each, total.products * inverse_deviation * each * inverse_deviation};
            broadcast(tiling.reduction, terms, coefficients + OFFSET, 2, tiling.vector);
        }
        run_pass(tiling, tensors, coefficients, own, false, true);
    }
}
