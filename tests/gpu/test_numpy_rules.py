"""The same expressions on NumPy's arrays and, under the rules, on CuPy's. NumPy is the oracle."""

import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest import mock

import numpy as np
import pytest

from passport.cluster.lanes.numpy_rules import NumpyRules

pytestmark = pytest.mark.gpu

ORDINARY = np.array([0.3, -1.7, 2.5, 1.0, -0.45, 7.25, 3.5, -6.1, 0.9, 4.2, -2.5, 5.6])
OTHER = np.array([1.9, 0.6, -3.25, 0.1, 2.2, -0.8, 1.5, 4.4, -5.3, 0.7, 3.1, -1.2])
WHOLE = (
    np.array([3, -7, 0, 3, 12, -1, 5, 0, -7, 100, 2, 3]),
    np.array([2, 3, 0, -2, 5, 1, 0, 4, -3, 70, 2, 1]),
)
SPECIAL = (
    np.array([1.5, np.nan, -np.inf, 0.0, np.inf, -0.0, np.nan, -2.5, 1e300, 1.5, np.inf, -3]),
    np.array([0.0, 2, np.inf, 0.0, np.inf, -1, np.nan, np.inf, 1e300, -np.inf, -2, -0.0]),
)
# Pairs of arrays, which an expression knows as x and y.
INPUTS = {
    "float64": (ORDINARY, OTHER),
    "nan and inf": SPECIAL,
    "int64": WHOLE,
    "empty": (np.zeros(0), np.zeros(0)),
    "tied": tuple(a.astype(float) for a in WHOLE),
    "float32": (ORDINARY.astype("f"), OTHER.astype("f")),
    "bool": (ORDINARY > 0, OTHER > 1),
    "uint8": tuple(a.astype("B") for a in WHOLE),
    "complex": (ORDINARY + 1j * OTHER, OTHER - 0.5j * ORDINARY[::-1]),
    "float16": (ORDINARY.astype("e"), OTHER.astype("e")),
    "int32 and float32": (WHOLE[0].astype("i"), OTHER.astype("f")),
    "transposed": (OTHER, ORDINARY),
    "int8": tuple(np.where(a == -7, -128, a).astype("b") for a in WHOLE),
    "uint64": tuple(a.astype("L") for a in WHOLE),
    "large int64": (WHOLE[0] * (2**55 + 1), WHOLE[1] * (2**31 + 1)),
    "float32 nan": tuple(np.where(a == 1e300, 9, a).astype("f") for a in SPECIAL),
    "complex axes": (WHOLE[0] + np.complex64(0).astype("D"), WHOLE[1] * 1j),
    "complex64": ((ORDINARY + 1j * OTHER).astype("F"), (OTHER * 1j - 1).astype("F")),
    "complex nan": tuple(np.stack(pair, -1).view(complex).ravel() for pair in (SPECIAL, SPECIAL[::-1])),
}
COMMON_INPUTS = ("float64", "nan and inf", "int64", "empty", "tied")


def arguments(inputs):
    x, y = INPUTS[inputs]
    square = np.resize(x, (3, 3)) if x.size else np.zeros((0, 0))
    named = {"x": x, "y": y, "m": x.reshape(3, -1), "n": y.reshape(3, -1), "s": square}
    named |= {"i": np.array([2, 0, -1, 2]), "k": np.arange(12) % 5, "b": np.arange(x.size) % 3 == 1}
    named |= {"t": np.stack([named["m"], named["n"]])}
    return {name: array.copy("F" if inputs == "transposed" else "C") for name, array in named.items()}


def each(template, words):
    return [template.replace("$", word) for word in words.split()]


def listed(text):
    """Cases are apart by three spaces or a line break."""
    return [case.strip() for line in text.strip().splitlines() for case in line.split("   ") if case.strip()]


UNARY = """negative positive absolute fabs sign sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10
    log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh degrees radians floor ceil
    trunc rint isnan isinf isfinite signbit logical_not invert conjugate modf frexp spacing bitwise_count"""
BINARY = """maximum minimum fmax fmin hypot arctan2 copysign fmod float_power logaddexp logaddexp2 heaviside
    nextafter logical_and logical_or logical_xor gcd lcm ldexp divmod"""
REDUCTIONS = """sum prod mean var std max min ptp any all argmax argmin cumsum cumprod median average
    count_nonzero nansum nanprod nanmean nanvar nanstd nanmax nanmin nanargmax nanargmin nancumsum nancumprod
    nanmedian"""
