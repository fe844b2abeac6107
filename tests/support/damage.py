"""Valid files with one thing wrong: a node of the document, or a run of its bytes."""

import copy

DROP, REPEAT = "<drop the node>", "<repeat the node>"
NUMBERS = [0, -1, 1, 2, 3, 7, 64, 4096, 2**31 - 1, 2**31, 2**64, 10**400, 0.5, 128.0, float("inf"), float("nan")]
TEXTS = ["", "x", "auto", "int4", "fp32", "e4m3", "acc + x[n]", "gate * up", "a\0b", "\ud800", "x" * 300]
ODD = [DROP, REPEAT, None, True, False, [], {}, [[]], [0], [1, 1], ["x"], {"x": 1}, *NUMBERS, *TEXTS]


def paths(value):
    steps = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [(step, *rest) for step in steps for rest in [(), *paths(value[step])]]


def changed(document, path, value):
    place = document = copy.deepcopy(document)
    for step in path[:-1]:
        place = place[step]
    if value == DROP:
        del place[path[-1]]
    elif value != REPEAT:
        place[path[-1]] = value
    elif isinstance(place, list):
        place.append(place[path[-1]])
    return document


def spliced(data, start, length, patch):
    start %= len(data)
    return data[:start] + patch + data[start + length :]
