// What follows the normalization. A further activation needs a case in each function here, in cpu_formula.py and in
// plain.py, and its name in problem.py.

enum { IDENTITY, RELU, SILU };

// Backward must get the very bits that forward did, or ReLU's step would fall elsewhere.
INLINE real affine(real centred, real gain, real bias) { return fma(centred, gain, bias); }

// ReLU lets NaN through.
INLINE bool passes_relu(real z) { return !(z <= 0); }

INLINE real activate(real z)
{
    if (ACTIVATION == RELU) return passes_relu(z) ? z : 0;
    if (ACTIVATION == SILU) return silu(z);
    return z;
}

INLINE real activation_gradient(real dy, real z)
{
    if (ACTIVATION == RELU) return passes_relu(z) ? dy : 0;
    if (ACTIVATION == SILU) return dy * silu_slope(z);
    return dy;
}
