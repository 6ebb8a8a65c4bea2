// How a block's threads share its rows, in forward and backward alike. A team of TEAM threads holds a row in registers,
// ITEMS vectors for each thread, and a block holds a tile of TEAMS such teams.
//
//     without COLUMNS: the lanes of a vector are channels of one row, and a team's threads are adjacent
//     with COLUMNS:    the lanes of a vector are VEC rows at one channel, and adjacent threads are in different teams
//
// The kernels keep a row's statistics and a channel's parameters as vectors in both cases. Where all lanes hold the
// same value, the compiler keeps it once.
//
// A row of more than CAPACITY channels is cut into parts, one for each block. The blocks of a cluster exchange their
// sums through shared memory. Otherwise the row is read twice: by a launch that reduces, and by one that applies.

#include "../../common/gpu/epilogue.cl"

#define BOTH 0
#define REDUCE 1
#define APPLY 2

#define TEAMS (BLOCK_SIZE / TEAM)
#define ROW_LANES (COLUMNS ? VEC : 1)
#define CHANNEL_LANES (COLUMNS ? 1 : VEC)
#define ITEM_STEP (TEAM * CHANNEL_LANES)
#define CAPACITY (ITEMS * ITEM_STEP)

// The lane in which to add up a value of this lane: for a sum over its row, and for one over its channel.
#define ROW_OF(lane) (COLUMNS ? lane : 0)
#define CHANNEL_OF(lane) (COLUMNS ? 0 : lane)

// `held` counts the channels from the thread's first to the end of the part. It is 0 beyond the last row.
// All threads hold their first FULL_ITEMS items, in every part, so one test serves those.
#define EACH_HELD(item) if (!FULL_ITEMS || held) EACH(item, ITEMS) if (item < FULL_ITEMS || item * ITEM_STEP < held)

// The address of a tensor's element, in the row at `position`. Its strides are in the argument `name_strides`.
#define AT(name, position, channel) \
    (name + offset_of(position, name##_strides, OUTER) + (channel) * (COLUMNS ? name##_strides.at[OUTER] : 1))

#define put_whole(p, raw) write_global(TYPE_OF(p), p, raw, UNSPLIT)
#define store_whole(p, vec) put_whole(p, pack(p, vec))
#define load_per_row(p) (COLUMNS ? load_vec(p) : splat(load(p)))
#define load_per_channel(p) (COLUMNS ? splat(load(p)) : load_vec(p))
#define store_per_row(p, vec) do if (COLUMNS) store_vec(p, vec); else store(p, (vec).at[0]); while (0)

// With MODULATES, each run of so many rows has parameters of its own.
typedef struct {
    i64 rows, weight_stride, bias_stride;
} Samples;

#define GO_TO_SAMPLE(sample) weight += (sample) * samples.weight_stride, bias += (sample) * samples.bias_stride

#define WEIGHTS(channel) (HAS_WEIGHT ? load_per_channel(weight + (channel)) : splat(1))
#define BIASES(channel) (HAS_BIAS ? load_per_channel(bias + (channel)) : splat(0))

// A variable that a loop sets only under a condition would otherwise hold its registers from one round to the next.
INLINE Raw nothing_read()
{
    const Raw raw = {{0}};
    return raw;
}

// Kernels work out a number for each of their ROW_LANES rows. This gives every lane that of its own row.
INLINE Vec spread(const Vec per_row) { return COLUMNS ? per_row : splat(per_row.at[0]); }

INLINE Vec reciprocal_deviations(Vec variances, real eps)
{
    EACH(lane, ROW_LANES) variances.at[lane] = rsqrt(variances.at[lane] + eps);
    return spread(variances);
}

INLINE int member_id() { return COLUMNS ? thread_id() / TEAMS : thread_id() % TEAM; }
INLINE int team_id() { return COLUMNS ? thread_id() % TEAMS : thread_id() / TEAM; }
INLINE i64 first_row(i64 tile) { return (tile * TEAMS + team_id()) * ROW_LANES; }
INLINE i64 first_channel(int part) { return (i64)part * CAPACITY + member_id() * CHANNEL_LANES; }

typedef struct {
    uint tile;
    int part;
} Place;

// The launch that applies goes backwards, to start with what the one before left in the cache.
INLINE Place place_of_block(int parts)
{
    const uint block = PHASE == APPLY ? block_count() - 1 - block_id() : block_id();
    const uint count = PHASE == BOTH ? CLUSTER : parts;
    const Place place = {block / count, block % count};
    return place;
}

// One vector for each thread, or two numbers.
#define SCRATCH(holds_vectors) (BLOCK_SIZE * ((holds_vectors) && VEC > 2 ? VEC : 2))

#if CLUSTER > 1
// Add up `count` values over the blocks of the cluster. `round` counts the kernel's calls, and the kernel must have
// called `cluster_arrive` at its start. Each block stores its values in all the others, so that none reads from a block
// that may have ended. The rounds alternate between two buffers, so one barrier is enough for each.
INLINE void sum_over_cluster(real *values, const int count, int round)
{
    SHARED real buffers[2][2][CLUSTER];
    if (round == 0) cluster_wait();
    if (thread_id() < CLUSTER)
        EACH(i, count) *in_peer(&buffers[round % 2][i][block_id() % CLUSTER], thread_id()) = values[i];
    cluster_arrive();
    cluster_wait();
    EACH(i, count) {
        values[i] = 0;
        EACH(peer, CLUSTER) values[i] += buffers[round % 2][i][peer];
    }
}
#else
INLINE void cluster_arrive() {}
INLINE void sum_over_cluster(real *values, const int count, int round) {}
#endif

// From a thread's own sums, in the lanes ROW_OF, to those of its whole rows in every lane. `count` is 1 or 2.
INLINE void sum_over_rows(Vec *sums, const int count, int round, LOCAL real *scratch)
{
#if COLUMNS
    EACH(i, count) sums[i] = column_reduce(SUM, sums[i], TEAMS, scratch);
#else
    real totals[2];
    EACH(i, count) totals[i] = sums[i].at[0];
    team_reduce(SUM, totals, count, TEAM, scratch);
    sum_over_cluster(totals, count, round);
    EACH(i, count) sums[i] = splat(totals[i]);
#endif
}

// Add up a thread's sums for one item, in the lanes CHANNEL_OF, over the block's teams, and store the result.
INLINE void store_sum_over_teams(GLOBAL real *to, Vec sums, bool is_held, LOCAL real *scratch)
{
#if COLUMNS
    team_reduce(SUM, sums.at, 1, TEAMS, scratch);
#else
    sums = column_reduce(SUM, sums, TEAM, scratch);
#endif
    if (is_held && team_id() == 0) EACH(lane, CHANNEL_LANES) to[lane] = sums.at[lane];
}
