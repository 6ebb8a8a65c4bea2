#include "columns.cl"

// Short filters. A thread keeps the TAPS weights of its channels in registers, and reads each row once, ROWS at a time.

// The filter in its transposed form: add a row to each of the sums that are under way, and return the one that this
// completes. Each sum moves on by one register as the result of its multiply-add, so no window has to be shifted.
INLINE Vec feed(Vec *sums, const Vec row, const Vec *weights, const bool mirrored, const Vec seed)
{
    EACH(i, TAPS) {
        const int tap = TAPS - 1 - i;
        sums[tap] = tap ? sums[tap ? tap - 1 : 0] : seed;
        add_product(sums + tap, weights[mirrored ? i : tap], row);
    }
    return sums[TAPS - 1];
}

// A branch keeps the compiler from mixing the multiply-adds of the rows that it feeds. In order they share an operand,
// and the register banks can supply the other two in one cycle. NVIDIA's OpenCL runs such a loop at half the speed.
#ifdef __CUDACC__
#define EACH_ROW(i, t, stop, feeds) EACH(i, ROWS) if ((feeds) && t + i >= stop) break; else
#else
#define EACH_ROW(i, t, stop, feeds) EACH(i, ROWS)
#endif

KERNEL slide(GLOBAL const x_t *RESTRICT x, GLOBAL const state_t *state, GLOBAL const weight_t *weight,
             GLOBAL const bias_t *bias, GLOBAL out_t *RESTRICT out, GLOBAL const char *bounds, Dims x_strides,
             Dims state_strides, Dims weight_strides, Dims bias_strides, Dims out_strides, Dims cut, Dims tiling,
             int lookback, real accumulate)
{
    const Place place = place_of(group_id() * GROUP + thread_id(), tiling, false);
    if (!has_work(tiling, place.band, place.channel)) return;
    const int lookahead = TAPS - 1 - lookback;
    Vec weights[TAPS], seed;
    EACH(tap, TAPS) read_parameter(weights[tap], weight, tap, place.channel);
    read_parameter(seed, bias, 0, place.channel);

    Walk walk = walk_tile(bounds, cut, tiling, place.band);
    EACH_SEGMENT(segment, walk) {
        const Track before = state_track_of(state, segment, lookback, place.channel);
        const Track result = track_of(out, segment, place.channel);
        const Signal signal = signal_of(segment, track_of(x, segment, place.channel), before, lookback, lookback,
                                        lookahead);
        Vec sums[TAPS];
        EACH(tap, TAPS) sums[tap] = seed;
        const int stop = segment.live ? segment.live + lookahead : -FAR;
        ROLLED for (int t = STATE ? -lookback : signal.low; t < stop; t += ROWS) {
            Vec rows[ROWS], old[ROWS];
            read_signal(rows, ROWS, signal, t);
            prefetch_rows(signal.rows, t + ROWS, signal.high);
            Writer writer = writer_of(old, ROWS, result, t - lookahead, 0, segment.live);
            EACH_ROW(i, t, stop, true) {
                Vec y = feed(sums, rows[i], weights, false, seed);
                if (SILU) EACH_LANE(lane) y.at[lane] = silu(y.at[lane]);
                write_row(&writer, i, y, old, accumulate);
            }
        }
        write_padding(segment, result, accumulate);
    }
}

// At most about this many terms are added in a row, so that the rounding of a long sum stays small.
#define RUN 256

// Add a thread's sums to its own partial results, and start them afresh.
INLINE void bank(Vec *sums, Track partials, bool resumes)
{
    Track old = partials;
    EACH(tap, TAPS + 1) add_product(sums + tap, splat(1), unpack_as(old.type, take(old, resumes))), advance(&old);
    EACH(tap, TAPS + 1) give(partials, pack_as(partials.type, sums[tap]), true), advance(&partials);
    EACH(tap, TAPS + 1) sums[tap] = splat(0);
}

