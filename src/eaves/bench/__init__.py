"""Times the layers beside a copy and their peers, and checks each result. This is what `eaves bench` runs.

Only the command and its JSON are public. To tune a kernel, a script may call:

    from eaves.bench.devices import open_device
    from eaves.bench.measure import measure

    result = measure({"op": "softmax", "shape": [4096, 1000], "dtype": "bfloat16"}, open_device("cuda"))
    print(result.timings["eaves"]["forward"].share, result.kernels, result.failures)
"""
