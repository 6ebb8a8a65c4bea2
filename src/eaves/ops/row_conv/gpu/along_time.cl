// Short filters over arrays that hold time fastest. A thread reads the halo of each of its runs too, and finds that in
// the cache, since its neighbours read it as their own.

#include "runs.cl"

// The links of a run, and of `after` more times, come as a window like any other. They lie as a contiguous x would.
INLINE Pointer links_of(const int type, GLOBAL const void *links, const Sequences sequences, const Segment segment)
{
    const Strides strides = {sequences.time, 1, 0};
    return pointer_at(type, links, strides, segment.sequence, segment.row, 0);
}

INLINE uint link_at(const int i, const int type, const Raw *raws)
{
    const int byte = i % VEC * BYTES_OF(type);
    return LINKED ? raws[i / VEC].word[byte / 4] >> byte % 4 * 8 & (BYTES_OF(type) == 1 ? 0xff : ~0u) : 0;
}

INLINE real filtered(const real *window, const real *weights, uint link, real sum)
{
    EACH(tap, TAPS) if (counts(link, tap)) sum = fma(weights[tap], window[tap], sum);
    return sum;
}

KERNEL along_time(GLOBAL const x_t *RESTRICT x, GLOBAL const state_t *state, GLOBAL const weight_t *weight,
                  GLOBAL const bias_t *bias, GLOBAL out_t *RESTRICT out, GLOBAL const char *bounds,
                  GLOBAL const links_t *links, Strides x_strides, Strides state_strides, Strides weight_strides,
                  Strides bias_strides, Strides out_strides, Sequences sequences, i64 rows, i64 width, i64 tiles,
                  i64 tile_rows, real slope, real accumulate)
{
    if (LINKED) wait_for_previous_kernel();
    Team team = team_of(bounds, sequences, rows, width, tiles, tile_rows);
    if (team.channel >= width) return;
    real weights[TAPS];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, team.channel));
    const real initial = bias ? load(parameter_at(bias, 0, team.channel)) : 0;

    EACH_SEGMENT(segment, team.cursor) {
        const Pointer signal = rows_of(x, segment, team.channel), result = rows_of(out, segment, team.channel);
        const Pointer linking = links_of(TYPE_OF(links), links, sequences, segment);
        ROLLED for (int start = first_run(segment, 0); start < segment.rows; start += ITEMS * SPAN) {
            Raw xs[ITEMS][WINDOW_VECTORS(LOOKBACK, LOOKAHEAD)], packed_links[ITEMS][WINDOW_VECTORS(0, 0)];
            EACH(item, ITEMS) {
                fetch_window(xs[item], LOOKBACK, LOOKAHEAD, signal, segment, start + item * SPAN);
                if (LINKED) fetch_window(packed_links[item], 0, 0, linking, segment, start + item * SPAN);
            }
            prefetch_round(signal, segment, start);
            EACH(item, ITEMS) {
                const int t = start + item * SPAN;
                if (t >= segment.rows) break;
                real window[TAPS - 1 + STEP], results[STEP];
                unpack_window(window, LOOKBACK, LOOKAHEAD, signal.type, xs[item], segment, t);
                read_state(window, TAPS - 1 + STEP, t - LOOKBACK, segment, LOOKBACK, team.channel);
                EACH(i, STEP) {
                    const uint link = link_at(i, linking.type, packed_links[item]);
                    const real y = activate(filtered(window + i, weights, link, initial), slope);
                    results[i] = is_linked(link) ? y : 0;
                }
                write_window(results, result, segment, t, accumulate);
            }
        }
    }
}

// dx needs dz at TAPS - 1 more times than it has itself, and their z needs x at as many more again.
#define DZ_SIZE (STEP + TAPS - 1)
#define X_SIZE (DZ_SIZE + TAPS - 1)

