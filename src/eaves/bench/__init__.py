"""Times the layers beside a copy and their peers, and checks each result. This is what `eaves bench` runs.

From a tuning script:

    from eaves.bench.devices import open_device
    from eaves.bench.measure import measure

    result = measure({"op": "softmax", "shape": [4096, 1000], "dtype": "bfloat16"}, open_device("cuda"))
    print(result.timings["eaves"]["forward"].share, result.kernels, result.failures)
"""
