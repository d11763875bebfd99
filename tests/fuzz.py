"""Seeded mutations of driver lines and of a program file. Only an rf.Error may come of them.

python tests/fuzz.py --count 100000
"""

import argparse
import io
import json
import random
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import rockfuse as rf
from rockfuse.miopen import jobs, lines
from rockfuse_runtime import archive
from rockfuse_runtime.loader import read_program
from samples import SAMPLES

LINES = [
    "./bin/MIOpenDriver convfp16 -n 2 -c 8 -H 9 -W 9 -k 16 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -g 2 -F 1",
    "conv --spatial_dim 3 -m trans --in_d 4 --fil_d 2 -Y 1 -u 2 -I NDHWC -z same -S 1 -b 1 -s 1",
    "convint8 -I NCHW -f GNC01 -O N01GC -L 4 -Z 1 -l 2 -j 2 -t 1 -i 10 -V 1",
    "CBAInferfp16 -F 4 -n 2 -c 8 -H 8 -W 8 -k 8 -y 1 -x 1 -m 3 -A 0.5",
    "rnnfp16 -m lstm -n 5,4,2 -k 6 -W 8 -H 16 -l 2 -r 1 -b 1 -U 1 -P 0.2 -F 4 -p 0",
    "MIOpen(HIP): Command [Log] MIOpenDriver conv -c 4 -k 1 -g 4 -m trans -M 0 -S 137 -G 1",
    "['MIOpenDriver', 'CAInfer', '-J', '5', '-n', 2] and MIOpenDriver: CBAInfer -J 2 -m 1 -I 0.",
    "rnn_seq -n 3 -k 6 -K 5,3 -I 1 -m gru -F 2 -U 1 -P 0.5 -L 3000000000 -l 2",
    "bnormfp16fp32 -n 2 -c 4 -D 2 -H 3 -W 3 -m 1 -b 1 -F 0 -s 1 -r 1 -f 10 -x 0 -y 6 -L NDHWC",
    "poolfp16 --input 2x3x5x5,75x1x15x3 -y 3 -x 2 -p 1 -u 2 -m avg -z default -F 0",
    "pool -d 3 -n 2 -c 2 -D 4 -H 5 -W 5 -Z 2 -s 2 -o 1 -m max -z same",
    "gemm -b 2 -m 5 -n 6 -k 7 -C 1 -u 1 -A 2 -B 1 -F 7",
    "activbfp16 -n 2 -c 3 -H 4 -W 4 -m 6 -A 1 -B 2 -G 0.5",
    "softmax -n 2 -c 5 -H 2 -W 2 -a 2 -m 0 -A 2 -B 1 -L NHWC",
    "layernormfp32 -n 2 -c 3 -W 8 -o 1 -m 1 -e 0.1 -F 2",
    "groupnorm -n 2 -c 8 -H 3 -W 3 -g 2 -m 1 -F 0",
]
WORDS = "0 -1 1 2 7 65536 2147483647 2147483648 1e9 nan inf 0x10 1,2 , -- - = -n=3".split()
WORDS += ["''", *'"\\\u0663\u00b2\0\n']
WORDS += ["9" * 30, "9" * 5000, *(word for line in LINES for word in line.split())]
VALUES = [None, True, -1, 0, 1, 3, 1 << 31, 1 << 70, 0.5, "", "batch", "\0", [], [0], [[]], {}]


def mutated_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        # A zip's structure lies at its end.
        at = (
            rng.randrange(len(data)) if rng.random() < 0.5 else -rng.randint(1, min(len(data), 900))
        )
        data[at : at + rng.choice([1, 1, 1, 9])] = rng.randbytes(rng.choice([1, 1, 1, 4]))
    return bytes(data)


def driver_line(seed):
    rng = random.Random(seed)
    words = rng.choice(LINES).split()
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(words))
        words[at : at + rng.choice([0, 1, 1, 1, 2])] = rng.sample(WORDS, rng.choice([0, 1, 1, 1]))
    data = " ".join(words).encode(rng.choice(["utf-8", "utf-8", "utf-16"]))
    with suppress(rf.Error), warnings.catch_warnings(action="ignore"):
        for line in lines.commands(
            lines.decode(mutated_bytes(rng, data) if seed % 8 == 0 else data)
        ):
            jobs.read(line).problem.graph()


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def with_mutated_manifest(rng, data):
    """Its checksum is put right, so that the checks behind that one are reached."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        manifest = json.loads(old.read(archive.MANIFEST))
        digests, described = manifest["sha256"], manifest["program"]
        for holder, key in rng.sample(every := list(places(manifest)), rng.randint(1, 2)):
            other, at = rng.choice(every)
            holder[key] = json.loads(json.dumps(rng.choice([*VALUES, other[at]])))
        digests["program"] = archive._digest(described)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == archive.MANIFEST else old.read(name))
    return out.getvalue()


def program_file(seed, folder):
    rng, path = random.Random(seed), folder / "mutant.rfp"
    mutate = with_mutated_manifest if seed % 2 else mutated_bytes
    path.write_bytes(mutate(rng, (SAMPLES / "program.rfp").read_bytes()))
    with suppress(rf.Error):
        program = read_program(path)
        assert seed % 2 or program == read_program(SAMPLES / "program.rfp")
        assert repr(program) and all(it.grid(program.symbols) for it in program.kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000)
    count, faults = parser.parse_args().count, {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(count):
            for kind, case in {
                "line": driver_line,
                "file": lambda it: program_file(it, Path(folder)),
            }.items():
                try:
                    case(seed)
                except Exception as error:
                    if faults.setdefault((kind, repr(error)[:40]), seed) == seed:
                        print(f"{kind} {seed}: {error!r:.200}", flush=True)
    print(f"{count} lines and {count} files gave {len(faults)} kinds of fault")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
