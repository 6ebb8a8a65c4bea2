"""Score real text with pretrained GPT-2 through `eaves.log_softmax`. Needs `pip install transformers`.

python examples/perplexity.py [FILE]
"""

import sys
from pathlib import Path

import torch
from torch.utils.benchmark import Timer
from transformers import AutoModelForCausalLM, AutoTokenizer

import eaves

MODEL = "distilbert/distilgpt2"

path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "LICENSE"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
text = " ".join(path.read_text().split())
tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, return_tensors="pt").input_ids.to(device)
with torch.no_grad():
    logits = model(tokens).logits[0, :-1]

print(f"{path.name}: {len(logits)} tokens, a vocabulary of {logits.shape[1]:,}, on {device}")
for name, log_softmax in (("eaves", eaves.log_softmax), ("torch", torch.log_softmax)):
    perplexity = (-log_softmax(logits, -1).gather(1, tokens[0, 1:, None]).mean()).exp()
    timer = Timer("f(x, -1)", globals={"f": log_softmax, "x": logits}, num_threads=torch.get_num_threads())
    seconds = timer.blocked_autorange(min_run_time=1).median
    print(f"{name}  perplexity {perplexity:.4f}  log_softmax {seconds * 1e3:.3f} ms")
