// Forward and backward where each sample is one gapless row of short planes, as in (N, C) and (N, C, 7).
//
// A team of TEAM neighbouring threads holds a group in its registers, one vector each, so x is read once. It takes
// the same group of every `parts`th sample. Its threads therefore keep their weights, and their terms of dweight and
// dbias, in registers too.

#include "partials.cl"
#include "gradient.cl"

typedef struct {
    i64 samples, groups, positions, group_size, parts, steps;
} Rows;

// A thread's share of the rows.
typedef struct {
    i64 part, group;
    Index group_start, column;
    bool exists;
} Member;

INLINE Member member_of_thread(const Rows rows)
{
    const Index team = block_id() * (BLOCK_SIZE / TEAM) + thread_id() / TEAM, groups = rows.groups;
    const int within = thread_id() % TEAM * VEC;
    Member member = {team / groups, team % groups};
    member.group_start = member.group * rows.group_size, member.column = member.group_start + within;
    member.exists = member.part < rows.parts && within < rows.group_size;
    return member;
}

// A step's sample. It is `rows.samples` or more where the thread has none.
INLINE i64 sample_at(const Rows rows, const Member member, int step)
{
    return member.exists ? member.part + step * rows.parts : rows.samples;
}

INLINE Index channel_of_lane(const Rows rows, const Member member, const int lane)
{
    return member.exists ? (member.column + lane) / (Index)rows.positions : 0;
}

// The four `saved_*` are null unless backward is to follow.
KERNEL rows(GLOBAL const x_t *x, GLOBAL const y_t *residual, GLOBAL y_t *out, i64 x_stride, i64 residual_stride,
            i64 out_stride, Rows rows, GLOBAL const weight_t *weight, GLOBAL const bias_t *bias,
            GLOBAL real *saved_mean, GLOBAL real *saved_var, GLOBAL real *saved_weight, GLOBAL real *saved_bias,
            real eps, real slope)
{
    SHARED real scratch[2 * ITEMS * TEAM_SCRATCH];
    const Member member = member_of_thread(rows);
    const real each = quick_reciprocal(rows.group_size);
    Vec scales, shifts;
    EACH_LANE(lane) {
        const Index channel = channel_of_lane(rows, member, lane);
        scales.at[lane] = weight ? load(weight + channel) : 1, shifts.at[lane] = bias ? load(bias + channel) : 0;
        if (saved_mean && member.exists && member.part == 0 && member.column + lane == channel * rows.positions)
            saved_weight[channel] = scales.at[lane], saved_bias[channel] = shifts.at[lane];
    }

    for (int first = 0; first < rows.steps; first += ITEMS) {
        Raw xs[ITEMS], residuals[ITEMS];
        real pivots[ITEMS], gaps[ITEMS], sums[2 * ITEMS];
        EACH(i, ITEMS) {
            const i64 sample = sample_at(rows, member, first + i);
            xs[i] = pack(x, splat(0)), pivots[i] = 0;
            if (sample >= rows.samples) continue;
            xs[i] = fetch(x + sample * x_stride + member.column);
            pivots[i] = load(x + sample * x_stride + member.group_start);
            if (RESIDUAL) residuals[i] = fetch(residual + sample * residual_stride + member.column);
        }
        // The first value is the pivot for the mean, and that is the pivot for the squares.
        EACH(i, ITEMS) {
            gaps[i] = 0;
            EACH_LANE(lane) gaps[i] += unpack(x, xs[i]).at[lane] - pivots[i];
        }
        team_reduce(SUM, gaps, ITEMS, TEAM, scratch);
        EACH(i, ITEMS) {
            pivots[i] = fma(gaps[i], each, pivots[i]), sums[i] = sums[ITEMS + i] = 0;
            EACH_LANE(lane) {
                const real gap = unpack(x, xs[i]).at[lane] - pivots[i];
                if (member.exists) sums[i] += gap, sums[ITEMS + i] += gap * gap;
            }
        }
        team_reduce(SUM, sums, 2 * ITEMS, TEAM, scratch);

        EACH(i, ITEMS) {
            const i64 sample = sample_at(rows, member, first + i), group = sample * rows.groups + member.group;
            if (sample >= rows.samples) continue;
            const Moments moments = {sums[i], sums[ITEMS + i], pivots[i], (Count)rows.group_size};
            const real mean = mean_of(moments), var = variance_of(moments), inverse_deviation = quick_rsqrt(var + eps);
            if (saved_mean && thread_id() % TEAM == 0) saved_mean[group] = mean, saved_var[group] = var;
            Vec y;
            EACH_LANE(lane) {
                const real centred = unpack(x, xs[i]).at[lane] - mean, gain = scales.at[lane] * inverse_deviation;
                const real z = affine(centred, gain, shifts.at[lane]);
                y.at[lane] = activate(RESIDUAL ? z + unpack(residual, residuals[i]).at[lane] : z, slope);
            }
            store_vec(out + sample * out_stride + member.column, y);
        }
    }
}

