// How threads divide an (outer, groups, middle, width) tensor. It is cut into tiles of whole channels, and a block
// takes one of a tile's parts. A thread moves one vector at each step, and meets the same channels at every step.
//
// With PLANES the width is 1 and a tile is one channel, whose vectors run along `middle`. With RAGGED too, a plane need
// not start or end on a vector's boundary: the aligned vectors that cover it are read, and only its own lanes count.
// Without PLANES a tile is `across` vectors of the width, each lane has a channel of its own, and threads step down the
// rows. Several columns may then belong to one channel: see vectors.py.

#define THREAD_CHANNELS (PLANES ? 1 : VEC)
#include "block_merge.cl"

// The fields of `extents`, `schedule` and `divisors`, which tiling.py fills. Strides have the first three extents.
enum { OUTER, GROUPS, MIDDLE, WIDTH, LANES, REPEAT };
enum { TILES, TILES_AT_ONCE, PARTS, PART_STRIDE, STEPS, CACHED_STEPS };
enum { NEIGHBOURS, TILES_ACROSS, ACROSS, STEP_STRIDE, SPAN };

// The launch's tiling, and one thread's share of it.
typedef struct {
    Dims extents, schedule, divisors, inverses;
    GLOBAL const lengths_t *lengths;
    Index group, column;  // The thread's vectors lie here.
    Index start;          // This is its first row, or with PLANES its first vector of the channel.
    int steps;            // It may have fewer steps than its block.
    int vector;           // It has this one of the tile's `across` vectors.
    Reduction reduction;
    Index source;  // Its column of the reduction makes this one of its channel's partials.
} Tiling;

typedef struct {
    Index quotient, rest;
} Division;

// Divide by one of the divisors. Its inverse is (2^64 - 1) / divisor, so the product is right or one short.
INLINE Division divide(const Tiling tiling, Index number, const int which)
{
    const u64 inverse = tiling.inverses.at[which];
    const Index divisor = tiling.divisors.at[which];
    const Index rough = WIDE_INDICES ? multiply_high(number, inverse) : (u64)(uint)number * (uint)(inverse >> 32) >> 32;
    Division division = {rough, number - rough * divisor};
    if (division.rest >= divisor) division.quotient += 1, division.rest -= divisor;
    return division;
}

INLINE Tiling start_tiling(const Dims extents, const Dims schedule, const Dims divisors, const Dims inverses,
                           GLOBAL const lengths_t *lengths, LOCAL uchar *buffer, Index first_tile)
{
    Tiling tiling = {extents, schedule, divisors, inverses, lengths};
    // The first pass runs from the end of memory, where whatever wrote x stopped, and the second starts where it ends.
    const Index index = PHASE == REDUCE ? block_count() - 1 - block_id() : block_id();
    const Division block = divide(tiling, BACKWARD && PAIRED ? index / 2 : index, NEIGHBOURS);
    const Index tile = first_tile + (PLANES ? block.quotient : block.rest), part = PLANES ? block.rest : block.quotient;
    const Index width = tile < (Index)schedule.at[TILES] ? extents.at[WIDTH] : 0, lanes = extents.at[LANES];
    const Division corner = divide(tiling, tile, TILES_ACROSS), thread = divide(tiling, thread_id(), ACROSS);
    const int across = PLANES ? 1 : divisors.at[ACROSS];
    const int rows = PLANES ? BLOCK_SIZE : divide(tiling, BLOCK_SIZE, ACROSS).quotient;
    const int row = PLANES ? thread_id() : thread.quotient;
    const Index first_column = PLANES ? 0 : corner.rest * across * THREAD_CHANNELS;

    tiling.vector = PLANES ? 0 : thread.rest;
    tiling.group = PLANES ? tile : corner.quotient, tiling.column = first_column + tiling.vector * THREAD_CHANNELS;
    tiling.start = part * (Index)schedule.at[PART_STRIDE] + row;
    const Index left = (Index)extents.at[OUTER] * (Index)divisors.at[SPAN] - tiling.start;
    if (tiling.column < width && row < rows && left > 0)
        tiling.steps = min(divide(tiling, left - 1, STEP_STRIDE).quotient + 1, (Index)schedule.at[STEPS]);

    tiling.reduction = start_reduction(buffer, across, rows / THREAD_CHANNELS, row / THREAD_CHANNELS);
    const Index column = first_column + tiling.reduction.vector * THREAD_CHANNELS + tiling.reduction.lane;
    Index lane = column;
    tiling.source = part;
    if (!PLANES && width != lanes) {
        const Index repeat = extents.at[REPEAT], run = column / repeat, fold = run / lanes;
        lane = run - fold * lanes;
        tiling.source += (column - (run - fold) * repeat) * (Index)schedule.at[PARTS];
    }
    if (column < width) tiling.reduction.channel = tiling.group * lanes + lane;
    return tiling;
}

// In every block one thread for each column works out its coefficients. One for each channel also stores its results.
INLINE bool leads_column(const Tiling tiling) { return tiling.reduction.row == 0 && tiling.reduction.channel >= 0; }
INLINE bool leads_channel(const Tiling tiling) { return leads_column(tiling) && tiling.source == 0; }

