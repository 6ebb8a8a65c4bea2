#include "tiling.cl"

// Any filter over arrays that hold time fastest, at any alignment. A group of 32 threads takes one channel of a tile,
// SPAN times in each round. They pass through shared memory, so that neighbouring threads load and store neighbouring
// times, but each computes STEP times in a row. STEP is odd, which keeps the threads on different banks.

#define SPAN (GROUP * STEP)

// The times [low, high) of one channel. With DENSE, they lie side by side.
typedef struct {
    Track track;
    int low, high;
} Stretch;

INLINE Stretch stretch_of(Track track, int low, int high)
{
    if (DENSE) track.step = BYTES_OF(track.type);
    const Stretch stretch = {track, low, high};
    return stretch;
}

// A thread's shares of the times from `first` lie GROUP apart.
INLINE Track share_of(const Stretch stretch, int first, const int i)
{
    return moved(moved(stretch.track, first + thread_id()), i * GROUP);
}

// A bit for each that the stretch holds.
INLINE uint held_shares(const int count, const Stretch stretch, int first)
{
    const int skipped = first + thread_id() - (GROUP - 1);
    return mask_of(count, 0, (stretch.low - skipped) / GROUP, (stretch.high - skipped) / GROUP);
}

// With zeros outside the stretch.
INLINE void fetch_shares(Raw *raws, const int count, const Stretch stretch, int first)
{
    const uint mask = held_shares(count, stretch, first);
    EACH(i, count) raws[i] = take(share_of(stretch, first, i), mask & 1u << i);
}

INLINE void stage(LOCAL real *staged, const int count, const int type, const Raw *raws)
{
    EACH(i, count) staged[i * GROUP + thread_id()] = unpack_as(type, raws[i]).at[0];
}

// Lay the state over the `count * GROUP` times from `first`. Each thread overwrites only what it staged itself.
INLINE void stage_state(LOCAL real *staged, const int count, const Track state, int low, int high, int first)
{
    ROLLED for (int i = thread_id(); STATE && i < min(count * GROUP, high - first); i += GROUP)
        if (first + i >= low) staged[i] = unpack_as(state.type, take(moved(state, first + i), true)).at[0];
}

INLINE void write_shares(const real *values, const Stretch stretch, int first, real accumulate)
{
    const uint mask = held_shares(STEP, stretch, first);
    Raw old[STEP];
    if (BLENDS) fetch_shares(old, STEP, stretch, first);
    EACH(i, STEP) {
        const real value = BLENDS ? values[i] + accumulate * unpack_as(stretch.track.type, old[i]).at[0] : values[i];
        give(share_of(stretch, first, i), pack_as(stretch.track.type, splat(value)), mask & 1u << i);
    }
}

// Add `count` taps, at most TAPS. One beyond the last is left out, not taken as zero: it would spread a NaN.
INLINE void add_taps(real *sums, LOCAL const real *signal, LOCAL const real *weights, int count)
{
    real window[STEP + TAPS - 1], held[TAPS];
    EACH(i, STEP + TAPS - 1) window[i] = signal[i];
    EACH(tap, TAPS) held[tap] = weights[tap];
    EACH(tap, TAPS) {
        if (tap >= count) return;
        EACH(i, STEP) sums[i] = fma(held[tap], window[i + tap], sums[i]);
    }
}

// A pass stages REACH taps, and the times that they need. Summing each pass apart keeps long filters accurate.
#define TAP_SHARES (REACH / GROUP)

