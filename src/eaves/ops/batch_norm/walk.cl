#include "tally.cl"

// How threads walk an (outer, groups, middle, width) tensor. It is cut into tiles of whole channels, and a group of
// threads takes one of a tile's `parts`. A thread meets the same channels at each of its steps.
//
// PLANES: the width is 1 and a tile is one channel, whose vectors run along `middle`. With RAGGED, a plane need not
// start or end on a vector's boundary: the aligned vectors that cover it are read, and only its own lanes count.
// Otherwise a tile is `across` vectors of the width, each lane has a channel of its own, and threads step down the rows.
// Several columns may then be copies of one channel: see `Folding` in problem.py.

// The two passes of a tile run in one launch if its groups can wait for each other, and else in two.
enum { WHOLE, GATHER, APPLY };

// The fields of `shape`, `tiling` and `pace`. Each tensor's strides have the first three of `shape`.
enum { OUTER, GROUPS, MIDDLE, WIDTH, LANES, REPEAT };
enum { TILES, TILES_AT_ONCE, PARTS, ACROSS, SPAN, SPAN_INVERSE };
enum { STEPS, HELD_STEPS, PART_STRIDE, STEP_STRIDE };

// How many channels a thread has.
#define OWN (PLANES ? 1 : VEC)

typedef struct {
    Dims shape, tiling, pace;
    GLOBAL const lengths_t *lengths;
    i64 group, column;  // Where the thread's vector lies.
    i64 start, limit;   // Its first row or vector in the tile, and their number: zero if the thread is idle.
    int part, row, seat;
    Desk desk;
    i64 source;  // Which of its channel's tallies the desk's column makes.
} Walk;

INLINE Walk start_walk(const Dims shape, const Dims tiling, const Dims pace, GLOBAL const lengths_t *lengths,
                       uint first_tile)
{
    Walk walk = {shape, tiling, pace, lengths};
    // Gathering runs from the end of memory, where whatever wrote x stopped. Applying then starts where that stopped.
    const uint id = PHASE == GATHER ? group_count() - 1 - group_id() : group_id();
    const uint parts = tiling.at[PARTS], at_once = tiling.at[TILES_AT_ONCE], across = PLANES ? 1 : tiling.at[ACROSS];
    const uint tile = first_tile + (PLANES ? id / parts : id % at_once);
    const uint tiles_across = PLANES ? 1 : (uint)tiling.at[TILES] / (uint)shape.at[GROUPS];
    const i64 first_column = (i64)(tile % tiles_across) * across * OWN;
    const i64 width = tile < tiling.at[TILES] ? shape.at[WIDTH] : 0;

    walk.part = PLANES ? id % parts : id / at_once;
    walk.row = thread_id() / across, walk.seat = thread_id() % across;
    walk.group = tile / tiles_across, walk.column = first_column + walk.seat * OWN;
    walk.start = walk.part * pace.at[PART_STRIDE] + walk.row;
    walk.limit = walk.column < width && walk.row < GROUP / across ? shape.at[OUTER] * tiling.at[SPAN] : 0;

    const uint columns = across * OWN;
    const i64 column = first_column + thread_id() % columns;
    i64 lane = column;
    walk.source = walk.part;
    if (!PLANES && shape.at[WIDTH] != shape.at[LANES]) {
        const u64 run = (u64)column / shape.at[REPEAT], fold = run / shape.at[LANES];
        lane = run - fold * shape.at[LANES];
        walk.source += (column - (run - fold) * shape.at[REPEAT]) * parts;
    }
    const Desk desk = {(int)columns, (int)(GROUP / columns), (int)(thread_id() / columns),
                       column < width ? walk.group * shape.at[LANES] + lane : -1};
    walk.desk = desk;
    return walk;
}

// Whether this thread works out its column's coefficients, and whether it is the one that records its channel's results.
INLINE bool settles(const Walk walk) { return walk.desk.slot == 0 && walk.desk.channel >= 0; }
INLINE bool records(const Walk walk) { return settles(walk) && walk.source == 0; }

// The vector of one step. Its lanes in [first, stop) belong to the tile, and `live` has a bit for each that is no padding.
typedef struct {
    i64 outer, middle;
    bool exists;
    int first, stop;
    uint live;
} Place;

INLINE Place place_of(const Walk walk, int step)
{
    const i64 index = walk.start + step * walk.pace.at[STEP_STRIDE], span = walk.tiling.at[SPAN];
    Place place = {0, index, (uint)step < (uint)walk.pace.at[STEPS] && index < walk.limit, 0, VEC};
    if (STACKED) {
        place.outer = multiply_high(index, walk.tiling.at[SPAN_INVERSE]);
        place.middle = index - place.outer * span;
        if (place.middle >= span) place.outer += 1, place.middle -= span;
    }
    if (PLANES) place.middle *= VEC;
    if (RAGGED) {
        const uint plane = (uint)place.outer * (uint)walk.shape.at[GROUPS] + (uint)walk.group;
        place.middle -= plane * (uint)walk.shape.at[MIDDLE] % VEC;
        place.first = max_i64(-place.middle, 0), place.stop = clamp_i64(walk.shape.at[MIDDLE] - place.middle, 0, VEC);
        place.exists = place.exists && place.stop > 0;
    }
    int live = place.stop;
    if (PADDED && place.exists) {
        const i64 left = clamp_i64(load_integer(walk.lengths + place.outer), 0, walk.shape.at[MIDDLE]) - place.middle;
        live = PLANES ? clamp_i64(left, 0, live) : left > 0 ? VEC : 0;
    }
    place.live = place.exists ? ((1 << live) - 1) >> place.first << place.first : 0;
    return place;
}

