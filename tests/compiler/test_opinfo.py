"""PyTorch's own operator samples through the graph API: values and gradients, right or refused."""

import random
import re

import pytest
import torch

import opinfo
import rockfuse as rf
import support

# All that may be refused. Any other refusal is a failure.
REFUSALS = re.compile(
    "unknown element type 'float64'"
    "|needs float32, float16, bfloat16 or int8 operands"
    "|narrow: start must be an integer"
    "|one_hot: needs num_classes"
    "|embedding: max_norm"
    "|norm: .* not 'nuc'"
    r"|batch_norm: .* its shape is \(0,\)"
    r"|tensordot: .* sizes of \(1, 1, 1\)"
)
# What may be refused besides where sizes are open: a count of results would depend on the call.
OPEN_REFUSALS = re.compile(
    f"{REFUSALS.pattern}"
    # PyTorch lets these have the wrong rank where they are empty.
    r"|batch_norm: .* its shape is \(\w+,\)|gather: .* as many axes|cat: dim . is out of range"
    "|unbind: .* counts the results"
    "|split: how many parts"
    "|chunk: .* gives fewer than"
    "|cross: needs an axis of size 3, .* dim is None"
)
SAMPLES_IN_A_GRAPH = 24
each_op = pytest.mark.parametrize("op", opinfo.OPS, ids=lambda op: op.full_name)


def all_samples(op):
    return [sample for dtype in opinfo.TYPES for sample in opinfo.samples(op, dtype)]


def accepted(samples, allowed=REFUSALS):
    kept = []
    for sample in samples:
        try:
            if sample.build(graph := rf.Graph(), inputs := {}):
                if sample.open_size:  # a call may break a condition
                    rf.reference(graph, inputs)
                kept.append(sample)
        except rf.Error as error:
            # An Error has a cause only where no check of ours explains the failure.
            assert re.search(allowed, str(error)) and not error.__cause__, f"{sample}: {error}"
    return kept


def check(samples, target=None):
    """In the reference, or compiled for `target`. Samples share graphs to save time."""
    faults = []
    for first in range(0, len(samples), SAMPLES_IN_A_GRAPH):
        graph, inputs, group = rf.Graph(), {}, samples[first : first + SAMPLES_IN_A_GRAPH]
        names = [sample.build(graph, inputs, f"s{number}_") for number, sample in enumerate(group)]
        outputs = (
            support.run(rf.compile(graph, target), inputs)
            if target
            else rf.reference(graph, inputs)
        )
        for sample, own in zip(group, names, strict=True):
            if fault := sample.fault([outputs[name] for name in own]):
                faults.append(f"{sample}: {fault}")
    assert not faults, "\n".join(faults)


def share(samples, count):
    return random.Random(0).sample(samples, min(count, len(samples)))


@pytest.fixture(scope="module")
def few_of_each_op():
    return [sample for op in opinfo.OPS for sample in share(opinfo.samples(op, torch.float32), 3)]


def test_a_share_in_the_reference(few_of_each_op):
    check(accepted(few_of_each_op))


def test_a_share_compiled(one_target, few_of_each_op):
    check(accepted(share(few_of_each_op, SAMPLES_IN_A_GRAPH)), one_target)


def test_a_share_with_an_open_size(few_of_each_op):
    opened = [variant for sample in few_of_each_op for variant in sample.with_open_sizes()]
    check(accepted(share(opened, 150), OPEN_REFUSALS))


@pytest.mark.slow
@each_op
def test_every_sample(one_target, op):
    samples = accepted(all_samples(op))
    check(samples)
    # Only the max pools have more: thousands, every combination of their arguments.
    check(share(samples, 256), one_target)


@pytest.mark.slow
@each_op
def test_no_bound_reaches_a_value(one_target, op):
    samples = share(opinfo.samples(op, torch.float32), 100)
    opened = accepted(
        [variant for sample in samples for variant in sample.with_open_sizes()], OPEN_REFUSALS
    )
    check(opened)
    check(share(opened, 4), one_target)


@pytest.mark.slow
def test_the_refused_share_does_not_grow():
    samples = [sample for op in opinfo.OPS for sample in all_samples(op)]
    refused = sum(not accepted([sample]) for sample in samples)
    assert refused <= 358, f"{refused} of {len(samples)}"


def test_what_pytorch_refuses_raises_nothing_but_an_error():
    mistakes = [sample for op in opinfo.OPS for sample in opinfo.mistakes(op)]
    assert len(accepted(mistakes, allowed="")) < len(mistakes) / 5
