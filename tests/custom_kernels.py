"""Gives a program of one kernel another, which `tile_kernels` builds in a process of its own."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache


@cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(builder, *arguments):
    return getattr(importlib.import_module("tile_kernels"), builder)(*arguments)


def with_kernel(program, builder, *arguments):
    (kernel,) = program.kernels
    built = _process().submit(_call, builder, kernel.source, *arguments).result(timeout=120)
    return replace(program, kernels=(built,))
