// Layer and RMS norm, with the add before them. tiling.cl says which values a thread holds.
//
// The variance comes from sums about a pivot near the mean. That pivot is itself found from sums about the row's first
// value, so a constant row has exactly its own value as its mean, however large that is.

#define WIDE_COUNTS 0
#include "../../common/gpu/moments.cl"
#include "tiling.cl"

// s = x + skip, rounded to SUM_TYPE and packed.
INLINE Raw rounded_sum(const Vec x, const Vec skip)
{
    Vec s;
    EACH_LANE(lane) s.at[lane] = x.at[lane] + skip.at[lane];
    return pack_as(SUM_TYPE, s);
}

// A thread that holds many values keeps them packed between its passes, and unpacks them in each.
INLINE Vec values_of(Raw *held)
{
    const Vec values = unpack_as(SUM_TYPE, *held);
    if (ITEMS * VEC > 32) hide_words(SUM_TYPE, held);
    return values;
}

// A launch that reduces leaves the sum, the squares and the pivot of each part in `partials`, as (3, parts, rows).
KERNEL forward(GLOBAL const x_t *x, GLOBAL const skip_t *skip, GLOBAL out_t *out, GLOBAL s_t *s,
               GLOBAL const weight_t *RESTRICT weight, GLOBAL const bias_t *RESTRICT bias,
               GLOBAL mean_t *mean, GLOBAL var_t *var, GLOBAL partials_t *partials,
               Dims shape, Dims x_strides, Dims skip_strides, Dims out_strides, Dims s_strides,
               Samples samples, i64 rows, i64 width, int parts, real eps, real slope)
{
    SHARED real scratch[SCRATCH(COLUMNS)];
    cluster_arrive();
    const Place place = place_of_block(parts);
    const i64 row = first_row(place.tile), start = first_channel(place.part);
    const int held = row < rows ? clamp_i64(width - start, 0, CAPACITY) : 0;
    const Dims position = unravel(row, shape, OUTER);
    if (PHASE == APPLY) wait_for_previous_kernel();

    Raw xs[ITEMS], skips[ITEMS];
    EACH_HELD(item) {
        xs[item] = fetch(AT(x, position, start + item * ITEM_STEP));
        if (HAS_SKIP) skips[item] = fetch(AT(skip, position, start + item * ITEM_STEP));
    }
    // These are the channels that the statistics of this launch cover.
    const i64 first = PHASE == BOTH ? 0 : (i64)place.part * CAPACITY;
    const int count = min_i64(width - first, CAPACITY * CLUSTER);
    Vec pivots = splat(0);
    if (CENTRES && PHASE != APPLY && row < rows) {
        pivots = load_per_row(AT(x, position, first));
        if (HAS_SKIP) pivots = unpack_as(SUM_TYPE, rounded_sum(pivots, load_per_row(AT(skip, position, first))));
    }
    EACH_HELD(item) {
        if (HAS_SKIP) xs[item] = rounded_sum(unpack(x, xs[item]), unpack(skip, skips[item]));
        if (HAS_S) put_whole(AT(s, position, start + item * ITEM_STEP), xs[item]);
    }

    const bool is_leader = held && member_id() == 0;
    Vec means = splat(0), variances = splat(0);
    if (PHASE == APPLY) {
        if (held && CENTRES) means = load_per_row(mean + row);
        if (held) variances = load_per_row(var + row);
    } else {
        if (CENTRES) {
            Vec excess = splat(0);
            EACH_HELD(item) {
                const Vec values = values_of(xs + item);
                EACH_LANE(lane) excess.at[ROW_OF(lane)] += values.at[lane] - pivots.at[lane];
            }
            sum_over_rows(&excess, 1, 0, scratch);
            const real share = share_of_each(count);
            EACH(lane, ROW_LANES) pivots.at[lane] = fma(excess.at[lane], share, pivots.at[lane]);
            pivots = spread(pivots);
        }
        enum { SQUARES, GAPS };
        Vec sums[] = {splat(0), splat(0)};
        EACH_HELD(item) {
            const Vec values = values_of(xs + item);
            EACH_LANE(lane) {
                const real gap = values.at[lane] - pivots.at[lane];
                sums[SQUARES].at[ROW_OF(lane)] += gap * gap;
                if (CENTRES) sums[GAPS].at[ROW_OF(lane)] += gap;
            }
        }
        sum_over_rows(sums, 1 + CENTRES, CENTRES, scratch);
        if (PHASE == REDUCE) {
            const Vec fields[] = {sums[GAPS], sums[SQUARES], pivots};
            if (is_leader) EACH(i, 3) store_per_row(partials + (i * parts + place.part) * rows + row, fields[i]);
            return;
        }
        EACH(lane, ROW_LANES) {
            const Moments moments = {sums[GAPS].at[lane], sums[SQUARES].at[lane], pivots.at[lane], count};
            if (CENTRES) means.at[lane] = mean_of(moments);
            variances.at[lane] = variance_of(moments);
        }
        means = spread(means);
    }

    if (MODULATES) GO_TO_SAMPLE((u64)row / (u64)samples.rows);
    const Vec scales = reciprocal_deviations(variances, eps);
    EACH_HELD(item) {
        const i64 channel = start + item * ITEM_STEP;
        const Vec values = unpack_as(SUM_TYPE, xs[item]), weights = WEIGHTS(channel), biases = BIASES(channel);
        Vec results;
        EACH_LANE(lane) {
            const real normal = (values.at[lane] - means.at[lane]) * scales.at[lane];
            results.at[lane] = activate(affine(normal, weights.at[lane], biases.at[lane]), slope);
        }
        store_whole(AT(out, position, channel), results);
    }
    // The statistics are stored last. If nothing followed the loop, the compiler would let threads without a last item
    // exit early, and would move that item's loads after the exit.
    if (PHASE == BOTH && is_leader && place.part == 0) {
        if (mean) store_per_row(mean + row, means);
        if (var) store_per_row(var + row, variances);
    }
}
