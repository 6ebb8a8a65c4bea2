#include "formula.cl"

// A small window, in one kernel each way. A group's threads are seated as a box over all the array's axes. Each holds
// ROWS vectors along the WALKED axis in registers, and sums along that axis by itself. Along the window's other axes,
// threads exchange their sums through shared memory. Where a box does not span such an axis, the threads at its ends
// only supply their neighbours.

#define SIZE (BEFORE + 1 + AFTER)
#define HAS_WINDOW(axis) (WINDOWED >> (axis) & 1)
#define EXCHANGES (WINDOWED & ~(1 << WALKED))
#define UP (HAS_WINDOW(WALKED) ? BEFORE : 0)
#define DOWN (HAS_WINDOW(WALKED) ? AFTER : 0)

// Backward wants the scale of the rows round a thread's own too, and so x from twice as far.
#define SCALED_ABOVE (BACKWARD ? DOWN : 0)
#define SCALED_ROWS (ROWS + (BACKWARD ? UP + DOWN : 0))
#define LOADED_ABOVE (SCALED_ABOVE + UP)
#define LOADED_ROWS (SCALED_ROWS + UP + DOWN)

#define CELL(row, lane) (((row) * VEC + (lane)) * GROUP)

typedef struct {
    Dims first;                   // The position of the thread's first element.
    int seat[AXES], seats[AXES];  // Its place in the box, and the size of the box.
    int spacing;                  // From one of its rows to the next.
    int above, below;             // How far the array goes on from `first`, up to a cap: 0 for a thread outside it.
    int owned;                    // As `below`, but 0 in the margins too.
} Place;

// Take the last digit off a number below 2^31. `inverse` holds a multiplier and a shift that divide by `base`.
INLINE int pop_digit(uint *number, i64 base, i64 inverse)
{
    const uint rest = (u64)*number * (uint)inverse >> (uint)(inverse >> 32), digit = *number - rest * (uint)base;
    *number = rest;
    return digit;
}

INLINE Place place_of(const Dims shape, const Dims tiles, const Dims tile_inverses, const Dims seats,
                      const Dims seat_inverses, const Dims steps, const Dims margins)
{
    Place place;
    uint group = group_id(), thread = thread_id();
    bool is_inside = true, is_owner = true;
    UNROLL for (int axis = AXES - 1; axis >= 0; axis--) {
        const uint tile = axis ? pop_digit(&group, tiles.at[axis], tile_inverses.at[axis]) : group;
        place.seat[axis] = axis ? pop_digit(&thread, seats.at[axis], seat_inverses.at[axis]) : thread;
        place.seats[axis] = seats.at[axis];
        const int seat = place.seat[axis] - (EXCHANGES >> axis & 1 ? (int)margins.at[axis] : 0);
        const int grain = axis == AXES - 1 ? VEC : axis == WALKED && HAS_WINDOW(WALKED) ? ROWS : 1;
        place.first.at[axis] = (i64)((u64)tile * (uint)(steps.at[axis] * grain)) + seat * grain;
        is_inside &= (u64)place.first.at[axis] < (u64)shape.at[axis];
        if (EXCHANGES >> axis & 1) is_owner &= (uint)seat < (uint)steps.at[axis];
    }
    // Threads that the box has no seat for have no neighbours either.
    const bool is_seated = place.seat[0] < place.seats[0];
    EACH(axis, AXES) place.seats[axis] = is_seated ? place.seats[axis] : 0;
    is_inside &= is_seated;

    // Without a window to keep their rows together, threads take rows in turn, so that their loads are contiguous.
    place.spacing = HAS_WINDOW(WALKED) ? 1 : seats.at[WALKED];
    place.above = is_inside ? min_i64(place.first.at[WALKED], LOADED_ABOVE) : 0;
    place.below = is_inside ? min_i64(shape.at[WALKED] - place.first.at[WALKED], LOADED_ROWS * GROUP) : 0;
    place.owned = is_owner ? place.below : 0;
    return place;
}

