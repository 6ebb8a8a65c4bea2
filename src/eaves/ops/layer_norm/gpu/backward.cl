// The gradients of layer and RMS norm. tiling.cl says which values a thread holds.
//
//     normal = (s - mean) * scale        dnormal = weight * dz        scale = 1 / sqrt(var + eps)
//     dx = scale * (dnormal - mean(dnormal) - normal * mean(dnormal * normal)) + dsum
//
// A block takes every `stripes`-th tile, so that a thread meets the same channels in many rows. It keeps their terms of
// dweight and dbias in registers, and leaves one sum for each channel in `weight_terms` and `bias_terms`, which are
// (stripes, width). sum_terms.cl adds those up. With MODULATES each sample has its own stripes, and its own sums.

#include "tiling.cl"

#define NEEDS_ROW_SUMS (HAS_DX || HAS_CAST_DX || PHASE == REDUCE)

enum { PRODUCTS, GRADIENTS };

// `row_sums` is (parts, 2, rows) for a launch that reduces, and their total, (2, rows), for one that applies.
KERNEL backward(GLOBAL const s_t *s, GLOBAL const dy_t *dy, GLOBAL const dsum_t *dsum,
                GLOBAL dx_t *dx, GLOBAL cast_dx_t *cast_dx, GLOBAL const weight_t *weight, GLOBAL const bias_t *bias,
                GLOBAL const mean_t *mean, GLOBAL const var_t *var,
                GLOBAL row_sums_t *row_sums, GLOBAL real *weight_terms, GLOBAL real *bias_terms,
                Dims shape, Dims s_strides, Dims dy_strides, Dims dsum_strides, Dims dx_strides, Dims cast_dx_strides,
                Samples samples, i64 rows, i64 width, int parts, int stripes, real eps, real slope)
{
    SHARED real scratch[SCRATCH(COLUMNS || ((SUMS_WEIGHT || SUMS_BIAS) && TEAMS > 1))];
    cluster_arrive();
    const Place place = place_of_block(parts);
    const i64 start = first_channel(place.part), row_step = (i64)stripes * TEAMS * ROW_LANES;
    const uint sample_count = MODULATES ? (u64)rows / (u64)samples.rows : 1, sample = place.tile % sample_count;
    const i64 first_top = sample * samples.rows + (i64)(place.tile / sample_count) * TEAMS * ROW_LANES;
    const i64 stop = MODULATES ? (sample + 1) * samples.rows : rows;
    GO_TO_SAMPLE(sample);
    const int channels = clamp_i64(width - start, 0, CAPACITY);
    const real share = 1 / (real)width;
    Vec weight_sums[ITEMS], bias_sums[ITEMS];
    EACH(item, ITEMS) weight_sums[item] = bias_sums[item] = splat(0);
    if (PHASE == APPLY) wait_for_previous_kernel();

    int round = 0;
    ROLLED for (i64 top = first_top; top < stop; top += row_step, round++) {
        const i64 row = top + first_row(0);
        const int held = row < stop ? channels : 0;
        const Dims position = unravel(row, shape, OUTER);
        Raw ss[ITEMS], dys[ITEMS], dsums[ITEMS];
        EACH(item, ITEMS) ss[item] = dys[item] = dsums[item] = nothing_read();
        EACH_HELD(item) {
            ss[item] = fetch(AT(s, position, start + item * ITEM_STEP));
            dys[item] = fetch(AT(dy, position, start + item * ITEM_STEP));
            if (HAS_DSUM) dsums[item] = fetch(AT(dsum, position, start + item * ITEM_STEP));
        }
        const Vec means = CENTRES && held ? load_per_row(mean + row) : splat(0);
        const Vec variances = held ? load_per_row(var + row) : splat(1);
        const i64 next_row = row + row_step;
        if ((SUMS_WEIGHT || SUMS_BIAS) && next_row < stop) {
            // While the block computes, its registers hold no loads, so L2 takes the next ones.
            const Dims next = unravel(next_row, shape, OUTER);
            EACH_HELD(item) {
                prefetch_to_l2(AT(s, next, start + item * ITEM_STEP));
                prefetch_to_l2(AT(dy, next, start + item * ITEM_STEP));
                if (HAS_DSUM) prefetch_to_l2(AT(dsum, next, start + item * ITEM_STEP));
            }
            if (CENTRES && member_id() == 0) prefetch_to_l2(mean + next_row);
            if (member_id() == 0) prefetch_to_l2(var + next_row);
        }

        const Vec scales = reciprocal_deviations(variances, eps);
        Vec dnormals[ITEMS], sums[] = {splat(0), splat(0)};
        EACH(item, ITEMS) dnormals[item] = splat(0);
        EACH_HELD(item) {
            const i64 channel = start + item * ITEM_STEP;
            const Vec values = unpack(s, ss[item]), gradients = unpack(dy, dys[item]);
            const Vec weights = WEIGHTS(channel), biases = BIASES(channel);
            EACH_LANE(lane) {
                const real normal = (values.at[lane] - means.at[lane]) * scales.at[lane];
                const real z = affine(normal, weights.at[lane], biases.at[lane]);
                const real dz = activate_backward(gradients.at[lane], z, slope), dnormal = dz * weights.at[lane];
                weight_sums[item].at[CHANNEL_OF(lane)] += dz * normal;
                bias_sums[item].at[CHANNEL_OF(lane)] += dz;
                sums[PRODUCTS].at[ROW_OF(lane)] += dnormal * normal;
                if (CENTRES) sums[GRADIENTS].at[ROW_OF(lane)] += dnormal;
                dnormals[item].at[lane] = dnormal;
            }
            keep_packed(s, ss[item]);
        }

#if NEEDS_ROW_SUMS
        if (PHASE != APPLY) sum_over_rows(sums, 1 + CENTRES, round, scratch);
        else if (held) EACH(i, 2) sums[i] = load_per_row(row_sums + i * rows + row);
        if (PHASE == REDUCE && held && member_id() == 0)
            EACH(i, 2) store_per_row(row_sums + (2 * place.part + i) * rows + row, sums[i]);
        if (PHASE != REDUCE) EACH_HELD(item) {
            const Vec values = unpack(s, ss[item]), addends = unpack(dsum, dsums[item]);
            Vec results;
            EACH_LANE(lane) {
                const real normal = (values.at[lane] - means.at[lane]) * scales.at[lane];
                const real offset = CENTRES ? sums[GRADIENTS].at[lane] * share : 0;
                const real rest = project_out(dnormals[item].at[lane], normal, offset, sums[PRODUCTS].at[lane] * share);
                results.at[lane] = HAS_DSUM ? fma(rest, scales.at[lane], addends.at[lane]) : rest * scales.at[lane];
            }
            if (HAS_DX) store_whole(AT(dx, position, start + item * ITEM_STEP), results);
            if (HAS_CAST_DX) store_whole(AT(cast_dx, position, start + item * ITEM_STEP), results);
        }
#endif
    }

    launch_dependents();
    EACH(item, ITEMS) {
        const i64 term = place.tile * width + start + item * ITEM_STEP;
        const bool is_held = item * ITEM_STEP < channels;
        if (SUMS_WEIGHT) store_sum_over_teams(weight_terms + term, weight_sums[item], is_held, scratch);
        if (SUMS_BIAS) store_sum_over_teams(bias_terms + term, bias_sums[item], is_held, scratch);
    }
}
