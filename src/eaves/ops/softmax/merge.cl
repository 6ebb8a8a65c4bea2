typedef f32 out_t;  // This kernel writes no results.
#include "formula.cl"

// One summary for each row, from those of its parts.
KERNEL merge(GLOBAL const Summary *summaries, GLOBAL Summary *merged, i64 rows, int parts)
{
    SHARED real scratch[TALLY * TEAM_SCRATCH];
    const i64 row = group_id() * (GROUP / TEAM) + thread_id() / TEAM;
    await_previous_kernel();
    const Summary whole = merge_summaries(summaries + row * parts, row < rows ? parts : 0, TEAM, scratch);
    if (row < rows && thread_id() % TEAM == 0) merged[row] = whole;
}
