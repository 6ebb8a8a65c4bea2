"""Rules for the text of GPU kernels that no run can be relied on to show."""

import re
from pathlib import Path

import eaves

KERNEL = re.compile(r"^KERNEL (\w+)\((.*?)\)\n\{(.*?)^\}", re.MULTILINE | re.DOTALL)

# These two start early only after `link`, which writes neither array. Whatever wrote them ended before `link` began.
SETTLED_EARLIER = {"along_time": {"x"}, "along_time_backward": {"x", "dy"}}


def test_a_kernel_that_starts_early_has_no_const_restrict_pointer_to_what_may_still_be_written():
    """The compiler takes such memory for constant, and may load it before `wait_for_previous_kernel`."""
    found = {}
    for path in Path(eaves.__file__).parent.rglob("*.cl"):
        # A kernel may wait inside a function from one of the files that it includes.
        text = path.read_text("utf-8")
        included = [(path.parent / name).read_text("utf-8") for name in re.findall(r'#include "(.+)"', text)]
        if any("wait_for_previous_kernel" in each for each in (text, *included)):
            for name, parameters, _ in KERNEL.findall(text):
                found[name] = found.get(name, set()) | {*re.findall(r"const \w+ \*RESTRICT (\w+)", parameters)}
    assert {name: pointers for name, pointers in found.items() if pointers} == SETTLED_EARLIER
