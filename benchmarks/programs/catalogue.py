"""Every program, in the order of its file."""

from benchmarks.programs import incidents
from benchmarks.programs.long_runs import generative, reinforcement, supervised
from benchmarks.programs.mistakes import data, evaluation, graph, loop, loss, settings, shapes
from benchmarks.programs.program import Program

MISTAKES = (loss, graph, loop, settings, data, shapes, evaluation)
LONG_RUNS = (supervised, reinforcement, generative)
PROGRAMS = [
    program
    for module in (*MISTAKES, incidents, *LONG_RUNS)
    for program in vars(module).values()
    if isinstance(program, Program)
]
