#include "tracks.cl"

// Short filters over arrays that hold time fastest. A team of neighbouring threads shares one channel of a tile.
// In each round, a thread takes ITEMS runs of STEP times, as vectors of VEC, and finds its neighbours' in the cache.

#define LOOKAHEAD (TAPS - 1 - LOOKBACK)
#define SPAN (TEAM * STEP)

typedef struct {
    i64 channel, tile;
    Walk walk;
} Team;

INLINE Team team_of(GLOBAL const char *bounds, const Dims cut, i64 rows, i64 width, i64 tiles, i64 tile_rows)
{
    const u64 index = group_id() * (GROUP / TEAM) + thread_id() / TEAM, channel = index / (u64)tiles;
    const i64 tile = index - channel * tiles, start = tile * tile_rows;
    Team team = {(i64)channel, tile, walk_from(walk_of(bounds, cut), start, min_i64(start + tile_rows, rows))};
    if (team.channel >= width) team.walk.sequence = cut.at[SEQUENCES];
    return team;
}

// Where this thread's first run that reaches the time `low` starts. Runs keep their places in the tile, wherever
// sequences begin, so their vectors are aligned and the threads have like shares of a sum.
INLINE int first_run(const Segment segment, int low)
{
    const int earliest = low - (STEP - 1);
    return earliest + ((thread_id() % TEAM * STEP - segment.skipped - earliest) & (SPAN - 1));
}

INLINE Track along(Track track, int t)
{
    if (VEC > 1) track.step = BYTES_OF(track.type);
    return moved(track, t);
}

// A window is the times [t - before, t + STEP + after) round a run.
#define VECTORS(times) (((times) + VEC - 1) / VEC)
#define WINDOW_VECTORS(before, after) (VECTORS(before) + VECTORS(STEP + (after)))

// Only the vectors that hold some of the sequence are read.
INLINE void fetch_window(Raw *raws, const int before, const int after, const Track track, const Segment segment, int t)
{
    EACH(i, WINDOW_VECTORS(before, after)) {
        const int shift = (i - VECTORS(before)) * VEC;
        const Raw zeros = {{0}};
        const bool is_wanted = t + shift + VEC > segment.earliest && t + shift < segment.end;
        raws[i] = is_wanted ? read_global(track.type, along(along(track, t), shift).origin) : zeros;
    }
}

// With zeros outside the sequence.
INLINE void unpack_window(real *window, const int before, const int after, const int type, const Raw *raws,
                          const Segment segment, int t)
{
    const int size = before + STEP + after, spare = VECTORS(before) * VEC - before;
    const int low = segment.earliest - (t - before), high = segment.end - (t - before);
    EACH(i, size) window[i] = unpack_as(type, raws[(spare + i) / VEC]).at[(spare + i) % VEC];
    if (VEC > 1 && (low > 0 || high < size)) EACH(i, size) if (i < low || i >= high) window[i] = 0;
}

// Lay the state over the `size` times from `first`.
#define read_state(window, size, first, segment, channel)                                                          \
    if (STATE && (first) < segment.earliest) EACH(i, size) {                                                       \
        const int row = (first) + i - segment.earliest + LOOKBACK;                                                 \
        if (row >= 0 && row < LOOKBACK)                                                                            \
            window[i] = load(parameter_at(state, row, channel) + segment.sequence * state_strides.at[BY_SEQUENCE]); \
    }

// Those of the STEP times from `t` that belong to the segment. Its padding gets zeros.
INLINE void write_window(const real *values, const Track track, const Segment segment, int t, real accumulate)
{
    UNROLL for (int at = 0; at < STEP; at += VEC) {
        const Track place = along(along(track, t), at);
        const int first = -t - at, live = segment.live + first, stop = segment.rows + first;
        Vec vec;
        EACH_LANE(lane) vec.at[lane] = values[at + lane];
        const bool is_whole = first <= 0 && live >= VEC;
        if (!is_whole) EACH_LANE(lane) if (lane >= live) vec.at[lane] = 0;
        if (BLENDS) {
            const Raw old = is_whole ? take(place, true) : read_lanes(place.type, place.origin, first, stop, 0);
            EACH_LANE(lane) vec.at[lane] += accumulate * unpack_as(place.type, old).at[lane];
        }
        if (first <= 0 && stop >= VEC) give(place, pack_as(place.type, vec), true);
        else write_lanes(place.type, place.origin, pack_as(place.type, vec), first, stop);
    }
}

INLINE real filtered(const real *window, const real *weights, const bool mirrored, real sum)
{
    EACH(tap, TAPS) sum = fma(weights[mirrored ? TAPS - 1 - tap : tap], window[tap], sum);
    return sum;
}

