// The statistics of rows that forward.cl has cut into parts of `part_width` channels. TEAM threads take each row.

#define WIDE_COUNTS 1
#include "../../common/gpu/moments.cl"

KERNEL merge(GLOBAL const real *partials, GLOBAL real *mean, GLOBAL real *var, i64 rows, i64 width, int parts,
             int part_width)
{
    SHARED real scratch[2 * TEAM_SCRATCH];
    const i64 row = block_id() * (BLOCK_SIZE / TEAM) + thread_id() / TEAM, field = parts * rows;
    wait_for_previous_kernel();
    Moments moments = no_moments();
    for (i64 part = thread_id() % TEAM; row < rows && part < parts; part += TEAM) {
        GLOBAL const real *own = partials + part * rows + row;
        const Moments next = {own[0], own[field], own[2 * field], min_i64(width - part * part_width, part_width)};
        const Moments pair[] = {moments, next};
        moments = merge_moments(pair, 2);
    }
    moments = team_merge_moments(moments, TEAM, scratch);
    if (row >= rows || thread_id() % TEAM) return;
    if (mean) mean[row] = mean_of(moments);
    var[row] = variance_of(moments);
}
