// The losses of rows that are not columns. A team of TEAM threads goes through a row, or one part of it, in steps of
// ITEMS vectors for each thread.
//
// A RAGGED row does not start and end on a vector's boundary. It is read as the aligned vectors that cover it, of which
// the first and the last go lane by lane. A row that is not gapless has STRIDED set, and vectors of one element.
#if BACKWARD
#include "gradient.cl"
#else
#include "results.cl"
#endif

#define EACH_ITEM(item, at, start) UNROLL for (int item = 0, at = start; item < ITEMS; item++, at += TEAM * VEC)
#define EACH_STEP(start, part) \
    ROLLED for (int start = thread_id() % TEAM * VEC; start < (part).stop; start += TEAM * ITEMS * VEC)

// A team's part. It covers the classes from `base`, and those in [first, stop) after that exist.
typedef struct {
    i64 row, index, base;
    int first, stop;
} Part;

INLINE Part own_part(const Sizes sizes)
{
    const uint block = block_id(), parts = sizes.parts;
    const Part part = {(i64)(block / parts) * (BLOCK_SIZE / TEAM) + thread_id() / TEAM, block % parts, 0, 0, 0};
    return part;
}

// Lay the part's vectors out so that they are aligned in this row.
INLINE void align(Part *part, GLOBAL const x_t *row, bool is_empty, const Sizes sizes)
{
    part->base = part->index * sizes.part_length - (RAGGED ? (i64)((u64)row / sizeof(x_t) % VEC) : 0);
    part->first = RAGGED ? max_i64(-part->base, 0) : 0;
    part->stop = is_empty ? 0 : clamp_i64(sizes.classes - part->base, 0, sizes.part_length);
}

INLINE bool is_whole(const Part part, int at) { return at >= part.first && at + VEC <= part.stop; }

// The vector `at` elements into the part. Lanes outside the row are -inf.
INLINE Raw fetch_logits(GLOBAL const x_t *row, const Part part, int at, const bool is_aligned, const Sizes sizes)
{
    GLOBAL const x_t *x = row + (part.base + at) * (STRIDED ? sizes.x_step : 1);
    if (is_whole(part, at)) return is_aligned ? fetch(x) : fetch_lanes(x, 0, VEC, 0);
    if (RAGGED && at < part.stop) return fetch_lanes(x, part.first - at, part.stop - at, -INFINITY);
    return pack(x, splat(-INFINITY));
}

INLINE real smoothing_weight(GLOBAL const weight_t *weight, const Part part, int at)
{
    return SMOOTHS && at >= part.first && at < part.stop ? weight_of(weight, part.base + at) : 0;
}

KERNEL rows(GLOBAL const x_t *x, GLOBAL const target_t *target, GLOBAL const weight_t *weight, GLOBAL real *y,
            GLOBAL real *entropy, GLOBAL real *statistics, GLOBAL real *partials, RowAxes axes, Sizes sizes,
            Scalars scalars)
{
    SHARED real scratch[4 * TEAM_SCRATCH];
    Part part = own_part(sizes);
    const Row row = nth_row(part.row, target, axes, sizes);
    x += offset_of(row.position, axes.x, OUTER);
    align(&part, x, row.is_ignored, sizes);

    const bool is_leader = thread_id() % TEAM == 0;
    Partial partial = {no_sums(), {0, 0, 0, 0}};
    if (is_leader && part.index == 0)
        partial.entry = entry_of(row, holds_target(row, sizes) ? load(x + row.target * sizes.x_step) : 0,
                                 weight, sizes);

    EACH_STEP(start, part) {
        Raw raws[ITEMS];
        real values[ITEMS * VEC], weights[ITEMS * VEC];
        EACH_ITEM(item, at, start) raws[item] = fetch_logits(x, part, at, true, sizes);
        EACH_ITEM(item, at, start) {
            const Vec logits = unpack(x, raws[item]);
            EACH_LANE(lane) {
                values[item * VEC + lane] = logits.at[lane];
                weights[item * VEC + lane] = smoothing_weight(weight, part, at + lane);
            }
        }
        partial.sums = with_chunk(partial.sums, values, weights, ITEMS * VEC, scalars);
    }
    partial.sums = team_sums(partial.sums, TEAM, scalars, scratch);

    const Outputs out = {y, entropy, statistics, partials};
    Total total = {0, 0};
    if (is_leader) write_part(&total, row, part.index, partial, out, sizes, scalars);
    write_total(total, TEAM == BLOCK_SIZE ? 1 : BLOCK_SIZE, out, scratch);
}

// The vectors are aligned in dx. Unless x is IN_STEP with it, as a slice of an odd vocabulary is not, x is read lane by
// lane, and L1 serves all but the first.
KERNEL rows_backward(GLOBAL const x_t *x, GLOBAL const target_t *target, GLOBAL const weight_t *weight,
                     GLOBAL const real *statistics, GLOBAL const dy_t *dy, GLOBAL const dentropy_t *dentropy,
                     GLOBAL x_t *dx, RowAxes axes, Sizes sizes, Scalars scalars)
{
    Part part = own_part(sizes);
    const Row row = nth_row(part.row, target, axes, sizes);
    const Gradient gradient = gradient_of(row, weight, statistics, dy, dentropy, axes, sizes, scalars);
    x += offset_of(row.position, axes.x, OUTER), dx += offset_of(row.position, axes.dx, OUTER);
    align(&part, dx, !row.exists, sizes);
    Part read = part;
    if (row.is_ignored) read.stop = 0;
    const int target_at = holds_target(row, sizes) ? clamp_i64(row.target - part.base, -1, sizes.part_length) : -1;

    EACH_STEP(start, part) {
        Raw raws[ITEMS];
        EACH_ITEM(item, at, start) raws[item] = fetch_logits(x, read, at, IN_STEP, sizes);
        EACH_ITEM(item, at, start) {
            if (at >= part.stop) continue;
            Vec values = unpack(x, raws[item]);
            EACH_LANE(lane)
                values.at[lane] = gradient_at(gradient, values.at[lane], target_at - at == lane,
                                              smoothing_weight(weight, part, at + lane), scalars);
            GLOBAL x_t *to = dx + (part.base + at) * (STRIDED ? sizes.dx_step : 1);
            if (!RAGGED || is_whole(part, at)) store_vec(to, values);
            else write_lanes(TYPE_OF(to), to, pack(to, values), part.first - at, part.stop - at);
        }
    }
}
