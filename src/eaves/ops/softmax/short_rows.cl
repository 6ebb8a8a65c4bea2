#include "formula.cl"

// Gapless rows too short to be read in vectors. A group moves a tile of them to and from shared memory in vectors,
// whatever their width. There a team takes each row, ITEMS elements for each thread, in ROUNDS rounds.

#define TEAMS (GROUP / TEAM)
#define TILE (GROUP * ITEMS * ROUNDS)
#define MOVES ((TILE / VEC + GROUP - 1) / GROUP)
#define EACH_MOVE(move, at) UNROLL for (int move = 0, at = thread_id() * VEC; move < MOVES; move++, at += GROUP * VEC)

KERNEL short_rows(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL out_t *out, i64 rows, int width, real empty_scale)
{
    SHARED ALIGNED(16) x_t x_tile[TILE];
    SHARED ALIGNED(16) dy_t dy_tile[BACKWARD ? TILE : 1];
    SHARED ALIGNED(16) out_t out_tile[TILE];
    SHARED real scratch[TALLY * TEAM_SCRATCH];
    const i64 first_row = group_id() * TEAMS * ROUNDS, first = first_row * width;
    const int size = min_i64(rows - first_row, TEAMS * ROUNDS) * width;
    const int whole = size & -VEC, last = whole + thread_id();

    Raw xs[MOVES], dys[MOVES];
    EACH_MOVE(move, at) {
        if (at < whole) xs[move] = fetch(x + first + at);
        if (at < whole && BACKWARD) dys[move] = fetch(dy + first + at);
    }
    EACH_MOVE(move, at) {
        if (at < whole) put_local(x_tile + at, xs[move]);
        if (at < whole && BACKWARD) put_local(dy_tile + at, dys[move]);
    }
    if (last < size) x_tile[last].bits = x[first + last].bits;
    if (last < size && BACKWARD) dy_tile[last].bits = dy[first + last].bits;
    sync_group();

    const int member = thread_id() % TEAM;
    EACH(round, ROUNDS) {
        const int start = (round * TEAMS + thread_id() / TEAM) * width + member;
        const int held = start < size ? width - member : 0;
        real values[ITEMS], gradients[ITEMS], peak = -INFINITY, tally[2] = {0, 0};
        EACH_ITEM(item) {
            values[item] = item * TEAM < held ? load(x_tile + start + item * TEAM) : NOTHING;
            gradients[item] = item * TEAM < held && BACKWARD ? load(dy_tile + start + item * TEAM) : 0;
            peak = fmax(peak, values[item]);
        }
        if (SUBTRACTS_PEAK) team_reduce(MAX, &peak, 1, TEAM, scratch);
        const real shift = shift_of(peak);
        EACH_ITEM(item) add_term(tally, tally + 1, values[item], gradients[item], shift);
        team_reduce(SUM, tally, TALLY, TEAM, scratch);
        const real normaliser = normaliser_of(total_of(tally[0], tally[1]), empty_scale);
        EACH_ITEM(item)
            if (item * TEAM < held)
                store(out_tile + start + item * TEAM, result_of(values[item], gradients[item], shift, normaliser));
    }
    sync_group();

    EACH_MOVE(move, at) if (at < whole) put(out + first + at, fetch_local(out_tile + at));
    if (last < size) out[first + last].bits = out_tile[last].bits;
}
