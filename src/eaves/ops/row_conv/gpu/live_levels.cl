// Finds which levels of a stack have taps that reach a row, from the longest sequence. It is one block.

#include "pointers.cl"

KERNEL live_levels(GLOBAL const char *bounds, GLOBAL int *levels, Sequences sequences, int context, int lookback,
                   int dilation, int taps, int has_state)
{
    SHARED real scratch[2 * TEAM_SCRATCH];
    const Cursor cursor = cursor_of(bounds, sequences);
    i64 longest = 1;
    for (i64 sequence = thread_id(); sequence < sequences.count; sequence += BLOCK_SIZE)
        longest = max_i64(longest, length_of(&cursor, sequence, first_row(&cursor, sequence)));

    const i64 reach = (u64)(longest - 1) / (uint)dilation;
    const int first = has_state ? 0 : max_i64(lookback - reach, 0), last = min_i64(lookback + reach, context - 1);
    real extremes[] = {-(first / taps), last / taps};
    team_reduce(MAX, extremes, 2, BLOCK_SIZE, scratch);
    if (thread_id() == 0) levels[FIRST_LEVEL] = -extremes[0], levels[LEVEL_COUNT] = extremes[0] + extremes[1] + 1;
}
