// Softmax over rows that are not columns. A team of TEAM threads holds a row, or one part of it, in registers: ITEMS
// vectors for each thread. A row's parts exchange their summaries through a cluster's shared memory, or through
// `summaries` between two launches.
//
// A row that does not start and end on a vector's boundary is read as the aligned vectors inside it. The few elements
// before and after those go, one by one, to the first threads of its first part: EDGES for each.
//
// With ALONG, a row has that many strided axes, and VEC is 1.
#include "formula.cl"

#define CAPACITY (TEAM * ITEMS * VEC)
#define EACH_EDGE(edge) EACH(edge, EDGES)

KERNEL rows(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL out_t *out, GLOBAL Summary *summaries,
            Dims outer_shape, Dims x_outer, Dims dy_outer, Dims out_outer,
            Dims along_shape, Dims x_along, Dims dy_along, Dims out_along,
            i64 rows, i64 width, int parts, int summaries_per_row,
            real empty_scale, real scale, real out_scale, real accumulate)
{
    SHARED real scratch[SUM_FIELDS * TEAM_SCRATCH];
#if CLUSTER > 1
    SHARED Summary cluster_summaries[CLUSTER];
    cluster_arrive();
#endif
    // The second launch goes backwards, to start with what the first left in the cache.
    const i64 block = PHASE == FINISH ? block_count() - 1 - block_id() : block_id();
    const int member = thread_id() % TEAM;
    const uint blocks_per_row = PHASE == WHOLE ? CLUSTER : parts;
    const i64 row = (i64)((uint)block / blocks_per_row) * (BLOCK_SIZE / TEAM) + thread_id() / TEAM;
    const i64 part = (uint)block % blocks_per_row;
    if (row >= rows) width = 0;

    const Dims coordinates = unravel(row, outer_shape, OUTER);
    x += offset_of(coordinates, x_outer, OUTER), out += offset_of(coordinates, out_outer, OUTER);
    if (BACKWARD) dy += offset_of(coordinates, dy_outer, OUTER);

    const int head = EDGES ? min_i64(-((u64)x / sizeof(x_t)) % VEC, width) : 0;
    const int tail = EDGES ? (width - head) & (VEC - 1) : 0;
    const i64 start = head + part * CAPACITY + member * VEC;
    const int held = clamp_i64(width - tail - start, 0, CAPACITY);
#define HOLDS(item) ((item) * TEAM * VEC < held)
#define OFFSET(item, strides) \
    (ALONG ? offset_of(unravel(start + (item) * TEAM, along_shape, ALONG), strides, ALONG) \
           : start + (item) * TEAM * VEC)
#define HOLDS_EDGE(edge) (part == 0 && member + (edge) * TEAM < head + tail)
#define EDGE_OFFSET(edge) (member + (edge) * TEAM + (member + (edge) * TEAM < head ? 0 : width - head - tail))

    if (PHASE == FINISH) wait_for_previous_kernel();
    Raw xs[ITEMS], dys[ITEMS];
    real x_edges[EDGES + 1], dy_edges[EDGES + 1];
    EACH_ITEM(item) {
        xs[item] = pack(x, splat(PADDING)), dys[item] = pack(dy, splat(0));
        if (HOLDS(item)) xs[item] = fetch(x + OFFSET(item, x_along));
        if (HOLDS(item) && BACKWARD) dys[item] = fetch(dy + OFFSET(item, dy_along));
    }
    EACH_EDGE(edge) {
        x_edges[edge] = HOLDS_EDGE(edge) ? load(x + EDGE_OFFSET(edge)) : PADDING;
        dy_edges[edge] = HOLDS_EDGE(edge) && BACKWARD ? load(dy + EDGE_OFFSET(edge)) : 0;
    }

    Summary summary = {-INFINITY, 0};
    if (PHASE == FINISH) {
        const int count = width ? summaries_per_row : 0;
        summary = merge_summaries(summaries + row * summaries_per_row, count, TEAM, scale, scratch);
    } else {
        if (SUBTRACTS_MAX) {
            EACH_ITEM(item) {
                const Vec values = unpack(x, xs[item]);
                EACH_LANE(lane) summary.maximum = fmax(summary.maximum, values.at[lane]);
                keep_packed(x, xs[item]);
            }
            EACH_EDGE(edge) summary.maximum = fmax(summary.maximum, x_edges[edge]);
            team_reduce(MAX, &summary.maximum, 1, TEAM, scratch);
        }
        const real shift = shift_of(summary.maximum);
        ExpSum terms = {0, 0};
        EACH_ITEM(item) {
            const Vec values = unpack(x, xs[item]), gradients = unpack(dy, dys[item]);
            EACH_LANE(lane) add_term(&terms, values.at[lane], gradients.at[lane], shift, scale);
            keep_packed(x, xs[item]);
            if (BACKWARD) keep_packed(dy, dys[item]);
        }
        EACH_EDGE(edge) add_term(&terms, x_edges[edge], dy_edges[edge], shift, scale);
        summary.total = team_total(terms, TEAM, scratch);
    }
    if (PHASE == SUMMARISE) {
        if (member == 0 && width) summaries[row * parts + part] = summary;
        return;
    }
#if CLUSTER > 1
    // Each block stores its summary in all the others, so that none reads from a block that may have ended.
    cluster_wait();
    if (member < CLUSTER) *in_peer(cluster_summaries + part, member) = summary;
    cluster_arrive();
    cluster_wait();
    summary = merge_summaries(cluster_summaries, CLUSTER, CLUSTER, scale, scratch);
#endif

    const real shift = shift_of(summary.maximum), normaliser = normaliser_of(summary.total, empty_scale);
    EACH_ITEM(item) {
        if (!HOLDS(item)) continue;
        GLOBAL out_t *own = out + OFFSET(item, out_along);
        store_vec(own, results_of(own, unpack(x, xs[item]), unpack(dy, dys[item]), splat(shift), splat(normaliser),
                                  scale, out_scale, accumulate));
    }
    EACH_EDGE(edge) {
        if (!HOLDS_EDGE(edge)) continue;
        GLOBAL out_t *to = out + EDGE_OFFSET(edge);
        store(to, blend(result_of(x_edges[edge], dy_edges[edge], shift, normaliser, scale), load(to)));
    }
}