# A case is an expression, or statements and then an expression, over the names that `arguments` gives.
# c and d are copies of x and m that it may write to.
CASES = {
    "operators": each("x $ y", "+ - * / // % ** @ & | ^ << >> < <= == != > >=")
    + each("x $ 2", "+ - / // % ** << < ==")
    + each("2 $ x", "- / // % ** >>")
    + each("x $ 0.1", "* // % >")
    + each("c $= y; c", "+ - * / // % ** &")
    + each("x ** $", "0.5 -1 3 0 2.0 1j")
    + listed("""
        -x   +x   ~x   abs(x)   divmod(x, 3)   x + 300   x + -1   x < -1   x * 2**70   x + True   x * 1j
        x == None   x == 'a'   x + 'a'   x + m   x / 0   x // 0   x % 0   x * np.float32(2)
        np.int8(2) * x   np.float64(2) < x   x + np.array(2.5)   x + np.arange(x.size)
        np.arange(x.size) * x   m * [[1], [2], [3]]   x - x.mean()   x / x.sum()   x == y.astype('u8')
        x + y.astype('u8')   c += 1.5; c   c *= 2; c   c[1:] += c[:-1]; c   c += m; c   d += d[0]; d
        d[0] += d; d   e = d; d @= np.eye(4, dtype=x.dtype); e
        h = np.zeros(x.size); h += x; type(h) is np.ndarray, h   bool(x)   bool(x[:1])   float(x)
        int(x[0])   len(m)   list(x)   list(m)   3 in x   sum(x)   max(x)   x.tolist()
        __import__('copy').deepcopy(m.T)   repr(m.T)   m.imag   m.copy('F')   x.item(3)   x[:1].item()
        f'{x[0]} {x.max()}'   round(x[0])   range(k[3])[-1]
    """),
    "ufuncs": each("np.$(x)", UNARY)
    + each("np.$(x, y)", BINARY)
    + each("np.$.reduce(m)", "add multiply maximum minimum subtract logical_or")
    + each("np.$.accumulate(m)", "add multiply maximum")
    + each("np.$.at(c, i, y[:4]); c", "add maximum subtract")
    + listed("""
        np.add(x, y, out=c) is c, c   np.add(x, y, c)   np.sqrt(x, out=c)   np.add(x, 1, out=d)
        np.divide(x, y, out=c, where=y != 0)   np.add(x, 1, out=c, where=False)   np.add(x, y, dtype='f')
        np.add(x, 1, dtype=int)   np.multiply(x, 2, out=np.zeros(x.size))   np.modf(x, c, c.copy())
        np.subtract.outer(x, y)   np.add.outer(x, 1)   np.add.reduceat(x, [0, 4, 2])   np.add.reduce(x)
        np.add.at(c, i, 1); c   np.add.at(c, [99], 1); c   np.add.at(d, (i, i), y[:4]); d
        np.maximum(x, 0)   np.add(x, y, out=c, casting='unsafe')   np.add.reduce(m, axis=None)
        with np.errstate(all='raise'): r = np.isnan(1 / (x - x))
    """),
    "reductions": each("np.$(x)", REDUCTIONS)
    + each("np.$(m, axis=0)", REDUCTIONS)
    + each("np.$(m, axis=2)", REDUCTIONS)
    + each("np.$(t, axis=(0, -1))", REDUCTIONS)
    + each("np.$(np.tile(t, 50), axis=-1)", "sum mean max min argmax argmin median nanmax")
    + each("np.$(m[:1, ::-2], axis=0)", "sum var max argmax cumsum median sort")
    + each("m.$(1)", "sum prod mean var std max min any all argmax argmin cumsum cumprod")
    + each("np.$(m, axis=-1, keepdims=True)", "sum mean std max argmax median ptp nanmax nanvar")
    + listed("""
        x.sum(dtype='f')   x.sum(dtype='D')   x.sum(dtype='B')   x.mean(dtype=int)   x.mean(dtype=float)
        x.sum(where=b)   x.max(initial=4)   m.sum((0, 1))   m.sum((0, 0))   m.sum(())   m.argmax((0, 1))
        x.std(ddof=1)   m.var(0, ddof=3)   m.var(0, ddof=5)   m.sum(0, out=c[:4]); c   np.cumsum(x, out=c)
        np.nanargmax(x * np.nan)   np.nanmax(x * np.nan)   np.nanmean(x * np.nan)   m.T.argmax()
        m.T.cumsum()   np.tile(x, 9000).argmax()   np.tile(x, 9000).max()   np.tile(m, 9000).min(1)
        np.sum(a=x)   np.trace(m)   m.trace(1)   np.trace(x)   np.cumulative_sum(x)   np.median(x[1:])
    """),
    "statistics": listed("""
        np.percentile(t, [20, 70], axis=1)   np.percentile(x, k[:3])   np.quantile(x, np.float32(0.3))
        np.average(m, 1, y[:3])   np.average(m, 0, y[:1])   np.average(m, weights=y[:4])   np.cov(x, y[:5])
        np.bincount(k, y[:3])   np.bincount(k.reshape(3, 4))   np.corrcoef(x, x * 0)   np.histogram(m, 5)
        np.percentile(x, 30)   np.percentile(m, [10, 100], axis=1)   np.quantile(x, 0.5)
        np.quantile(x, 2)   np.quantile(m, 0.3, axis=2)   np.quantile(x, 0.4, method='nearest')
        np.nanpercentile(x, 30)   np.quantile(x, np.array([0.1, 0.9]))   np.quantile(x, 1)
        np.average(x, weights=y)   np.average(x, weights=y * 0)   np.average(m, 0, y[:3])   np.cov(m)
        np.cov(x, y)   np.cov(x)   np.corrcoef(m)   np.corrcoef(x, y)   np.cov(m, rowvar=False)
        np.histogram(x)   np.histogram(x, 3, (0, 4.5))   np.histogram(x, [0, 1, 3])
        np.histogram(x, 'auto')   np.histogram(x, 4, density=True)   np.histogram(x, weights=y)
        np.histogram2d(x, y, 3)   np.histogram(k * 0.1 + 0.3, 4)   np.bincount(x)   np.bincount(k, x)
        np.bincount(k, minlength=9)   np.digitize(x, [0, 1, 3])   np.polyfit(x, y, 1)
        np.polyval(y[:3], x)
    """),
    "indexing": each("x[$]", "0 -1 12 -13 ::-2 3:1 None ... 0,... 0,0 1.0 True () i b k*3 -k*4 [1,12] [] x>0")
    + each("x[$]", "np.array([12]) np.int8(3) np.array(3) b[:5] i*1.0 i.astype('u8') [[0,1],[2,3]] range(3)")
    + each("m[$]", "1 1,2 1,4 :,1 i i,i :,i i+1 :,i+2 ...,i None,i i,4 i,1 m>0 b[:3] :,b[:4] b[:4] i,i[:3]")
    + each("m[$]", "i[:,None],i b[:3],b[:4] b[:3],1 [True,False,True] np.ix_(i,i) i,None,i i.astype('b'),1")
    + each(
        "t[$]", "0,:,i :,i,i i%2,:,i 0,...,i ...,b[:4] :,m>0 1,m>0 i%2,None,1 :,b[:3],1 0,:,b[:4] 0,0,0,None"
    )
    + each("e = t.copy(); e[$] = y[:3]; e", "0,:,k[:2] k[:2],:,1 1,:,0 :,:,0 :,k[:3],k[:3] 0,:,b[:4]")
    + each("c[$] = y[:4]; c", "i :4 k[:4] k[1:5]*4 b [1,1,1,1] 0 :3")
    + each("c[0] = $; c", "1.9 -1 300 np.nan 1j 'a' None y[1] y[:1] np.float64(-1) np.int64(300) [1]")
    + each("c[i] = $; c", "2 -1.5 [1,2,3,4] np.arange(4.0) y[:1] y[None,:4] c[:4] y[:4]*1j")
    + listed("""
        c[b] = 0; c   c[b] = y[:1]; c   c[b] = y[:2]; c   c[b] = y; c   c[c > 0] *= 2; c   c[i] += y[:4]; c
        c[1:] = c[:-1]; c   c[::-1] = c; c   c[:] = -y * 1.5; c   c[:] = np.arange(c.size); c   c[12] = 1
        c[0], c[1] = c[1], c[0]; c   v = c[0]; v += 1; v, c   v = c[0]; c[0] = 1; v
        d[0] = [1, 2, 3, 4]; d   d[0], d[1] = d[1], d[0]; d   d[i, i] = y[:4]; d   d[:, i] = n; d
        d[b[:3]] = y[:4]; d   d[...] = 1; d   d[d > 0] = n[d > 0]; d   d[:, b[:4]] = n[:, :1]; d
        c[np.tile(k, 999)] = np.arange(11988) % 97; c   e = np.tile(x, 99999); e[1:] = e[:-1]; e[::9973]
        e = k.copy(); e[e] = k[::-1]; e   np.take(x, i)   np.take(x, k * 4)   x.take([20])   x.take(3)
        m.take(i, 1)   x.take(k * 4, mode='clip')   np.take_along_axis(m, i[None], 0)
        np.take_along_axis(m, i[None] + 1, 0)   np.choose(k % 2, [x, y])   np.compress(b, x)
        np.extract(b, x)   np.select([b, ~b], [x, y])   np.where(x)   np.where(m > 0)   np.where(b, x, y)
        np.where(b, x, 0)   np.where(x, 1, 2.5)   np.where(b, x, -1)   np.where(b, x)
        np.where(b, x, np.nan)   np.nonzero(m)   m.nonzero()   np.argwhere(m)   np.flatnonzero(m)
        np.unravel_index(k, (2, 3))   np.unravel_index(m.argmax(), m.shape)
    """),
    "writes": each("v = $; v += x[0]; v", "x x[1:] x[0] x[i] m.T m.ravel() m[0] m.diagonal()")
    + each("v = $; v[...] = 0; c, d", "x.reshape(3,-1) k.view() np.flip(x) x.real np.split(x,2)[1] x.copy()")
    + each("v = $; v[...] = 0; c, d", "d.diagonal() np.diag(d) np.diag(c) np.broadcast_to(c,(2,12)) d.T")
    + each("v = $; v[...] = 0; c, d", "d.T.ravel() d.ravel() d.flatten() c[::2].ravel() np.unstack(d)[1]")
    + each("v = $; v[...] = 0; c, d", "c.imag c.conj() np.einsum('ij->ji',d) np.trim_zeros(c) c.round()")
    + [
        case.replace("$", target) + f"; {target}"
        for target in "xc"
        for case in listed("""
            $[0] = 1   $[i] = 1   $[b] = 1   $[:0] = 1   $.fill(1)   $.fill(-1.5)   $.sort()
            $.partition(3)   $.put(i, y[:4])   np.put($, [20], 1)   np.copyto($, y)   np.copyto($, 1.5)
            np.copyto(dst=x, src=y)
            np.place($, b, [1, 2])   np.copyto($, y, where=b)   np.putmask($, b, y)
            np.fill_diagonal($.reshape(3, -1), 1)   np.put_along_axis($, i, 1, 0)   np.negative(y, out=$)
            np.clip(y, 0, 1, out=$)   $.real = 1   $.imag = 1   np.nan_to_num($, copy=False)
            y.cumsum(out=$)
        """)
    ],
    "shapes": each(
        "np.$(m)", "shape ndim size transpose ravel squeeze flip fliplr flipud rot90 tril triu diag"
    )
    + each("np.$(m)", "diagonal diagflat atleast_3d copy zeros_like ones_like real imag matrix_transpose")
    + each("np.$([m, n])", "concatenate stack vstack hstack dstack column_stack block")
    + listed("""
        x.reshape(5, -1)   x.reshape((2, -1), order='F')   np.reshape(x, (2, -1))   x[:1].reshape(())
        x[:1].squeeze()   m.squeeze(0)   m.T   m.mT   m.ravel('F')   m.swapaxes(0, 2)
        np.moveaxis(m, 0, 1)   np.expand_dims(x, (0, 2))   np.roll(x, 14)   np.roll(m, (1, -1), (0, 1))
        np.tile(m, (2, 1, 2))   np.repeat(x, 2)   m.repeat([1, 0, 2], 0)   np.repeat(x, k)
        np.repeat(x, -1)   np.split(x, 5)   np.split(x, [2, 20])   np.array_split(x, 5)   np.hsplit(m, 2)
        np.split(x, np.array([2, 5]))   np.concatenate([x, [1, 2]])   np.concatenate([x, np.ones(2)])
        np.concatenate([x, m])   np.concatenate([m, n], None)   np.concatenate(m)   np.stack([x, y], -1)
        np.hstack([x, x[0]])   np.append(x, 1)   np.append(x, y)   np.append(m, n, 0)   np.insert(x, 1, 5)
        np.delete(x, i)   np.pad(m, 1)   np.pad(x, (2, 15), 'reflect')   np.pad(x, 2, 'wrap')
        np.pad(x, 2, 'edge')   np.pad(x, 1, constant_values=7)   np.pad(x, 2, 'mean')   np.pad(x, -1)
        np.resize(x, (5, 3))   np.meshgrid(x, y[:2])   np.broadcast_arrays(m, y[:4])
        np.broadcast_to(x, (2, 5))   np.diag(x, -1)   np.full_like(x, 2)   np.full_like(x, -1.5)
        np.zeros_like(x, bool)   np.zeros_like(x, shape=())   np.zeros(2, like=x)
        np.lib.stride_tricks.sliding_window_view(x, 3)   np.vander(x[:3])
        np.apply_along_axis(lambda row: row.max() + y[0], 1, m)   np.shares_memory(x, x[1:])   np.tril(x)
        np.result_type(x, 1.0)   np.iscomplexobj(x)   np.atleast_1d(x, y)   np.linspace(x, y, 3)
    """),
    "casts": each("x.astype('$')", "? b B H i I l L e f d F g U9 >f8")
    + listed("""
        (x * 1e9).astype('i')   abs(x).astype('B')   x.astype('f', casting='safe')   np.astype(x, 'B')
        x.astype(x.dtype, copy=False) is x   x.view('B')   x.byteswap()   x.tobytes()   np.packbits(b)
    """),
    "odd arguments": listed("""
        np.roll(x, 1, 1)   np.roll(m, 1.5)   np.roll(x, k[2])   np.tile(x, -1)   np.tile(x, 0)
        np.flip(x, 1)   np.transpose(m, (0, 0))   np.squeeze(m[:1], 1)   np.array_split(x, 0)
        np.split(m, 2, 2)   np.diag(t)   np.rot90(t, 3, (1, 2))   np.triu(t, 1)   t.diagonal(1, 2, 0)
        m.diagonal(9)   np.trace(t)   m.take(i, 2)   np.repeat(m, 2, 2)   np.repeat(x, k[:2])
        np.repeat(m, k[:1], 1)   np.stack([x, y[:1]])   np.vstack([x, m])   np.concatenate([x, k])
        np.column_stack([x, b])   np.append(x, [1.5])   np.append(x, 300)   np.diff(m, 5)
        np.diff(m, axis=2)   np.diff(x, -1)   np.gradient(x[:1])   np.gradient(m, axis=0)
        np.pad(m, [[1], [2]])   np.take_along_axis(m, i[None, :2], 0)   np.take_along_axis(m, i, 0)
        np.fill_diagonal(c, 1); c   e = m.T.copy(); np.fill_diagonal(e, 1); e
        np.fill_diagonal(d[:, ::2], 1); d   np.copyto(c, m); c   np.where(b, x, k)   np.where(b, True, x)
        np.where(b, x, np.float32(1))   np.where(b[:2], x, y)   np.clip(x, y[:2], None)
        np.clip(x, None, None)   np.clip(x, None, y)   np.isclose(x, y[:2])   np.searchsorted(m, y)
        np.isin(x, k)   np.isin(x, y[:0])   np.interp(x, np.arange(3.0), y)
        np.interp(m, np.zeros(1), y[:1])   np.inner(m, y[:1])   np.inner(t, m)   np.kron(x, m)
        np.dot(t, n.T)   np.outer(m, y)   np.tensordot(m, n[:1], (0, 0))   np.einsum('ij,jk', m, n[:1])
        np.cross(s, y[:3])   t @ y[:4]   y[:3] @ t   t @ t.mT   t.mT @ n   t[:, :, :1] @ n
        m[::-1, ::2] @ n.T[::2]   np.sort(t, 1)   np.linalg.norm(t)   np.linalg.norm(t, 2)
        np.linalg.norm(t, axis=(0, 2))   np.linalg.norm(m, -1, 0)   np.linalg.solve(s, t)
        np.linalg.solve(s, y[:1])   np.linalg.solve(s[None], t)   np.linalg.det(s[:1, :1])
        np.linalg.matrix_power(m, 2)   np.fft.fftn(t, axes=(2, 0))   np.fft.rfftn(t)   np.fft.irfftn(t)
        np.fft.rfft2(t, (2, 5))   np.fft.fft2(t, (4,))   np.fft.fft(x[::-2])   np.fft.rfft(x[1:])
        np.fft.rfft(m, axis=0)   np.fft.fftn(t, (3, 3), (0, 1), 'ortho')   np.fft.fftshift(t, 1)
        x.mean(0.0)   x.sum(True)   m.sum([0])   np.count_nonzero(m, (0, 1))   np.trapezoid(m, axis=0)
        np.trapezoid(x[:1])   np.meshgrid(x, k, indexing='ij')   np.zeros_like(m, shape=2)
        np.full_like(x, np.nan)   c.fill(300); c   x[::0]   c[:6 / 2] = y[:3]; c   m[i, 1.0:]   m.max([0])
        np.count_nonzero(m, keepdims=True)   x[1.5:]   x[k[1]:k[3]]   x[:k[:1]]   x[2**70]   x[..., ...]
        x.reshape(-2)   x.reshape(-1, -1)   x.reshape(3.0, 4)   x.reshape([3, 4])
    """),
    "arithmetic": each("np.$(x)", "round fix nan_to_num angle sinc i0 diff gradient trapezoid unwrap isreal")
    + listed("""
        np.round(x, 1)   x.round(-1)   np.clip(x, 0, 3)   x.clip(3, 0)   x.clip(None, 1)   x.clip(min=1)
        np.clip(x, -0.5, 0.5)   np.clip(x, y, 4)   np.clip(x, np.nan, 1)   np.clip(x, -1, 300)
        np.diff(m, 2)   np.diff(x, 0)   np.diff(x, prepend=0)   np.ediff1d(x)   np.gradient(m)
        np.gradient(x, 0.5)   np.trapezoid(x, y)   np.nan_to_num(x, nan=1)   np.isclose(x, y)
        np.isclose(x, x)   np.isclose(x, 1)   np.allclose(x, x)   np.allclose(x, x, equal_nan=True)
        np.isclose(x, y, atol=2)   np.array_equal(x, x)   np.array_equal(x, m)
        np.array_equal(x, x, equal_nan=True)   np.interp(x, np.arange(12.0), y)   np.interp(x, y, y)
        np.interp(0.5, np.arange(12.0), y)   np.convolve(x, y[:4])   np.correlate(x, y)
        np.convolve(x[:4], y, 'same')   np.correlate(x[:4], y, 'same')   np.correlate(x[:4], y, 'full')
        np.convolve(m, y)   np.piecewise(x, [b], [lambda v: -v, 1])
    """),
    "sorting and sets": listed("""
        np.sort(x)   np.sort(m, 0)   np.sort(m, None)   np.sort(-x)   np.sort(m, 2)
        np.sort(x, kind='odd')   np.argsort(x)   m.argsort(0)   np.argsort(m, None)
        np.argsort(np.tile(x, 20))   d.sort(0); d   np.argsort(np.tile(x, 20), kind='stable')
        np.argsort(-m, kind='stable')   np.lexsort((x, k))   np.partition(x, 4)   np.argpartition(x, 4)
        np.searchsorted(np.sort(x), y)   np.searchsorted(x, y)   np.sort(x).searchsorted(3, 'right')
        np.searchsorted(np.sort(x), x, side='right')   np.unique(x)   np.unique(m, True, True, True)
        np.unique(x, return_counts=True)   np.unique(m, axis=0)   np.unique_counts(x)   np.isin(x, y)
        np.isin(m, [0, 3])   np.isin(x, x, invert=True)   np.union1d(x, y)   np.intersect1d(x, y)
        np.setdiff1d(x, y)   np.setxor1d(x, y)   np.union1d(m, n)   np.intersect1d(m, n)
        np.setdiff1d(m, n)   np.sort_complex(x)
    """),
    "linear algebra": each(
        "np.linalg.$(s)", "inv det slogdet cholesky eigh eigvalsh eig qr svd pinv cond norm"
    )
    + each("np.linalg.$(m)", "inv det cholesky matrix_rank svdvals")
    + each("np.linalg.$(np.ones_like(s))", "inv det slogdet cholesky")
    + each("np.linalg.$(np.stack([s, s.T]))", "inv det slogdet eigvalsh cholesky")
    + each("np.linalg.norm(x, $)", "0 1 2 3 -1 np.inf 'fro'")
    + each("np.linalg.norm(m, $)", "1 2 3 -np.inf 'fro' 'nuc' axis=1 axis=2 keepdims=True")
    + each("np.$(x, y)", "dot vdot inner outer kron matmul vecdot")
    + listed("""
        m @ n.T   m @ n   m @ y[:4]   y[:3] @ m   m @ 2   x @ y[:1]   m[:, :1] @ n   m @ np.ones(4)
        np.ones(3) @ m   np.stack([m, n]) @ n.T   np.stack([m, n]) @ np.stack([n.T] * 3)
        m[:, :0] @ n.T[:0]   np.matmul(s, m, out=d); d   m.dot(n.T)   np.dot(x, 2)   np.dot(x, y[:1])
        np.dot(s, m, out=d)   np.dot(m, np.stack([n.T] * 2))   np.inner(m, n)   np.vdot(m, n.T)
        np.vdot(x, y[:1])   np.kron(m, s)   np.cross(s, s.T)   np.tensordot(m, n)
        np.tensordot(m, n, (0, 0))   np.tensordot(m, n, 1)   np.einsum('ij,kj->ik', m, n)
        np.einsum('i,i', x, y)   np.einsum('ii', s)   np.einsum('ii->i', s)   np.einsum('ij,ij', m, n.T)
        np.linalg.solve(s, y[:3])   np.linalg.solve(s, n)   np.linalg.solve(s, y)
        np.linalg.solve(s * 0, y[:3])   np.linalg.solve(np.stack([s, s.T]), y[:3])
        np.linalg.solve(np.stack([s, s * 0]), n[None])   np.linalg.inv(np.stack([s, s * 0]))
        np.linalg.inv(k[:9].cumsum().reshape(3, 3)[[0, 1, 0]] * 0.7)   np.linalg.cholesky(s @ s.conj().T)
        np.linalg.cholesky(s + np.eye(3) * 200)   np.linalg.cholesky(np.stack([s + np.eye(3) * 200] * 2))
        np.linalg.svd(m, compute_uv=False)   np.linalg.lstsq(m.T, y[:4])   np.linalg.eigvalsh(s, 'U')
        np.linalg.matrix_power(s, 3)   np.linalg.matrix_power(s, -1)   np.linalg.multi_dot([s, m, n.T])
    """),
    "fft": each("np.fft.$(x)", "fft ifft rfft irfft hfft ihfft fftshift ifftshift fft2")
    + each("np.fft.$(m)", "fft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn fftshift")
    + listed("""
        np.fft.fft(x, 16)   np.fft.fft(x, 5, norm='ortho')   np.fft.fft(x, 0)   np.fft.fft(m, axis=0)
        np.fft.fft(m, axis=2)   np.fft.irfft(x, 7)   np.fft.irfft(x, 4096)
        np.fft.irfft(m, 4, 0, 'forward')   np.fft.irfft(1j * np.fft.rfft(np.tile(x, 400)[:4096]))
        np.fft.fft2(m, (4, 3))   np.fft.fftn(m, axes=(0, 0))   np.fft.rfftn(m, axes=(1, 0))
        np.fft.irfft2(m, (5, 5))   np.fft.fft(x, norm='odd')
    """),
}
# NumPy has an answer to these, and the GPU raises.
REFUSALS = listed("""
    np.asarray(x)   np.array([x, y])   np.arange(12)[i]   h = np.zeros(12); h[:] = x; h   x.flat[0]
    (m.T + 1).ravel('K')   np.lib.stride_tricks.sliding_window_view(x[::2], 3)   c[0, ...][...] = 1; c
    np.random.default_rng(1).shuffle(d); d   x.flags.writeable
""")
# Speed depends on these staying on the GPU.
ON_THE_GPU = listed("""
    1.5 * x + 0.25   x[:-2] - 2 * x[1:-1] + x[2:]   1 / np.sqrt(x**2 + 0.01)   abs(x)[::4].mean()   x.sum()
    np.cumsum(x)[-1]   m @ n.T   np.fft.fft(x)   np.fft.irfft(np.fft.rfft(x))
    x.reshape(3, -1)[:, None, 1]   c += y; c   c[1:] -= 1; c   c[b] = 0; c   c[i] += 1; c   x[i]   x[x > 0]
    x % 2   k // 2   x.astype(int)   x + np.ones(12)   np.where(b, x, 0)   np.clip(x, 0, 1)
    np.concatenate([x, y])   x.argmax()   m.std(0)   np.sort(x)   np.argsort(x)
    np.argsort(k, kind='stable')   np.median(x)   np.histogram(x)   np.unique(k)   np.linalg.solve(s, n)
    np.linalg.inv(np.stack([s, s.T]))   np.linalg.norm(x)   np.add.at(c, i, 1); c
    np.einsum('ij,kj->ik', m, n)   np.zeros_like(x)   np.exp(x, out=c)   np.roll(x, 1)   m.diagonal()
""")


