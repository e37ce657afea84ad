import numpy as np

import jprim


def gemm(a, b, c=None, *, transA=0, transB=0, **factors):
    a, b = a.mT if transA else a, b.mT if transB else b
    if not factors and b.ndim == 2 and (c is None or c.shape == b.shape[1:]):
        return jprim.linear(a, b, c)
    return jprim.addmm(np.zeros((), a.dtype) if c is None else c, a, b, **factors)


NODES = {"Gemm": gemm, "MatMul": jprim.matmul}
