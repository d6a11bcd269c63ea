"""Smoothing a photograph by conjugate gradients, each rank holding a band of rows and its halo.

    numbacoll run -n 3 examples/conjugate_gradient.py

It solves (I + 10 L) u = f, where L is the pixel grid's Laplacian, and checks u against SciPy. The
photograph is scikit-learn's china.jpg (by danielbuechele, CC BY 2.0).
"""

import numpy as np
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.datasets import load_sample_image

import numbacoll as nc

SMOOTHING = 10.0
image = load_sample_image("china.jpg").mean(axis=2)


@nc.elementwise
def stencil(centre: float, up: float, down: float, left: float, right: float) -> float:
    return centre + SMOOTHING * (4 * centre - up - down - left - right)


with nc.init() as comm:
    above = comm.rank - 1 if comm.rank > 0 else None
    below = comm.rank + 1 if comm.rank < comm.world_size - 1 else None
    residual = np.array_split(image, comm.world_size)[comm.rank].copy()
    solution, product = np.zeros_like(residual), np.empty_like(residual)
    padded = np.pad(residual, 1)
    direction = padded[1:-1, 1:-1]

    with comm.record() as multiply:
        comm.sendrecv(padded[1], above, padded[-1], below)
        comm.sendrecv(padded[-2], below, padded[0], above)
        stencil(
            direction, padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:], out=product
        )

    norm = first = comm.allreduce(np.vdot(residual, residual))
    steps = 0
    while norm > 1e-20 * first:
        multiply.run()
        length = norm / comm.allreduce(np.vdot(direction, product))
        nc.scaled_add(solution, direction, b=length)
        nc.scaled_subtract(residual, product, b=length)
        norm, previous = comm.allreduce(np.vdot(residual, residual)), norm
        nc.scaled_add(direction, residual, a=norm / previous)
        steps += 1
    bands = comm.gatherv(solution)

if bands:
    operator = LinearOperator(
        (image.size, image.size),
        lambda u: u - SMOOTHING * ndimage.laplace(u.reshape(image.shape), mode="constant").ravel(),
        dtype=float,
    )
    alone = cg(operator, image.ravel(), rtol=1e-10)[0].reshape(image.shape)
    difference = np.abs(np.concatenate(bands) - alone).max()
    print(f"{steps} steps; at most {difference:.1e} from SciPy's solution")
    assert difference < 1e-6
    print("matches the single-process result")