// `dresidual` has the stride of `dx`, and either may be null.
// `parameter_terms`, unless null, gets the terms of dbias and dweight as (parts, channels, positions).
KERNEL rows_backward(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL const y_t *residual, GLOBAL x_t *dx,
                     GLOBAL y_t *dresidual, i64 x_stride, i64 dy_stride, i64 residual_stride, i64 dx_stride, Rows rows,
                     GLOBAL Stored *parameter_terms, GLOBAL const real *saved_mean, GLOBAL const real *saved_var,
                     GLOBAL const real *saved_weight, GLOBAL const real *saved_bias, real eps, real slope)
{
    SHARED real scratch[2 * ITEMS * TEAM_SCRATCH];
    const Member member = member_of_thread(rows);
    const real each = quick_reciprocal(rows.group_size);
    Vec weights, biases, dweights = splat(0), dbiases = splat(0);
    EACH_LANE(lane) {
        const Index channel = channel_of_lane(rows, member, lane);
        weights.at[lane] = saved_weight[channel], biases.at[lane] = saved_bias[channel];
    }
    launch_dependents();

    for (int first = 0; first < rows.steps; first += ITEMS) {
        Raw xs[ITEMS], dys[ITEMS], residuals[ITEMS];
        real means[ITEMS], inverse_deviations[ITEMS], sums[2 * ITEMS];
        Vec dzs[ITEMS];
        EACH(i, ITEMS) {
            const i64 sample = sample_at(rows, member, first + i), group = sample * rows.groups + member.group;
            if (sample >= rows.samples) continue;
            xs[i] = fetch(x + sample * x_stride + member.column);
            dys[i] = fetch(dy + sample * dy_stride + member.column);
            if (RESIDUAL) residuals[i] = fetch(residual + sample * residual_stride + member.column);
            means[i] = saved_mean[group], inverse_deviations[i] = saved_var[group];
        }
        EACH(i, ITEMS) {
            sums[i] = sums[ITEMS + i] = 0;
            if (sample_at(rows, member, first + i) >= rows.samples) continue;
            inverse_deviations[i] = quick_rsqrt(inverse_deviations[i] + eps);
            EACH_LANE(lane) {
                const real centred = unpack(x, xs[i]).at[lane] - means[i], weight = weights.at[lane];
                const real addend = RESIDUAL ? unpack(residual, residuals[i]).at[lane] : 0;
                const real gain = weight * inverse_deviations[i];
                const real dz = dz_of(unpack(dy, dys[i]).at[lane], centred, gain, biases.at[lane], addend, slope);
                dzs[i].at[lane] = dz;
                dbiases.at[lane] += dz, dweights.at[lane] += dz * centred * inverse_deviations[i];
                sums[i] += weight * dz, sums[ITEMS + i] += weight * (dz * centred);
            }
        }
        team_reduce(SUM, sums, 2 * ITEMS, TEAM, scratch);

        EACH(i, ITEMS) {
            const i64 sample = sample_at(rows, member, first + i);
            if (sample >= rows.samples) continue;
            const GradientSums of_group = {sums[i], sums[ITEMS + i]};
            const Correction correction = correction_of(of_group, inverse_deviations[i], each);
            Vec dxs;
            EACH_LANE(lane) {
                const real centred = unpack(x, xs[i]).at[lane] - means[i];
                const real gain = weights.at[lane] * inverse_deviations[i];
                dxs.at[lane] = dx_of(dzs[i].at[lane], centred, gain, correction.offset, correction.projection);
            }
            if (dx) store_vec(dx + sample * dx_stride + member.column, dxs);
            if (dresidual) store_vec(dresidual + sample * dx_stride + member.column, dzs[i]);
        }
    }

    if (!parameter_terms || !member.exists) return;
    EACH_LANE(lane) {
        const GradientSums terms = {dbiases.at[lane], dweights.at[lane]};
        parameter_terms[member.part * rows.groups * rows.group_size + member.column + lane] = to_stored(terms);
    }
}