// Rows count from the thread's first.
INLINE bool has_row(const Place place, const int row)
{
    return row < 0 ? -row <= place.above : row * place.spacing < place.below;
}

// The sum is hidden from the compiler, which would otherwise rebuild each address from its parts at thrice the cost.
INLINE GLOBAL void *advanced(GLOBAL const void *p, i64 bytes)
{
    GLOBAL char *next = (GLOBAL char *)p + bytes;
#if ARCH
    asm volatile("" : "+l"(next));
#endif
#ifdef __CUDACC__
    __builtin_assume(__isGlobal(next));
#endif
    return next;
}

#define ADVANCE(p, elements) p = (GLOBAL p##_t *)advanced(p, (elements) * (i64)sizeof(*p))
#define PITCH(p) (p##_strides.at[WALKED] * place.spacing)
#define SEEK(p, row) ADVANCE(p, offset_of(place.first, p##_strides, AXES) + (row) * PITCH(p))
#define NEXT_ROW(p) ADVANCE(p, PITCH(p))

// The sum of SIZE terms. It is split at a multiple of SIZE, so that neighbouring windows share most of their additions.
INLINE real window_sum(const real *terms, const int first)
{
    const int split = (first + SIZE - 1) / SIZE * SIZE;
    real left = -0.0f, right = -0.0f;
    EACH(i, SIZE) {
        if (split - 1 - i >= first) left += terms[split - 1 - i];
        if (split + i < first + SIZE) right += terms[split + i];
    }
    return left + right;
}

INLINE void sum_down_rows(Vec *rows, const int count)
{
    EACH_LANE(lane) {
        real column[LOADED_ROWS];
        EACH(row, count + SIZE - 1) column[row] = rows[row].at[lane];
        EACH(row, count) rows[row].at[lane] = window_sum(column, row);
    }
}

// Add a neighbour's cell, if there is one. PoCL miscompiles a loop round a branch that differs only between threads.
INLINE real plus_cell(real sum, LOCAL const real *own, int offset, bool exists)
{
#if ARCH
    if (exists) sum += own[offset];
    return sum;
#else
    const real total = sum + own[exists ? offset : 0];
    return exists ? total : sum;
#endif
}

// `cells` starts at the thread's own. Its neighbours along the axis lie `distance` threads apart.
INLINE void sum_over_threads(Vec *rows, const int count, const int before, const bool along_lanes, int seat, int seats,
                             int distance, LOCAL real *cells)
{
    const int after = SIZE - 1 - before;
    sync_group();
    EACH(row, count) EACH_LANE(lane)
        if (!along_lanes || lane < after || lane >= VEC - before) cells[CELL(row, lane)] = rows[row].at[lane];
    sync_group();
    EACH(row, count) {
        if (along_lanes) {
            real line[VEC + SIZE - 1];
            EACH(i, VEC + SIZE - 1) {
                const int lane = (i - before) & (VEC - 1), away = (i - before - lane) / VEC;
                if (away == 0) line[i] = rows[row].at[lane];
                else line[i] = plus_cell(-0.0f, cells + CELL(row, lane), away, (uint)(seat + away) < seats);
            }
            EACH_LANE(lane) rows[row].at[lane] = window_sum(line, lane);
        } else {
            UNROLL for (int away = -before; away <= after; away++) {
                if (away == 0) continue;
                EACH_LANE(lane) rows[row].at[lane] = plus_cell(rows[row].at[lane], cells + CELL(row, lane),
                                                               away * distance, (uint)(seat + away) < seats);
            }
        }
    }
}

// Replace the first `count` rows by their windows' sums.
INLINE void sum_windows(Vec *rows, const int count, const int before, const Place place, LOCAL real *cells)
{
    if (HAS_WINDOW(WALKED)) sum_down_rows(rows, count);
    int distance = 1;
    // Unrolled on every device: PoCL 7 miscompiles these barriers if they stay in a loop.
    _Pragma("unroll") for (int axis = AXES - 1; axis >= 0; axis--) {
        if (EXCHANGES >> axis & 1)
            sum_over_threads(rows, count, before, axis == AXES - 1, place.seat[axis], place.seats[axis], distance,
                             cells + thread_id());
        distance *= place.seats[axis];
    }
}

