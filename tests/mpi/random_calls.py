"""An mpi4py program of seeded, random calls. Rank 0 writes the hashes of all ranks' results for each."""

import hashlib
import random
import sys

import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
RANK, SIZE = comm.rank, comm.size
NUMBERS = {"b": MPI.SIGNED_CHAR, "i": MPI.INT, "l": MPI.LONG, "f": MPI.FLOAT, "d": MPI.DOUBLE}


def data(seed, count, code="B"):
    return np.random.default_rng([seed, RANK]).integers(0, 4 if code != "B" else 256, count).astype(code)


def datatype(rng, depth, base):
    """Make one with no overlap, whose bytes lie within its extent."""
    if not depth:
        return base
    old, count, length = datatype(rng, depth - 1, base), rng.randint(1, 4), rng.randint(1, 3)
    places = rng.sample(range(0, 5 * count, 5), count)
    lengths, sizes = [rng.randint(1, 4) for _ in places], [rng.randint(2, 5) for _ in range(length)]
    other, order = rng.choice([base, base, MPI.SHORT, MPI.DOUBLE_INT]), rng.choice([MPI.ORDER_C, MPI.ORDER_F])
    spread = rng.choice([MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC]), MPI.DISTRIBUTE_CYCLIC
    made = rng.choice(
        [
            lambda: old.Create_contiguous(count),
            lambda: old.Create_vector(count, length, length + rng.randint(0, 2)),
            lambda: old.Create_hvector(count, length, length * old.extent + 8),
            lambda: old.Create_indexed(lengths, places),
            lambda: old.Create_indexed_block(length, places),
            lambda: old.Create_subarray(sizes, [n - 1 for n in sizes], [n % 2 for n in sizes], order),
            lambda: old.Create_darray(
                4, count - 1, [5, 7], spread, [MPI.DISTRIBUTE_DFLT_DARG, 2], [2, 2], order
            ),
            lambda: MPI.Datatype.Create_struct([2, count], [0, 32], [other, old]),
        ]
    )()
    return made.Create_resized(0, -(-made.true_ub // 8) * 8 + rng.choice([0, 0, 8]))


def derived_types(rng, seed):
    kind = datatype(rng, rng.randint(1, 3), rng.choice(list(NUMBERS.values()))).Commit()
    count, status = rng.choice([1, 3, 1 + 400_000 // kind.extent]), MPI.Status()
    x, packed, shifted = (
        data(seed, count * kind.extent),
        np.zeros(count * kind.size, "B"),
        data(0, (count + 1) * kind.extent),
    )
    kind.Pack(x, packed, 0, comm)
    comm.Sendrecv([x, kind], (RANK + 1) % SIZE, 0, [shifted, kind], (RANK - 1) % SIZE, 0, status)
    comm.Allgather([x, count, kind], [everyone := data(1, SIZE * x.size), count, kind])
    places = [i * x.size for i in range(SIZE)]
    comm.Alltoallw(
        [everyone, [count] * SIZE, places, [kind] * SIZE],
        [swapped := data(2, everyone.size), [count] * SIZE, places[::-1], [kind] * SIZE],
    )
    comm.Ibcast([x, kind], seed % SIZE).Wait()
    numbers = kind.size, kind.Get_true_extent(), status.Get_count(kind), status.Get_elements(kind)
    return numbers, packed, shifted, everyone, swapped, x


def uneven_calls(rng, seed):
    code, scale, root = rng.choice("bid"), rng.choice([1, 1, 9000]), rng.randrange(SIZE)
    table = np.array([[scale * rng.randint(0, 3) for _ in range(SIZE)] for _ in range(SIZE)])

    def spec(counts, salt):
        """Each rank takes a form of its own."""
        places = [3 * scale * ((i + seed) % SIZE) for i in range(SIZE)]
        x, form = data(salt, 3 * scale * SIZE, code), (seed + RANK + salt) % 4
        lists = [
            (counts, np.array(places)),
            (counts.tolist(), places),
            (tuple(counts), places),
            (counts, places),
        ]
        return [x, lists[form]] if form == 3 else [x, *lists[form], NUMBERS[code]]

    def call(name, *args):
        is_started = seed % 3 == 0
        request = getattr(comm, f"I{name.lower()}" if is_started else name)(*args)
        return [
            request.Wait() if is_started else None,
            *(x[0] if isinstance(x, list) else x for x in args[:2]),
        ]

    own = table[0][RANK]
    return [
        *call("Gatherv", data(seed, own, code), spec(table[0], 1), root),
        *call("Scatterv", spec(table[0], 2), data(3, own, code), root),
        *call("Allgatherv", data(seed, own, code), spec(table[0], 4)),
        *call("Allgatherv", MPI.IN_PLACE, spec(table[0], 5))[2:],
        *call("Alltoallv", spec(table[RANK], 6), spec(table[:, RANK], 7)),
        *call("Scatter", data(8, SIZE * scale, code), data(9, scale, code), root),
        *call("Reduce_scatter", data(seed, table[1].sum(), code), data(9, table[1][RANK], code), table[1]),
    ]


def reductions(rng, seed):
    count, code = rng.choice([0, 1, 5, 30_000]), rng.choice("bilfdg")
    names = ["SUM", "PROD", "MIN", "MAX", *["LAND", "LOR", "LXOR", "BAND", "BXOR"] * (code in "bil")]
    op, results = getattr(MPI, rng.choice(names)), [data(1, count, code) for _ in range(4)]
    comm.Allreduce(data(seed, count, code), results[0], op)
    comm.Allreduce(MPI.IN_PLACE, results[1], op)
    own = data(seed, count, code)  # mpi4py does not keep it alive
    comm.Ireduce(own, results[2], op, seed % SIZE).Wait()
    comm.Scan(data(seed, count, code), results[3], op)
    pairs = np.zeros(count, np.dtype("d,i", align=True))
    pairs["f0"], pairs["f1"] = data(seed, count, "d"), data(seed + 1, count, "i")
    comm.Allreduce(MPI.IN_PLACE, [pairs, MPI.DOUBLE_INT], rng.choice([MPI.MINLOC, MPI.MAXLOC]))

    def multiply(left, right, _):
        a, b = (np.frombuffer(own, "l").reshape(-1, 2, 2) for own in (left, right))
        b[...] = a @ b

    matrix, product = MPI.LONG.Create_contiguous(4).Commit(), MPI.Op.Create(multiply)
    comm.Scan(MPI.IN_PLACE, [matrices := data(seed, 4 * count, "l"), matrix], product)
    product.Free()
    objects = comm.allreduce([RANK] * (1 + 20 * count)), comm.reduce([RANK] * 20 * count, root=seed % SIZE)
    return (
        *(x.tolist() for x in (*(results if RANK else results[:3]), pairs, matrices)),
        objects,
        comm.exscan([RANK]),
    )


def grids(rng, seed):
    dims = MPI.Compute_dims(SIZE, rng.randint(1, 3))
    grid = comm.Create_cart(dims, [rng.random() < 0.5 and length > 2 for length in dims])
    line, got = grid.Sub([axis == seed % len(dims) for axis in range(len(dims))]), data(0, 4 * len(dims), "i")
    grid.Neighbor_alltoall(data(seed, got.size, "i"), got)
    results = got, grid.topo, grid.Shift(0, 1), line.allgather(RANK), grid.neighbor_allgather(RANK)
    line.Free(), grid.Free()
    return results


with open(sys.argv[1] if RANK == 0 else "/dev/null", "w") as file:
    for seed in range(int(sys.argv[2])):
        for case in (derived_types, uneven_calls, reductions, grids):
            results = case(random.Random(seed), seed)
            own = b"".join(x.tobytes() if isinstance(x, np.ndarray) else repr(x).encode() for x in results)
            print(case.__name__, seed, comm.gather(hashlib.sha256(own).hexdigest()[:8]), file=file)