@cache
def rules():
    import cupy

    return NumpyRules(cupy)


def evaluate(case, named):
    *statements, last = case.split("; ")
    scope = {"np": np, "c": named["x"].copy(), "d": named["m"].copy("K"), **named}
    exec("\n".join(statements), scope)
    try:
        code = compile(last, "<case>", "eval")
    except SyntaxError:
        code = compile(last, "<case>", "exec")
    return eval(code, scope)


def on_cpu(case, inputs):
    named = arguments(inputs)
    for array in named.values():
        array.flags.writeable = False
    return evaluate(case, named)


def on_gpu(case, inputs):
    import cupy

    def download(value):
        if isinstance(value, cupy.ndarray):
            return value.get() if value.ndim else "a 0-d array on the GPU"
        if isinstance(value, list | tuple):
            items = [download(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    originals = arguments(inputs)
    named = {name: cupy.array(array) for name, array in originals.items()}
    try:
        return download(rules().run(lambda: evaluate(case, named), list(named.values())))
    finally:
        assert all(named[name].tobytes() == array.tobytes() for name, array in originals.items())


def same(got, wanted):
    if type(got) is not type(wanted):
        return False
    if isinstance(wanted, list | tuple):
        return len(got) == len(wanted) and all(map(same, got, wanted))
    if isinstance(wanted, Exception):
        return True
    got, wanted = np.asarray(got), np.asarray(wanted)
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    if wanted.dtype.kind not in "fc":
        return np.array_equal(got, wanted)
    margin = {"e": 1e-2, "f": 2e-5, "F": 2e-5}.get(wanted.dtype.char, 1e-11)
    scale = np.clip(abs(wanted[np.isfinite(wanted)]).max(initial=0), 1, 1e3)
    return np.allclose(got, wanted, margin, margin * float(scale), equal_nan=True)


def outcome(device, case, inputs):
    try:
        return device(case, inputs)
    except Exception as error:
        return error


def difference(case, inputs):
    with warnings.catch_warnings(action="ignore"):
        wanted, got = outcome(on_cpu, case, inputs), outcome(on_gpu, case, inputs)
        assert not isinstance(wanted, SyntaxError | NameError), case
        return None if same(got, wanted) else f"{case} on {inputs}: {got!r}, but NumPy gives {wanted!r}"


@pytest.fixture(scope="module")
def workers():
    """Compiling kernels takes nearly all the time."""
    pool = ProcessPoolExecutor(min(16, os.cpu_count()), multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
        yield pool
        pool.shutdown(cancel_futures=True)


def is_comparable(case, inputs):
    # cuFFT spreads NaN and infinity in its own way. Noticing them would cost a pass over the data.
    if "fft" in case and "nan" in inputs:
        return False
    # Beside 2**64, the small values in these results are all rounding.
    return not (inputs == "uint64" and ("fft" in case or "eigvalsh" in case))


def compare_all(workers, inputs):
    """Starts every group at once, so that no worker idles while another compiles a group's last kernel."""
    groups = {group: [] for group in CASES}
    for kind in inputs:
        for group, cases in CASES.items():
            groups[group] += [
                workers.submit(difference, case, kind) for case in cases if is_comparable(case, kind)
            ]
    return lambda group: [found for future in groups[group] if (found := future.result())]


@pytest.fixture(scope="module")
def common_differences(workers):
    return compare_all(workers, COMMON_INPUTS)


@pytest.fixture(scope="module")
def other_differences(workers):
    return compare_all(workers, [kind for kind in INPUTS if kind not in COMMON_INPUTS])


@pytest.mark.parametrize("group", CASES)
def test_the_gpu_does_what_numpy_does(common_differences, group):
    assert not (found := common_differences(group)), "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("group", CASES)
def test_it_does_so_for_other_types(other_differences, group):
    assert not (found := other_differences(group)), "\n".join(found)


@pytest.mark.parametrize("case", REFUSALS)
def test_what_cannot_be_matched_raises(case):
    on_cpu(case, "float64")
    with pytest.raises((NotImplementedError, ValueError, AttributeError, UserWarning)):
        on_gpu(case, "float64")


def uses_the_host(case, inputs):
    with mock.patch.object(rules(), "_on_host", wraps=rules()._on_host) as on_host:
        on_gpu(case, inputs)
    return on_host.called


def test_common_operations_stay_on_the_gpu(workers):
    used = workers.map(uses_the_host, ON_THE_GPU, ["float64"] * len(ON_THE_GPU))
    assert [case for case, host in zip(ON_THE_GPU, used, strict=True) if host] == []


def test_a_body_cannot_hide_a_refusal():
    import cupy

    def body():
        try:
            return np.asarray(cupy.ones(2))
        except Exception:
            return None

    with pytest.raises(NotImplementedError):
        rules().run(body, [])


def test_cupy_is_stock_outside_a_run_and_in_other_threads():
    import cupy

    x, seen = cupy.arange(3.0), []

    def look():
        x[0] = 0
        seen.append((type(x[0]), x[[4]].tolist()))

    def body():
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        assert type(x[0]) is np.float64 and type(cupy.sum(x)) is cupy.ndarray
        x[0] = 1

    with pytest.raises(ValueError, match="read-only"):
        rules().run(body, [x])
    look()
    assert seen == [(cupy.ndarray, [1.0])] * 2
