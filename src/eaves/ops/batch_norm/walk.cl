// How threads walk an (outer, groups, middle, width) tensor. It is cut into tiles of whole channels, and a group of
// threads takes one of a tile's `parts`. A thread meets the same channels at each of its steps.
//
// PLANES: the width is 1 and a tile is one channel, whose vectors run along `middle`. With RAGGED, a plane need not
// start or end on a vector's boundary: the aligned vectors that cover it are read, and only its own lanes count.
// Otherwise a tile is `across` vectors of the width, each lane has a channel of its own, and threads step down the
// rows. Several columns may then belong to one channel: see `Vectors` in gpu_walk.py.

// How many channels a thread has.
#define OWN (PLANES ? 1 : VEC)
#include "desk.cl"

// The two passes of a tile run in one launch if its groups can wait for each other, and else in two.
enum { WHOLE, GATHER, APPLY };

// The fields of `shape`, of `pace`, and of `divisors` and their `inverses`. Strides have the first three of `shape`.
enum { OUTER, GROUPS, MIDDLE, WIDTH, LANES, REPEAT };
enum { TILES, TILES_AT_ONCE, PARTS, PART_STRIDE, STEPS, HELD_STEPS };
enum { NEIGHBOURS, TILES_ACROSS, ACROSS, STEP_STRIDE, SPAN };

typedef struct {
    Dims shape, pace, divisors, inverses;
    GLOBAL const lengths_t *lengths;
    Index group, column;  // Where the thread's vectors lie.
    Index start;          // The first of its rows, or of its vectors in a channel.
    int steps;            // Its own, which may be fewer than the group's.
    int seat;
    Desk desk;
    Index source;  // Which of its channel's tallies the desk's column makes.
} Walk;

typedef struct {
    Index quotient, rest;
} Division;

// By one of the walk's divisors. Its inverse is (2^64 - 1) / divisor, so the product is right or one short.
INLINE Division divide(const Walk walk, Index number, const int which)
{
    const u64 inverse = walk.inverses.at[which];
    const Index divisor = walk.divisors.at[which];
    const Index rough = WIDE_INDICES ? multiply_high(number, inverse) : (u64)(uint)number * (uint)(inverse >> 32) >> 32;
    Division division = {rough, number - rough * divisor};
    if (division.rest >= divisor) division.quotient += 1, division.rest -= divisor;
    return division;
}

INLINE Walk start_walk(const Dims shape, const Dims pace, const Dims divisors, const Dims inverses,
                       GLOBAL const lengths_t *lengths, LOCAL uchar *board, Index first_tile)
{
    Walk walk = {shape, pace, divisors, inverses, lengths};
    // Gathering runs from the end of memory, where whatever wrote x stopped. Applying then starts where that stopped.
    const Division id = divide(walk, PHASE == GATHER ? group_count() - 1 - group_id() : group_id(), NEIGHBOURS);
    const Index tile = first_tile + (PLANES ? id.quotient : id.rest), part = PLANES ? id.rest : id.quotient;
    const Index width = tile < (Index)pace.at[TILES] ? shape.at[WIDTH] : 0, lanes = shape.at[LANES];
    const Division corner = divide(walk, tile, TILES_ACROSS), thread = divide(walk, thread_id(), ACROSS);
    const int across = PLANES ? 1 : divisors.at[ACROSS], rows = PLANES ? GROUP : divide(walk, GROUP, ACROSS).quotient;
    const int row = PLANES ? thread_id() : thread.quotient;
    const Index first_column = PLANES ? 0 : corner.rest * across * OWN;

    walk.seat = PLANES ? 0 : thread.rest;
    walk.group = PLANES ? tile : corner.quotient, walk.column = first_column + walk.seat * OWN;
    walk.start = part * (Index)pace.at[PART_STRIDE] + row;
    const Index left = (Index)shape.at[OUTER] * (Index)divisors.at[SPAN] - walk.start;
    if (walk.column < width && row < rows && left > 0)
        walk.steps = min(divide(walk, left - 1, STEP_STRIDE).quotient + 1, (Index)pace.at[STEPS]);

    walk.desk = desk_at(board, across, rows / OWN, row / OWN);
    const Index column = first_column + walk.desk.seat * OWN + walk.desk.lane;
    Index lane = column;
    walk.source = part;
    if (!PLANES && width != lanes) {
        const Index repeat = shape.at[REPEAT], run = column / repeat, fold = run / lanes;
        lane = run - fold * lanes;
        walk.source += (column - (run - fold) * repeat) * (Index)pace.at[PARTS];
    }
    if (column < width) walk.desk.channel = walk.group * lanes + lane;
    return walk;
}

// Whether this thread works out its column's coefficients, and whether it also records its channel's results.
INLINE bool settles(const Walk walk) { return walk.desk.slot == 0 && walk.desk.channel >= 0; }
INLINE bool records(const Walk walk) { return settles(walk) && walk.source == 0; }

// The vector of one step. Its lanes in [first, stop) belong to the tile. `live` has a bit for each that is no padding.
typedef struct {
    Index outer, middle;
    bool exists;
    int first, stop;
    uint live;
} Place;

