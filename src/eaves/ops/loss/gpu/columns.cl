// The losses over a strided axis of classes, as in NCHW. Each lane of a vector belongs to a row of its own, and
// neighbouring threads take neighbouring vectors. A thread goes down its rows, or one part of them, ITEMS classes at a
// time.
#if BACKWARD
#include "gradient.cl"
#else
#include "results.cl"
#endif

#define EACH_STEP(start, tile) ROLLED for (int start = 0; start < (tile).length; start += ITEMS)

typedef struct {
    Row rows[VEC];
    i64 part, base;  // `base` is the part's first class.
    int length;
    bool is_ignored;  // All its rows are.
} Tile;

INLINE Tile own_tile(GLOBAL const target_t *target, const RowAxes axes, const Sizes sizes)
{
    const i64 thread = block_id() * BLOCK_SIZE + thread_id(), across = sizes.rows / VEC;
    Tile tile;
    tile.part = sizes.parts == 1 ? thread >= across : thread / across;
    tile.base = tile.part * sizes.part_length;
    tile.length = clamp_i64(sizes.classes - tile.base, 0, sizes.part_length);
    tile.is_ignored = true;
    Dims position = unravel((thread - tile.part * across) * VEC, axes.shape, OUTER);
    EACH_LANE(lane) {
        tile.rows[lane] = row_at(position, tile.part < sizes.parts, target, axes, sizes);
        tile.is_ignored = tile.is_ignored && tile.rows[lane].is_ignored;
        position.at[OUTER - 1] += 1;
    }
    return tile;
}

KERNEL columns(GLOBAL const x_t *x, GLOBAL const target_t *target, GLOBAL const weight_t *weight, GLOBAL real *y,
               GLOBAL real *entropy, GLOBAL real *statistics, GLOBAL real *partials, RowAxes axes, Sizes sizes,
               Scalars scalars)
{
    SHARED real scratch[2 * TEAM_SCRATCH];
    Tile tile = own_tile(target, axes, sizes);
    if (tile.is_ignored) tile.length = 0;
    x += offset_of(tile.rows[0].position, axes.x, OUTER);

    // The targets' logits are picked up on the way, since fetching them afterwards would read their sectors again.
    Sums sums[VEC];
    real picked[VEC];
    int target_at[VEC];
    EACH_LANE(lane) {
        sums[lane] = no_sums(), picked[lane] = 0;
        target_at[lane] = holds_target(tile.rows[lane], sizes)
                              ? clamp_i64(tile.rows[lane].target - tile.base, -1, tile.length) : -1;
        if (target_at[lane] == tile.length) target_at[lane] = -1;
    }
    EACH_STEP(start, tile) {
        Raw raws[ITEMS];
        real weights[ITEMS];
        EACH(item, ITEMS) {
            const i64 index = tile.base + start + item;
            raws[item] = pack(x, splat(-INFINITY)), weights[item] = 0;
            if (start + item < tile.length) raws[item] = fetch(x + index * sizes.x_step);
            if (start + item < tile.length && SMOOTHS) weights[item] = weight_of(weight, index);
        }
        EACH_LANE(lane) {
            // Comparing with `item` would let the compiler index `values`, which then leave the registers.
            const uint place = target_at[lane] - start, hits = place < ITEMS ? 1u << place : 0;
            real values[ITEMS];
            EACH(item, ITEMS) {
                values[item] = unpack(x, raws[item]).at[lane];
                if (hits >> item & 1) picked[lane] = values[item];
            }
            sums[lane] = with_chunk(sums[lane], values, weights, ITEMS, scalars);
        }
    }

    const Outputs out = {y, entropy, statistics, partials};
    Total total = {0, 0};
    EACH_LANE(lane) {
        Partial partial = {sums[lane], {0, 0, 0, 0}};
        if (tile.part == 0) partial.entry = entry_of(tile.rows[lane], 0, weight, sizes);
        partial.entry.x = picked[lane];
        write_part(&total, tile.rows[lane], tile.part, partial, out, sizes, scalars);
    }
    write_total(total, BLOCK_SIZE, out, scratch);
}

KERNEL columns_backward(GLOBAL const x_t *x, GLOBAL const target_t *target, GLOBAL const weight_t *weight,
                        GLOBAL const real *statistics, GLOBAL const dy_t *dy, GLOBAL const dentropy_t *dentropy,
                        GLOBAL x_t *dx, RowAxes axes, Sizes sizes, Scalars scalars)
{
    const Tile tile = own_tile(target, axes, sizes);
    x += offset_of(tile.rows[0].position, axes.x, OUTER) + tile.base * sizes.x_step;
    dx += offset_of(tile.rows[0].position, axes.dx, OUTER) + tile.base * sizes.dx_step;
    Gradient gradients[VEC];
    int target_at[VEC];
    EACH_LANE(lane) {
        const Row row = tile.rows[lane];
        gradients[lane] = gradient_of(row, weight, statistics, dy, dentropy, axes, sizes, scalars);
        target_at[lane] = holds_target(row, sizes) ? clamp_i64(row.target - tile.base, -1, tile.length) : -1;
    }

    EACH_STEP(start, tile) {
        Raw raws[ITEMS];
        EACH(item, ITEMS) {
            raws[item] = pack(x, splat(0));
            if (start + item < tile.length && !tile.is_ignored) raws[item] = fetch(x + (start + item) * sizes.x_step);
        }
        EACH(item, ITEMS) {
            const int at = start + item;
            if (at >= tile.length) continue;
            const real class_weight = SMOOTHS ? weight_of(weight, tile.base + at) : 0;
            Vec values = unpack(x, raws[item]);
            EACH_LANE(lane)
                values.at[lane] = gradient_at(gradients[lane], values.at[lane], target_at[lane] == at, class_weight,
                                              scalars);
            store_vec(dx + at * sizes.dx_step, values);
        }
    }
}
