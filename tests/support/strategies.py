"""Settings for property tests."""

from hypothesis import strategies as st


@st.composite
def configurations(draw):
    algorithm = draw(st.sampled_from(["Adam", "AdamW", "NAdam", "RAdam"]))
    choices = {
        "lr": [1e-3, 0.05, 0.0],
        "betas": [(0.9, 0.999), (0.0, 0.9), (0.5, 0.95), (0.3, 0.0), (0.99, 0.7)],
        "eps": [1e-8, 1e-3],
        "weight_decay": [0.0, 0.1],
        "maximize": [False, True],
    }
    if algorithm != "AdamW":
        choices["decoupled_weight_decay"] = [False, True]
    if algorithm.startswith("Adam"):
        choices["amsgrad"] = [False, True]
    if algorithm == "NAdam":
        choices["momentum_decay"] = [4e-3, 0.3]
    return algorithm, {key: draw(st.sampled_from(values)) for key, values in choices.items()}
