// Short filters, with neighbouring threads on neighbouring channels. A thread keeps the TAPS weights of its VEC
// channels in registers, and reads each row of its tile once.

#include "strips.cl"

// The filter in its transposed form: adds a row to each of the sums that are under way, and returns the one that this
// completes. Each sum moves on by one register as the result of its multiply-add, so no window has to be shifted.
INLINE Vec feed(Vec *sums, const Vec row, const Vec *weights, const bool mirrored, const Vec initial, uint link)
{
    EACH(i, TAPS) {
        const int tap = TAPS - 1 - i;
        sums[tap] = tap ? sums[tap ? tap - 1 : 0] : initial;
        if (counts(link, mirrored ? i : tap)) add_product(sums + tap, weights[mirrored ? i : tap], row);
    }
    return sums[TAPS - 1];
}

// Reads the links of the `count` times from `first`. Those outside the sequence are 0.
#define read_links(held, count, segment, first)                                                          \
    if (LINKED) {                                                                                        \
        GLOBAL const links_t *own = links + (segment.sequence * sequences.time + segment.row + (first)); \
        EACH(i, count) {                                                                                 \
            const bool is_in_state = STATE && i < segment.earliest - (first);                            \
            held[i] = i < segment.end - (first) && !is_in_state ? own[i].bits : 0;                       \
        }                                                                                                \
    }

// A branch keeps the compiler from mixing the multiply-adds of the rows that it feeds. In order they share an operand,
// and the register banks can supply the other two in one cycle. NVIDIA's OpenCL runs such a loop at half the speed.
#ifdef __CUDACC__
#define EACH_ROW(i, t, stop, feeds) EACH(i, ROWS) if ((feeds) && t + i >= stop) break; else
#else
#define EACH_ROW(i, t, stop, feeds) EACH(i, ROWS)
#endif

KERNEL slide(GLOBAL const x_t *RESTRICT x, GLOBAL const state_t *state, GLOBAL const weight_t *weight,
             GLOBAL const bias_t *bias, GLOBAL out_t *RESTRICT out, GLOBAL const char *bounds,
             GLOBAL const links_t *RESTRICT links, Strides x_strides, Strides state_strides, Strides weight_strides,
             Strides bias_strides, Strides out_strides, Sequences sequences, Tiling tiling, int lookback, int dilation,
             real slope, real accumulate)
{
    SHARED ALIGNED(16) real square[SQUARE_SIZE];
    const Coordinates at = coordinates_of(block_id() * BLOCK_SIZE + thread_id(), tiling, false);
    const Strip strip = strip_of(at.channel, tiling.width, square);
    if (!TRANSPOSED && !has_work(tiling, tile_of(at.tile, dilation), at.channel)) return;
    const int lookahead = TAPS - 1 - lookback;
    Vec weights[TAPS], initial;
    EACH(tap, TAPS) read_parameter(weights[tap], weight, tap, strip.channel);
    read_parameter(initial, bias, 0, strip.channel);

    Phase phase = phase_of(bounds, sequences, tiling, at.tile, dilation);
    EACH_SEGMENT_IN(segment, phase) {
        const Pointer before = state_rows_of(state, segment, lookback, strip.channel);
        const Pointer result = rows_of(out, segment, strip.channel);
        const Signal signal = signal_of(segment, rows_of(x, segment, strip.channel), before, lookback, lookback,
                                        lookahead);
        Vec sums[TAPS];
        EACH(tap, TAPS) sums[tap] = initial;
        const int stop = segment.live ? segment.live + lookahead : -FAR;
        ROLLED for (int t = STATE ? -lookback : signal.low; t < stop; t += ROWS) {
            Vec rows[ROWS], old[ROWS];
            uint held[ROWS + TAPS - 1];
            read_signal_strip(rows, ROWS, signal, t, strip);
            read_links(held, ROWS + TAPS - 1, segment, t);
            prefetch_strip(signal.rows, t + ROWS, signal.high);
            Writer writer = writer_of(old, TRANSPOSED ? 0 : ROWS, result, t - lookahead, 0, segment.live);
            EACH_ROW(i, t, stop, true) {
                // The row is another tap of each of the next results, since a filter with links is causal.
                uint link = 0;
                if (LINKED) EACH(tap, TAPS) link |= held[i + TAPS - 1 - tap] & 1u << tap;
                Vec y = feed(sums, rows[i], weights, false, initial, link);
                EACH_LANE(lane) y.at[lane] = is_linked(held[i]) ? activate(y.at[lane], slope) : 0;
                write_strip_row(&writer, i, y, old, accumulate, strip);
            }
            if (TRANSPOSED) write_square(result, t - lookahead, 0, segment.live, accumulate, strip);
        }
        write_padding_strips(segment, result, accumulate, strip);
    }
}

