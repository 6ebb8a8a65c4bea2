#include "activation.cl"
#include "walk.cl"

// With COUPLED, dx depends on the channel's sums, and waits for a second pass. Otherwise one pass does everything.
#define STEP_ITEMS (ITEMS / 2)
#define RECOMPUTES (ACTIVATION != IDENTITY && !MASKED)
#define READS_X (COUPLED || PHASE != APPLY || RECOMPUTES)

// The coefficients of each lane. dx = gain * (dz - offset - slope * (x - mean)).
enum { CENTRE, GAIN, SHIFT, OFFSET, SLOPE };

typedef struct {
    GLOBAL const x_t *x, *residual;
    GLOBAL const dy_t *dy;
    GLOBAL const uchar *mask;
    GLOBAL x_t *dx, *dresidual;
    LOCAL x_t *x_shelves;
    LOCAL dy_t *dy_shelves;
    Dims x_strides, residual_strides, dy_strides, mask_strides, dx_strides;
} Tensors;

typedef struct {
    Place place;
    Raw x, dy, residual;
    uint mask;
} Item;

INLINE Item fetch_item(const Walk walk, const Tensors tensors, int step, const bool is_second_pass)
{
    Item item = {place_of(walk, step), {{0}}, {{0}}, {{0}}, 0};
    const Place place = item.place;
    if (!place.exists) return item;
    if (is_second_pass && is_held(walk, turn_of(walk, step))) {
        item.x = fetch_local(tensors.x_shelves + shelf_of(turn_of(walk, step)));
        item.dy = fetch_local(tensors.dy_shelves + shelf_of(turn_of(walk, step)));
    } else {
        if (READS_X) item.x = fetch(tensors.x + offset_at(walk, place, tensors.x_strides));
        item.dy = fetch(tensors.dy + offset_at(walk, place, tensors.dy_strides));
    }
    if (RESIDUAL) item.residual = fetch(tensors.residual + offset_at(walk, place, tensors.residual_strides));
    if (MASKED) item.mask = tensors.mask[offset_at(walk, place, tensors.mask_strides) >> 3];
    return item;
}

// One pass over the thread's steps. If it `gathers`, it adds to `own`.
INLINE void sweep(const Walk walk, const Tensors tensors, const Vec *coefficients, Tally *own, const bool gathers,
                  const bool writes)
{
    for (int first = 0; first < walk.steps; first += STEP_ITEMS) {
        Item items[STEP_ITEMS];
        EACH(i, STEP_ITEMS)
            items[i] = fetch_item(walk, tensors, gathers ? turn_of(walk, first + i) : first + i, !gathers);
        Vec sums = splat(0), products = splat(0);
        EACH(i, STEP_ITEMS) {
            const Place place = items[i].place;
            if (!place.exists) continue;
            if (gathers && is_held(walk, first + i)) {
                put_local(tensors.x_shelves + shelf_of(first + i), items[i].x);
                put_local(tensors.dy_shelves + shelf_of(first + i), items[i].dy);
            }
            const Vec x = unpack(tensors.x, items[i].x), dy = unpack(tensors.dy, items[i].dy);
            const Vec addends = unpack(tensors.x, items[i].residual);
            const uint mask = items[i].mask >> (VEC == 8 ? 0 : offset_at(walk, place, tensors.mask_strides) & 7);
            Vec dz, dx;
            EACH_LANE(lane) {
                const real centred = x.at[lane] - coefficients[CENTRE].at[lane], gain = coefficients[GAIN].at[lane];
                real z = affine(centred, gain, coefficients[SHIFT].at[lane]);
                if (RESIDUAL) z += addends.at[lane];
                dz.at[lane] = !MASKED ? activation_gradient(dy.at[lane], z) : mask >> lane & 1 ? dy.at[lane] : 0;
                dx.at[lane] = dz.at[lane];
                if (COUPLED && writes)
                    dx.at[lane] -= fma(centred, coefficients[SLOPE].at[lane], coefficients[OFFSET].at[lane]);
                dx.at[lane] *= gain;
                if (is_padding(place, lane)) dz.at[lane] = dx.at[lane] = 0;
                else sums.at[lane % OWN] += dz.at[lane], products.at[lane % OWN] += dz.at[lane] * centred;
            }
            const Index offset = offset_at(walk, place, tensors.dx_strides);
            if (writes && tensors.dx) store_place(tensors.dx + offset, place, dx);
            if (writes && tensors.dresidual) store_place(tensors.dresidual + offset, place, dz);
        }
        if (gathers) EACH(lane, OWN) own[lane].sum += sums.at[lane], own[lane].products += products.at[lane];
    }
}

// `dresidual` has the strides of `dx`.
KERNEL backward(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL const x_t *residual, GLOBAL const uchar *mask,
                GLOBAL x_t *dx, GLOBAL x_t *dresidual,
                Dims x_strides, Dims dy_strides, Dims residual_strides, Dims mask_strides, Dims dx_strides,
                GLOBAL const lengths_t *lengths, Dims shape, Dims pace, Dims divisors, Dims inverses,
                GLOBAL real *sums, GLOBAL counts_t *counts, Dims table,
                GLOBAL const real *saved, GLOBAL dweight_t *dweight, GLOBAL dbias_t *dbias)
{
    DYNAMIC_SHARED(board);
    LOCAL x_t *x_shelves = (LOCAL x_t *)(board + BOARD_BYTES);
    LOCAL dy_t *dy_shelves = (LOCAL dy_t *)(x_shelves + (int)pace.at[HELD_STEPS] * GROUP * VEC);
    const Tensors tensors = {x, residual, dy, mask, dx, dresidual, x_shelves, dy_shelves,
                             x_strides, residual_strides, dy_strides, mask_strides, dx_strides};
    take_turn();

    EACH_ROUND(first_tile) {
        const Walk walk = start_walk(shape, pace, divisors, inverses, lengths, board, first_tile);
        real rows[COUNT + 1];
        EACH(row, COUNT + 1) rows[row] = settles(walk) ? saved[row * (Index)table.at[CHANNELS] + walk.desk.channel] : 0;
        const real inverse_deviation = rows[INVERSE_DEVIATION];
        const real numbers[] = {rows[MEAN], rows[WEIGHT] * inverse_deviation, rows[BIAS]};
        Vec coefficients[SLOPE + 1];
        spread(walk.desk, numbers, coefficients, OFFSET, walk.seat);

        Tally own[OWN], tally = no_tally();
        if (PHASE != APPLY) {
            EACH(lane, OWN) own[lane] = no_tally();
            sweep(walk, tensors, coefficients, own, true, !COUPLED);
            tally = pool_threads(walk, own);
        }
        if (PHASE == GATHER || COUPLED) tally = exchange(walk, tally, sums, counts, table);
        if (PHASE == GATHER) return;

        if (COUPLED) {
            if (records(walk)) write_parameter_gradients(dweight, dbias, walk.desk.channel, tally, inverse_deviation);
            const real each = quick_reciprocal(rows[COUNT]), projection = tally.products * inverse_deviation * each;
            const real terms[] = {tally.sum * each, projection * inverse_deviation};
            spread(walk.desk, terms, coefficients + OFFSET, 2, walk.seat);
        }
        sweep(walk, tensors, coefficients, own, false, true);
    }
}
