"""CPU kernels: a small vector language, its compiler, and threads."""