// These two are for a place that exists, and fold away where all its lanes must count.
INLINE bool is_padding(const Place place, const int lane)
{
    return (RAGGED || PADDED) && !(place.live >> (PLANES ? lane : 0) & 1);
}

INLINE uint live_lanes(const Place place) { return RAGGED || PADDED ? place.live : (1 << VEC) - 1; }

INLINE i64 offset_at(const Walk walk, const Place place, const Dims strides)
{
    const i64 base = walk.group * strides.at[GROUPS] + (PLANES ? 0 : walk.column);
    return base + place.outer * strides.at[OUTER] + place.middle * (PLANES ? 1 : strides.at[MIDDLE]);
}

#define store_place(p, place, vec) write_place(TYPE_OF(p), p, place, pack(p, vec))

INLINE void write_place(const int type, GLOBAL void *p, const Place place, const Raw raw)
{
    if (!RAGGED || place.stop - place.first == VEC) write_global(type, p, raw, STORES);
    else write_lanes(type, p, raw, place.first, place.stop);
}

// A WHOLE launch keeps each thread's last steps in shared memory, from the first pass to the second.
INLINE int shelf_of(const Walk walk, int step)
{
    return ((int)walk.pace.at[STEPS] - 1 - step) * (GROUP * VEC) + thread_id() * VEC;
}

INLINE bool is_held(const Walk walk, int step)
{
    return PHASE == WHOLE && step >= (int)(walk.pace.at[STEPS] - walk.pace.at[HELD_STEPS]);
}

#if PHASE == 0  // WHOLE
#define DECLARE_SHELVES(name) DYNAMIC_SHARED(name)
#else
#define DECLARE_SHELVES(name) LOCAL uchar *name = 0
#endif

// Only what will be read from memory again is worth a place in the cache.
#define fetch_step(p, shelves, step, is_last_read)                                                        \
    (!is_held(walk, step) ? read_global(TYPE_OF(p), p, is_last_read ? LAST_READS : CACHED)                \
     : is_last_read       ? fetch_local(shelves + shelf_of(walk, step))                                   \
                          : read_global(TYPE_OF(p), p, LAST_READS))

// A later launch of the same call may get ready while this one runs.
INLINE void take_turn()
{
    if (PHASE == GATHER) admit_next_kernel();
    if (PHASE == APPLY) await_previous_kernel();
}

// Merge all the group's tallies of each column, for the threads in the desk's first slot.
INLINE Tally pool_threads(const Tally *own, const Walk walk, LOCAL Tally *board)
{
    const Desk desk = walk.desk;
    Tally tally = OWN == 1 ? own[0] : no_tally();
    if (OWN > 1) {
        const int rows = GROUP / (int)walk.tiling.at[ACROSS];
        for (int first = 0; first < rows; first += desk.slots) {
            const int slots = min(desk.slots, rows - first), slot = walk.row - first;
            if (slot >= 0 && slot < slots) EACH(lane, OWN) board[slot * desk.columns + walk.seat * OWN + lane] = own[lane];
            sync_group();
            if (desk.slot < slots) tally = merged(tally, board[thread_id()]);
            sync_group();
        }
    }
    return pool_slots(tally, desk, desk.slots, board);
}

// From a part's tally to the whole channel's, by way of memory unless there is no other.
INLINE Tally exchange(Tally tally, const Walk walk, GLOBAL real *tallies, GLOBAL i64 *counts, const Dims table,
                      LOCAL Tally *board)
{
    if (PHASE == WHOLE && CLUSTER == 1 && !COOPERATIVE) return tally;
    if (PHASE != APPLY && settles(walk)) write_tally(tallies, counts, table, walk.source, walk.desk.channel, tally);
    if (PHASE == GATHER) return tally;
#if CLUSTER > 1
    cluster_arrive();
    cluster_wait();
#elif COOPERATIVE
    sync_grid();
#endif
    return collect(tallies, counts, table, walk.desk, board);
}

// Hand `count` numbers from each thread that `settles` to the threads and lanes of its column.
INLINE void spread(const real *numbers, Vec *spread_out, const int count, const Walk walk, LOCAL Tally *board)
{
    LOCAL real *cells = (LOCAL real *)board;
    const int across = PLANES ? 1 : walk.tiling.at[ACROSS], column = thread_id();
    if (walk.desk.slot == 0) EACH(i, count) cells[i * GROUP + column % OWN * across + column / OWN] = numbers[i];
    sync_group();
    EACH(i, count) EACH_LANE(lane) spread_out[i].at[lane] = cells[i * GROUP + lane % OWN * across + walk.seat];
    sync_group();
}

// A cooperative launch may take its tiles in several rounds, each few enough to stay on the chip.
#define EACH_ROUND(first_tile) \
    for (uint first_tile = 0; first_tile < (COOPERATIVE ? tiling.at[TILES] : 1); \
         first_tile += COOPERATIVE ? tiling.at[TILES_AT_ONCE] : 1)
