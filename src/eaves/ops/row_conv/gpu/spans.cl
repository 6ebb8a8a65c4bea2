// Any filter along time, at any alignment. A team of 32 threads takes one channel of a tile, SPAN times in each round.
// They pass through shared memory, so that neighbouring threads load and store neighbouring elements, but each computes
// STEP times in a row. STEP is odd, which keeps the threads on different banks.
//
// Where the arrays hold time fastest, a block is one team. Where they hold a few CHANNELS fastest, it has a team for
// each, and a thread moves another channel than the one that it computes.

#include "../../common/activations.cl"
#include "tiling.cl"

#define TEAM (BLOCK_SIZE / CHANNELS)
#define SPAN (TEAM * STEP)

// The channels' arrays in shared memory begin on banks that lie evenly apart.
#define PITCH(size) ((size) + (CHANNELS > 1) * ((TEAM + CHANNELS - 1) / CHANNELS))

// A thread's channel within its block, and its place among the threads of that channel.
typedef struct {
    int channel, member;
} Place;

INLINE Place moving()
{
    const Place place = {thread_id() % CHANNELS, thread_id() / CHANNELS};
    return place;
}

INLINE Place computing()
{
    const Place place = {CHANNELS > 1 ? thread_id() / TEAM : 0, CHANNELS > 1 ? thread_id() % TEAM : thread_id()};
    return place;
}

// The times [low, high) of one channel. With DENSE, the block's elements lie side by side.
typedef struct {
    Pointer pointer;
    int low, high;
} Stretch;

INLINE Stretch stretch_of(Pointer pointer, int low, int high)
{
    if (DENSE) pointer.step = CHANNELS * BYTES_OF(pointer.type);
    const Stretch stretch = {pointer, low, high};
    return stretch;
}

// A thread loads and stores every TEAM-th of the times from `first`: its shares.
INLINE Pointer share_of(const Stretch stretch, int first, const int i)
{
    return moved(moved(stretch.pointer, first + moving().member), i * TEAM);
}

// Sets a bit for each of the thread's shares that the stretch holds.
INLINE uint held_shares(const int count, const Stretch stretch, int first)
{
    const int skipped = first + moving().member - (TEAM - 1);
    return mask_of(count, 0, (stretch.low - skipped) / TEAM, (stretch.high - skipped) / TEAM);
}

// Times outside the stretch become zeros.
INLINE void fetch_shares(Raw *raws, const int count, const Stretch stretch, int first)
{
    const uint mask = held_shares(count, stretch, first);
    EACH(i, count) raws[i] = load_if(share_of(stretch, first, i), mask & 1u << i);
}

INLINE void stage(LOCAL real *staged, const int count, const int type, const Raw *raws)
{
    EACH(i, count) staged[i * TEAM + moving().member] = unpack_as(type, raws[i]).at[0];
}

// Lays the state over the `count * TEAM` times from `first`. Each thread overwrites only what it staged itself.
INLINE void stage_state(LOCAL real *staged, const int count, const Pointer state, int low, int high, int first)
{
    ROLLED for (int i = moving().member; STATE && i < min(count * TEAM, high - first); i += TEAM)
        if (first + i >= low) staged[i] = unpack_as(state.type, load_if(moved(state, first + i), true)).at[0];
}

INLINE void write_shares(const real *values, const Stretch stretch, int first, real accumulate)
{
    const uint mask = held_shares(STEP, stretch, first);
    Raw old[STEP];
    if (ACCUMULATES) fetch_shares(old, STEP, stretch, first);
    EACH(i, STEP) {
        real value = values[i];
        if (ACCUMULATES) value += accumulate * unpack_as(stretch.pointer.type, old[i]).at[0];
        store_if(share_of(stretch, first, i), pack_as(stretch.pointer.type, splat(value)), mask & 1u << i);
    }
}

// Adds `count` taps, at most TAPS. One beyond the last is left out, not taken as zero: it would spread a NaN.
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
#define TAP_SHARES (REACH / TEAM)

