// What along_time.cl and dilated.cl share. The arrays hold time fastest, and a team of neighbouring threads shares one
// channel of a tile. In each round, a thread takes ITEMS runs of STEP times, as vectors of VEC.

#include "../../common/activations.cl"
#include "pointers.cl"

#define LOOKAHEAD (TAPS - 1 - LOOKBACK)
#define SPAN (TEAM * STEP)

typedef struct {
    i64 channel, tile;
    Cursor cursor;
} Team;

// Neighbouring teams take neighbouring channels, since short sequences of those lie side by side.
INLINE Team team_of(GLOBAL const char *bounds, const Sequences sequences, i64 rows, i64 width, i64 tiles, i64 tile_rows)
{
    const u64 index = block_id() * (BLOCK_SIZE / TEAM) + thread_id() / TEAM;
    const i64 tile = index / (u64)width, start = tile * tile_rows;
    Team team = {(i64)index - tile * width, tile,
                 seek(cursor_of(bounds, sequences), start, min_i64(start + tile_rows, rows))};
    if (tile >= tiles) team.channel = width, team.cursor.sequence = sequences.count;
    return team;
}

// Finds the start of this thread's first run that reaches the time `low`. Runs have fixed positions in the tile,
// wherever sequences begin, so their vectors are aligned and each thread adds about as many terms.
INLINE int first_run(const Segment segment, int low)
{
    const int earliest = low - (STEP - 1);
    return earliest + ((thread_id() % TEAM * STEP - segment.skipped - earliest) & (SPAN - 1));
}

// With DENSE, the times of every array lie side by side.
INLINE Pointer along(Pointer pointer, int t)
{
    if (DENSE) pointer.step = BYTES_OF(pointer.type);
    return moved(pointer, t);
}

// A window is the times [t - before, t + STEP + after) round a run.
#define VECTORS(times) (((times) + VEC - 1) / VEC)
#define WINDOW_VECTORS(before, after) (VECTORS(before) + VECTORS(STEP + (after)))

// Only the vectors that hold some of the sequence are read.
INLINE void fetch_window(Raw *raws, const int before, const int after, const Pointer pointer, const Segment segment,
                         int t)
{
    EACH(i, WINDOW_VECTORS(before, after)) {
        const int shift = (i - VECTORS(before)) * VEC;
        const Raw zeros = {{0}};
        const bool is_wanted = t + shift + VEC > segment.earliest && t + shift < segment.end;
        raws[i] = is_wanted ? read_global(pointer.type, along(along(pointer, t), shift).address) : zeros;
    }
}

// Starts to bring the team's next round into L2. Neighbouring threads share a cache line, so they take different items.
INLINE void prefetch_round(const Pointer pointer, const Segment segment, int start)
{
    const int t = start + (ITEMS + thread_id() % ITEMS) * SPAN;
    if (t >= 0 && t < segment.live) prefetch_to_l2(along(pointer, t).address);
}

// Times outside the sequence become zeros.
INLINE void unpack_window(real *window, const int before, const int after, const int type, const Raw *raws,
                          const Segment segment, int t)
{
    const int size = before + STEP + after, spare = VECTORS(before) * VEC - before;
    const int low = segment.earliest - (t - before), high = segment.end - (t - before);
    EACH(i, size) window[i] = unpack_as(type, raws[(spare + i) / VEC]).at[(spare + i) % VEC];
    if (VEC > 1 && (low > 0 || high < size)) EACH(i, size) if (i < low || i >= high) window[i] = 0;
}

// Lays a state of `depth` rows over the `size` times from `first`.
#define read_state(window, size, first, segment, depth, channel)                                                   \
    if (STATE && (first) < segment.earliest) EACH(i, size) {                                                       \
        const int row = (first) + i - segment.earliest + (depth);                                                  \
        if (row >= 0 && row < (depth))                                                                             \
            window[i] = load(element_at(state, segment.sequence, row, channel));                                   \
    }

// Writes those of the STEP times from `t` that belong to the segment. Its padding gets zeros.
INLINE void write_window(const real *values, const Pointer pointer, const Segment segment, int t, real accumulate)
{
    UNROLL for (int at = 0; at < STEP; at += VEC) {
        const Pointer target = along(along(pointer, t), at);
        const int first = -t - at, live = segment.live + first, stop = segment.rows + first;
        Vec vec;
        EACH_LANE(lane) vec.at[lane] = values[at + lane];
        const bool is_whole = first <= 0 && live >= VEC;
        if (!is_whole) EACH_LANE(lane) if (lane >= live) vec.at[lane] = 0;
        if (ACCUMULATES) {
            const Raw old = is_whole ? load_if(target, true) : read_lanes(target.type, target.address, first, stop, 0);
            EACH_LANE(lane) vec.at[lane] += accumulate * unpack_as(target.type, old).at[lane];
        }
        if (first <= 0 && stop >= VEC) store_if(target, pack_as(target.type, vec), true);
        else write_lanes(target.type, target.address, pack_as(target.type, vec), first, stop);
    }
}

// Reduces the threads' sums, and stores the team's.
// `partials` is (tiles, TAPS + 1, width), with the bias after the taps.
INLINE void write_sums(real *sums, GLOBAL real *partials, const Team team, i64 width, LOCAL real *scratch)
{
    team_reduce(SUM, sums, TAPS + 1, TEAM, scratch);
    if (thread_id() % TEAM == 0 && team.channel < width)
        EACH(tap, TAPS + 1) partials[(team.tile * (TAPS + 1) + tap) * width + team.channel] = sums[tap];
}
