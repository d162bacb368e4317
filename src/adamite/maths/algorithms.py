"""The members of the family. Each is one function from a parameter's clock to its step size."""

from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, Scalar, StepSize, select


def adam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Bias-corrected Adam (Kingma and Ba, algorithm 1)."""
    return StepSize(
        momentum=h.lr / (1 - h.beta1**clock.step),
        root_scale=(1 - h.beta2**clock.step) ** -0.5,
        offset=h.eps,
    )


def sparse_adam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Adam with ε added to the uncorrected root (Kingma and Ba, end of section 2)."""
    return StepSize(
        momentum=h.lr * (1 - h.beta2**clock.step) ** 0.5 / (1 - h.beta1**clock.step),
        root_scale=1.0,
        offset=h.eps,
    )


def nadam_momentum(step: Scalar, h: Hyperparameters) -> Scalar:
    """μ, which rises from β₁/2 towards β₁."""
    return h.beta1 * (1 - 0.5 * 0.96 ** (step * h.momentum_decay))


def nadam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Adam with Nesterov momentum (Dozat): look ahead along next step's first moment."""
    mu, next_mu = nadam_momentum(clock.step, h), nadam_momentum(clock.step + 1, h)
    return StepSize(
        momentum=h.lr * next_mu / (1 - clock.mu_product * next_mu),
        gradient=h.lr * (1 - mu) / (1 - clock.mu_product),
        root_scale=(1 - h.beta2**clock.step) ** -0.5,
        offset=h.eps,
    )


def radam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Rectified Adam (Liu et al., algorithm 2): momentum SGD until √v has a usable variance."""
    correction2 = 1 - h.beta2**clock.step
    rho_limit = 2 / (1 - h.beta2) - 1
    rho = rho_limit - 2 * clock.step * h.beta2**clock.step / correction2
    rectified = rho > 5

    # Both branches are evaluated, so the untaken one gets inputs that keep its derivative finite.
    rho, rho_limit = select(rectified, rho, 6.0), select(rectified, rho_limit, 6.0)
    variance_ratio = (rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)
    rectifier = select(rectified, (variance_ratio * correction2) ** 0.5, 1.0)
    return StepSize(
        momentum=h.lr * rectifier / (1 - h.beta1**clock.step),
        root_scale=select(rectified, 1.0, 0.0),
        offset=select(rectified, h.eps, 1.0),
    )


ADAM = Algorithm("Adam", adam_step_size)
SPARSE_ADAM = Algorithm("SparseAdam", sparse_adam_step_size)
NADAM = Algorithm("NAdam", nadam_step_size, momentum_schedule=nadam_momentum)
RADAM = Algorithm("RAdam", radam_step_size)
