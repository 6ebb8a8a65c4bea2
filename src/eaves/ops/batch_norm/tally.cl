// What is known of some of a channel's values, and how such parts add up. cpu_formula.py is its twin.

// The rows of the saved statistics.
enum { MEAN, VARIANCE, INVERSE_DEVIATION, WEIGHT, BIAS, COUNT };

#define EACH(i, n) UNROLL for (int i = 0; i < (n); i++)

// Forward: the sums of (x - pivot) and of its square. The pivot stays near the mean, so that the squares never cancel,
// and `sum` keeps what rounding the mean would lose.
// Backward: the sums of dz and of dz * (x - mean), and nothing else.
typedef struct {
    real sum, products, pivot;
    i64 count;
} Tally;

INLINE Tally no_tally()
{
    const Tally tally = {0, 0, 0, 0};
    return tally;
}

INLINE Tally about(Tally tally, real count, real pivot)
{
    const real shift = pivot - tally.pivot, sum = fma(-count, shift, tally.sum);
    tally.products = fma(-shift, tally.sum + sum, tally.products);
    tally.sum = sum, tally.pivot = pivot;
    return tally;
}

// Add those of `n` values that `live` has a bit for, after `seen` others. This leaves the count to the caller.
// The first pivot is a value itself. With few values at a time, even an outlier there costs few digits.
INLINE Tally with_values(Tally tally, int seen, const real *values, const int n, uint live)
{
    if (seen == 0) EACH(i, n) if (live >> i & 1) tally.pivot = values[i];
    real sum = 0, products = 0;
    EACH(i, n) {
        const real gap = values[i] - tally.pivot;
        if (live >> i & 1) sum += gap, products = fma(gap, gap, products);
    }
    tally.sum += sum, tally.products += products;
    const real count = max(seen + (int)popcount(live), 1);
    return about(tally, count, fma(tally.sum, quick_reciprocal(count), tally.pivot));
}

INLINE Tally merged(Tally a, Tally b)
{
    if (!BACKWARD) {
        if (a.count == 0) a.pivot = b.pivot;
        const real in_a = a.count, in_b = b.count;
        const real excess = fma(in_b, b.pivot - a.pivot, a.sum + b.sum);
        const real mean = fma(excess, quick_reciprocal(fmax(in_a + in_b, REAL(1))), a.pivot);
        a = about(a, in_a, mean), b = about(b, in_b, mean);
        a.count += b.count;
    }
    a.sum += b.sum, a.products += b.products;
    return a;
}

// Tallies in memory: `sources` of them for each channel.
enum { SOURCES, CHANNELS, SOURCE_STRIDE, COUNT_SOURCE_STRIDE, COUNT_CHANNEL_STRIDE };

INLINE void write_tally(GLOBAL real *tallies, GLOBAL i64 *counts, const Dims table, i64 source, i64 channel, Tally tally)
{
    tallies += source * table.at[SOURCE_STRIDE] + channel;
    tallies[0] = tally.sum, tallies[table.at[CHANNELS]] = tally.products;
    if (BACKWARD) return;
    tallies[2 * table.at[CHANNELS]] = tally.pivot;
    if (table.at[COUNT_CHANNEL_STRIDE] || channel == 0)
        counts[source * table.at[COUNT_SOURCE_STRIDE] + channel * table.at[COUNT_CHANNEL_STRIDE]] = tally.count;
}

INLINE Tally read_tally(GLOBAL const real *tallies, GLOBAL const i64 *counts, const Dims table, i64 source, i64 channel)
{
    tallies += source * table.at[SOURCE_STRIDE] + channel;
    Tally tally = {tallies[0], tallies[table.at[CHANNELS]], 0, 0};
    if (BACKWARD) return tally;
    tally.pivot = tallies[2 * table.at[CHANNELS]];
    tally.count = counts[source * table.at[COUNT_SOURCE_STRIDE] + channel * table.at[COUNT_CHANNEL_STRIDE]];
    return tally;
}

// For work on channels rather than elements, a group is laid out as `slots` rows of `columns` threads.
typedef struct {
    int columns, slots, slot;
    i64 channel;  // Negative where a thread has none.
} Desk;

// Merge the tallies in the first `slots` of each column into its first. `board` is free again on return.
INLINE Tally pool_slots(Tally tally, const Desk desk, int slots, LOCAL Tally *board)
{
    while (slots > 1) {
        const int kept = (slots + 1) / 2;
        if (desk.slot >= kept && desk.slot < slots) board[thread_id()] = tally;
        sync_group();
        if (desk.slot + kept < slots) tally = merged(tally, board[thread_id() + kept * desk.columns]);
        slots = kept;
    }
    sync_group();
    return tally;
}

#define SOURCES_AT_ONCE 4

// Merge all of each channel's tallies, in a fixed order, for the threads in the first slot.
INLINE Tally collect(GLOBAL const real *tallies, GLOBAL const i64 *counts, const Dims table, const Desk desk,
                     LOCAL Tally *board)
{
    const int sources = table.at[SOURCES], slots = min(desk.slots, sources);
    Tally tally = no_tally();
    if (desk.channel >= 0 && desk.slot < slots) {
        for (int first = desk.slot; first < sources; first += SOURCES_AT_ONCE * slots) {
            Tally parts[SOURCES_AT_ONCE];
            EACH(i, SOURCES_AT_ONCE) {
                const int source = first + i * slots;
                parts[i] = source < sources ? read_tally(tallies, counts, table, source, desk.channel) : no_tally();
            }
            tally = merged(tally, merged(merged(parts[0], parts[1]), merged(parts[2], parts[3])));
        }
    }
    return pool_slots(tally, desk, slots, board);
}

#if BACKWARD
INLINE void write_parameter_gradients(GLOBAL dweight_t *dweight, GLOBAL dbias_t *dbias, i64 channel, const Tally tally,
                                      real inverse_deviation)
{
    if (dweight) store(dweight + channel, tally.products * inverse_deviation);
    if (dbias) store(dbias + channel, tally.sum);
}
#endif
