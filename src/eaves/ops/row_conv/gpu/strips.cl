// How the threads of slide.cl move their strips: ROWS rows of their own channels.
//
// Where the arrays hold channels fastest, each thread moves its own. With TRANSPOSED they hold time fastest. A block is
// then 32 threads, which move a square of as many channels and times: each takes one time of every channel, so that
// the accesses are coalesced, and they swap the square through shared memory.

#include "columns.cl"

// The rows of the square stay aligned for 16-byte loads, and those of eight threads fall on different banks.
#define PITCH (ROWS + 4)
#define SQUARE_SIZE (TRANSPOSED ? ROWS * PITCH : 1)

typedef struct {
    LOCAL real *square;
    int channels;  // How many of the block's channels exist.
    i64 channel;   // The thread's own. A spare thread must help to move the square, so it repeats the last.
    bool is_spare;
} Strip;

INLINE Strip strip_of(i64 channel, i64 width, LOCAL real *square)
{
    const bool is_spare = TRANSPOSED && channel >= width;
    const Strip strip = {square, (int)min_i64(width - channel + thread_id(), ROWS), is_spare ? width - 1 : channel,
                         is_spare};
    return strip;
}

// Each thread puts its values in a column of the square, and then gets its row.
INLINE void put_in_square(const Strip strip, const int i, const Vec value)
{
    strip.square[i * PITCH + thread_id()] = value.at[0];
}

INLINE void get_from_square(Vec *values, const int count, const Strip strip)
{
    sync_block();
    EACH(i, count) values[i].at[0] = strip.square[thread_id() * PITCH + i];
    sync_block();
}

// From a pointer along the thread's channel to one across the block's channels, at the time `t`.
INLINE Pointer across_channels(Pointer pointer, int t, const Strip strip)
{
    pointer = moved(pointer, t), pointer.step = pointer.channel_step;
    return moved(pointer, -min(thread_id(), strip.channels - 1));
}

// As `read_rows`, for at most ROWS rows if TRANSPOSED.
INLINE void read_strip(Vec *rows, const int count, const Pointer pointer, int first, int low, int high,
                       const Strip strip)
{
    if (!TRANSPOSED) read_rows(rows, count, pointer, first, low, high);
    if (!TRANSPOSED || count == 0) return;
    const int t = first + thread_id(), channels = t >= low && t < min(high, first + count) ? strip.channels : 0;
    Vec crosswise[ROWS];
    read_rows(crosswise, ROWS, across_channels(pointer, t, strip), 0, 0, channels);
    EACH(i, ROWS) put_in_square(strip, i, crosswise[i]);
    get_from_square(rows, count, strip);
}

INLINE void read_signal_strip(Vec *rows, const int count, const Signal signal, int first, const Strip strip)
{
    read_strip(rows, count, signal.rows, first, signal.low, signal.high, strip);
    read_state(rows, count, signal, first);
}

// Prefetches the strip from `first` into L2. The threads that share a cache line each ask for another row.
INLINE void prefetch_strip(const Pointer pointer, int first, int high)
{
#if ARCH && PREFETCHES
    const int t = first + (TRANSPOSED ? ROWS - 1 : thread_id() % ROWS);
    if (t >= 0 && t < high) asm volatile("prefetch.global.L2 [%0];" : : "l"((u64)moved(pointer, t).address));
#endif
}

// A thread stores each row as soon as it has it. With TRANSPOSED that goes to the square, and `write_square` follows.
INLINE void write_strip_row(Writer *writer, const int i, const Vec row, const Vec *old, real accumulate,
                            const Strip strip)
{
    if (TRANSPOSED) put_in_square(strip, i, row);
    else write_row(writer, i, row, old, accumulate);
}

INLINE void write_square(const Pointer pointer, int first, int low, int high, real accumulate, const Strip strip)
{
    const int t = first + thread_id(), channels = t >= low && t < high ? strip.channels : 0;
    Vec crosswise[ROWS];
    get_from_square(crosswise, ROWS, strip);
    write_rows(crosswise, ROWS, across_channels(pointer, t, strip), 0, 0, channels, accumulate);
}

INLINE void write_padding_strips(const Segment segment, const Pointer pointer, real accumulate, const Strip strip)
{
    if (!TRANSPOSED) write_padding(segment, pointer, accumulate);
    const Vec zeros = splat(0);
    ROLLED for (int t = segment.live + thread_id(); TRANSPOSED && t < segment.rows; t += ROWS)
        ROLLED for (int channel = 0; channel < strip.channels; channel++)
            write_rows(&zeros, 1, across_channels(pointer, t, strip), channel, channel, channel + 1, accumulate);
}