// The arguments are those of `blocks`.
KERNEL spans(GLOBAL const x_t *RESTRICT x, GLOBAL const state_t *state, GLOBAL const weight_t *RESTRICT weight,
             GLOBAL const bias_t *bias, GLOBAL const dy_t *dy, GLOBAL out_t *RESTRICT out, GLOBAL head_t *head,
             GLOBAL const char *bounds, Dims x_strides, Dims state_strides, Dims weight_strides, Dims bias_strides,
             Dims dy_strides, Dims out_strides, Dims head_strides, Dims cut, Dims tiling, int context, int lookback,
             real accumulate)
{
    SHARED real signal[SPAN + REACH], results[SPAN];
    SHARED ALIGNED(16) real weights[REACH];
    const Place place = place_of(group_id(), tiling, true);
    const int lookahead = context - 1 - lookback, own = thread_id() * STEP;
    const Stretch taps = {track_at(TYPE_OF(weight), weight, weight_strides, 0, 0, place.channel), 0, context};
    const real seed = bias ? load(parameter_at(bias, 0, place.channel)) : 0;

    Walk walk = walk_tile(bounds, cut, tiling, place.band);
    EACH_SEGMENT(segment, walk) {
        // No further than the segment needs: `x` may be a slab.
        const Stretch rows = stretch_of(track_of(x, segment, place.channel), max(segment.earliest, -lookback),
                                        min(segment.end, segment.live + lookahead));
        const Track before = state_track_of(state, segment, lookback, place.channel);
        const int earliest = segment.earliest - (STATE ? lookback : 0), written = out ? segment.rows : 0;
        const int low = HEAD && segment.opens ? -lookahead : 0;
        if (low == written) continue;
        // Offsets that fall make segments overlap. A row then has the same thread in each, so their writes do not race.
        const int lead = is_packed(cut) ? (low + segment.skipped) & (GROUP - 1) : 0;
        ROLLED for (int t = low - lead; t < written; t += SPAN) {
            // Only the taps that reach a row of the sequence, and one pass even if there are none.
            const int stop = min(segment.end - t + lookback, context);
            int tap = max(earliest - (min(t + SPAN, segment.live) - 1) + lookback, 0);
            bool is_first = true;
            do {
                Raw xs[STEP + TAP_SHARES], ws[TAP_SHARES];
                fetch_shares(xs, STEP + TAP_SHARES, rows, t - lookback + tap);
                fetch_shares(ws, TAP_SHARES, taps, tap);
                stage(signal, STEP + TAP_SHARES, TYPE_OF(x), xs);
                stage_state(signal, STEP + TAP_SHARES, before, earliest, segment.earliest, t - lookback + tap);
                stage(weights, TAP_SHARES, TYPE_OF(weight), ws);
                sync_group();
                real sums[STEP];
                EACH(i, STEP) sums[i] = is_first ? seed : 0;
                int done = 0;
                const int count = min(stop - tap, REACH);
                ROLLED for (; done + TAPS <= count; done += TAPS)
                    add_taps(sums, signal + own + done, weights + done, TAPS);
                if (done < count) add_taps(sums, signal + own + done, weights + done, count - done);
                if (!is_first) EACH(i, STEP) sums[i] += results[own + i];
                EACH(i, STEP) results[own + i] = sums[i];
                sync_group();
                tap += REACH, is_first = false;
            } while (tap < stop);

            real values[STEP];
            Raw gradients[STEP];
            const Stretch live = stretch_of(track_of(dy, segment, place.channel), low, segment.live);
            if (SLOPE) fetch_shares(gradients, STEP, live, t);
            EACH(i, STEP) {
                const real z = results[i * GROUP + thread_id()];
                values[i] = SLOPE ? unpack(dy, gradients[i]).at[0] * silu_slope(z) : SILU ? silu(z) : z;
            }
            if (segment.live < written) EACH(i, STEP) if (!(held_shares(STEP, live, t) & 1u << i)) values[i] = 0;
            write_shares(values, stretch_of(track_of(out, segment, place.channel), 0, written), t, accumulate);
            if (HEAD && t < 0) {
                const Stretch heads = {state_track_of(head, segment, lookahead, place.channel), low, 0};
                write_shares(values, heads, t, accumulate);
            }
        }
    }
}

// The sums for the gradients of weight and bias. Each level of the stack takes TAPS taps, at most GROUP.
// `partials` is (tiles, stack, TAPS + 1, width), with the bias after the taps.
KERNEL spans_backward(GLOBAL const x_t *RESTRICT x, GLOBAL const dy_t *RESTRICT dy, GLOBAL const state_t *state,
                      GLOBAL real *partials, GLOBAL const char *bounds, Dims x_strides, Dims dy_strides,
                      Dims state_strides, Dims cut, Dims tiling, int lookback, int resumes)
{
    SHARED real staged[(2 * STEP > TAPS ? 2 * STEP + 1 : TAPS + 1) * (GROUP + 1)];
    LOCAL real *gradient = staged, *signal = staged + SPAN;
    const Place place = place_of(group_id(), tiling, true);
    const int shift = place.level * TAPS - lookback, own = thread_id() * STEP;
    real sums[TAPS + 1];
    EACH(tap, TAPS + 1) sums[tap] = 0;

    Walk walk = walk_tile(bounds, cut, tiling, place.band);
    EACH_SEGMENT(segment, walk) {
        const Stretch rows = stretch_of(track_of(x, segment, place.channel), segment.earliest, segment.end);
        const Stretch live = stretch_of(track_of(dy, segment, place.channel), 0, segment.live);
        const Track before = state_track_of(state, segment, lookback, place.channel);
        ROLLED for (int t = 0; t < segment.live; t += SPAN) {
            Raw xs[STEP + 1], dys[STEP];
            fetch_shares(xs, STEP + 1, rows, t + shift);
            fetch_shares(dys, STEP, live, t);
            stage(signal, STEP + 1, TYPE_OF(x), xs);
            stage_state(signal, STEP + 1, before, segment.earliest - lookback, segment.earliest, t + shift);
            stage(gradient, STEP, TYPE_OF(dy), dys);
            sync_group();
            EACH(i, STEP) {
                const real dz = gradient[own + i];
                EACH(tap, TAPS) sums[tap] = fma(dz, signal[own + i + tap], sums[tap]);
                sums[TAPS] += dz;
            }
            sync_group();
        }
    }

    // Each thread gathers one sum from all. The odd pitch gives it a bank of its own.
    EACH(tap, TAPS + 1) staged[tap * (GROUP + 1) + thread_id()] = sums[tap];
    sync_group();
    const i64 level = place.band * tiling.at[STACK] + place.level;
    ROLLED for (int tap = thread_id(); tap <= TAPS; tap += GROUP) {
        GLOBAL real *partial = partials + (level * (TAPS + 1) + tap) * tiling.at[WIDTH] + place.channel;
        real sum = 0;
        EACH(i, GROUP) sum += staged[tap * (GROUP + 1) + i];
        *partial = resumes ? *partial + sum : sum;
    }
}
