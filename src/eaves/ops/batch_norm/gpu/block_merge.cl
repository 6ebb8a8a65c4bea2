// Merges the partials of many channels within a block, through a buffer in shared memory.
//
// While it passes over x, a thread has THREAD_CHANNELS neighbouring channels: the lanes of its vectors. For a merge
// the block is laid out anew, as `rows` rows with one thread for each lane of `across` vectors. So each thread has one
// channel, and the results end in the threads of row 0.

#include "partials.cl"

typedef struct {
    int across, rows;
    int row, vector, lane;  // These three are the thread's own.
    Index channel;          // It is negative where a thread has none.
    LOCAL Count *counts;    // The buffer has room for BLOCK_SIZE vectors of partials.
    LOCAL real *fields;
} Reduction;

// The padding puts the lanes of one vector in different banks. `reduction_bytes` in tiling.py follows this.
#define PITCH (BLOCK_SIZE + 32 / THREAD_CHANNELS)

// `row` is `thread_id() / (across * THREAD_CHANNELS)`, which callers can work out without a division.
INLINE Reduction start_reduction(LOCAL uchar *buffer, int across, int rows, int row)
{
    const int vector = thread_id() / THREAD_CHANNELS - row * across, lane = thread_id() % THREAD_CHANNELS;
    const Reduction reduction = {across, rows, row, vector, lane, -1,
                                 (LOCAL Count *)buffer, (LOCAL real *)((LOCAL i64 *)buffer + BLOCK_SIZE)};
    return reduction;
}

// `index` counts the vectors of all rows.
INLINE void store_in_buffer(const Reduction reduction, int index, int lane, const Partial partial)
{
    LOCAL real *first = reduction.fields + lane * PITCH + index;
    EACH(field, FIELDS) first[field * THREAD_CHANNELS * PITCH] = field_of(partial, field);
    if (!BACKWARD && lane == 0) reduction.counts[index] = count_of(partial);
}

INLINE void store_in_own_row(const Reduction reduction, const Partial partial)
{
    store_in_buffer(reduction, reduction.row * reduction.across + reduction.vector, reduction.lane, partial);
}

// The partial of this thread's channel in one row of the buffer.
INLINE Partial load_from_buffer(const Reduction reduction, int row)
{
    const int index = row * reduction.across + reduction.vector;
    LOCAL const real *first = reduction.fields + reduction.lane * PITCH + index;
    real fields[FIELDS];
    EACH(field, FIELDS) fields[field] = first[field * THREAD_CHANNELS * PITCH];
    return partial_of(fields, BACKWARD ? 0 : reduction.counts[index]);
}

// Set `partial` to the merge of this row's share of `size` partials. The expression `at_index` is the one at `index`.
#define MERGE_SHARE(partial, reduction, size, at_index)                                             \
    {                                                                                               \
        const int stride = merging_threads(size, reduction.rows);                                   \
        const int first = reduction.row < stride && reduction.channel >= 0 ? reduction.row : size;  \
        MERGE_EACH(partial, index, first, size, stride, at_index)                                   \
    }

// Merge the `rows` rows that have just been stored in the buffer.
INLINE Partial merge_buffer(const Reduction reduction, int rows)
{
    Partial partial;
    ROLLED do {
        sync_block();
        MERGE_SHARE(partial, reduction, rows, load_from_buffer(reduction, index))
        rows = merging_threads(rows, reduction.rows);
        sync_block();
        if (rows > 1 && reduction.row < rows) store_in_own_row(reduction, partial);
    } while (rows > 1);
    return partial;
}

// Merge all the partials that each channel has in the table, in a fixed order.
INLINE Partial merge_table(const Reduction reduction, const Table table)
{
    const int sources = table.layout.at[SOURCES], rows = merging_threads(sources, reduction.rows);
    Partial partial;
    MERGE_SHARE(partial, reduction, sources, read_partial(table, index, reduction.channel))
    // PoCL mixes up the lanes if the barriers below are conditional.
    if (ARCH && rows <= 1) return partial;
    if (reduction.row < rows) store_in_own_row(reduction, partial);
    return merge_buffer(reduction, rows);
}

// Hand `size` numbers from each thread of row 0 to the threads that read its channel, in that channel's lane.
// `vector` is the one that the calling thread reads. The buffer has room for a `size` of 3.
INLINE void broadcast(const Reduction reduction, const real *numbers, Vec *results, const int size, int vector)
{
    const int across = reduction.across;
    if (reduction.row == 0)
        EACH(i, size) reduction.fields[i * BLOCK_SIZE + reduction.lane * across + reduction.vector] = numbers[i];
    sync_block();
    EACH(i, size) EACH_LANE(lane)
        results[i].at[lane] = reduction.fields[i * BLOCK_SIZE + lane % THREAD_CHANNELS * across + vector];
    sync_block();
}
