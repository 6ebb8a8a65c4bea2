"""Fusing a batch norm with the add and the activation that follow it in a block's `forward`.

`vetting` refuses code whose effects a trace would miss, `tracing` records the rest as a torch.fx graph and the
conditions under which it holds, `patterns` rewrites the graph, `codegen` turns it into a guarded `forward`,
and `blocks` gives that to the block.
"""
