// Turns seq_idx into links: for each row, a bit for each tap of a causal filter that counts in its result.
// A thread takes one row. The rows of a state, from the time `earliest` on, have the number of the first row.

#include "pointers.cl"

KERNEL link(GLOBAL const seq_idx_t *seq_idx, GLOBAL links_t *links, Strides seq_idx_strides, i64 rows, i64 time,
            int context, int earliest)
{
    launch_dependents();
    const i64 row = block_id() * BLOCK_SIZE + thread_id(), sample = (u64)row / (u64)time, t = row - sample * time;
    if (row >= rows) return;
    const i64 own = load_integer(element_at(seq_idx, sample, t, 0));
    uint link = 0;
    for (int back = 0; own >= 0 && back < context && t - back >= earliest; back++)
        if (load_integer(element_at(seq_idx, sample, max_i64(t - back, 0), 0)) == own)
            link |= 1u << (context - 1 - back);
    links[row].bits = link;
}
