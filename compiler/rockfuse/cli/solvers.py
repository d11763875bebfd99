"""`rockfuse solvers`"""

from __future__ import annotations

from dataclasses import asdict

from rockfuse import api
from rockfuse.build import compilation
from rockfuse.build.options import Options
from rockfuse.build.workers.protocol import Offer
from rockfuse.cli import models, subjects
from rockfuse.cli.output import print_json, print_table


def command(
    subject: subjects.Subject,
    target: models.Target = None,
    allow_tf32: models.AllowTf32 = False,
    input_shape: models.InputShapes = None,
    as_json: models.AsJson = False,
) -> None:
    """List the solvers for each convolution, with the reason where one does not apply."""
    found: dict[str, list[Offer]] = {}
    for source, options in subjects.read(
        subject, Options(api.resolve_target(target), allow_tf32), None, input_shape
    ):
        found |= compilation.offers(source, options)
    if as_json:
        print_json({problem: list(map(asdict, offers)) for problem, offers in found.items()})
        return
    for problem, offers in found.items():
        print(problem)
        print_table(["", "solver", "use", "estimate", "reason"], map(_row, offers))
    if not found:
        print("There is no convolution.")


def _row(offer: Offer) -> list[object]:
    use = "on request" if offer.reason else "chosen" if offer.chosen else "possible"
    estimate = offer.estimated_seconds and f"{offer.estimated_seconds * 1e6:.1f} us"
    return ["", offer.solver, use if offer.applies else "no", estimate, offer.reason]
