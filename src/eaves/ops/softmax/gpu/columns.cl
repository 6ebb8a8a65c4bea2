// Softmax over a strided axis. Each lane of a vector belongs to a row of its own. ACROSS neighbouring threads take
// neighbouring vectors, and DOWN such sets of threads share the rows' length: each thread holds ITEMS vectors. Longer
// rows are cut into parts, as in rows.cl.
#include "formula.cl"
#include "spread.cl"

#define DOWN (BLOCK_SIZE / ACROSS)

#if CLUSTER > 1
// From the summaries of this block's part of each row to those of the whole rows. Each block stores its own in all the
// others, so that none reads from a block that may have ended. One thread then merges each row's.
INLINE void merge_cluster(Vec *maxima, Vec *totals, int part, real scale, LOCAL Summary (*parts)[CLUSTER])
{
    const int own = thread_id() % ACROSS;
    cluster_wait();
    for (int peer = thread_id() / ACROSS; peer < CLUSTER; peer += DOWN) EACH_LANE(lane) {
        const Summary summary = {maxima->at[lane], totals->at[lane]};
        *in_peer(&parts[lane * ACROSS + own][part], peer) = summary;
    }
    cluster_arrive();
    cluster_wait();
    if (thread_id() < ACROSS * VEC) parts[thread_id()][0] = merge_summaries(parts[thread_id()], CLUSTER, 1, scale, 0);
    sync_block();
    EACH_LANE(lane) {
        const Summary whole = parts[lane * ACROSS + own][0];
        maxima->at[lane] = whole.maximum, totals->at[lane] = whole.total;
    }
}
#endif

KERNEL columns(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL out_t *out, GLOBAL Summary *summaries,
               Dims outer_shape, Dims x_outer, Dims dy_outer, Dims out_outer, i64 x_step, i64 dy_step, i64 out_step,
               i64 rows, i64 width, int parts, real empty_scale, real scale, real out_scale,
               real accumulate)
{
    SHARED real scratch[DOWN > 1 ? BLOCK_SIZE * VEC : 1];
#if CLUSTER > 1
    SHARED Summary cluster_summaries[ACROSS * VEC][CLUSTER];
    cluster_arrive();
#endif
    const uint block = PHASE == FINISH ? block_count() - 1 - block_id() : block_id();
    const uint tiles = PHASE == WHOLE ? 0 : (uint)block_count() / parts;
    const i64 part = PHASE == WHOLE ? block % CLUSTER : block / tiles;
    const i64 tile = PHASE == WHOLE ? block / CLUSTER : block - part * tiles;
    const OwnRows own = own_rows(tile, thread_id() % ACROSS, ACROSS, outer_shape.at[OUTER - 1], rows);
    const i64 row = own.row, start = part * DOWN * ITEMS + thread_id() / ACROSS;
    const int held = own.lanes ? clamp_i64(width - start, 0, DOWN * ITEMS) : 0;

    const Dims coordinates = unravel(row, outer_shape, OUTER);
    x += offset_of(coordinates, x_outer, OUTER) + start * x_step;
    out += offset_of(coordinates, out_outer, OUTER) + start * out_step;
    if (BACKWARD) dy += offset_of(coordinates, dy_outer, OUTER) + start * dy_step;

    if (PHASE == FINISH) wait_for_previous_kernel();
    Raw xs[ITEMS], dys[ITEMS];
    EACH_ITEM(item) {
        xs[item] = pack(x, splat(PADDING)), dys[item] = pack(dy, splat(0));
        if (item * DOWN < held) xs[item] = fetch_rows(x, own.lanes);
        if (item * DOWN < held && BACKWARD) dys[item] = fetch_rows(dy, own.lanes);
        ADVANCE(x, DOWN * x_step);
        if (BACKWARD) ADVANCE(dy, DOWN * dy_step);
    }

    Vec maxima = splat(-INFINITY), totals = splat(0), shifts;
    if (PHASE == FINISH) {
        EACH_LANE(lane) if (held && lane < own.lanes) {
            const Summary summary = summaries[row + lane * LANE_STEP];
            maxima.at[lane] = summary.maximum, totals.at[lane] = summary.total;
        }
    } else if (SUBTRACTS_MAX) {
        EACH_ITEM(item) {
            const Vec values = unpack(x, xs[item]);
            EACH_LANE(lane) maxima.at[lane] = fmax(maxima.at[lane], values.at[lane]);
            keep_packed(x, xs[item]);
        }
        maxima = column_reduce(MAX, maxima, ACROSS, scratch);
    }
    EACH_LANE(lane) shifts.at[lane] = shift_of(maxima.at[lane]);
    if (PHASE != FINISH) {
        ExpSum terms[VEC] = {{0, 0}};
        EACH_ITEM(item) {
            const Vec values = unpack(x, xs[item]), gradients = unpack(dy, dys[item]);
            EACH_LANE(lane) add_term(terms + lane, values.at[lane], gradients.at[lane], shifts.at[lane], scale);
            keep_packed(x, xs[item]);
            if (BACKWARD) keep_packed(dy, dys[item]);
        }
        Vec sums, ties;
        EACH_LANE(lane) sums.at[lane] = terms[lane].sum, ties.at[lane] = terms[lane].ties;
        sums = column_reduce(SUM, sums, ACROSS, scratch);
        if (COUNTS_TIES) ties = column_reduce(SUM, ties, ACROSS, scratch);
        EACH_LANE(lane) {
            const ExpSum whole = {sums.at[lane], ties.at[lane]};
            totals.at[lane] = total_of(whole);
        }
    }
    if (PHASE == SUMMARISE) {
        EACH_LANE(lane) {
            const Summary summary = {maxima.at[lane], totals.at[lane]};
            if (held && lane < own.lanes && thread_id() < ACROSS)
                summaries[(row + lane * LANE_STEP) * parts + part] = summary;
        }
        return;
    }
#if CLUSTER > 1
    merge_cluster(&maxima, &totals, part, scale, cluster_summaries);
    EACH_LANE(lane) shifts.at[lane] = shift_of(maxima.at[lane]);
#endif

    Vec normalisers;
    EACH_LANE(lane) normalisers.at[lane] = normaliser_of(totals.at[lane], empty_scale);
    EACH_ITEM(item) {
        if (item * DOWN < held) {
            const Vec results = results_of(out, unpack(x, xs[item]), unpack(dy, dys[item]), shifts, normalisers, scale,
                                           out_scale, accumulate);
            store_rows(out, own.lanes, results);
        }
        ADVANCE(out, DOWN * out_step);
    }
}
