"""The papers' algorithms in float64 NumPy, sharing neither code nor arrangement with Adamite."""

import numpy as np


class Oracle:
    """One parameter's run."""

    def __init__(
        self,
        algorithm,
        start,
        lr,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0.0,
        momentum_decay=4e-3,
        amsgrad=False,
        maximize=False,
        decoupled_weight_decay=False,
    ):
        self.algorithm, self.lr, self.betas, self.eps = algorithm, lr, betas, eps
        self.decay, self.psi, self.amsgrad, self.maximize = weight_decay, momentum_decay, amsgrad, maximize
        self.decoupled = decoupled_weight_decay or algorithm == "AdamW"
        self.w = as_array(start)
        self.m, self.v, self.v_max = (np.zeros_like(self.w) for _ in range(3))
        self.t, self.product = 0, 1.0

    def step(self, gradient, rows=..., rowwise=False):
        """`rows` limits the update to those rows of the dense `gradient`."""
        beta1, beta2 = self.betas
        self.t += 1
        w, g = self.w[rows], as_array(gradient)[rows] * (-1 if self.maximize else 1)
        if self.decoupled:
            w = w * (1 - self.lr * self.decay)
        else:
            g = g + self.decay * w
        square = (g**2).mean(axis=tuple(range(1, g.ndim)), keepdims=True) if rowwise else g**2
        self.m[rows] = beta1 * self.m[rows] + (1 - beta1) * g
        self.v[rows] = beta2 * self.v[rows] + (1 - beta2) * square
        self.v_max[rows] = np.maximum(self.v_max[rows], self.v[rows])
        v = (self.v_max if self.amsgrad else self.v)[rows]
        self.w[rows] = w - self.lr * self._direction(g, self.m[rows], v)

    def _direction(self, g, m, v):
        (beta1, beta2), t = self.betas, self.t
        m_hat, v_hat = m / (1 - beta1**t), v / (1 - beta2**t)
        if self.algorithm == "NAdam":
            mu, mu_next = (beta1 * (1 - 0.96 ** (i * self.psi) / 2) for i in (t, t + 1))
            self.product *= mu
            m_hat = mu_next * m / (1 - self.product * mu_next) + (1 - mu) * g / (1 - self.product)
        if self.algorithm != "RAdam":
            return m_hat / (np.sqrt(v_hat) + self.eps)
        longest = 2 / (1 - beta2) - 1
        length = longest - 2 * t * beta2**t / (1 - beta2**t)
        if length <= 5:
            return m_hat
        r = np.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
        return r * m_hat * np.sqrt(1 - beta2**t) / (np.sqrt(v) + self.eps)


def as_array(tensor):
    return tensor.detach().cpu().double().numpy().copy()


def orthogonalized(matrix, triples=((3.4445, -4.775, 2.0315),) * 5, eps=1e-7):
    """Newton-Schulz iteration in float64, as the polynomial that it applies to each singular value."""
    u, values, v = np.linalg.svd(matrix.double().cpu().numpy(), full_matrices=False)
    values = values / max(np.linalg.norm(values), eps)
    for a, b, c in triples:
        values = a * values + b * values**3 + c * values**5
    return matrix.double().new_tensor(u * values @ v)
