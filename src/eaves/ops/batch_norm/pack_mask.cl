#include "activation.cl"

// ReLU's mask from the result, for shapes whose vectors do not fill whole bytes. A thread makes one byte.
KERNEL pack_mask(GLOBAL const out_t *out, GLOBAL uchar *mask, i64 size)
{
    const i64 byte = group_id() * GROUP + thread_id();
    const int held = clamp_i64(size - byte * VEC, 0, VEC);
    await_previous_kernel();
    if (held == 0) return;
    out += byte * VEC;
    const bool is_whole = held == VEC && (u64)out % (VEC * sizeof(out_t)) == 0;
    const Vec values = unpack(out, is_whole ? fetch(out) : fetch_lanes(out, 0, held, 0));
    uint bits = 0;
    EACH_LANE(lane) bits |= (uint)passes_relu(values.at[lane]) << lane;
    mask[byte] = bits;
}