// At most about this many terms are added in a row, so that the rounding of a long sum stays small.
#define RUN 256

// Adds a thread's sums to its own partial results, and starts them afresh.
INLINE void flush_sums(Vec *sums, Pointer partials, bool resumes, const Strip strip)
{
    if (strip.is_spare) return;
    Pointer old = partials;
    EACH(tap, TAPS + 1) add_product(sums + tap, splat(1), unpack_as(old.type, load_if(old, resumes))), advance(&old);
    EACH(tap, TAPS + 1) store_if(partials, pack_as(partials.type, sums[tap]), true), advance(&partials);
    EACH(tap, TAPS + 1) sums[tap] = splat(0);
}

// Computes any of the gradients in one pass. A window of x gives z and the weights' gradient, and
// dx comes from the mirrored filter. With STACKED, the threads of a stack each sum TAPS of a long filter's taps.
// `partials` is (tiles, stack, TAPS + 1, width), with the bias after the taps.
KERNEL slide_backward(GLOBAL const x_t *RESTRICT x, GLOBAL const dy_t *RESTRICT dy, GLOBAL const state_t *state,
                      GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL dx_t *RESTRICT dx,
                      GLOBAL dstate_t *dstate, GLOBAL real *partials, GLOBAL const char *bounds,
                      GLOBAL const links_t *RESTRICT links, GLOBAL const int *levels, Strides x_strides,
                      Strides dy_strides, Strides state_strides, Strides weight_strides, Strides bias_strides,
                      Strides dx_strides, Strides dstate_strides, Sequences sequences, Tiling tiling, int lookback,
                      int dilation, real slope, real accumulate, int resumes)
{
    SHARED ALIGNED(16) real square[SQUARE_SIZE];
    const Coordinates at = coordinates_of(block_id() * BLOCK_SIZE + thread_id(), tiling, STACKED);
    const Strip strip = strip_of(at.channel, tiling.width, square);
    if (!TRANSPOSED && !has_work(tiling, tile_of(at.tile, dilation), at.channel)) return;
    const Assignment work = assignment_of(tiling, tile_of(at.tile, dilation), at.level, STACKED ? levels : 0);
    const int behind = lookback - work.level * TAPS, ahead = TAPS - 1 - behind;
    Vec weights[TAPS], initial, sums[TAPS + 1];
    if (ROW_GRADIENTS || ACTIVATED) EACH(tap, TAPS) read_parameter(weights[tap], weight, tap, strip.channel);
    if (ACTIVATED) read_parameter(initial, bias, 0, strip.channel);
    EACH(tap, TAPS + 1) sums[tap] = splat(0);
    partials += (at.tile * tiling.stack + at.level) * (TAPS + 1) * tiling.width + strip.channel;
    const Pointer own_sums = {(GLOBAL char *)partials, tiling.width * (int)sizeof(real), REAL_IS_DOUBLE ? F64 : F32};
    int terms = 0;

    Phase phase = phase_of(bounds, sequences, work.tiling, at.tile, dilation);
    EACH_SEGMENT_IN(segment, phase) {
        // The times of dy that the segment needs are [low, high), and its last dx is complete at `stop`.
        const bool writes_dstate = STATE && ROW_GRADIENTS && dstate && segment.opens;
        const int low = ROW_GRADIENTS ? max(segment.earliest, -ahead) : 0;
        const int stop = segment.live || writes_dstate ? segment.live + (ROW_GRADIENTS ? behind : 0) : -FAR;
        const int high = min(segment.end, stop), halo = ROW_GRADIENTS && ACTIVATED ? TAPS - 1 : 0;
        const Signal signal = signal_of(segment, rows_of(x, segment, strip.channel),
                                        state_rows_of(state, segment, lookback, strip.channel), lookback,
                                        halo ? halo : behind, halo ? halo : ahead);
        const Pointer gradient = rows_of(dy, segment, strip.channel), result = rows_of(dx, segment, strip.channel);
        const Pointer before = state_rows_of(dstate, segment, lookback, strip.channel);
        const int written = ROW_GRADIENTS && dx ? segment.live : 0;

        Vec window[TAPS - 1 + ROWS], pending[TAPS];
        EACH(tap, TAPS) pending[tap] = splat(0);
        if (SUMS || ACTIVATED) read_signal_strip(window, TAPS - 1, signal, low - behind, strip);
        ROLLED for (int t = low; t < stop; t += ROWS) {
            Vec rows[ROWS], old[ROWS], old_dstate[ROWS];
            uint held[ROWS];
            read_strip(rows, ROWS, gradient, t, low, high, strip);
            read_links(held, ROWS, segment, t);
            if (SUMS || ACTIVATED) read_signal_strip(window + TAPS - 1, ROWS, signal, t + ahead, strip);
            prefetch_strip(gradient, t + ROWS, high);
            if (SUMS || ACTIVATED) prefetch_strip(signal.rows, t + ahead + ROWS, signal.high);
            const uint given = mask_of(ROWS, t, low, high), own = mask_of(ROWS, t, 0, segment.live);
            Writer writer = writer_of(old, ROW_GRADIENTS && !TRANSPOSED ? ROWS : 0, result, t - behind, 0, written);
            Writer state_writer = writer_of(old_dstate, STATE ? ROWS : 0, before, t - behind,
                                            writes_dstate && !strip.is_spare ? -behind : 0, 0);
            EACH_ROW(i, t, stop, ROW_GRADIENTS) {
                const uint link = LINKED ? held[i] : 0;
                if (ACTIVATED) {
                    Vec z = initial;
                    EACH(tap, TAPS) if (counts(link, tap)) add_product(&z, weights[tap], window[i + tap]);
                    EACH_LANE(lane)
                        rows[i].at[lane] = activate_backward(rows[i].at[lane], given >> i & 1 ? z.at[lane] : 0, slope);
                }
                if (SUMS) {
                    const Vec dz = !ROW_GRADIENTS || own >> i & 1 ? rows[i] : splat(0);
                    EACH(tap, TAPS) if (counts(link, tap)) add_product(sums + tap, dz, window[i + tap]);
                    if (is_linked(link)) add_product(sums + TAPS, dz, splat(1));
                }
                if (ROW_GRADIENTS) {
                    const Vec row = feed(pending, rows[i], weights, true, splat(0), link);
                    write_strip_row(&writer, i, row, old, accumulate, strip);
                    if (STATE) write_row(&state_writer, i, row, old_dstate, accumulate);
                }
            }
            if (TRANSPOSED && ROW_GRADIENTS) write_square(result, t - behind, 0, written, accumulate, strip);
            if (SUMS || ACTIVATED) EACH(i, TAPS - 1) window[i] = window[i + ROWS];
            if (SUMS && (terms += ROWS) >= RUN) flush_sums(sums, own_sums, resumes, strip), resumes = 1, terms = 0;
        }
        if (ROW_GRADIENTS && dx) write_padding_strips(segment, result, accumulate, strip);
    }
    if (SUMS) flush_sums(sums, own_sums, resumes, strip);
}
