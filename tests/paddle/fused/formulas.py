"""What each kernel computes, in NumPy and float64."""

import functools

import numpy as np


def attend(q, k, v, sees=lambda b, h, i, j: True, bias=0.0, scale=None):
    """The output and log-sum-exp, where ``sees(batch, head, query, key)`` says which keys count."""
    shape = (len(q), q.shape[2], q.shape[1], k.shape[1])
    shared = np.arange(q.shape[2]) * k.shape[2] // q.shape[2]
    scores = np.einsum("bihd,bjhd->bhij", q, k[:, :, shared]) * (scale or q.shape[3] ** -0.5) + bias
    weights = np.exp(scores) * _visible(sees, shape)
    total = weights.sum(-1)
    total[total == 0] = np.inf
    return np.einsum("bhij,bjhd->bihd", weights / total[..., None], v[:, :, shared]), np.log(total)


@functools.cache
def _visible(sees, shape):
    return np.reshape([sees(*place) for place in np.ndindex(shape)], shape)


@functools.cache
def causal(offset=0):
    return lambda b, h, i, j: j <= i + offset


def flashmask(indices, is_causal, heads):
    def sees(b, h, i, j):
        bounds = indices[b, h * indices.shape[1] // heads, j]
        match is_causal, *bounds:
            case True, start:
                return j <= i < start
            case True, start, end:
                return j <= i and not start <= i < end
            case False, lower_start, upper_end:
                return upper_end <= i < lower_start
            case False, lower_start, lower_end, upper_start, upper_end:
                return not (lower_start <= i < lower_end or upper_start <= i < upper_end)

    return sees


def attend_each(q, k, v, q_spans, k_spans, scale, sees):
    """Packed sequences, each alone. ``sees(queries, keys)`` gives the rule for those lengths."""
    out = np.zeros_like(q)
    for (a, b), (c, d) in zip(q_spans, k_spans, strict=True):
        out[a:b] = attend(q[None, a:b], k[None, c:d], v[None, c:d], sees(b - a, d - c), scale=scale)[0][0]
    return out


def pairs(width, neighbours):
    return [(2 * i, 2 * i + 1) if neighbours else (i, i + width // 2) for i in range(width // 2)]


def rotate(x, sin, cos, positions, neighbours):
    out = np.zeros_like(x)
    for b, t in np.ndindex(x.shape[:2]):
        s, c = sin[positions[b][t]], cos[positions[b][t]]
        for i, j in pairs(x.shape[3], neighbours):
            out[b, t, :, i] = x[b, t, :, i] * c[i] - x[b, t, :, j] * s[i]
            out[b, t, :, j] = x[b, t, :, j] * c[j] + x[b, t, :, i] * s[j]
    return out


def rotate_by_position(x, base):
    """Neighbours are one complex number, which each position turns by an angle."""
    angles = np.outer(np.arange(x.shape[1]), base ** -np.linspace(0, 1, x.shape[3] // 2, endpoint=False))
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)[:, None]
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)


def inverse_rms(x, epsilon, axes=-1):
    return (np.mean(x**2, axes, keepdims=True) + epsilon) ** -0.5


def rms_norm(x, weight, epsilon, axes=-1):
    return x * inverse_rms(x, epsilon, axes) * weight


def layer_norm(x, weight, bias, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * weight + bias


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def slopes(function, arrays, index, step=1e-6):
    """The gradient of a scalar function for one of its arrays, by central differences."""
    result = np.zeros_like(arrays[index])
    for place in np.ndindex(result.shape):
        nudge = np.zeros_like(result)
        nudge[place] = step
        above, below = ([*arrays[:index], arrays[index] + n, *arrays[index + 1 :]] for n in (nudge, -nudge))
        result[place] = (function(*above) - function(*below)) / (2 * step)
    return result
