#define OWN 1
#include "desk.cl"

// Merge each channel's tallies into one. A group takes `across` channels.
KERNEL pool(GLOBAL const real *sums, GLOBAL const counts_t *counts, Dims table,
            GLOBAL real *pooled, GLOBAL i64 *pooled_counts, Dims pooled_table, int across,
            GLOBAL i64 *batches, GLOBAL const real *saved, GLOBAL dweight_t *dweight, GLOBAL dbias_t *dbias)
{
    DYNAMIC_SHARED(board);
    Desk desk = desk_at(board, across, GROUP / across, thread_id() / across);
    const Index channels = table.at[CHANNELS], channel = group_id() * across + desk.seat;
    if (channel < channels) desk.channel = channel;
    admit_next_kernel();
    await_previous_kernel();
    const Tally tally = collect(desk, sums, counts, table);
    if (desk.slot > 0 || desk.channel < 0) return;
    if (pooled) write_sums(pooled, pooled_table, 0, channel, tally);
#if BACKWARD
    write_parameter_gradients(dweight, dbias, channel, tally, saved[INVERSE_DEVIATION * channels + channel]);
#else
    // All channels have the same count.
    if (channel == 0) *pooled_counts = tally.count;
    if (channel == 0 && batches) *batches += 1;
#endif
}
