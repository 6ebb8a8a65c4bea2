#include "formula.cl"

// Softmax over a strided axis. Each lane of a vector belongs to a row of its own, ACROSS neighbouring threads take
// neighbouring vectors, and the rest of the group is stacked along the rows: ITEMS vectors for each thread.

#define DOWN (GROUP / ACROSS)

KERNEL columns(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL out_t *out, GLOBAL Summary *summaries,
               Dims outer_shape, Dims x_outer, Dims dy_outer, Dims out_outer, i64 x_step, i64 dy_step, i64 out_step,
               i64 rows, i64 width, int parts, real empty_scale, real out_scale, real accumulate)
{
    SHARED real scratch[DOWN > 1 ? GROUP * VEC : 1];
    const uint group = PHASE == FINISH ? group_count() - 1 - group_id() : group_id();
    const uint tiles = PHASE == WHOLE ? group_count() : (uint)group_count() / parts;
    const i64 part = PHASE == WHOLE ? 0 : group / tiles;
    const i64 row = ((group - part * tiles) * ACROSS + thread_id() % ACROSS) * VEC;
    const i64 start = part * DOWN * ITEMS + thread_id() / ACROSS;
    const int held = row < rows ? clamp_i64(width - start, 0, DOWN * ITEMS) : 0;

    const Dims place = unravel(row, outer_shape, OUTER);
    x += offset_of(place, x_outer, OUTER) + start * x_step;
    out += offset_of(place, out_outer, OUTER) + start * out_step;
    if (BACKWARD) dy += offset_of(place, dy_outer, OUTER) + start * dy_step;

    if (PHASE == FINISH) await_previous_kernel();
    Raw xs[ITEMS], dys[ITEMS];
    EACH_ITEM(item) {
        xs[item] = pack(x, splat(NOTHING)), dys[item] = pack(dy, splat(0));
        if (item * DOWN < held) xs[item] = fetch(x + item * DOWN * x_step);
        if (item * DOWN < held && BACKWARD) dys[item] = fetch(dy + item * DOWN * dy_step);
    }

    Vec peaks = splat(-INFINITY), totals = splat(0), shifts;
    if (PHASE == FINISH) {
        EACH_LANE(lane)
            if (held) peaks.at[lane] = summaries[row + lane].peak, totals.at[lane] = summaries[row + lane].total;
    } else if (SUBTRACTS_PEAK) {
        EACH_ITEM(item) {
            const Vec values = unpack(x, xs[item]);
            EACH_LANE(lane) peaks.at[lane] = fmax(peaks.at[lane], values.at[lane]);
            keep_packed(x, xs[item]);
        }
        peaks = column_reduce(MAX, peaks, ACROSS, scratch);
    }
    EACH_LANE(lane) shifts.at[lane] = shift_of(peaks.at[lane]);
    if (PHASE != FINISH) {
        Vec sums = splat(0), ties = splat(0);
        EACH_ITEM(item) {
            const Vec values = unpack(x, xs[item]), gradients = unpack(dy, dys[item]);
            EACH_LANE(lane)
                add_term(&sums.at[lane], &ties.at[lane], values.at[lane], gradients.at[lane], shifts.at[lane]);
            keep_packed(x, xs[item]);
            if (BACKWARD) keep_packed(dy, dys[item]);
        }
        sums = column_reduce(SUM, sums, ACROSS, scratch);
        if (COUNTS_TIES) ties = column_reduce(SUM, ties, ACROSS, scratch);
        EACH_LANE(lane) totals.at[lane] = total_of(sums.at[lane], ties.at[lane]);
    }
    if (PHASE == SUMMARISE) {
        EACH_LANE(lane) {
            const Summary summary = {peaks.at[lane], totals.at[lane]};
            if (held && thread_id() < ACROSS) summaries[(row + lane) * parts + part] = summary;
        }
        return;
    }

    Vec normalisers;
    EACH_LANE(lane) normalisers.at[lane] = normaliser_of(totals.at[lane], empty_scale);
    EACH_ITEM(item) {
        if (item * DOWN >= held) continue;
        write_results(out + item * DOWN * out_step, unpack(x, xs[item]), unpack(dy, dys[item]), shifts, normalisers,
                      out_scale, accumulate);
    }
}
