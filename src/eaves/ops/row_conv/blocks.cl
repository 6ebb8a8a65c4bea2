#include "columns.cl"

// Long filters. A thread keeps ROWS results in registers and goes through the taps, TAPS at a time. The tiles of a
// stack follow one another, so that they find each other's rows, and the weights, in the cache.

// Add the taps [first, stop) to the results at the times from `t`.
INLINE void add_taps(Vec *sums, const Signal signal, const Track weight, int t, int first, int stop)
{
    Vec window[ROWS - 1 + TAPS];
    read_signal(window, ROWS - 1, signal, t + first);
    ROLLED for (int tap = first; tap < stop; tap += TAPS) {
        Vec weights[TAPS];
        read_signal(window + ROWS - 1, TAPS, signal, t + tap + ROWS - 1);
        read_rows(weights, TAPS, weight, tap, tap, stop);
        // A tap beyond the last is left out, not taken as zero: it would spread a NaN.
        EACH(j, TAPS) {
            if (tap + j >= stop) return;
            EACH(i, ROWS) add_product(sums + i, weights[j], window[i + j]);
        }
        EACH(i, ROWS - 1) window[i] = window[i + TAPS];
    }
}

// `head` takes the results at the `context - 1 - lookback` times before each sequence: the state's gradient.
// With SLOPE, `out` gets the gradient before the activation.
KERNEL blocks(GLOBAL const x_t *RESTRICT x, GLOBAL const state_t *state, GLOBAL const weight_t *RESTRICT weight,
              GLOBAL const bias_t *bias, GLOBAL const dy_t *dy, GLOBAL out_t *RESTRICT out, GLOBAL head_t *head,
              GLOBAL const char *bounds, Dims x_strides, Dims state_strides, Dims weight_strides, Dims bias_strides,
              Dims dy_strides, Dims out_strides, Dims head_strides, Dims cut, Dims tiling, int context, int lookback,
              real accumulate)
{
    const Place place = place_of(group_id() * GROUP + thread_id(), tiling, true);
    const i64 tile = place.band * tiling.at[STACK] + place.level;
    if (!has_work(tiling, tile, place.channel)) return;
    const int lookahead = context - 1 - lookback;
    const Track taps = track_at(TYPE_OF(weight), weight, weight_strides, 0, 0, place.channel);

    Walk walk = walk_tile(bounds, cut, tiling, tile);
    EACH_SEGMENT(segment, walk) {
        const Track before = state_track_of(state, segment, lookback, place.channel);
        const Signal signal = signal_of(segment, track_of(x, segment, place.channel), before, lookback, lookback,
                                        lookahead);
        const int written = out ? segment.live : 0;
        ROLLED for (int t = HEAD && segment.opens ? -lookahead : 0; t < written; t += ROWS) {
            // Only the taps that reach a row of the sequence.
            const int first = max(signal.earliest - signal.depth - (min(t + ROWS, written) - 1) + lookback, 0);
            const int stop = min(signal.high - t + lookback, context);
            Vec sums[ROWS], seed;
            read_parameter(seed, bias, 0, place.channel);
            EACH(i, ROWS) sums[i] = seed;
            if (!RUN) add_taps(sums, signal, taps, t - lookback, first, stop);
            ROLLED for (int tap = first; RUN && tap < stop; tap += RUN) {
                Vec run[ROWS];
                EACH(i, ROWS) run[i] = splat(0);
                add_taps(run, signal, taps, t - lookback, tap, min(tap + RUN, stop));
                EACH(i, ROWS) add_product(sums + i, run[i], splat(1));
            }

            Vec gradients[ROWS];
            if (SLOPE) read_rows(gradients, ROWS, track_of(dy, segment, place.channel), t, 0, written);
            EACH(i, ROWS) EACH_LANE(lane) {
                if (SILU && !SLOPE) sums[i].at[lane] = silu(sums[i].at[lane]);
                if (SLOPE) sums[i].at[lane] = gradients[i].at[lane] * silu_slope(sums[i].at[lane]);
            }
            write_rows(sums, ROWS, track_of(out, segment, place.channel), t, 0, written, accumulate);
            if (HEAD && t < 0)
                write_rows(sums, ROWS, state_track_of(head, segment, lookahead, place.channel), t, t, 0, accumulate);
        }
        if (out) write_padding(segment, track_of(out, segment, place.channel), accumulate);
    }
}
