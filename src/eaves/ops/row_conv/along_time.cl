#include "sequences.cl"

// Short filters over arrays that hold time fastest. A team of neighbouring threads shares a channel. Each takes STEP
// times in each of its rounds, as vectors of VEC, and finds its neighbours' in the cache.

#define LOOKAHEAD (TAPS - 1 - LOOKBACK)

typedef struct {
    i64 channel, tile;
} Team;

INLINE Team team_of(i64 tiles)
{
    const u64 index = group_id() * (GROUP / TEAM) + thread_id() / TEAM, channel = index / (u64)tiles;
    const Team team = {(i64)channel, (i64)(index - channel * tiles)};
    return team;
}

// The first row of each of a thread's rounds.
#define EACH_ROUND(start, team)                                                                     \
    ONE_BY_ONE for (i64 start = (team.tile * rounds * TEAM + thread_id() % TEAM) * STEP, turn = 0; \
                    turn < rounds && start < rows && team.channel < width; turn++, start += TEAM * STEP)

INLINE GLOBAL char *address_of(const Track track, int t)
{
    return track.origin + t * (VEC > 1 ? BYTES_OF(track.type) : track.step);
}

// The times [t - before, t + STEP + after), with zeros outside the sequence. A vector starts at `t`.
INLINE void read_window(real *window, const int before, const int after, const Track track, const Segment segment, int t)
{
    const int size = before + STEP + after, spare = (VEC - before % VEC) % VEC;
    UNROLL for (int at = -spare; at < size; at += VEC) {
        const int first = t - before + at;
        Raw raw = {{0}};
        if (first + VEC > segment.earliest && first < segment.end)
            raw = read_global(track.type, address_of(track, t) + (address_of(track, at - before) - track.origin), CACHED);
        const Vec vec = unpack_as(track.type, raw);
        EACH_LANE(lane) if (at + lane >= 0 && at + lane < size) window[at + lane] = vec.at[lane];
    }
    if (VEC == 1 || (t - before >= segment.earliest && t + STEP + after <= segment.end)) return;
    EACH(i, size) if (t - before + i < segment.earliest || t - before + i >= segment.end) window[i] = 0;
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
        GLOBAL char *address = address_of(track, t + at);
        const int first = -t - at, live = segment.live + first, stop = segment.rows + first;
        const bool is_whole = first <= 0 && live >= VEC;
        Vec vec;
        EACH_LANE(lane) vec.at[lane] = values[at + lane];
        if (!is_whole) EACH_LANE(lane) if (lane >= live) vec.at[lane] = 0;
        if (BLENDS) {
            const Raw raw = is_whole ? read_global(track.type, address, CACHED) : read_lanes(track.type, address, first, stop, 0);
            const Vec old = unpack_as(track.type, raw);
            EACH_LANE(lane) vec.at[lane] += accumulate * old.at[lane];
        }
        if (first <= 0 && stop >= VEC) write_global(track.type, address, pack_as(track.type, vec), CACHED);
        else write_lanes(track.type, address, pack_as(track.type, vec), first, stop);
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
                  i64 width, i64 tiles, int rounds, real accumulate)
{
    const Team team = team_of(tiles);
    if (team.channel >= width) return;
    real weights[TAPS];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, team.channel));
    const real seed = bias ? load(parameter_at(bias, 0, team.channel)) : 0;

    const Walk all = walk_of(bounds, cut);
    EACH_ROUND(start, team) {
        Walk walk = walk_from(all, start, min_i64(start + STEP, rows));
        EACH_SEGMENT(segment, walk) {
            if (!segment.rows) continue;
            const int t = -segment.skipped;
            real window[TAPS - 1 + STEP], results[STEP];
            read_window(window, LOOKBACK, LOOKAHEAD, track_of(x, segment, team.channel), segment, t);
            read_state(window, TAPS - 1 + STEP, t - LOOKBACK, segment, team.channel);
            EACH(i, STEP) {
                const real z = filtered(window + i, weights, false, seed);
                results[i] = SILU ? silu(z) : z;
            }
            write_window(results, track_of(out, segment, team.channel), segment, t, accumulate);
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
                           Dims dx_strides, Dims dstate_strides, Dims cut, i64 rows, i64 width, i64 tiles, int rounds,
                           real accumulate)
{
    SHARED real scratch[(TAPS + 1) * TEAM_SCRATCH];
    const Team team = team_of(tiles);
    const i64 channel = min_i64(team.channel, width - 1);
    real weights[TAPS], sums[TAPS + 1];
    EACH(tap, TAPS) weights[tap] = load(parameter_at(weight, tap, channel));
    const real seed = bias ? load(parameter_at(bias, 0, channel)) : 0;
    EACH(tap, TAPS + 1) sums[tap] = 0;

    const Walk all = walk_of(bounds, cut);
    EACH_ROUND(start, team) {
        Walk walk = walk_from(all, start, min_i64(start + STEP, rows));
        EACH_SEGMENT(segment, walk) {
            // The thread that opens a sequence steps further back, for the state's gradient.
            const int low = STATE && dstate && segment.opens ? -LOOKBACK : 0;
            if (!segment.rows && !low) continue;
            int t = -segment.skipped;
            do {
                real window[X_SIZE], dz[DZ_SIZE], results[STEP];
                read_window(dz, LOOKAHEAD, LOOKBACK, track_of(dy, segment, channel), segment, t);
                read_window(window, TAPS - 1, TAPS - 1, track_of(x, segment, channel), segment, t);
                read_state(window, X_SIZE, t - (TAPS - 1), segment, channel);
                if (SILU) EACH(i, DZ_SIZE) {
                    const int time = t - LOOKAHEAD + i;
                    const real z = filtered(window + i, weights, false, seed);
                    dz[i] *= silu_slope(time >= segment.earliest && time < segment.end ? z : 0);
                }
                if (SUMS) EACH(i, STEP) {
                    EACH(tap, TAPS) sums[tap] = fma(dz[LOOKAHEAD + i], window[LOOKAHEAD + i + tap], sums[tap]);
                    sums[TAPS] += dz[LOOKAHEAD + i];
                }
                EACH(i, STEP) results[i] = filtered(dz + i, weights, true, 0);
                if (ROW_GRADIENTS && dx) write_window(results, track_of(dx, segment, channel), segment, t, accumulate);
                if (low) EACH(i, STEP) {
                    GLOBAL dstate_t *head = parameter_at(dstate, t + i + LOOKBACK, channel);
                    head += segment.sequence * dstate_strides.at[BY_SEQUENCE];
                    if (t + i >= low && t + i < 0) store_blended(head, results[i]);
                }
                t -= STEP;
            } while (low && t + STEP > low);
        }
    }
    if (!SUMS) return;
    team_reduce(SUM, sums, TAPS + 1, TEAM, scratch);
    if (thread_id() % TEAM == 0 && team.channel < width)
        EACH(tap, TAPS + 1) partials[(team.tile * (TAPS + 1) + tap) * width + channel] = sums[tap];
}
