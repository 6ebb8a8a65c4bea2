#include "tally.cl"

// Work on channels rather than elements. For it a group is laid out as `slots` rows, with a column for each lane of
// `across` vectors of OWN lanes. Threads hand tallies over on a board in shared memory, which holds GROUP vectors.
typedef struct {
    int across, slots;
    int slot, seat, lane;
    Index channel;  // Negative where a thread has none.
    LOCAL Count *counts;
    LOCAL real *cells;
} Desk;

// Padded, so that the lanes of one vector lie in different banks. `board_bytes` in gpu_walk.py follows this.
#define PITCH (GROUP + 32 / OWN)

// `slot` is `thread_id() / (across * OWN)`.
INLINE Desk desk_at(LOCAL uchar *board, int across, int slots, int slot)
{
    const Desk desk = {across, slots, slot, thread_id() / OWN - slot * across, thread_id() % OWN, -1,
                       (LOCAL Count *)board, (LOCAL real *)((LOCAL i64 *)board + GROUP)};
    return desk;
}

INLINE void post(const Desk desk, int vector, int lane, const Tally tally)
{
    LOCAL real *cell = desk.cells + lane * PITCH + vector;
    cell[0] = tally.sum, cell[OWN * PITCH] = tally.products;
    if (!BACKWARD) cell[2 * OWN * PITCH] = tally.pivot;
    if (!BACKWARD && lane == 0) desk.counts[vector] = tally.count;
}

INLINE Tally posted(const Desk desk, int row)
{
    const int vector = row * desk.across + desk.seat;
    LOCAL const real *cell = desk.cells + desk.lane * PITCH + vector;
    const Tally tally = {cell[0], cell[OWN * PITCH], BACKWARD ? 0 : cell[2 * OWN * PITCH],
                         BACKWARD ? 0 : desk.counts[vector]};
    return tally;
}

// How many slots share the merging of `rows` tallies in each column.
INLINE int mergers_of(const Desk desk, int rows) { return min((rows + FAN_IN - 1) / FAN_IN, desk.slots); }

// Set `tally` to this slot's share of `rows` tallies, each given by the expression `of_row`.
#define MERGE_ROWS(tally, desk, rows, of_row)                                                         \
    {                                                                                                 \
        const int mergers = mergers_of(desk, rows);                                                   \
        const bool merges = desk.slot < mergers && desk.channel >= 0;                                 \
        tally = no_tally();                                                                           \
        ROLLED for (int first = merges ? desk.slot : rows; first < rows; first += FAN_IN * mergers) { \
            Tally parts[FAN_IN + 1];                                                                  \
            EACH(i, FAN_IN) {                                                                         \
                const int row = first + i * mergers;                                                  \
                parts[i] = row < rows ? (of_row) : no_tally();                                        \
            }                                                                                         \
            parts[FAN_IN] = tally;                                                                    \
            tally = merged(parts);                                                                    \
        }                                                                                             \
    }

// Merge the `rows` rows that have just been posted, for the threads in the first slot.
INLINE Tally pool_board(const Desk desk, int rows)
{
    Tally tally;
    ROLLED do {
        sync_group();
        MERGE_ROWS(tally, desk, rows, posted(desk, row))
        rows = mergers_of(desk, rows);
        sync_group();
        if (rows > 1 && desk.slot < rows) post(desk, desk.slot * desk.across + desk.seat, desk.lane, tally);
    } while (rows > 1);
    return tally;
}

// Merge all the tallies that each channel has in memory, in a fixed order, for the threads in the first slot.
INLINE Tally collect(const Desk desk, GLOBAL const real *sums, GLOBAL const counts_t *counts, const Dims table)
{
    const int sources = table.at[SOURCES], rows = mergers_of(desk, sources);
    Tally tally;
    MERGE_ROWS(tally, desk, sources, read_tally(sums, counts, table, row, desk.channel))
    // PoCL mixes up the lanes if the barriers below are conditional.
    if (ARCH && rows <= 1) return tally;
    if (desk.slot < rows) post(desk, desk.slot * desk.across + desk.seat, desk.lane, tally);
    return pool_board(desk, rows);
}

// Hand `count` numbers from each thread in the first slot to that lane of all threads whose vectors lie at `seat`.
INLINE void spread(const Desk desk, const real *numbers, Vec *vectors, const int count, int seat)
{
    if (desk.slot == 0) EACH(i, count) desk.cells[i * GROUP + desk.lane * desk.across + desk.seat] = numbers[i];
    sync_group();
    EACH(i, count) EACH_LANE(lane) vectors[i].at[lane] = desk.cells[i * GROUP + lane % OWN * desk.across + seat];
    sync_group();
}