// Where the vector of one step lies. Its lanes in [first, stop) belong to the tile.
typedef struct {
    Index outer, middle;
    bool exists;
    int first, stop;
    uint live;  // It has a bit for each of those lanes that is not padding.
} Coords;

INLINE Coords coords_of(const Tiling tiling, int step)
{
    const Index index = tiling.start + step * (Index)tiling.divisors.at[STEP_STRIDE];
    const Index middle = tiling.extents.at[MIDDLE];
    const Division run = divide(tiling, index, SPAN);
    Coords coords = {HAS_OUTER ? run.quotient : 0, HAS_OUTER ? run.rest : index,
                     (uint)step < (uint)tiling.steps, 0, VEC};
    if (PLANES) coords.middle *= VEC;
    if (RAGGED) {
        coords.middle -= (coords.outer * (Index)tiling.extents.at[GROUPS] + tiling.group) * middle & (VEC - 1);
        coords.first = max(-coords.middle, (Index)0), coords.stop = min(middle - coords.middle, (Index)VEC);
        coords.exists = coords.exists && coords.stop > 0;
    }
    int live = coords.stop;
    if (PADDED && coords.exists) {
        const i64 left = clamp_i64(load_integer(tiling.lengths + coords.outer), 0, middle) - coords.middle;
        live = PLANES ? clamp_i64(left, 0, live) : left > 0 ? VEC : 0;
    }
    coords.live = coords.exists ? lane_bits(coords.first, live) : 0;
    return coords;
}

// These two are for a vector that exists. They fold away where all its lanes must count.
INLINE bool is_padding(const Coords coords, const int lane)
{
    return (RAGGED || PADDED) && !(coords.live >> (PLANES ? lane : 0) & 1);
}

INLINE uint live_lanes(const Coords coords) { return RAGGED || PADDED ? coords.live : (1 << VEC) - 1; }

INLINE Index offset_at(const Tiling tiling, const Coords coords, const Dims strides)
{
    const Index base = tiling.group * (Index)strides.at[GROUPS] + (PLANES ? 0 : tiling.column);
    return base + coords.outer * (Index)strides.at[OUTER] + coords.middle * (PLANES ? 1 : (Index)strides.at[MIDDLE]);
}

// Store the lanes that belong to the tile.
#define store_own_lanes(p, coords, vec) \
    write_own_lanes(TYPE_OF(p), p, pack(p, vec), RAGGED ? (coords).first : 0, RAGGED ? (coords).stop : VEC, UNSPLIT)

// The first pass takes a thread's steps backwards, and the second forwards. A launch of both passes keeps the vectors
// that it read first in a cache in shared memory, behind the reduction's buffer. Those that it read last are still in
// the L1 or L2 cache. A vector's `slot` is its position in the first pass, and `reversed` turns one into the other.
INLINE int reversed(const Tiling tiling, int step) { return tiling.steps - 1 - step; }
INLINE int cache_offset(int slot) { return (slot * BLOCK_SIZE + thread_id()) * VEC; }

INLINE bool is_cached(const Tiling tiling, int slot)
{
    return PHASE == BOTH && slot < (int)tiling.schedule.at[CACHED_STEPS];
}

// Merge each column's partials over the block's threads, for the thread that leads the column.
INLINE Partial merge_threads(const Tiling tiling, const Partial *own)
{
    if (PLANES) return block_merge(own[0], tiling.reduction.fields);
    EACH(lane, THREAD_CHANNELS) store_in_buffer(tiling.reduction, thread_id(), lane, own[lane]);
    return merge_buffer(tiling.reduction, divide(tiling, BLOCK_SIZE, ACROSS).quotient);
}

// Go from a block's partial to the whole channel's, through the table unless there is no other block.
// A REDUCE launch only writes the table, and an APPLY launch only reads it.
INLINE Partial merge_blocks(const Tiling tiling, Partial partial, const Table table)
{
    const Index channel = tiling.reduction.channel;
    if (PHASE == BOTH && CLUSTER == 1 && !COOPERATIVE) return partial;
    if (PHASE != APPLY && leads_column(tiling)) write_partial(table, tiling.source, channel, partial);
    if (PHASE == REDUCE) return partial;
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
#elif COOPERATIVE
    sync_grid();
#endif
    if (!PLANES) return merge_table(tiling.reduction, table);
    const bool has_source = thread_id() < (int)table.layout.at[SOURCES] && channel >= 0;
    partial = has_source ? read_partial(table, thread_id(), channel) : no_partial();
    return table.layout.at[SOURCES] > 1 ? block_merge(partial, tiling.reduction.fields) : partial;
}

// The second pass is a programmatic dependent launch, so that its blocks are ready when the first pass ends.
INLINE void order_launches()
{
    if (PHASE == REDUCE) launch_dependents();
    if (PHASE == APPLY) wait_for_previous_kernel();
}

// A cooperative launch may take its tiles in several rounds, each few enough to stay on the chip.
#define EACH_ROUND(first_tile, schedule)                                                   \
    for (Index first_tile = 0; first_tile < (COOPERATIVE ? (Index)schedule.at[TILES] : 1); \
         first_tile += COOPERATIVE ? (Index)schedule.at[TILES_AT_ONCE] : 1)