// The arguments are those of `long_filter`, but for the dilation.
KERNEL spans(GLOBAL const x_t *RESTRICT x, GLOBAL const state_t *state, GLOBAL const weight_t *RESTRICT weight,
             GLOBAL const bias_t *bias, GLOBAL const dy_t *dy, GLOBAL out_t *RESTRICT out, GLOBAL dstate_t *dstate,
             GLOBAL const char *bounds, Strides x_strides, Strides state_strides, Strides weight_strides,
             Strides bias_strides, Strides dy_strides, Strides out_strides, Strides dstate_strides, Sequences sequences,
             Tiling tiling, int context, int lookback, real slope, real accumulate)
{
    SHARED real signal[CHANNELS][PITCH(SPAN + REACH)], results[CHANNELS][PITCH(SPAN)];
    SHARED ALIGNED(16) real weights[CHANNELS][REACH];
    const Coordinates at = coordinates_of(block_id() * CHANNELS, tiling, true);
    const int moves = moving().channel, computes = computing().channel, own = computing().member * STEP;
    const int lookahead = context - 1 - lookback;
    const i64 channel = at.channel + moves;
    const Stretch taps = {pointer_at(TYPE_OF(weight), weight, weight_strides, 0, 0, channel), 0, context};
    const real initial = bias ? load(parameter_at(bias, 0, at.channel + computes)) : 0;

    Cursor cursor = segments_of(bounds, sequences, tiling, at.tile);
    EACH_SEGMENT(segment, cursor) {
        // The stretch ends where the segment's needs do, since `x` may be only a slab of rows.
        const Stretch rows = stretch_of(rows_of(x, segment, channel), max(segment.earliest, -lookback),
                                        min(segment.end, segment.live + lookahead));
        const Pointer before = state_rows_of(state, segment, lookback, channel);
        const int earliest = segment.earliest - (STATE ? lookback : 0), written = out ? segment.rows : 0;
        const int low = GIVES_DSTATE && segment.opens ? -lookahead : 0;
        if (low == written) continue;
        // Offsets that fall make segments overlap. A row then has the same thread in each, so their writes do not race.
        const int lead = is_packed(sequences) ? (low + segment.skipped) & (TEAM - 1) : 0;
        ROLLED for (int t = low - lead; t < written; t += SPAN) {
            // Taps that reach no row of the sequence are skipped, but one pass always runs.
            const int stop = min(segment.end - t + lookback, context);
            int tap = max(earliest - (min(t + SPAN, segment.live) - 1) + lookback, 0);
            bool is_first = true;
            do {
                Raw xs[STEP + TAP_SHARES], ws[TAP_SHARES];
                fetch_shares(xs, STEP + TAP_SHARES, rows, t - lookback + tap);
                fetch_shares(ws, TAP_SHARES, taps, tap);
                stage(signal[moves], STEP + TAP_SHARES, TYPE_OF(x), xs);
                stage_state(signal[moves], STEP + TAP_SHARES, before, earliest, segment.earliest, t - lookback + tap);
                stage(weights[moves], TAP_SHARES, TYPE_OF(weight), ws);
                sync_block();
                real sums[STEP];
                EACH(i, STEP) sums[i] = is_first ? initial : 0;
                int done = 0;
                const int count = min(stop - tap, REACH);
                LOCAL const real *window = signal[computes] + own, *filter = weights[computes];
                ROLLED for (; done + TAPS <= count; done += TAPS) add_taps(sums, window + done, filter + done, TAPS);
                if (done < count) add_taps(sums, window + done, filter + done, count - done);
                if (!is_first) EACH(i, STEP) sums[i] += results[computes][own + i];
                EACH(i, STEP) results[computes][own + i] = sums[i];
                sync_block();
                tap += REACH, is_first = false;
            } while (tap < stop);

            real values[STEP];
            Raw gradients[STEP];
            const Stretch live = stretch_of(rows_of(dy, segment, channel), low, segment.live);
            if (GIVES_DZ) fetch_shares(gradients, STEP, live, t);
            EACH(i, STEP) {
                const real z = results[moves][i * TEAM + moving().member];
                values[i] = GIVES_DZ ? activate_backward(unpack(dy, gradients[i]).at[0], z, slope) : activate(z, slope);
            }
            if (segment.live < written) EACH(i, STEP) if (!(held_shares(STEP, live, t) & 1u << i)) values[i] = 0;
            write_shares(values, stretch_of(rows_of(out, segment, channel), 0, written), t, accumulate);
            if (GIVES_DSTATE && t < 0) {
                const Stretch state_rows = {state_rows_of(dstate, segment, lookahead, channel), low, 0};
                write_shares(values, state_rows, t, accumulate);
            }
        }
    }
}

