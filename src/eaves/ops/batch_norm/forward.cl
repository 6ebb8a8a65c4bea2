#include "activation.cl"
#include "walk.cl"

#define APPLY_ITEMS (RESIDUAL ? ITEMS / 2 : ITEMS)

INLINE void recentre(Tally *own, real *products, int count)
{
    EACH(lane, OWN) {
        own[lane].products += products[lane], own[lane].count = count, products[lane] = 0;
        own[lane] = centred(own[lane]);
    }
}

// A thread's first pivot is a value itself, and it moves to the mean before many more are added: even an outlier
// there costs few digits.
INLINE Tally gather(const Walk walk, GLOBAL const x_t *x, const Dims x_strides, LOCAL x_t *shelves)
{
    Tally own[OWN];
    real products[OWN];
    int count = 0;
    EACH(lane, OWN) own[lane] = no_tally(), products[lane] = 0;
    for (int first = 0; first < walk.steps; first += ITEMS) {
        Place places[ITEMS];
        Raw xs[ITEMS];
        EACH(item, ITEMS) {
            places[item] = place_of(walk, turn_of(walk, first + item));
            if (places[item].exists) xs[item] = fetch(x + offset_at(walk, places[item], x_strides));
        }
        EACH(item, ITEMS) {
            const Place place = places[item];
            if (place.exists && is_held(walk, first + item)) put_local(shelves + shelf_of(first + item), xs[item]);
            if (!place.live) continue;
            const Vec values = unpack(x, xs[item]);
            const bool may_be_first = item == 0 || RAGGED || PADDED;
            if (may_be_first && count == 0)
                EACH_LANE(lane) if (!is_padding(place, lane)) own[lane % OWN].pivot = values.at[lane];
            EACH_LANE(lane) {
                const real gap = values.at[lane] - own[lane % OWN].pivot;
                if (PLANES && is_padding(place, lane)) continue;
                own[lane % OWN].sum += gap, products[lane % OWN] = fma(gap, gap, products[lane % OWN]);
            }
            count += PLANES ? popcount(live_lanes(place)) : 1;
            if (PLANES && may_be_first && count < 2 * VEC) recentre(own, products, count);
        }
        recentre(own, products, count);
    }
    return pool_threads(walk, own);
}

// The whole warp must call this: where a vector has four lanes, two neighbours fill a byte together.
INLINE void write_mask(GLOBAL uchar *mask, Index offset, const Place place, const Vec z)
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
               GLOBAL const lengths_t *lengths, Dims shape, Dims pace, Dims divisors, Dims inverses,
               GLOBAL real *sums, GLOBAL counts_t *counts, Dims table,
               GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL mean_t *mean, GLOBAL var_t *var,
               GLOBAL real *saved, GLOBAL i64 *batches, int counts_batch, int cumulative, real momentum, real eps)
{
    DYNAMIC_SHARED(board);
    LOCAL x_t *shelves = (LOCAL x_t *)(board + BOARD_BYTES);
    take_turn();
    if (counts_batch && group_id() == 0 && thread_id() == 0) *batches += 1;

    EACH_ROUND(first_tile) {
        const Walk walk = start_walk(shape, pace, divisors, inverses, lengths, board, first_tile);
        const Index channel = walk.desk.channel, channels = table.at[CHANNELS];
        const bool is_given = PHASE == APPLY && table.at[SOURCES] == 0;
        // Asked for now, these arrive while the first pass runs.
        real scale = 1, shift = 0, old_mean = 0, old_var = 0;
        if (PHASE != GATHER && settles(walk)) {
            if (weight) scale = load(weight + channel);
            if (bias) shift = load(bias + channel);
            if (mean && (is_given || records(walk))) old_mean = load(mean + channel), old_var = load(var + channel);
        }

        Tally tally = PHASE == APPLY ? no_tally() : gather(walk, x, x_strides, shelves);
        tally = exchange(walk, tally, sums, counts, table);
        if (PHASE == GATHER) return;

        const real count = is_given ? 1 : tally.count, each = quick_reciprocal(count), excess = tally.sum * each;
        const real squares = fma(-excess, tally.sum, tally.products);
        const real centre = is_given ? old_mean : tally.pivot + excess;
        const real variance = is_given ? old_var : squares < 0 ? 0 : squares * each;
        const real inverse_deviation = count == 0 ? 0 : quick_rsqrt(variance + eps);
        if (records(walk) && saved) {
            const real rows[] = {centre, variance, inverse_deviation, scale, shift, count};
            EACH(row, COUNT + 1) saved[row * channels + channel] = rows[row];
        }
        if (records(walk) && mean && !is_given) {
            const real share = cumulative ? quick_reciprocal(*batches) : momentum;
            const real unbiased = variance * (count * share_of_each(tally.count - 1));
            if (tally.count > 0) store(mean + channel, (1 - share) * old_mean + share * centre);
            if (tally.count > 1) store(var + channel, (1 - share) * old_var + share * unbiased);
        }
        const real numbers[] = {centre, scale * inverse_deviation, shift};
        Vec coefficients[3];
        spread(walk.desk, numbers, coefficients, 3, walk.seat);
        const Vec centres = coefficients[0], gains = coefficients[1], shifts = coefficients[2];

        for (int first = 0; first < (int)pace.at[STEPS]; first += APPLY_ITEMS) {
            Place places[APPLY_ITEMS];
            Raw xs[APPLY_ITEMS], residuals[APPLY_ITEMS];
            EACH(item, APPLY_ITEMS) {
                const Place place = places[item] = place_of(walk, first + item);
                const int turn = turn_of(walk, first + item);
                if (MASKED) xs[item] = residuals[item] = pack(x, splat(0));
                if (!place.exists) continue;
                if (is_held(walk, turn)) xs[item] = fetch_local(shelves + shelf_of(turn));
                else xs[item] = fetch(x + offset_at(walk, place, x_strides));
                if (RESIDUAL) residuals[item] = fetch(residual + offset_at(walk, place, residual_strides));
            }
            EACH(item, APPLY_ITEMS) {
                const Place place = places[item];
                if (!MASKED && !place.exists) continue;
                const Vec values = unpack(x, xs[item]);
                Vec z, y;
                EACH_LANE(lane) {
                    z.at[lane] = affine(values.at[lane] - centres.at[lane], gains.at[lane], shifts.at[lane]);
                    if (RESIDUAL) z.at[lane] += unpack(x, residuals[item]).at[lane];
                    y.at[lane] = is_padding(place, lane) ? 0 : activate(z.at[lane]);
                }
                if (place.exists) store_place(out + offset_at(walk, place, out_strides), place, y);
                if (MASKED) write_mask(mask, offset_at(walk, place, mask_strides), place, z);
            }
        }
    }
}