// No pointer is RESTRICT, which would let the compiler put loads off until after the barrier.
KERNEL tiles(GLOBAL const x_t *x, GLOBAL const dy_t *dy, GLOBAL out_t *out,
             GLOBAL scale_t *scale, Dims x_strides, Dims dy_strides, Dims out_strides, Dims scale_strides,
             Dims shape, Dims tile_counts, Dims tile_inverses, Dims seats, Dims seat_inverses, Dims steps, Dims margins,
             real weight, real k, real beta_high, real beta_low, real negative_sign)
{
    SHARED real cells[EXCHANGES ? CELL(SCALED_ROWS, 0) : 1];
    const Formula formula = {weight, k, beta_high, beta_low, negative_sign};
    const Place place = place_of(shape, tile_counts, tile_inverses, seats, seat_inverses, steps, margins);

    Raw raw_xs[LOADED_ROWS] = {{{0}}}, raw_dys[SCALED_ROWS] = {{{0}}};
    SEEK(x, -LOADED_ABOVE);
    EACH(row, LOADED_ROWS) {
        if (has_row(place, row - LOADED_ABOVE)) raw_xs[row] = fetch(x);
        NEXT_ROW(x);
    }
    if (BACKWARD) {
        SEEK(dy, -SCALED_ABOVE);
        EACH(row, SCALED_ROWS) {
            if (has_row(place, row - SCALED_ABOVE)) raw_dys[row] = fetch(dy);
            NEXT_ROW(dy);
        }
    }
#if ARCH
    // A barrier and a way out keep the compiler from starting on the arithmetic until all the loads are under way.
    sync_group();
    if (EXCHANGES ? shape.at[0] == 0 : place.below == 0) return;
#endif

    Vec xs[LOADED_ROWS], sums[LOADED_ROWS], directs[SCALED_ROWS];
    EACH(row, LOADED_ROWS) {
        xs[row] = unpack(x, raw_xs[row]);
        EACH_LANE(lane) sums[row].at[lane] = xs[row].at[lane] * xs[row].at[lane];
    }
    sum_windows(sums, SCALED_ROWS, BEFORE, place, cells);

    if (BACKWARD) {
        EACH(row, SCALED_ROWS) {
            directs[row] = unpack(dy, raw_dys[row]);
            EACH_LANE(lane) {
                // Outside the array x and dy are zero, and so is the term, unless the scale there is zero or NaN.
                const real divisor = has_row(place, row - SCALED_ABOVE) ? scale_of(formula, sums[row].at[lane]) : 1;
                const Power power = power_of(formula, divisor);
                directs[row].at[lane] *= power.value;
                sums[row].at[lane] = term_of(xs[UP + row].at[lane], directs[row].at[lane], power);
            }
        }
        sum_windows(sums, ROWS, AFTER, place, cells);
    }

    SEEK(out, 0);
    if (KEEPS_SCALE) SEEK(scale, 0);
    EACH(row, ROWS) {
        Vec results, scales;
        EACH_LANE(lane) {
            const real value = xs[LOADED_ABOVE + row].at[lane], sum = sums[row].at[lane];
            scales.at[lane] = scale_of(formula, sum);
            results.at[lane] = BACKWARD ? gradient_of(formula, value, directs[SCALED_ABOVE + row].at[lane], sum)
                                        : value * power_of(formula, scales.at[lane]).value;
        }
        const Raw packed = pack(out, results);
        const bool writes = row * place.spacing < place.owned;
        if (writes) put(out, packed);
        NEXT_ROW(out);
        if (!KEEPS_SCALE) continue;
        if (writes) store_vec(scale, scales);
        NEXT_ROW(scale);
    }
}
