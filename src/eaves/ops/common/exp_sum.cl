// The sum of a row's exponentials, taken relative to the row's maximum. Softmax and the losses share it, and
// exp_sum.py is its counterpart for the CPU.
//
// The maximum's own term is exactly 1. Beside it, a sum would lose the digits of the small terms, and those digits are
// the whole log-probability of a dominant entry. So terms of 1 are counted apart, and the result is the sum's *excess*
// over 1, which goes to log1p. A row without any terms has an excess of -1.

typedef struct {
    real sum;   // The terms below 1.
    real ties;  // How many entries equal the maximum.
} ExpSum;

// What to subtract from a row. Subtracting -inf from itself would make NaN of a part that holds nothing else.
INLINE real shift_below(real maximum) { return maximum != -INFINITY ? maximum : 0; }

// Add the term of an entry that lies `gap` below the maximum. `root` is the term's square root: as a square inside the
// addition, a term below the normal range still counts.
INLINE void add_exp(ExpSum *terms, real gap, real root)
{
    if (gap == 0) terms->ties += 1;
    else terms->sum = fma(root, root, terms->sum);
}

// Add a part of the row whose own maximum lies `gap` below the row's, and whose own sum is 1 + excess.
INLINE void add_exp_part(ExpSum *terms, real gap, real root, real excess)
{
    if (gap == 0) terms->sum += excess, terms->ties += 1;
    else terms->sum = fma(root, root * (excess + 1), terms->sum);
}

INLINE real excess_of(const ExpSum terms) { return terms.sum + (terms.ties - 1); }