INLINE Place place_of(const Walk walk, int step)
{
    const Index index = walk.start + step * (Index)walk.divisors.at[STEP_STRIDE], middle = walk.shape.at[MIDDLE];
    const Division run = divide(walk, index, SPAN);
    Place place = {STACKED ? run.quotient : 0, STACKED ? run.rest : index, (uint)step < (uint)walk.steps, 0, VEC};
    if (PLANES) place.middle *= VEC;
    if (RAGGED) {
        place.middle -= (place.outer * (Index)walk.shape.at[GROUPS] + walk.group) * middle & (VEC - 1);
        place.first = max(-place.middle, (Index)0), place.stop = min(middle - place.middle, (Index)VEC);
        place.exists = place.exists && place.stop > 0;
    }
    int live = place.stop;
    if (PADDED && place.exists) {
        const i64 left = clamp_i64(load_integer(walk.lengths + place.outer), 0, middle) - place.middle;
        live = PLANES ? clamp_i64(left, 0, live) : left > 0 ? VEC : 0;
    }
    place.live = place.exists ? ((1 << live) - 1) & (~0u << place.first) : 0;
    return place;
}

// These two are for a place that exists, and fold away where all its lanes must count.
INLINE bool is_padding(const Place place, const int lane)
{
    return (RAGGED || PADDED) && !(place.live >> (PLANES ? lane : 0) & 1);
}

INLINE uint live_lanes(const Place place) { return RAGGED || PADDED ? place.live : (1 << VEC) - 1; }

INLINE Index offset_at(const Walk walk, const Place place, const Dims strides)
{
    const Index base = walk.group * (Index)strides.at[GROUPS] + (PLANES ? 0 : walk.column);
    return base + place.outer * (Index)strides.at[OUTER] + place.middle * (PLANES ? 1 : (Index)strides.at[MIDDLE]);
}

#define store_place(p, place, vec) write_place(TYPE_OF(p), p, place, pack(p, vec))

INLINE void write_place(const int type, GLOBAL void *p, const Place place, const Raw raw)
{
    if (!RAGGED || place.stop - place.first == VEC) write_global(type, p, raw, UNSPLIT);
    else write_lanes(type, p, raw, place.first, place.stop);
}

// The first pass takes a thread's steps backwards, and the second forwards. Between them, a WHOLE launch holds what it
// read first on shelves in shared memory, behind the board. What it read last is still in the cache.
INLINE int turn_of(const Walk walk, int step) { return walk.steps - 1 - step; }
INLINE bool is_held(const Walk walk, int turn) { return PHASE == WHOLE && turn < (int)walk.pace.at[HELD_STEPS]; }
INLINE int shelf_of(int turn) { return (turn * GROUP + thread_id()) * VEC; }

// Where the whole group has one channel, plain sums merge it sooner than the board does.
INLINE Tally pool_group(Tally tally, LOCAL real *scratch)
{
    if (!BACKWARD) {
        real base = tally.count ? tally.pivot : -INFINITY;
        team_reduce(MAX, &base, 1, GROUP, scratch);
        if (base == -INFINITY) base = 0;
        real totals[] = {tally.count, fma((real)tally.count, tally.pivot - base, tally.sum)};
        team_reduce(SUM, totals, 2, GROUP, scratch);
        tally = about(tally, fma(totals[1], share_of_each(totals[0]), base));
        tally.count = totals[0];
    }
    real totals[] = {tally.sum, tally.products};
    team_reduce(SUM, totals, 2, GROUP, scratch);
    tally.sum = totals[0], tally.products = totals[1];
    return tally;
}

// Merge all the group's tallies of each column, for the threads in the desk's first slot.
INLINE Tally pool_threads(const Walk walk, const Tally *own)
{
    if (PLANES) return pool_group(own[0], walk.desk.cells);
    EACH(lane, OWN) post(walk.desk, thread_id(), lane, own[lane]);
    return pool_board(walk.desk, divide(walk, GROUP, ACROSS).quotient);
}

// From a part's tally to the whole channel's, by way of memory unless there is no other part.
INLINE Tally exchange(const Walk walk, Tally tally, GLOBAL real *sums, GLOBAL counts_t *counts, const Dims table)
{
    if (PHASE == WHOLE && CLUSTER == 1 && !COOPERATIVE) return tally;
    if (PHASE != APPLY && settles(walk)) {
        write_sums(sums, table, walk.source, walk.desk.channel, tally);
        if (!BACKWARD) counts[count_offset(table, walk.source, walk.desk.channel)].bits = tally.count;
    }
    if (PHASE == GATHER) return tally;
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
#elif COOPERATIVE
    sync_grid();
#endif
    if (!PLANES) return collect(walk.desk, sums, counts, table);
    const bool has_source = thread_id() < (int)table.at[SOURCES] && walk.desk.channel >= 0;
    tally = has_source ? read_tally(sums, counts, table, thread_id(), walk.desk.channel) : no_tally();
    return table.at[SOURCES] > 1 ? pool_group(tally, walk.desk.cells) : tally;
}

// A later launch of the same call may get ready while this one runs.
INLINE void take_turn()
{
    if (PHASE == GATHER) admit_next_kernel();
    if (PHASE == APPLY) await_previous_kernel();
}

// A cooperative launch may take its tiles in several rounds, each few enough to stay on the chip.
#define EACH_ROUND(first_tile)                                                          \
    for (Index first_tile = 0; first_tile < (COOPERATIVE ? (Index)pace.at[TILES] : 1); \
         first_tile += COOPERATIVE ? (Index)pace.at[TILES_AT_ONCE] : 1)
