"""Train with batch statistics over all ranks, and a classifier whose classes are split over them.

torchrun --standalone --nproc-per-node 3 examples/distributed.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import eaves

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
rank, ranks = dist.get_rank(), dist.get_world_size()


def say(message: str) -> None:
    if rank == 0:
        print(message, flush=True)


# Synchronized batch norm: each rank has a batch of another size.
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 1))
model = nn.parallel.DistributedDataParallel(eaves.nn.convert(layers, sync=True).to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
torch.manual_seed(1 + rank)
for step in range(101):
    x = torch.randn(16 + 8 * rank, 8, device=device)
    loss = (model(x)[:, 0] - x[:, 0].abs()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 25 == 0:
        say(f"step {step:3}  loss {loss.item():.4f}")

variances = [torch.empty(64, device=device) for _ in range(ranks)]
dist.all_gather(variances, layers[1].running_var)
say(f"running statistics agree on all {ranks} ranks: {all(torch.equal(variances[0], other) for other in variances)}")

# Sharded log-softmax: each rank needs only its slice of the vocabulary. The whole is here just to compare.
torch.manual_seed(0)
logits = torch.randn(4, 50_257).to(device)
ours = eaves.distributed.log_softmax(logits.tensor_split(ranks, -1)[rank])
error = (ours - logits.double().log_softmax(-1).tensor_split(ranks, -1)[rank]).abs().max()
say(f"sharded log-softmax is within {error.item():.1e} of the whole")
dist.destroy_process_group()
