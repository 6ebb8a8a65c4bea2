// Sums over a small window. No sum is updated by subtracting what leaves it, so a huge value spoils only its windows.
//
// A thread sums along its strip by itself. Along the window's other axes, threads exchange sums through shared memory.

// Where a thread's value lies in shared memory, counted from the thread's own index. For `sum_regrouped`, the rows
// begin on different banks.
#define SLOT(row, lane) (((row) * VEC + (lane)) * BLOCK_SIZE + (row) * (DISTANCE % 32))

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

// Add a neighbour's value if it exists. PoCL miscompiles a loop round a branch that differs only between threads.
INLINE real plus_neighbour(real sum, LOCAL const real *own, int offset, bool exists)
{
#if ARCH
    if (exists) sum += own[offset];
    return sum;
#else
    const real total = sum + own[exists ? offset : 0];
    return exists ? total : sum;
#endif
}

// `shared` starts at the thread's own slot. Its neighbours along the axis lie `distance` threads apart.
INLINE void sum_over_threads(Vec *rows, const int count, const int before, const bool along_lanes, int thread,
                             int threads, int distance, LOCAL real *shared)
{
    const int after = SIZE - 1 - before;
    sync_block();
    EACH(row, count) EACH_LANE(lane)
        if (!along_lanes || lane < after || lane >= VEC - before) shared[SLOT(row, lane)] = rows[row].at[lane];
    sync_block();
    EACH(row, count) {
        if (along_lanes) {
            real line[VEC + SIZE - 1];
            EACH(i, VEC + SIZE - 1) {
                const int lane = (i - before) & (VEC - 1), away = (i - before - lane) / VEC;
                if (away == 0) line[i] = rows[row].at[lane];
                else line[i] = plus_neighbour(-0.0f, shared + SLOT(row, lane), away, (uint)(thread + away) < threads);
            }
            EACH_LANE(lane) rows[row].at[lane] = window_sum(line, lane);
        } else {
            UNROLL for (int away = -before; away <= after; away++) {
                if (away == 0) continue;
                EACH_LANE(lane)
                    rows[row].at[lane] = plus_neighbour(rows[row].at[lane], shared + SLOT(row, lane), away * distance,
                                                        (uint)(thread + away) < threads);
            }
        }
    }
}

// The same for a long window, which would take SIZE loads and additions for each value. Each ROWS neighbours therefore
// regroup: one takes all their places in the first row, the next those in the second, and so on. Neighbours lie
// DISTANCE threads apart. That is 0 in a kernel that does not regroup.
INLINE void sum_regrouped(Vec *rows, const int before, int thread, int threads, LOCAL real *shared)
{
    const int own_row = thread % ROWS, first = thread - own_row;
    LOCAL real *places = shared + (SLOT(own_row, 0) - own_row * DISTANCE);
    // Each slot was last read by its own thread, so no barrier is needed first.
    EACH(row, ROWS) EACH_LANE(lane) shared[SLOT(row, lane)] = rows[row].at[lane];
    sync_block();
    EACH_LANE(lane) {
        real line[ROWS + SIZE - 1];
        EACH(i, ROWS + SIZE - 1)
            line[i] = plus_neighbour(-0.0f, threads ? places + SLOT(0, lane) : shared, (i - before) * DISTANCE,
                                     (uint)(first + i - before) < threads);
        EACH(i, ROWS) rows[i].at[lane] = window_sum(line, i);
    }
    sync_block();
    // A spare thread writes to its own slots.
    EACH(i, ROWS) EACH_LANE(lane) (threads ? places + i * DISTANCE : shared)[SLOT(0, lane)] = rows[i].at[lane];
    sync_block();
    EACH(row, ROWS) EACH_LANE(lane) rows[row].at[lane] = shared[SLOT(row, lane)];
}

// Sum the first `count` rows along the window's axes other than the strip's.
INLINE void sum_across(Vec *rows, const int count, const int before, const Coordinates at, LOCAL real *shared)
{
    int distance = 1;
    // The loop is unrolled on every device: PoCL 7 miscompiles these barriers if they stay in a loop.
    _Pragma("unroll") for (int axis = AXES - 1; axis >= 0; axis--) {
        if (EXCHANGES >> axis & 1 && DISTANCE)
            sum_regrouped(rows, before, at.thread[axis], at.block_shape[axis], shared + thread_id());
        else if (EXCHANGES >> axis & 1)
            sum_over_threads(rows, count, before, axis == AXES - 1, at.thread[axis], at.block_shape[axis], distance,
                             shared + thread_id());
        distance *= at.block_shape[axis];
    }
}

// Replace the first `count` rows by their windows' sums.
INLINE void sum_windows(Vec *rows, const int count, const int before, const Coordinates at, LOCAL real *shared)
{
    if (HAS_WINDOW(STRIP_AXIS)) sum_down_rows(rows, count);
    sum_across(rows, count, before, at, shared);
}
