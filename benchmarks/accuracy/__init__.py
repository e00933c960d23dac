"""Small models whose labels are proven by training: init faults, look-alikes, and healthy ones that fool monitors."""

from benchmarks.accuracy.faults import INIT_FAULTS
from benchmarks.accuracy.healthy import HEALTHY
from benchmarks.accuracy.lookalikes import LOOK_ALIKES

CASES = [*INIT_FAULTS, *LOOK_ALIKES, *HEALTHY.values()]
