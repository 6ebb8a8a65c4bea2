// The sums over a part of a row, and how they merge. cpu/partial.py is the counterpart.
//
// A thread reads a chunk of its row, raises its maximum, and sums the chunk's terms below that. Then it merges what it
// had so far. So x is read once, and no sum runs long enough to drift. All terms of a sum have one sign.
#include "formula.cl"

// No formula has both the entropy and label smoothing, so they share a sum of gaps with weights of their own.
typedef struct {
    real maximum;     // That of x. The others are relative to it.
    real excess;      // The sum of exp(gap), less 1.
    real depth;       // The sum of -gap * exp(gap) for the entropy, or of -gap * weight for label smoothing.
    real weight_sum;  // Only label smoothing needs it.
} Sums;

// What a part knows of its row's target. Parts merge these by adding.
typedef struct {
    real x, weight;  // The target's, or 0 where another part has it.
    real hits;       // How many parts have it.
    real classes;
} TargetEntry;

// In memory, these are fields that lie `rows` apart.
typedef struct {
    Sums sums;
    TargetEntry entry;
} Partial;

#define PARTIAL_FIELDS 8

// Sums in the making. A formula needs the first TERM_FIELDS of these reals.
typedef struct {
    ExpSum exp;
    real depth, weight_sum;
} Terms;

#define TERM_FIELDS (SMOOTHS ? 4 : ENTROPY ? 3 : 2)

INLINE Sums no_sums()
{
    const Sums sums = {-INFINITY, -1, 0, 0};
    return sums;
}

INLINE Sums sums_of(real maximum, const Terms terms)
{
    const Sums sums = {maximum, excess_of(terms.exp), terms.depth, terms.weight_sum};
    return sums;
}

INLINE void add_term(Terms *terms, real gap, real weight)
{
    const real root = quick_exp_of_half(gap);
    add_exp(&terms->exp, gap, root);
    if (ENTROPY) terms->depth -= fmax(gap, LOWEST_GAP) * root * root;
    if (SMOOTHS && weight != 0) terms->depth -= gap * weight, terms->weight_sum += weight;
}

INLINE void add_part(Terms *terms, const Origin origin, const Sums part, const Scalars scalars)
{
    const real gap = gap_below(origin, part.maximum, scalars), root = quick_exp_of_half(gap);
    add_exp_part(&terms->exp, gap, root, part.excess);
    if (ENTROPY) terms->depth += (part.depth - fmax(gap, LOWEST_GAP) * (1 + part.excess)) * root * root;
    if (SMOOTHS) terms->depth += part.depth - (part.weight_sum != 0 ? gap * part.weight_sum : 0);
    if (SMOOTHS) terms->weight_sum += part.weight_sum;
}

// The sums so far, with `count` more logits. One that lies beyond the row is -inf, and has a weight of 0.
INLINE Sums with_chunk(const Sums sums, const real *x, const real *weights, const int count, const Scalars scalars)
{
    real maximum = sums.maximum;
    EACH(i, count) maximum = fmax(maximum, x[i]);
    const Origin origin = origin_at(maximum, scalars);
    Terms terms = {{0, 0}, 0, 0};
    EACH(i, count) add_term(&terms, gap_below(origin, x[i], scalars), weights[i]);
    add_part(&terms, origin, sums, scalars);
    return sums_of(maximum, terms);
}

// The sums of a whole team. `scratch` holds 4 * TEAM_SCRATCH reals.
INLINE Sums team_sums(const Sums own, const int team, const Scalars scalars, LOCAL real *scratch)
{
    if (team == 1) return own;
    real maximum = own.maximum;
    team_reduce(MAX, &maximum, 1, team, scratch);
    Terms terms = {{0, 0}, 0, 0};
    add_part(&terms, origin_at(maximum, scalars), own, scalars);
    team_reduce(SUM, (real *)&terms, TERM_FIELDS, team, scratch);
    return sums_of(maximum, terms);
}

// The entry of a row's first part, which speaks for all the classes of x. `x` is the target's logit.
INLINE TargetEntry entry_of(const Row row, real x, GLOBAL const weight_t *weight, const Sizes sizes)
{
    TargetEntry entry = {0, 0, 0, (real)sizes.classes};
    if (holds_target(row, sizes)) entry.x = x, entry.weight = weight_of(weight, row.target), entry.hits = 1;
    return entry;
}