// Computes the sums for the gradients of weight and bias. Each level of the stack takes TAPS taps, at most TEAM.
// `partials` is (tiles, stack, TAPS + 1, width), with the bias after the taps.
KERNEL spans_backward(GLOBAL const x_t *RESTRICT x, GLOBAL const dy_t *RESTRICT dy, GLOBAL const state_t *state,
                      GLOBAL real *partials, GLOBAL const char *bounds, GLOBAL const int *levels, Strides x_strides,
                      Strides dy_strides, Strides state_strides, Sequences sequences, Tiling tiling, int lookback,
                      int resumes)
{
    SHARED real buffers[CHANNELS][PITCH((2 * STEP > TAPS + 2 ? 2 * STEP + 1 : TAPS + 3) * TEAM)];
    LOCAL real *gradient = buffers[moving().channel], *signal = gradient + SPAN, *staged = buffers[computing().channel];
    const Coordinates at = coordinates_of(block_id() * CHANNELS, tiling, true);
    const Assignment work = assignment_of(tiling, at.tile, at.level, levels);
    const int shift = work.level * TAPS - lookback, member = computing().member, own = member * STEP;
    const i64 channel = at.channel + moving().channel;
    real sums[TAPS + 1];
    EACH(tap, TAPS + 1) sums[tap] = 0;

    Cursor cursor = segments_of(bounds, sequences, work.tiling, at.tile);
    EACH_SEGMENT(segment, cursor) {
        const Stretch rows = stretch_of(rows_of(x, segment, channel), segment.earliest, segment.end);
        const Stretch live = stretch_of(rows_of(dy, segment, channel), 0, segment.live);
        const Pointer before = state_rows_of(state, segment, lookback, channel);
        ROLLED for (int t = 0; t < segment.live; t += SPAN) {
            Raw xs[STEP + 1], dys[STEP];
            fetch_shares(xs, STEP + 1, rows, t + shift);
            fetch_shares(dys, STEP, live, t);
            stage(signal, STEP + 1, TYPE_OF(x), xs);
            stage_state(signal, STEP + 1, before, segment.earliest - lookback, segment.earliest, t + shift);
            stage(gradient, STEP, TYPE_OF(dy), dys);
            sync_block();
            EACH(i, STEP) {
                const real dz = staged[own + i];
                EACH(tap, TAPS) sums[tap] = fma(dz, staged[SPAN + own + i + tap], sums[tap]);
                sums[TAPS] += dz;
            }
            sync_block();
        }
    }

    // Each thread reduces one sum over its team. The odd pitch avoids bank conflicts.
    EACH(tap, TAPS + 1) staged[tap * (TEAM + 1) + member] = sums[tap];
    sync_block();
    const i64 place = at.tile * tiling.stack + at.level;
    ROLLED for (int tap = member; tap <= TAPS; tap += TEAM) {
        GLOBAL real *partial = partials + (place * (TAPS + 1) + tap) * tiling.width + at.channel + computing().channel;
        real sum = 0;
        EACH(i, TEAM) sum += staged[tap * (TEAM + 1) + i];
        *partial = resumes ? *partial + sum : sum;
    }
}