// A filter with links is causal, so the times of dz then begin with the run's.
KERNEL along_time_backward(GLOBAL const x_t *RESTRICT x, GLOBAL const dy_t *RESTRICT dy, GLOBAL const state_t *state,
                           GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL dx_t *RESTRICT dx,
                           GLOBAL dstate_t *dstate, GLOBAL real *partials, GLOBAL const char *bounds,
                           GLOBAL const links_t *links, Strides x_strides, Strides dy_strides,
                           Strides state_strides, Strides weight_strides, Strides bias_strides, Strides dx_strides,
                           Strides dstate_strides, Sequences sequences, i64 rows, i64 width, i64 tiles, i64 tile_rows,
                           real slope, real accumulate)
{
    SHARED real scratch[(TAPS + 1) * TEAM_SCRATCH];
    if (LINKED) wait_for_previous_kernel();
    Team team = team_of(bounds, sequences, rows, width, tiles, tile_rows);
    const i64 channel = min_i64(team.channel, width - 1);
    real weights[TAPS], sums[TAPS + 1];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, channel));
    const real initial = bias ? load(parameter_at(bias, 0, channel)) : 0;
    EACH(tap, TAPS + 1) sums[tap] = 0;

    EACH_SEGMENT(segment, team.cursor) {
        const Pointer signal = rows_of(x, segment, channel), gradient = rows_of(dy, segment, channel);
        const Pointer result = rows_of(dx, segment, channel);
        const Pointer linking = links_of(TYPE_OF(links), links, sequences, segment);
        const int low = STATE && dstate && segment.opens ? -LOOKBACK : 0;
        if (low == segment.rows) continue;
        ROLLED for (int start = first_run(segment, low); start < segment.rows; start += ITEMS * SPAN) {
            Raw dys[ITEMS][WINDOW_VECTORS(LOOKAHEAD, LOOKBACK)], xs[ITEMS][WINDOW_VECTORS(TAPS - 1, TAPS - 1)];
            Raw packed_links[ITEMS][WINDOW_VECTORS(0, TAPS - 1)];
            EACH(item, ITEMS) {
                fetch_window(dys[item], LOOKAHEAD, LOOKBACK, gradient, segment, start + item * SPAN);
                fetch_window(xs[item], TAPS - 1, TAPS - 1, signal, segment, start + item * SPAN);
                if (LINKED) fetch_window(packed_links[item], 0, TAPS - 1, linking, segment, start + item * SPAN);
            }
            prefetch_round(gradient, segment, start), prefetch_round(signal, segment, start);
            EACH(item, ITEMS) {
                const int t = start + item * SPAN;
                if (t >= segment.rows) break;
                real window[X_SIZE], dz[DZ_SIZE], results[STEP];
                unpack_window(dz, LOOKAHEAD, LOOKBACK, gradient.type, dys[item], segment, t);
                unpack_window(window, TAPS - 1, TAPS - 1, signal.type, xs[item], segment, t);
                read_state(window, X_SIZE, t - (TAPS - 1), segment, LOOKBACK, channel);
                // Each dz goes to all its terms at once, since they share its link. Outside the sequence that is 0.
                EACH(i, STEP) results[i] = 0;
                EACH(i, DZ_SIZE) {
                    const uint link = link_at(i, linking.type, packed_links[item]);
                    const int time = t - LOOKAHEAD + i;
                    if (ACTIVATED) {
                        const real z = filtered(window + i, weights, link, initial);
                        const bool is_inside = LINKED || (time >= segment.earliest && time < segment.end);
                        dz[i] = activate_backward(dz[i], is_inside ? z : 0, slope);
                    }
                    const bool is_own = SUMS && i >= LOOKAHEAD && i < LOOKAHEAD + STEP;
                    EACH(tap, TAPS) if (counts(link, tap)) {
                        const int row = i + tap - (TAPS - 1);
                        if (row >= 0 && row < STEP) results[row] = fma(weights[tap], dz[i], results[row]);
                        if (is_own) sums[tap] = fma(dz[i], window[i + tap], sums[tap]);
                    }
                    if (is_own && is_linked(link)) sums[TAPS] += dz[i];
                }
                if (ROW_GRADIENTS && dx) write_window(results, result, segment, t, accumulate);
                if (low && t < 0) EACH(i, STEP) {
                    GLOBAL dstate_t *target = element_at(dstate, segment.sequence, t + i + LOOKBACK, channel);
                    if (t + i >= low && t + i < 0) store_accumulated(target, results[i]);
                }
            }
        }
    }
    if (SUMS) write_sums(sums, partials, team, width, scratch);
}
