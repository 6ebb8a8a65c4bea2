"""Score real text with a pretrained DistilGPT2 through `eaves.cross_entropy`. Needs `pip install transformers`.

python examples/perplexity.py [FILE]
"""

import sys
from pathlib import Path

import torch
from torch.utils.benchmark import Timer
from transformers import AutoModelForCausalLM, AutoTokenizer

import eaves
import eaves.nn

MODEL = "distilbert/distilgpt2"

path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "LICENSE"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).requires_grad_(False)
text = " ".join(path.read_text("utf-8").split())
tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, return_tensors="pt").input_ids.to(device)
logits, target = model(tokens).logits[0, :-1], tokens[0, 1:]

print(f"{path.name}: {len(logits)} tokens, a vocabulary of {logits.shape[1]:,}, on {device}")
for name, loss in (("eaves", eaves.cross_entropy), ("torch", torch.nn.functional.cross_entropy)):
    names = {"loss": loss, "logits": logits, "target": target}
    timer = Timer("loss(logits, target)", globals=names, num_threads=torch.get_num_threads())
    perplexity, seconds = loss(logits, target).exp(), timer.blocked_autorange(min_run_time=1).median
    print(f"{name}  perplexity {perplexity:.4f}  cross_entropy {seconds * 1e3:.3f} ms")

# After one line, the model computes its own loss with Eaves.
model = eaves.nn.convert(model)
print(f"converted model  perplexity {model(tokens, labels=tokens).loss.exp():.4f}")
