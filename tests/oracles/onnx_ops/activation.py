import jprim


def hard_sigmoid(x, alpha=0.2, beta=0.5):
    # jprim's line is x / 6 + 1 / 2, so x is moved to where that equals alpha * x + beta.
    return jprim.hard_sigmoid(6 * (alpha * x + beta) - 3)


NODES = {
    "Relu": jprim.relu,
    "LeakyRelu": lambda x, alpha=0.01: jprim.leaky_relu(x, alpha),
    "PRelu": jprim.leaky_relu,
    "Elu": jprim.elu,
    "Sigmoid": jprim.sigmoid,
    "HardSigmoid": hard_sigmoid,
    "Softsign": jprim.soft_sign,
    "HardSwish": jprim.hard_swish,
    "Gelu": lambda x, approximate="none": jprim.gelu(x, approximate == "tanh"),
    "Swish": lambda x, alpha=1.0: jprim.silu(alpha * x) / alpha,
    "SwiGLU": lambda x, y, alpha=1.0: jprim.swiglu(alpha * x, y) / alpha,
}
