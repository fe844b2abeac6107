"""Checkpoints packed one integer at a time, as the sources of AutoAWQ, AutoGPTQ and GPTQModel define them."""

import numpy


def words(fields, bits):
    """Each row as one little-endian integer, cut into int32."""
    rows = (
        sum(int(x) << bits * i for i, x in enumerate(row)).to_bytes(len(row) * bits // 8, "little") for row in fields
    )
    return numpy.stack([numpy.frombuffer(row, "<i4") for row in rows])


def awq(values):
    return words(values.reshape(len(values), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape), 4)


def gptq(codes, zeros, bits, checkpoint_format):
    qzeros = words((zeros - (checkpoint_format == "gptq_by_field")) % 2**bits, bits)
    if checkpoint_format == "gptqmodel_3bit":
        qzeros -= numpy.resize(numpy.array([0o4444444444, 0o22222222222, 0o11111111111]), qzeros.shape).astype("int32")
    elif checkpoint_format == "gptq" and bits != 3:
        qzeros -= {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
    elif checkpoint_format == "gptq":
        runs = (int.from_bytes(run.tobytes(), "little") - int("1" * 32, 8) for run in qzeros.reshape(-1, 3))
        data = b"".join((run % 2**96).to_bytes(12, "little") for run in runs)
        qzeros = numpy.frombuffer(data, "<i4").reshape(qzeros.shape).copy()
    return words(codes.T, bits).T, qzeros


def layer(depth, columns, bits, group_size, shuffled=False):
    """Random codes, zeros, scales and groups, and the weights that they stand for."""
    random = numpy.random.default_rng(0)
    groups = numpy.arange(depth, dtype="int32") // (group_size or depth)
    groups = random.permutation(groups) if shuffled else groups
    codes, zeros = (random.integers(2**bits, size=(rows, columns)) for rows in (depth, groups.max() + 1))
    scales = random.uniform(0.01, 0.02, zeros.shape).astype("float16")
    return codes, zeros, scales, groups, ((codes - zeros[groups]) * scales[groups].astype(float)).astype("float16")