// Any of the gradients, in one pass. A window of x gives the activation's slope and the weights' gradient, and
// dx comes from the mirrored filter. With STACKED, the threads of a stack each sum TAPS of a long filter's taps.
// `partials` is (tiles, STACK, TAPS + 1, width), with the bias after the taps.
KERNEL slide_backward(GLOBAL const x_t *RESTRICT x, GLOBAL const dy_t *RESTRICT dy, GLOBAL const state_t *state,
                      GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL dx_t *RESTRICT dx,
                      GLOBAL dstate_t *dstate, GLOBAL real *partials, GLOBAL const char *bounds, Dims x_strides,
                      Dims dy_strides, Dims state_strides, Dims weight_strides, Dims bias_strides, Dims dx_strides,
                      Dims dstate_strides, Dims cut, Dims tiling, int lookback, real accumulate, int resumes)
{
    const Place place = place_of(group_id() * GROUP + thread_id(), tiling, STACKED);
    if (!has_work(tiling, place.band, place.channel)) return;
    const int behind = lookback - place.level * TAPS, ahead = TAPS - 1 - behind;
    Vec weights[TAPS], seed, sums[TAPS + 1];
    if (ROW_GRADIENTS || SILU) EACH(tap, TAPS) read_parameter(weights[tap], weight, tap, place.channel);
    if (SILU) read_parameter(seed, bias, 0, place.channel);
    EACH(tap, TAPS + 1) sums[tap] = splat(0);
    partials += (place.band * tiling.at[STACK] + place.level) * (TAPS + 1) * tiling.at[WIDTH] + place.channel;
    const Track own_sums = {(GLOBAL char *)partials, tiling.at[WIDTH] * (int)sizeof(real), REAL_IS_DOUBLE ? F64 : F32};
    int terms = 0;

    Walk walk = walk_tile(bounds, cut, tiling, place.band);
    EACH_SEGMENT(segment, walk) {
        // The times of dy that the segment needs are [low, high), and its last dx is complete at `stop`.
        const bool has_head = STATE && ROW_GRADIENTS && dstate && segment.opens;
        const int low = ROW_GRADIENTS ? max(segment.earliest, -ahead) : 0;
        const int stop = segment.live || has_head ? segment.live + (ROW_GRADIENTS ? behind : 0) : -FAR;
        const int high = min(segment.end, stop), halo = ROW_GRADIENTS && SILU ? TAPS - 1 : 0;
        const Signal signal = signal_of(segment, track_of(x, segment, place.channel),
                                        state_track_of(state, segment, lookback, place.channel), lookback,
                                        halo ? halo : behind, halo ? halo : ahead);
        const Track gradient = track_of(dy, segment, place.channel), result = track_of(dx, segment, place.channel);
        const Track before = state_track_of(dstate, segment, lookback, place.channel);
        const int written = ROW_GRADIENTS && dx ? segment.live : 0;

        Vec window[TAPS - 1 + ROWS], pending[TAPS];
        EACH(tap, TAPS) pending[tap] = splat(0);
        if (SUMS || SILU) read_signal(window, TAPS - 1, signal, low - behind);
        ROLLED for (int t = low; t < stop; t += ROWS) {
            Vec rows[ROWS], old[ROWS], old_head[ROWS];
            read_rows(rows, ROWS, gradient, t, low, high);
            if (SUMS || SILU) read_signal(window + TAPS - 1, ROWS, signal, t + ahead);
            prefetch_rows(gradient, t + ROWS, high);
            if (SUMS || SILU) prefetch_rows(signal.rows, t + ahead + ROWS, signal.high);
            const uint given = mask_of(ROWS, t, low, high), own = mask_of(ROWS, t, 0, segment.live);
            Writer writer = writer_of(old, ROW_GRADIENTS ? ROWS : 0, result, t - behind, 0, written);
            Writer head = writer_of(old_head, STATE ? ROWS : 0, before, t - behind, has_head ? -behind : 0, 0);
            EACH_ROW(i, t, stop, ROW_GRADIENTS) {
                if (SILU) {
                    Vec z = seed;
                    EACH(tap, TAPS) add_product(&z, weights[tap], window[i + tap]);
                    EACH_LANE(lane) rows[i].at[lane] *= silu_slope(given >> i & 1 ? z.at[lane] : 0);
                }
                if (SUMS) {
                    const Vec dz = !ROW_GRADIENTS || own >> i & 1 ? rows[i] : splat(0);
                    EACH(tap, TAPS) add_product(sums + tap, dz, window[i + tap]);
                    add_product(sums + TAPS, dz, splat(1));
                }
                if (ROW_GRADIENTS) {
                    const Vec row = feed(pending, rows[i], weights, true, splat(0));
                    write_row(&writer, i, row, old, accumulate);
                    if (STATE) write_row(&head, i, row, old_head, accumulate);
                }
            }
            if (SUMS || SILU) EACH(i, TAPS - 1) window[i] = window[i + ROWS];
            if (SUMS && (terms += ROWS) >= RUN) bank(sums, own_sums, resumes), resumes = 1, terms = 0;
        }
        if (ROW_GRADIENTS && dx) write_padding(segment, result, accumulate);
    }
    if (SUMS) bank(sums, own_sums, resumes);
}
