"""Settings for the tests and the doctests."""

import hypothesis
import jax

from tests import optional

jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

collect_ignore = [] if optional.HAS_NNX else ["jprim/nnx.py"]
