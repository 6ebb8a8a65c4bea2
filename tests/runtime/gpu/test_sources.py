"""Rules for the text of GPU kernels that no run can be relied on to show."""

import re
from pathlib import Path

import eaves

KERNEL = re.compile(r"^KERNEL (\w+)\((.*?)\)\n\{(.*?)^\}", re.MULTILINE | re.DOTALL)

# Whatever wrote these arrays has ended before the launches begin that the kernel can overlap.
SETTLED_EARLIER = {
    # They start early only after `link`, which writes nothing but the links.
    ("row_conv", "along_time"): {"x"},
    ("row_conv", "along_time_backward"): {"x", "dy"},
    # It starts early only after its own first pass and the merge, and neither writes a parameter.
    ("layer_norm", "forward"): {"weight", "bias"},
}


def test_a_kernel_that_starts_early_has_no_const_restrict_pointer_to_what_may_still_be_written():
    """The compiler takes such memory for constant, and may load it before `wait_for_previous_kernel`."""
    found = {}
    for path in Path(eaves.__file__).parent.rglob("*.cl"):
        # A kernel may wait inside a function from one of the files that it includes.
        text = path.read_text("utf-8")
        included = [(path.parent / name).read_text("utf-8") for name in re.findall(r'#include "(.+)"', text)]
        if any("wait_for_previous_kernel" in each for each in (text, *included)):
            for name, parameters, _ in KERNEL.findall(text):
                layer = path.parents[1].name
                found.setdefault((layer, name), set()).update(re.findall(r"const \w+ \*RESTRICT (\w+)", parameters))
    assert {name: pointers for name, pointers in found.items() if pointers} == SETTLED_EARLIER
