#include "activation.cl"
#include "walk.cl"

#define APPLY_ITEMS (RESIDUAL ? ITEMS / 2 : ITEMS)

INLINE Tally gather(const Walk walk, GLOBAL const x_t *x, const Dims x_strides, LOCAL x_t *shelves, LOCAL Tally *board)
{
    Tally own[OWN];
    EACH(lane, OWN) own[lane] = no_tally();
    int seen = 0;
    for (int last = walk.pace.at[STEPS] - 1; last >= 0; last -= ITEMS) {
        Place places[ITEMS];
        Raw xs[ITEMS];
        EACH(item, ITEMS) {
            places[item] = place_of(walk, last - item), xs[item] = pack(x, splat(0));
            GLOBAL const x_t *from = x + offset_at(walk, places[item], x_strides);
            if (places[item].exists) xs[item] = fetch_step(from, shelves, last - item, false);
        }
        Vec values[ITEMS];
        uint live_items = 0;
        EACH(item, ITEMS) {
            if (places[item].exists && is_held(walk, last - item))
                put_local(shelves + shelf_of(walk, last - item), xs[item]);
            values[item] = unpack(x, xs[item]);
            live_items |= (uint)(places[item].live != 0) << item;
            if (PLANES && places[item].live) {
                own[0] = with_values(own[0], seen, values[item].at, VEC, live_lanes(places[item]));
                seen += popcount(live_lanes(places[item]));
            }
        }
        if (PLANES) continue;
        EACH(lane, OWN) {
            real column[ITEMS];
            EACH(item, ITEMS) column[item] = values[item].at[lane];
            own[lane] = with_values(own[lane], seen, column, ITEMS, live_items);
        }
        seen += popcount(live_items);
    }
    EACH(lane, OWN) own[lane].count = seen;
    return pool_threads(own, walk, board);
}

// The whole warp must call this: where a vector has four lanes, two neighbours fill a byte together.
INLINE void write_mask(GLOBAL uchar *mask, i64 offset, const Place place, const Vec z)
{
    uint bits = 0;
    EACH_LANE(lane) bits |= (uint)passes_relu(z.at[lane]) << lane;
#if ARCH && VEC == 4
    bits |= shuffle_word(bits, 1) << 4;
#endif
    if (place.exists && (VEC == 8 || thread_id() % 2 == 0)) mask[offset >> 3] = bits;
}

// `mean` and `var` are the statistics to use if there are no tallies, and else the running ones or null.
// With `cumulative`, the momentum is 1 / `batches`, which an earlier pass has counted.
KERNEL forward(GLOBAL const x_t *x, GLOBAL const x_t *residual, GLOBAL x_t *out, GLOBAL uchar *mask,
               Dims x_strides, Dims residual_strides, Dims out_strides, Dims mask_strides,
               GLOBAL const lengths_t *lengths, Dims shape, Dims tiling, Dims pace,
               GLOBAL real *tallies, GLOBAL i64 *counts, Dims table,
               GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL mean_t *mean, GLOBAL var_t *var,
               GLOBAL real *saved, GLOBAL i64 *batches, int counts_batch, int cumulative, real momentum, real eps)
{
    SHARED Tally board[GROUP];
    DECLARE_SHELVES(shelves);
    LOCAL x_t *x_shelves = (LOCAL x_t *)shelves;
    take_turn();
    if (counts_batch && group_id() == 0 && thread_id() == 0) *batches += 1;

    EACH_ROUND(first_tile) {
        const Walk walk = start_walk(shape, tiling, pace, lengths, first_tile);
        const i64 channel = walk.desk.channel, channels = table.at[CHANNELS];
        const bool is_given = PHASE == APPLY && table.at[SOURCES] == 0;
        // Asked for now, these arrive while the first pass runs.
        real scale = 1, shift = 0, old_mean = 0, old_var = 0;
        if (PHASE != GATHER && settles(walk)) {
            if (weight) scale = load(weight + channel);
            if (bias) shift = load(bias + channel);
            if (mean && (is_given || records(walk))) old_mean = load(mean + channel), old_var = load(var + channel);
        }

        Tally tally = PHASE == APPLY ? no_tally() : gather(walk, x, x_strides, x_shelves, board);
        tally = exchange(tally, walk, tallies, counts, table, board);
        if (PHASE == GATHER) return;

        const real count = is_given ? 1 : tally.count, excess = tally.sum / count;
        const real squares = fma(-excess, tally.sum, tally.products);
        const real centre = is_given ? old_mean : tally.pivot + excess;
        const real variance = is_given ? old_var : squares < 0 ? 0 : squares / count;
        const real inverse_deviation = count == 0 ? 0 : 1 / sqrt(variance + eps);
        if (records(walk) && saved) {
            const real rows[] = {centre, variance, inverse_deviation, scale, shift, count};
            EACH(row, COUNT + 1) saved[row * channels + channel] = rows[row];
        }
        if (records(walk) && mean && !is_given) {
            const real share = cumulative ? 1 / (real)*batches : momentum;
            const real unbiased = variance * (count / (real)(tally.count - 1));
            if (tally.count > 0) store(mean + channel, (1 - share) * old_mean + share * centre);
            if (tally.count > 1) store(var + channel, (1 - share) * old_var + share * unbiased);
        }
        const real numbers[] = {centre, scale * inverse_deviation, shift};
        Vec coefficients[3];
        spread(numbers, coefficients, 3, walk, board);
        const Vec centres = coefficients[0], gains = coefficients[1], shifts = coefficients[2];

        for (int first = 0; first < (int)pace.at[STEPS]; first += APPLY_ITEMS) {
            Place places[APPLY_ITEMS];
            Raw xs[APPLY_ITEMS], residuals[APPLY_ITEMS];
            EACH(item, APPLY_ITEMS) {
                places[item] = place_of(walk, first + item), xs[item] = residuals[item] = pack(x, splat(0));
                if (!places[item].exists) continue;
                GLOBAL const x_t *from = x + offset_at(walk, places[item], x_strides);
                xs[item] = fetch_step(from, x_shelves, first + item, true);
                from = residual + offset_at(walk, places[item], residual_strides);
                if (RESIDUAL) residuals[item] = read_global(TYPE_OF(x), from, LAST_READS);
            }
            EACH(item, APPLY_ITEMS) {
                const Place place = places[item];
                const Vec values = unpack(x, xs[item]), addends = unpack(x, residuals[item]);
                Vec z, y;
                EACH_LANE(lane) {
                    z.at[lane] = affine(values.at[lane] - centres.at[lane], gains.at[lane], shifts.at[lane]);
                    if (RESIDUAL) z.at[lane] += addends.at[lane];
                    y.at[lane] = is_padding(place, lane) ? 0 : activate(z.at[lane]);
                }
                if (place.exists) store_place(out + offset_at(walk, place, out_strides), place, y);
                if (MASKED) write_mask(mask, offset_at(walk, place, mask_strides), place, z);
            }
        }
    }
}
