// The losses of gapless rows of CLASSES that are no whole number of vectors, as in a channels-last image. A block moves
// a tile of them through shared memory in vectors. There each team of TEAM threads takes ROUNDS rows in turn.
#if BACKWARD
#include "gradient.cl"
#else
#include "results.cl"
#endif

#define TEAMS (BLOCK_SIZE / TEAM)
#define TILE_ROWS (TEAMS * ROUNDS)
#define TILE (TILE_ROWS * CLASSES)
#define ITEMS ((CLASSES + TEAM - 1) / TEAM)
#define MOVES ((TILE / VEC + BLOCK_SIZE - 1) / BLOCK_SIZE)
#define EACH_MOVE(move, at) \
    UNROLL for (int move = 0, at = thread_id() * VEC; move < MOVES; move++, at += BLOCK_SIZE * VEC)
#define EACH_ROUND(round, own) \
    UNROLL for (int round = 0, own = thread_id() / TEAM; round < ROUNDS; round++, own += TEAMS)
#define EACH_ITEM(item, at) UNROLL for (int item = 0, at = thread_id() % TEAM; item < ITEMS; item++, at += TEAM)
#define HAS_ITEM(item, at) ((item) < CLASSES / TEAM || (at) < CLASSES)

// How many elements this block's tile has.
INLINE int tile_size(const Sizes sizes) { return min_i64(sizes.rows - block_id() * TILE_ROWS, TILE_ROWS) * CLASSES; }

// Whether the vector at this place in the tile holds some of a row that is not ignored.
INLINE bool is_wanted(LOCAL const uchar *is_read, uint at)
{
    uint found = is_read[(at + VEC - 1) / CLASSES];
    UNROLL for (int lane = 0; lane < VEC - 1; lane += CLASSES) found |= is_read[(at + lane) / CLASSES];
    return found;
}

// A vector of ignored rows is not read, and becomes zeros.
INLINE void load_tile(LOCAL x_t *tile, LOCAL uchar *is_read, GLOBAL const x_t *x, const Row *rows, int size)
{
    EACH_ROUND(round, own) if (thread_id() % TEAM == 0) is_read[own] = !rows[round].is_ignored;
    sync_block();
    const int whole = size & -VEC, last = whole + thread_id();
    Raw raws[MOVES] = {{{0}}};
    EACH_MOVE(move, at) if (at < whole && is_wanted(is_read, at)) raws[move] = fetch(x + at);
    EACH_MOVE(move, at) if (at < whole) put_local(tile + at, raws[move]);
    if (last < size) tile[last].bits = x[last].bits;
    sync_block();
}

KERNEL short_rows(GLOBAL const x_t *x, GLOBAL const target_t *target, GLOBAL const weight_t *weight, GLOBAL real *y,
                  GLOBAL real *entropy, GLOBAL real *statistics, GLOBAL real *partials, RowAxes axes, Sizes sizes,
                  Scalars scalars)
{
    SHARED ALIGNED(16) x_t tile[TILE];
    SHARED uchar is_read[TILE_ROWS];
    SHARED real scratch[4 * TEAM_SCRATCH];
    Row rows[ROUNDS];
    EACH_ROUND(round, own) rows[round] = nth_row(block_id() * TILE_ROWS + own, target, axes, sizes);
    load_tile(tile, is_read, x + block_id() * TILE, rows, tile_size(sizes));

    const Outputs out = {y, entropy, statistics, partials};
    Total total = {0, 0};
    EACH_ROUND(round, own) {
        const Row row = rows[round];
        LOCAL const x_t *logits = tile + (row.exists ? own * CLASSES : 0);
        real values[ITEMS], weights[ITEMS];
        EACH_ITEM(item, at) {
            values[item] = HAS_ITEM(item, at) ? load(logits + at) : -INFINITY;
            weights[item] = SMOOTHS && HAS_ITEM(item, at) ? weight_of(weight, at) : 0;
        }
        const Partial partial = {
            team_sums(with_chunk(no_sums(), values, weights, ITEMS, scalars), TEAM, scalars, scratch),
            entry_of(row, holds_target(row, sizes) ? load(logits + row.target) : 0, weight, sizes),
        };
        if (thread_id() % TEAM == 0) write_part(&total, row, 0, partial, out, sizes, scalars);
    }
    write_total(total, BLOCK_SIZE, out, scratch);
}

KERNEL short_rows_backward(GLOBAL const x_t *x, GLOBAL const target_t *target, GLOBAL const weight_t *weight,
                           GLOBAL const real *statistics, GLOBAL const dy_t *dy, GLOBAL const dentropy_t *dentropy,
                           GLOBAL x_t *dx, RowAxes axes, Sizes sizes, Scalars scalars)
{
    SHARED ALIGNED(16) x_t tile[TILE];
    SHARED uchar is_read[TILE_ROWS];
    Row rows[ROUNDS];
    Gradient gradients[ROUNDS];
    EACH_ROUND(round, own) {
        rows[round] = nth_row(block_id() * TILE_ROWS + own, target, axes, sizes);
        gradients[round] = gradient_of(rows[round], weight, statistics, dy, dentropy, axes, sizes, scalars);
    }
    const int size = tile_size(sizes), whole = size & -VEC, last = whole + thread_id();
    load_tile(tile, is_read, x + block_id() * TILE, rows, size);

    EACH_ROUND(round, own) {
        if (!rows[round].exists) continue;
        LOCAL x_t *logits = tile + own * CLASSES;
        const int target_at = holds_target(rows[round], sizes) ? rows[round].target : -1;
        EACH_ITEM(item, at) if (HAS_ITEM(item, at))
            store(logits + at, gradient_at(gradients[round], load(logits + at), at == target_at,
                                           SMOOTHS ? weight_of(weight, at) : 0, scalars));
    }
    sync_block();

    dx += block_id() * TILE;
    EACH_MOVE(move, at) if (at < whole) put(dx + at, fetch_local(tile + at));
    if (last < size) dx[last].bits = tile[last].bits;
}
