// What is known of some of a channel's values, and how such parts add up. cpu_formula.py is its twin.

// The rows of the saved statistics.
enum { MEAN, VARIANCE, INVERSE_DEVIATION, WEIGHT, BIAS, COUNT };

// 64-bit arithmetic would be a third of all instructions, so only what needs it gets it.
#if WIDE_INDICES
typedef i64 Index;
#else
typedef int Index;
#endif
#if WIDE_COUNTS
typedef i64 Count;
#else
typedef int Count;
#endif

// Forward: the sums of (x - pivot) and of its square. The pivot stays near the mean, so that the squares never cancel,
// and `sum` keeps what rounding the mean would lose.
// Backward: the sums of dz and of dz * (x - mean), and nothing else.
typedef struct {
    real sum, products, pivot;
    Count count;
} Tally;

INLINE Tally no_tally()
{
    const Tally tally = {0, 0, 0, 0};
    return tally;
}

INLINE Tally about(Tally tally, real pivot)
{
    const real shift = pivot - tally.pivot, sum = fma(-(real)tally.count, shift, tally.sum);
    tally.products = fma(-shift, tally.sum + sum, tally.products);
    tally.sum = sum, tally.pivot = pivot;
    return tally;
}

INLINE real share_of_each(Count count) { return quick_reciprocal(max(count, (Count)1)); }
INLINE Tally centred(Tally tally) { return about(tally, fma(tally.sum, share_of_each(tally.count), tally.pivot)); }

// A merge is a chain of slow steps, so many tallies go through it side by side: this many, and a running one.
#define FAN_IN 8

INLINE Tally merged(const Tally *parts)
{
    Tally whole = no_tally();
    if (!BACKWARD) {
        real excess = 0;
        EACH(i, FAN_IN + 1) if (parts[i].count) whole.pivot = parts[i].pivot;
        EACH(i, FAN_IN + 1) {
            excess += fma((real)parts[i].count, parts[i].pivot - whole.pivot, parts[i].sum);
            whole.count += parts[i].count;
        }
        whole.pivot = fma(excess, share_of_each(whole.count), whole.pivot);
    }
    EACH(i, FAN_IN + 1) {
        const Tally part = BACKWARD ? parts[i] : about(parts[i], whole.pivot);
        whole.sum += part.sum, whole.products += part.products;
    }
    return whole;
}

// Tallies in memory: `sources` of them for each channel.
enum { SOURCES, CHANNELS, SOURCE_STRIDE, COUNT_SOURCE_STRIDE, COUNT_CHANNEL_STRIDE };

INLINE Index count_offset(const Dims table, Index source, Index channel)
{
    return source * (Index)table.at[COUNT_SOURCE_STRIDE] + channel * (Index)table.at[COUNT_CHANNEL_STRIDE];
}

// The tally's count is the caller's to write.
INLINE void write_sums(GLOBAL real *sums, const Dims table, Index source, Index channel, const Tally tally)
{
    const Index at = source * (Index)table.at[SOURCE_STRIDE] + channel, channels = table.at[CHANNELS];
    sums[at] = tally.sum, sums[at + channels] = tally.products;
    if (!BACKWARD) sums[at + 2 * channels] = tally.pivot;
}

INLINE Tally read_tally(GLOBAL const real *sums, GLOBAL const counts_t *counts, const Dims table, Index source,
                        Index channel)
{
    const Index at = source * (Index)table.at[SOURCE_STRIDE] + channel, channels = table.at[CHANNELS];
    Tally tally = {sums[at], sums[at + channels], 0, 0};
    if (BACKWARD) return tally;
    tally.pivot = sums[at + 2 * channels], tally.count = load_integer(counts + count_offset(table, source, channel));
    return tally;
}

#if BACKWARD
INLINE void write_parameter_gradients(GLOBAL dweight_t *dweight, GLOBAL dbias_t *dbias, Index channel,
                                      const Tally tally, real inverse_deviation)
{
    if (dweight) store(dweight + channel, tally.products * inverse_deviation);
    if (dbias) store(dbias + channel, tally.sum);
}
#endif
