"""Python imports this as it starts, in every process of a job under `vramscope fit`."""

import importlib.machinery
import importlib.util
import os
import sys

import vramscope_fit


def run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    found = importlib.machinery.PathFinder.find_spec(
        __name__, [folder for folder in sys.path if folder != here]
    )
    if found and found.loader:
        found.loader.exec_module(importlib.util.module_from_spec(found))


vramscope_fit.start()
run_the_one_that_this_hides()