KERNEL along_time(GLOBAL const x_t *RESTRICT x, GLOBAL const state_t *state, GLOBAL const weight_t *weight,
                  GLOBAL const bias_t *bias, GLOBAL out_t *RESTRICT out, GLOBAL const char *bounds, Dims x_strides,
                  Dims state_strides, Dims weight_strides, Dims bias_strides, Dims out_strides, Dims cut, i64 rows,
                  i64 width, i64 tiles, i64 tile_rows, real accumulate)
{
    Team team = team_of(bounds, cut, rows, width, tiles, tile_rows);
    if (team.channel >= width) return;
    real weights[TAPS];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, team.channel));
    const real seed = bias ? load(parameter_at(bias, 0, team.channel)) : 0;

    EACH_SEGMENT(segment, team.walk) {
        const Track signal = track_of(x, segment, team.channel), result = track_of(out, segment, team.channel);
        ROLLED for (int start = first_run(segment, 0); start < segment.rows; start += ITEMS * SPAN) {
            Raw xs[ITEMS][WINDOW_VECTORS(LOOKBACK, LOOKAHEAD)];
            EACH(item, ITEMS) fetch_window(xs[item], LOOKBACK, LOOKAHEAD, signal, segment, start + item * SPAN);
            EACH(item, ITEMS) {
                const int t = start + item * SPAN;
                if (t >= segment.rows) break;
                real window[TAPS - 1 + STEP], results[STEP];
                unpack_window(window, LOOKBACK, LOOKAHEAD, signal.type, xs[item], segment, t);
                read_state(window, TAPS - 1 + STEP, t - LOOKBACK, segment, team.channel);
                EACH(i, STEP) {
                    const real z = filtered(window + i, weights, false, seed);
                    results[i] = SILU ? silu(z) : z;
                }
                write_window(results, result, segment, t, accumulate);
            }
        }
    }
}

// dx needs dz at TAPS - 1 more times than it has itself, and their slopes need as many more of x again.
#define DZ_SIZE (STEP + TAPS - 1)
#define X_SIZE (DZ_SIZE + TAPS - 1)

// `partials` is (tiles, TAPS + 1, width), with the bias after the taps.
KERNEL along_time_backward(GLOBAL const x_t *RESTRICT x, GLOBAL const dy_t *RESTRICT dy, GLOBAL const state_t *state,
                           GLOBAL const weight_t *weight, GLOBAL const bias_t *bias, GLOBAL dx_t *RESTRICT dx,
                           GLOBAL dstate_t *dstate, GLOBAL real *partials, GLOBAL const char *bounds, Dims x_strides,
                           Dims dy_strides, Dims state_strides, Dims weight_strides, Dims bias_strides,
                           Dims dx_strides, Dims dstate_strides, Dims cut, i64 rows, i64 width, i64 tiles,
                           i64 tile_rows, real accumulate)
{
    SHARED real scratch[(TAPS + 1) * TEAM_SCRATCH];
    Team team = team_of(bounds, cut, rows, width, tiles, tile_rows);
    const i64 channel = min_i64(team.channel, width - 1);
    real weights[TAPS], sums[TAPS + 1];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, channel));
    const real seed = bias ? load(parameter_at(bias, 0, channel)) : 0;
    EACH(tap, TAPS + 1) sums[tap] = 0;

    EACH_SEGMENT(segment, team.walk) {
        const Track signal = track_of(x, segment, channel), gradient = track_of(dy, segment, channel);
        const Track result = track_of(dx, segment, channel);
        const int low = STATE && dstate && segment.opens ? -LOOKBACK : 0;
        if (low == segment.rows) continue;
        ROLLED for (int start = first_run(segment, low); start < segment.rows; start += ITEMS * SPAN) {
            Raw dys[ITEMS][WINDOW_VECTORS(LOOKAHEAD, LOOKBACK)], xs[ITEMS][WINDOW_VECTORS(TAPS - 1, TAPS - 1)];
            EACH(item, ITEMS) {
                fetch_window(dys[item], LOOKAHEAD, LOOKBACK, gradient, segment, start + item * SPAN);
                fetch_window(xs[item], TAPS - 1, TAPS - 1, signal, segment, start + item * SPAN);
            }
            EACH(item, ITEMS) {
                const int t = start + item * SPAN;
                if (t >= segment.rows) break;
                real window[X_SIZE], dz[DZ_SIZE], results[STEP];
                unpack_window(dz, LOOKAHEAD, LOOKBACK, gradient.type, dys[item], segment, t);
                unpack_window(window, TAPS - 1, TAPS - 1, signal.type, xs[item], segment, t);
                read_state(window, X_SIZE, t - (TAPS - 1), segment, channel);
                if (SILU) EACH(i, DZ_SIZE) {
                    const real z = filtered(window + i, weights, false, seed);
                    const int first = t - LOOKAHEAD;
                    dz[i] *= silu_slope(i >= segment.earliest - first && i < segment.end - first ? z : 0);
                }
                if (SUMS) EACH(i, STEP) {
                    EACH(tap, TAPS) sums[tap] = fma(dz[LOOKAHEAD + i], window[LOOKAHEAD + i + tap], sums[tap]);
                    sums[TAPS] += dz[LOOKAHEAD + i];
                }
                EACH(i, STEP) results[i] = filtered(dz + i, weights, true, 0);
                if (ROW_GRADIENTS && dx) write_window(results, result, segment, t, accumulate);
                if (low && t < 0) EACH(i, STEP) {
                    GLOBAL dstate_t *head = parameter_at(dstate, t + i + LOOKBACK, channel);
                    head += segment.sequence * dstate_strides.at[BY_SEQUENCE];
                    if (t + i >= low && t + i < 0) store_blended(head, results[i]);
                }
            }
        }
    }
    if (!SUMS) return;
    team_reduce(SUM, sums, TAPS + 1, TEAM, scratch);
    if (thread_id() % TEAM == 0 && team.channel < width)
        EACH(tap, TAPS + 1) partials[(team.tile * (TAPS + 1) + tap) * width + channel] = sums[tap];
}
